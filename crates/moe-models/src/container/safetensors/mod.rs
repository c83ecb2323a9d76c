//! A Hugging Face checkpoint: `config.json`, and one safetensors file or an index and its shards.
//!
//! Files are fetched and opened only when a block needs them.

mod config;
mod file;
mod index;
mod source;

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use moe_core::Result;

use super::{BlockTensors, Container};
use crate::description::Description;
use crate::error::file_error;
use crate::families::CustomFamily;
pub use file::TensorFile;
use index::Index;
pub(crate) use source::Source;

pub(crate) const CONFIG: &str = "config.json";
/// Where modelopt may have the only settings of a quantised checkpoint.
pub(crate) const MODELOPT_CONFIG: &str = "hf_quant_config.json";
pub(crate) const SINGLE: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";
/// Each holds a file descriptor, and a large model has hundreds of shards.
const MAX_OPEN_SHARDS: usize = 32;

pub(crate) struct Folder {
    source: Source,
    /// Parsed once, since it may have a hundred thousand names and every layer needs it.
    listing: OnceLock<Result<Listing>>,
    /// Neighbouring layers often share a shard.
    open_shards: Mutex<HashMap<String, Arc<TensorFile>>>,
}

/// The file that lists every tensor.
enum Listing {
    Single(TensorFile),
    Sharded(Index),
}

impl Folder {
    /// Reads the settings alone.
    pub fn open(source: Source, custom: Option<&CustomFamily>) -> Result<(Self, Description)> {
        let description = config::describe(&source, custom)?;
        Ok((Self { source, listing: OnceLock::new(), open_shards: Mutex::default() }, description))
    }

    fn listing(&self) -> Result<&Listing> {
        let listing = match self.listing.get() {
            Some(listing) => listing,
            None => {
                // A fetch that fails is not remembered, since the next may succeed.
                let path = self.source.require(&[SINGLE, INDEX])?;
                self.listing.get_or_init(|| match path.ends_with(INDEX) {
                    true => Index::read(&path).map(Listing::Sharded),
                    false => TensorFile::open(&path).map(Listing::Single),
                })
            }
        };
        listing.as_ref().map_err(Clone::clone)
    }

    fn shard(&self, file: &str) -> Result<Arc<TensorFile>> {
        let open_shards = || self.open_shards.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(shard) = open_shards().get(file) {
            return Ok(shard.clone());
        }
        // The lock is not held here, since a fetch may be a long download.
        let shard = Arc::new(TensorFile::open(self.source.require(&[file])?)?);
        let mut open_shards = open_shards();
        if open_shards.len() >= MAX_OPEN_SHARDS {
            open_shards.clear();
        }
        open_shards.insert(file.into(), shard.clone());
        Ok(shard)
    }

    fn sharded_block(&self, index: &Index, prefix: &str) -> Result<BlockTensors> {
        let (mut tensors, mut shard_of_tensor) = (Vec::new(), HashMap::new());
        for (file, listed) in index.shards_under(prefix, affects_result)? {
            let shard = self.shard(&file)?;
            // transformers loads all that a shard holds, whatever the index says.
            let held = shard.names_under(prefix).filter(|name| affects_result(name));
            for name in held.chain(listed).collect::<BTreeSet<_>>() {
                tensors.push(shard.stored(name)?);
                if let Some(other) = shard_of_tensor.insert(name.to_string(), file.clone()) {
                    let cause = format!("the tensor `{name}` is named twice, in {other} and in {file}");
                    return Err(file_error(&index.path, cause));
                }
            }
        }
        Ok(BlockTensors::new(&index.path, prefix, tensors))
    }
}

impl Container for Folder {
    fn name(&self) -> &Path {
        &self.source.name
    }

    fn files(&self) -> Result<Vec<PathBuf>> {
        let mut files = [CONFIG, MODELOPT_CONFIG, SINGLE, INDEX].map(String::from).to_vec();
        if let Listing::Sharded(index) = self.listing()? {
            files.extend(index.shards());
        }
        Ok(files.iter().map(|file| self.name().join(file)).collect())
    }

    /// A model without its head has no root, and one with images or sound has a longer one.
    fn roots(&self) -> &'static [&'static str] {
        &[
            "model.",
            "",
            "language_model.model.",
            "model.language_model.",
            "language_model.",
            "thinker.model.",
            "thinker.model.language_model.",
            "transformer.",
        ]
    }

    fn contains(&self, name: &str) -> Result<bool> {
        Ok(match self.listing()? {
            Listing::Single(file) => file.contains(name),
            Listing::Sharded(index) => index.contains(name),
        })
    }

    fn block(&self, prefix: &str) -> Result<BlockTensors> {
        match self.listing()? {
            Listing::Single(file) => {
                let names = file.names_under(prefix).filter(|name| affects_result(name));
                let tensors = names.map(|name| file.stored(name)).collect::<Result<Vec<_>>>()?;
                Ok(BlockTensors::new(file.path(), prefix, tensors))
            }
            Listing::Sharded(index) => self.sharded_block(index, prefix),
        }
    }
}

/// Activations are never quantised here, so their scales are not needed.
fn affects_result(name: &str) -> bool {
    const ENDINGS: [&str; 7] = [
        "input_scale",
        "input_scale_ub",
        "input_global_scale",
        "input_zero_point",
        "output_scale",
        "activation_scale",
        "qscale_act",
    ];
    !ENDINGS.iter().any(|ending| name.ends_with(ending))
}
