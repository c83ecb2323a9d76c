//! From a checkpoint's files to a layer.

use std::ops::Range;
use std::path::{Path, PathBuf};

use moe_core::{Backend, DType, Layer, Result};

use super::block::{Block, Part};
use super::options::LoadOptions;
use crate::container::safetensors::{Folder, Source};
use crate::container::{Container, gguf::Gguf};
use crate::description::{Description, Summary};
use crate::error::{file_error, invalid_argument, unsupported};
use crate::estimate::{Estimate, estimate};
use crate::families::CustomFamily;

/// A checkpoint whose config has been read.
///
/// ```
/// # mod moekit { pub use {moe_cpu::*, moe_models as models}; }
/// # let path = "../../tests/fixtures/checkpoints/mixtral";
/// use moekit::{Cpu, DType, Tensor, models::Checkpoint};
///
/// let (device, checkpoint) = (Cpu::new(), Checkpoint::open(path)?);
/// let summary = checkpoint.summary();
/// let layer = checkpoint.load(&device, summary.moe_layers[0], Some(DType::BF16))?;
/// let y = layer.forward(&Tensor::zeros(&device, DType::BF16, &[3, summary.hidden])?)?;
/// assert_eq!(y.shape(), [3, summary.hidden]);
/// # Ok::<(), moekit::Error>(())
/// ```
pub struct Checkpoint {
    container: Box<dyn Container>,
    description: Description,
}

impl Checkpoint {
    /// The folder of a Hugging Face checkpoint, or a GGUF file. For a split GGUF, any of its files will do.
    ///
    /// With the feature `hub`, a `path` that does not exist may name a model on the Hugging Face hub: `owner/name`,
    /// `owner/name:Q4_K_M` or `owner/name/file.gguf`, each with an optional `@revision`. Its settings are fetched
    /// here, and each file of weights when a layer first needs it.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path.as_ref().to_owned(), None)
    }

    /// [`open`](Self::open) as `family`, whatever family the checkpoint names.
    pub fn open_as(path: impl AsRef<Path>, family: &CustomFamily) -> Result<Self> {
        Self::open_with(path.as_ref().to_owned(), Some(family))
    }

    fn open_with(path: PathBuf, custom: Option<&CustomFamily>) -> Result<Self> {
        #[cfg(feature = "hub")]
        if let Some(model) = crate::hub::open(&path, crate::hub::Downloads::All, custom)? {
            return Ok(model.checkpoint);
        }
        if !path.metadata().map_err(|error| file_error(&path, error))?.is_dir() {
            let (gguf, description) = Gguf::open(&path, custom)?;
            return Ok(Self::new(gguf, description));
        }
        let name = path.clone();
        let fetch =
            move |files: &[&str]| Ok(files.iter().map(|file| path.join(file)).find(|path| path.exists()));
        let (folder, description) = Folder::open(Source { name, fetch: Box::new(fetch) }, custom)?;
        Ok(Self::new(folder, description))
    }

    /// A checkpoint whose files are fetched as they are needed, from a hub for example. Errors call it `name`.
    ///
    /// `fetch` gets file names that are alternatives, and returns the path of any one of them, ending in
    /// that name, or `None` if the checkpoint has none.
    pub fn with_fetcher(
        name: impl Into<PathBuf>,
        fetch: impl Fn(&[&str]) -> Result<Option<PathBuf>> + Send + Sync + 'static,
    ) -> Result<Self> {
        let (folder, description) = Folder::open(Source { name: name.into(), fetch: Box::new(fetch) }, None)?;
        Ok(Self::new(folder, description))
    }

    pub(crate) fn new(container: impl Container + 'static, description: Description) -> Self {
        Self { container: Box::new(container), description }
    }

    /// The family, the MoE layers and their sizes.
    pub fn summary(&self) -> &Summary {
        &self.description.summary
    }

    /// The tensors of the MoE block of layer number `layer`. It makes those checks of [`load`](Self::load) that
    /// need no weights.
    pub fn parts(&self, layer: usize) -> Result<Vec<Part>> {
        Ok(self.block(layer)?.parts())
    }

    /// The MoE block of layer number `layer`. Quantised experts stay so, and so does an f32 router beside them.
    /// All else is in `dtype`, or as it is stored.
    pub fn load<B: Backend>(&self, device: &B, layer: usize, dtype: Option<DType>) -> Result<Layer<B>> {
        self.load_with(device, layer, &LoadOptions::new().dtype(dtype))
    }

    /// [`load`](Self::load) as a [`Layer::shard`], which reads the bytes of no routed expert outside `experts`.
    pub fn load_shard<B: Backend>(
        &self,
        device: &B,
        layer: usize,
        dtype: Option<DType>,
        experts: Range<usize>,
    ) -> Result<Layer<B>> {
        self.load_with(device, layer, &LoadOptions::new().dtype(dtype).experts(experts))
    }

    /// [`load`](Self::load) with more options, such as to quantise or dequantise the experts.
    pub fn load_with<B: Backend>(&self, device: &B, layer: usize, options: &LoadOptions) -> Result<Layer<B>> {
        let all = self.summary().experts;
        let (dtype, experts) = (options.dtype, options.experts.clone().unwrap_or(0..all));
        if experts.start > experts.end || experts.end > all {
            return Err(invalid_argument(format!(
                "`experts` is {experts:?}, expected a range within 0..{all}"
            )));
        }
        if self.summary().latent.is_some() && experts.len() < all {
            let cause = "its experts have latent projections, so it cannot be loaded in shards";
            return Err(unsupported(self.container.name(), cause));
        }
        if let Some(dtype) = dtype.filter(|dtype| !matches!(dtype, DType::F32 | DType::F16 | DType::BF16)) {
            return Err(invalid_argument(format!("`dtype` is {dtype}, expected f32 or f16 or bf16")));
        }
        // Nothing is allocated until the files are known to hold what the config promises.
        self.block(layer)?.load(device, dtype, experts, options.conversion)
    }

    /// The `K` experts of each of `token_ids`, in a layer that [routes by token id](Summary::token_id_layers). Such a
    /// layer runs only through [`Layer::routed_by`], which takes these as a tensor of `[T, K]`.
    ///
    /// Each call reads the layer's whole table. To keep that, look up every id of the vocabulary once.
    pub fn experts_of_tokens(&self, layer: usize, token_ids: &[u32]) -> Result<Vec<i32>> {
        let table = self.block(layer)?.token_experts;
        let table = table.ok_or_else(|| {
            invalid_argument(format!("`layer` is {layer}, which does not route by token id"))
        })?;
        table.look_up(token_ids, self.summary().experts)
    }

    fn block(&self, layer: usize) -> Result<Block<'_>> {
        let summary = self.summary();
        if !summary.moe_layers.contains(&layer) {
            let name = self.container.name().display();
            let cause = if layer < summary.layers { "which is dense" } else { "which is past the last" };
            return Err(invalid_argument(format!(
                "`layer` is {layer}, {cause}; the MoE layers of {name} are {}",
                crate::description::moe_layers_in_words(summary)
            )));
        }
        Block::find(&self.description, &*self.container, layer)
    }
}

/// The paths that loading may read, or that would take the place of one if they were created.
pub fn model_files(checkpoint: &Checkpoint) -> Result<Vec<PathBuf>> {
    checkpoint.container.files()
}

/// The experts' memory by the config alone, or why that cannot be known.
pub fn estimate_memory(checkpoint: &Checkpoint) -> Result<Estimate, String> {
    estimate(&checkpoint.description, checkpoint.container.roots())
}
