//! The driver's side: a GPU's context, streams, memory, graphs and launches.

pub(crate) mod context;
pub(crate) mod graph;
pub(crate) mod launch;
pub(crate) mod memory;
mod rehearsal;
pub(crate) mod stream;
