//! A GGUF checkpoint that is known by its headers, and whose files are fetched when a block needs them.

use std::path::{Path, PathBuf};

use moe_core::Result;

use super::Gguf;
use super::header::Header;
use crate::container::file::OpenFile;
use crate::container::{BlockTensors, Container, StoredTensor};
use crate::description::Description;
use crate::error::file_error;
use crate::families::CustomFamily;

type Fetch = dyn Fn(usize) -> Result<Option<PathBuf>> + Send + Sync;

pub(crate) struct RemoteGguf {
    /// Its tensors may lie past the ends of its files.
    outline: Gguf,
    fetch: Box<Fetch>,
}

impl RemoteGguf {
    /// Each of `headers` is a file of the model, or its header alone. Errors call the model `name`.
    ///
    /// `fetch` gives the whole file at an index of `headers`, or none if its tensors are only to be described.
    pub fn open(
        name: &Path,
        headers: &[PathBuf],
        custom: Option<&CustomFamily>,
        fetch: impl Fn(usize) -> Result<Option<PathBuf>> + Send + Sync + 'static,
    ) -> Result<(Self, Description)> {
        let headers =
            headers.iter().map(|path| Header::read_from(path, false)).collect::<Result<Vec<_>>>()?;
        let count = headers[0].metadata.get("split.count")?.unwrap_or(1).max(1);
        if count != headers.len() {
            let cause = format!("it is one of {count} files, but its name says {}", headers.len());
            return Err(file_error(name, cause));
        }
        let (outline, description) = Gguf::join(name, headers, custom)?;
        Ok((Self { outline, fetch: Box::new(fetch) }, description))
    }
}

impl Container for RemoteGguf {
    fn name(&self) -> &Path {
        self.outline.name()
    }

    fn files(&self) -> Result<Vec<PathBuf>> {
        self.outline.files()
    }

    fn roots(&self) -> &'static [&'static str] {
        self.outline.roots()
    }

    fn contains(&self, name: &str) -> Result<bool> {
        self.outline.contains(name)
    }

    fn block(&self, prefix: &str) -> Result<BlockTensors> {
        let mut block = self.outline.block(prefix)?;
        for (index, header) in self.outline.files.iter().enumerate() {
            let is_here = |tensor: &&mut StoredTensor| tensor.file.path == *header;
            let tensors: Vec<_> = block.tensors.values_mut().filter(is_here).collect();
            if tensors.is_empty() {
                continue;
            }
            let Some(path) = (self.fetch)(index)? else { continue };
            let (file, bytes) = OpenFile::new(&path)?;
            // No hash vouches for a header alone, and the block was described from it.
            if path != *header && !bytes.starts_with(&OpenFile::new(header)?.1) {
                return Err(file_error(&path, "its header is not the one that came before it; try again"));
            }
            for tensor in tensors {
                tensor.file = file.clone();
                if tensor.bytes.end > bytes.len() {
                    return Err(tensor.wrong(&format!("passes the end of its {} bytes", bytes.len())));
                }
            }
        }
        Ok(block)
    }
}
