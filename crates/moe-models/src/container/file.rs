//! Opening and mapping a checkpoint's files.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::{Mmap, MmapMut, MmapOptions};
use moe_core::Result;

use crate::error::file_error;

pub(crate) struct OpenFile {
    pub path: PathBuf,
    file: File,
    length: usize,
}

impl OpenFile {
    /// The file, and a mapping of all its bytes to read a header from.
    pub fn new(path: &Path) -> Result<(Arc<Self>, Mmap)> {
        let file = open_regular_file(path)?;
        // SAFETY: the crate's documentation asks that files do not change while they are in use.
        let bytes = unsafe { Mmap::map(&file) }.map_err(|error| file_error(path, error))?;
        refuse_lfs_pointer(path, &bytes)?;
        Ok((Arc::new(Self { path: path.into(), file, length: bytes.len() }), bytes))
    }

    /// A copy-on-write mapping of `length` bytes from `start`.
    pub fn map(&self, start: usize, length: usize) -> Result<MmapMut> {
        let mut options = self.range(start, length)?;
        options.no_reserve_swap();
        // SAFETY: as in `new`. The mapping is private, so writing to it does not reach the file.
        unsafe { options.map_copy(&self.file) }.map_err(|error| file_error(&self.path, error))
    }

    /// The same bytes, for weights that are never written.
    ///
    /// A copy-on-write mapping counts against the commit limit on Windows and under Linux's strict accounting, and
    /// against `ulimit -d`. This one does not, so it may be larger than memory.
    pub fn map_read_only(&self, start: usize, length: usize) -> Result<Mmap> {
        let options = self.range(start, length)?;
        // SAFETY: as in `new`.
        unsafe { options.map(&self.file) }.map_err(|error| file_error(&self.path, error))
    }

    /// Touching a page past the end would kill the process, and a file may be a header alone.
    fn range(&self, start: usize, length: usize) -> Result<MmapOptions> {
        if start + length > self.length {
            return Err(file_error(&self.path, "its weights have not been downloaded"));
        }
        let mut options = MmapOptions::new();
        options.offset(start as u64).len(length);
        Ok(options)
    }
}

/// Opening a pipe would wait for ever.
pub(super) fn open_regular_file(path: &Path) -> Result<File> {
    if !path.metadata().map_err(|error| file_error(path, error))?.is_file() {
        return Err(file_error(path, "it is not a regular file"));
    }
    File::open(path).map_err(|error| file_error(path, error))
}

pub(super) fn refuse_lfs_pointer(path: &Path, bytes: &[u8]) -> Result<()> {
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(file_error(path, "it is a Git LFS pointer, not the file itself; run `git lfs pull`"));
    }
    Ok(())
}
