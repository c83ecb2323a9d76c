//! Writing a safetensors file whole or not at all.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use moekit::{Backend, DType, View};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tempfile::NamedTempFile;

use crate::Result;

pub struct OutputFile {
    path: PathBuf,
}

impl OutputFile {
    /// Fails now, before any long work, if `path` cannot be written or is part of the checkpoint in `model`.
    pub fn new(path: &Path, model: Option<&Path>) -> Result<Self> {
        // Through a link, it is the target that gets replaced.
        let file = Self { path: if path.is_file() { path.canonicalize()? } else { path.into() } };
        if path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator) {
            return Err(file.failure("it is a folder"));
        }
        if ["/dev/stdout", "/dev/fd/1"].iter().any(|name| path == Path::new(name)) {
            return Err(file.failure("the report goes there"));
        }
        // The other files of a split GGUF lie beside it.
        let (own, is_gguf) =
            (model.and_then(|model| model.canonicalize().ok()), model.is_some_and(Path::is_file));
        let folder = if is_gguf { own.as_deref().and_then(Path::parent) } else { model };
        let entries = folder.and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten();
        let mut checkpoint = entries.filter(|entry| {
            let name = entry.file_name().to_string_lossy().into_owned();
            if is_gguf {
                name.ends_with(".gguf")
            } else {
                name.starts_with("model") || name.starts_with("config")
            }
        });
        if own.as_ref() == Some(&file.path)
            || checkpoint.any(|entry| entry.path().canonicalize().is_ok_and(|part| part == file.path))
        {
            return Err(file.failure("it is part of the checkpoint"));
        }
        if !file.is_special() {
            file.temporary().map_err(|error| file.failure(error.kind()))?;
        }
        Ok(file)
    }

    /// `tensors` must be in order of falling element size, which keeps each aligned.
    pub fn write<B: Backend>(&self, device: &B, tensors: &[(&str, View<'_, B>)]) -> Result {
        let (mut entries, mut contents, mut end) = (Vec::new(), Vec::new(), 0);
        for (name, view) in tensors {
            let bytes = moekit::convert(device, view, view.dtype())?.to_bytes()?;
            let (dtype, data_offsets) = (stored_dtype(view.dtype())?, (end, end + bytes.len()));
            entries
                .push((name.to_string(), TensorInfo { dtype, shape: view.shape().to_vec(), data_offsets }));
            end += bytes.len();
            contents.push(bytes);
        }
        // The parts are written one by one, because joining them would take as much memory again.
        let mut header = serde_json::to_vec(&Metadata::new(None, entries)?)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        contents.splice(..0, [(header.len() as u64).to_le_bytes().to_vec(), header]);
        self.replace_with(&contents).map_err(|error| self.failure(error.kind()))
    }

    fn replace_with(&self, parts: &[Vec<u8>]) -> io::Result<()> {
        let write = |mut file: &File| parts.iter().try_for_each(|part| file.write_all(part));
        if self.is_special() {
            return write(&File::create(&self.path)?);
        }
        let file = self.temporary()?;
        if let Ok(old) = self.path.metadata() {
            file.as_file().set_permissions(old.permissions())?;
        }
        write(file.as_file())?;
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
        tempfile::Builder::new().make_in(folder, |path| File::create_new(path))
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
