//! The two ways to store a checkpoint: a folder of safetensors with a `config.json`, and GGUF.
//!
//! Opening either gives a [`Container`] of tensors and a [`Description`](crate::description::Description).

mod file;
pub(crate) mod gguf;
mod json;
mod metadata;
pub(crate) mod safetensors;
mod tensor;

use std::collections::BTreeMap;
use std::ops::Bound;
use std::path::{Path, PathBuf};

use moe_core::Result;

use crate::error::missing_tensor;
pub(crate) use metadata::Metadata;
pub(crate) use tensor::{Encoding, StoredTensor};

/// The tensors of all a checkpoint's files.
pub(crate) trait Container: Send + Sync {
    /// What errors call the checkpoint.
    fn name(&self) -> &Path;

    /// See [`Checkpoint::files`](crate::Checkpoint::files).
    fn files(&self) -> Result<Vec<PathBuf>>;

    /// What may come before a block's name.
    fn roots(&self) -> &'static [&'static str];

    /// Whether there is a tensor of this name. It opens no shard.
    fn contains(&self, name: &str) -> Result<bool>;

    /// The tensors of the MoE block whose names start with `prefix`.
    fn block(&self, prefix: &str) -> Result<BlockTensors>;
}

/// The tensors of one MoE block. The loader takes out each that it uses, and refuses a block that has any left.
pub(crate) struct BlockTensors {
    /// The file that would list a missing tensor.
    listing: PathBuf,
    prefix: String,
    /// By their whole names.
    tensors: BTreeMap<String, StoredTensor>,
}

impl BlockTensors {
    fn new(listing: &Path, prefix: &str, tensors: impl IntoIterator<Item = StoredTensor>) -> Self {
        let tensors = tensors.into_iter().map(|tensor| (tensor.name.clone(), tensor)).collect();
        Self { listing: listing.into(), prefix: prefix.into(), tensors }
    }

    /// The tensors under each of `modules`, whose names follow `prefix`. There is at least one.
    pub fn of_modules(container: &dyn Container, prefix: &str, modules: &[String]) -> Result<Self> {
        let mut joined = Self::new(container.name(), prefix, []);
        for module in modules {
            let Self { listing, tensors, .. } = container.block(&format!("{prefix}{module}"))?;
            joined.listing = listing;
            joined.tensors.extend(tensors);
        }
        Ok(joined)
    }

    /// For a tensor whose shape must be looked at or restated before it is taken.
    pub fn get_mut(&mut self, name: &str) -> Option<&mut StoredTensor> {
        self.tensors.get_mut(&self.whole_name(name))
    }

    /// Drops the tensors whose names, without the block's prefix, are those of another part of the model.
    pub fn discard(&mut self, is_foreign: impl Fn(&str) -> bool) {
        self.tensors.retain(|name, _| !is_foreign(&name[self.prefix.len()..]));
    }

    /// `name` is without the block's prefix, here and in [`take`](Self::take).
    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(&self.whole_name(name))
    }

    pub fn take(&mut self, name: &str) -> Result<StoredTensor> {
        let name = self.whole_name(name);
        self.tensors.remove(&name).ok_or_else(|| missing_tensor(&self.listing, &name))
    }

    pub fn whole_name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// Those that have not been taken.
    pub fn left(&self) -> impl Iterator<Item = &StoredTensor> {
        self.tensors.values()
    }
}

/// The entries of `map` whose keys start with `prefix`, without a pass over all the others.
fn entries_under<'a, T>(
    map: &'a BTreeMap<String, T>,
    prefix: &'a str,
) -> impl Iterator<Item = (&'a String, &'a T)> {
    let from_prefix = map.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
    from_prefix.take_while(move |(name, _)| name.starts_with(prefix))
}
