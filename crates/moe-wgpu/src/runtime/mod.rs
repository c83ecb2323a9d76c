//! The device, its memory, its queue and its clock.

pub(crate) mod codebooks;
pub(crate) mod context;
mod measure;
pub(crate) mod memory;
pub(crate) mod protected;
pub(crate) mod queue;
