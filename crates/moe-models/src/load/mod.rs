//! From a description and a container's tensors to a layer on a device.

mod block;
mod checkpoint;
mod extras;
mod naming;
mod options;
mod planes;
mod projection;
mod stack;

pub use block::Part;
pub use checkpoint::{Checkpoint, estimate_memory, model_files};
pub use options::LoadOptions;
pub use planes::{quantization_targets, quantize_weights};
