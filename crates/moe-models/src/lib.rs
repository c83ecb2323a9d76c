//! Loads one MoE layer of a checkpoint: a Hugging Face folder of `config.json` and safetensors files, or a GGUF file.
//!
//! Files are mapped, and only that layer's bytes are touched. On the CPU, dense weights that are stored
//! stacked and in the wanted dtype are used where they lie, so their file must not be changed or cut
//! while the layer lives. Writing to such weights never changes the file.

mod block;
mod checkpoint;
mod config;
mod family;
mod gguf;
mod json;
mod naming;
mod packed;
mod settings;
mod shards;
mod source;
mod stack;
mod stored;
mod tensor_file;

use std::fmt::Display;
use std::path::Path;

use moe_core::{Backend, Error, ErrorKind, Layer, Result};

pub use block::Part;
pub use checkpoint::Checkpoint;
pub use config::Summary;
// For the program's input files.
#[doc(hidden)]
pub use tensor_file::TensorFile;

/// The MoE block of layer number `layer` of the checkpoint at `path`, in the checkpoint's dtype.
pub fn load<B: Backend>(device: &B, path: impl AsRef<Path>, layer: usize) -> Result<Layer<B>> {
    Checkpoint::open(path)?.load(device, layer, None)
}

fn file_error(path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::File, "load", format!("{}: {cause}", path.display()))
}

fn unsupported(path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::Unsupported, "load", format!("{}: {cause}", path.display()))
}
