//! A GGUF checkpoint, in one file or split over several.

mod describe;
mod extras;
mod header;
#[cfg(feature = "hub")]
mod remote;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use moe_core::Result;

use super::{BlockTensors, Container, StoredTensor, entries_under};
use crate::description::Description;
use crate::error::{file_error, repeated_tensor};
use crate::families::CustomFamily;
use header::Header;
#[cfg(feature = "hub")]
pub(crate) use {header::header_length, remote::RemoteGguf};

pub(crate) struct Gguf {
    /// The file that the caller named.
    path: PathBuf,
    files: Vec<PathBuf>,
    tensors: BTreeMap<String, StoredTensor>,
}

impl Gguf {
    /// Reads the header of every file. Those of a split model have the keys in the first.
    pub fn open(path: &Path, custom: Option<&CustomFamily>) -> Result<(Self, Description)> {
        let own = Header::read(path)?;
        let headers = match own.metadata.get("split.count")? {
            Some(count @ 2..) => read_splits(path, count)?,
            _ => vec![own],
        };
        Self::join(path, headers, custom)
    }

    fn join(path: &Path, headers: Vec<Header>, custom: Option<&CustomFamily>) -> Result<(Self, Description)> {
        let mut tensors = BTreeMap::new();
        for tensor in headers.iter().flat_map(|header| &header.tensors) {
            if tensors.insert(tensor.name.clone(), tensor.clone()).is_some() {
                return Err(repeated_tensor(&tensor.file.path, &tensor.name));
            }
        }
        let description = describe::describe(&headers[0].metadata, &tensors, custom)?;
        let files = headers.into_iter().map(|header| header.metadata.path).collect();
        Ok((Self { path: path.into(), files, tensors }, description))
    }
}

/// The headers of all `count` files, of which `any` is one.
fn read_splits(any: &Path, count: usize) -> Result<Vec<Header>> {
    let (name, end) = (any.file_name().unwrap_or_default().to_string_lossy(), format!("-of-{count:05}.gguf"));
    let stem = name.strip_suffix(&end).and_then(|rest| rest.rsplit_once('-'));
    let (stem, _) = stem.ok_or_else(|| {
        file_error(any, format!("it is one of {count} files, so its name must end like -00001{end}"))
    })?;
    (1..=count).map(|number| Header::read(&any.with_file_name(format!("{stem}-{number:05}{end}")))).collect()
}

impl Container for Gguf {
    fn name(&self) -> &Path {
        &self.path
    }

    fn files(&self) -> Result<Vec<PathBuf>> {
        Ok(self.files.clone())
    }

    fn roots(&self) -> &'static [&'static str] {
        &[""]
    }

    fn contains(&self, name: &str) -> Result<bool> {
        Ok(self.tensors.contains_key(name))
    }

    fn block(&self, prefix: &str) -> Result<BlockTensors> {
        // The attention and the norms have the layer's prefix too. A longer one names a single module.
        let is_of_module = prefix.matches('.').count() > 2;
        let is_of_moe_block = |name: &str| {
            (name.starts_with("ffn_") || name.starts_with("exp_")) && !name.starts_with("ffn_norm")
        };
        let tensors = entries_under(&self.tensors, prefix)
            .filter(|(name, _)| is_of_module || is_of_moe_block(&name[prefix.len()..]));
        Ok(BlockTensors::new(&self.path, prefix, tensors.map(|(_, tensor)| tensor.clone())))
    }
}
