//! Writing a safetensors file whole or not at all.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use moekit::{Backend, DType, View};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::Result;
use crate::interrupt::DeferredInterrupts;

/// How much is written between checks for Ctrl-C.
const CHUNK_BYTES: usize = 4 << 20;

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
        if ["/dev/stdout", "/dev/fd/1"].iter().any(|name| path == Path::new(name)) {
            return Err(file.failure("the report goes there"));
        }
        if !file.is_special() {
            // This file has no name, so not even a signal can leave it behind.
            tempfile::tempfile_in(folder_of(&file.path)).map_err(|error| file.failure(error.kind()))?;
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
        if self.is_special() {
            let mut file = File::create(&self.path)?;
            return parts.iter().try_for_each(|part| file.write_all(part));
        }
        // Declared before the temporary file, so that the file is deleted before a signal ends the program.
        let interrupts = DeferredInterrupts::start()?;
        // In the same folder, so that renaming it is atomic. Created as any file is, rather than for its owner alone.
        let mut file =
            tempfile::Builder::new().make_in(folder_of(&self.path), |path| File::create_new(path))?;
        if let Ok(old) = self.path.metadata() {
            file.as_file().set_permissions(old.permissions())?;
        }
        for chunk in parts.iter().flat_map(|part| part.chunks(CHUNK_BYTES)) {
            file.write_all(chunk)?;
            interrupts.check()?;
        }
        file.as_file().sync_all()?;
        interrupts.check()?;
        file.persist(&self.path)?;
        Ok(())
    }

    /// A pipe or a device, which must be written to and not replaced.
    fn is_special(&self) -> bool {
        self.path.exists() && !self.path.is_file()
    }

    fn failure(&self, cause: impl std::fmt::Display) -> Box<dyn std::error::Error> {
        format!("cannot write --output {}: {cause}", self.path.display()).into()
    }
}

/// The folder that holds `path`, which need not exist.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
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
