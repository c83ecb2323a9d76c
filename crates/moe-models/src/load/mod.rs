//! From a description and a container's tensors to a layer on a device.

mod block;
mod checkpoint;
mod stack;

pub use block::Part;
pub use checkpoint::Checkpoint;
