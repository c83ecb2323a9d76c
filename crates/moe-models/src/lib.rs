//! Loads one MoE layer of a checkpoint: a Hugging Face folder of `config.json` and safetensors files, or a GGUF file.
//!
//! Files are mapped, and only that layer's bytes are touched. On the CPU, GGUF's quantised experts are used where
//! they lie, and so are dense weights that are stored stacked and in the wanted dtype. Their file must not be
//! changed or cut while the layer lives. Writing to such weights never changes the file.

// Data flows one way. A `container` reads its metadata as a record of `families` directs, and fills a `description`
// of the block. `load` finds the tensors that the description names, and `quant` handles those that are quantised.
mod container;
mod description;
mod error;
mod estimate;
mod families;
#[cfg(feature = "hub")]
mod hub;
mod load;
mod quant;

use std::path::Path;

use moe_core::{Backend, Layer, Result};

pub use description::Summary;
pub use families::CustomFamily;
pub use load::{Checkpoint, LoadOptions, Part};

/// What moekit's own program and Python package use. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::container::safetensors::TensorFile;
    pub use crate::description::moe_layers_in_words;
    pub use crate::error::printable;
    pub use crate::estimate::Estimate;
    #[cfg(feature = "hub")]
    pub use crate::hub::{Downloads, HubModel, open as open_on_hub};
    pub use crate::load::{estimate_memory, model_files, quantization_targets, quantize_weights};
}

/// The MoE block of layer number `layer` of the checkpoint at `path`, in the checkpoint's dtype.
///
/// With the feature `hub`, `path` may be an id such as `owner/name`: see [`Checkpoint::open`].
pub fn load<B: Backend>(device: &B, path: impl AsRef<Path>, layer: usize) -> Result<Layer<B>> {
    Checkpoint::open(path)?.load(device, layer, None)
}
