//! Writing a safetensors file whole or not at all.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use moekit::{Backend, DType, View};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tempfile::NamedTempFile;

use crate::Result;

pub struct OutputFile {
    path: PathBuf,
}

impl OutputFile {
    /// Fails now, before any long work, if `path` cannot be written.
    pub fn new(path: &Path) -> Result<Self> {
        // Through a link, it is the target that gets replaced.
        let file = Self { path: if path.is_file() { path.canonicalize()? } else { path.into() } };
        if path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator) {
            return Err(file.failure("it is a folder"));
        }
        if !file.is_special() {
            file.temporary().map_err(|error| file.failure(error.kind()))?;
        }
        Ok(file)
    }

    pub fn write<B: Backend>(&self, device: &B, tensors: &[(&str, View<'_, B>)]) -> Result {
        let contents =
            tensors.iter().map(|(_, view)| moekit::convert(device, view, view.dtype())?.to_bytes());
        let contents = contents.collect::<moekit::Result<Vec<_>>>()?;
        let mut entries = Vec::new();
        for ((name, view), bytes) in tensors.iter().zip(&contents) {
            entries
                .push((*name, TensorView::new(stored_dtype(view.dtype())?, view.shape().to_vec(), bytes)?));
        }
        self.replace_with(&safetensors::serialize(entries, None)?).map_err(|error| self.failure(error.kind()))
    }

    fn replace_with(&self, bytes: &[u8]) -> io::Result<()> {
        if self.is_special() {
            return std::fs::write(&self.path, bytes);
        }
        let mut file = self.temporary()?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(&self.path)?;
        Ok(())
    }

    /// A pipe or a device, which must be written to and not replaced.
    fn is_special(&self) -> bool {
        self.path.exists() && !self.path.is_file()
    }

    /// In the same folder, so that renaming it is atomic.
    fn temporary(&self) -> io::Result<NamedTempFile> {
        let folder =
            self.path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        // Created as any file is, rather than for its owner alone.
        tempfile::Builder::new().make_in(folder, |path| std::fs::File::create_new(path))
    }

    fn failure(&self, cause: impl std::fmt::Display) -> Box<dyn std::error::Error> {
        format!("cannot write --output {}: {cause}", self.path.display()).into()
    }
}

fn stored_dtype(dtype: DType) -> Result<Dtype> {
    match dtype {
        DType::F32 => Ok(Dtype::F32),
        DType::F16 => Ok(Dtype::F16),
        DType::BF16 => Ok(Dtype::BF16),
        DType::I32 => Ok(Dtype::I32),
        other => Err(format!("cannot write {other} tensors").into()),
    }
}
