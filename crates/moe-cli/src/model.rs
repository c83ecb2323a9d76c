//! The `MODEL` argument: a checkpoint on disk or on the hub.

use std::fs::DirEntry;
use std::path::{Path, PathBuf};

use moekit::models::Checkpoint;
use moekit::models::internal::{Downloads, HubModel, TensorFile, model_files, open_on_hub, printable};

use crate::Result;
use crate::output::folder_of;

pub struct Model {
    argument: PathBuf,
    pub checkpoint: Checkpoint,
    /// For a model from the hub, its folder in the cache.
    cache: Option<PathBuf>,
    /// For a GGUF model there, one of its files.
    gguf_file: Option<String>,
}

impl Model {
    /// `argument` is a path if it exists or cannot be a hub id.
    pub fn open(argument: &Path, downloads: Downloads) -> Result<Self> {
        let (checkpoint, cache, gguf_file) = match open_on_hub(argument, downloads, None)? {
            Some(HubModel { checkpoint, folder, gguf_file }) => (checkpoint, Some(folder), gguf_file),
            None => (Checkpoint::open(argument)?, None, None),
        };
        Ok(Self { argument: argument.into(), checkpoint, cache, gguf_file })
    }

    pub fn name(&self) -> String {
        let argument = self.argument.to_string_lossy();
        match self.gguf_file.as_ref().filter(|file| !argument.contains(*file)) {
            Some(chosen) => printable(format_args!("{argument} in {chosen}")),
            None => printable(argument),
        }
    }

    /// Whether its tensors may be out of reach with nothing amiss: on the hub, or in a folder of settings alone.
    pub fn may_lack_weights(&self) -> bool {
        let is_weights = |entry: DirEntry| entry.path().extension().is_some_and(|own| own == "safetensors");
        match self.cache {
            Some(_) => self.gguf_file.is_none(),
            None => self.argument.read_dir().is_ok_and(|entries| !entries.flatten().any(is_weights)),
        }
    }

    /// Whether writing to `path` would damage the model, under whatever name or link.
    pub fn owns(&self, path: &Path) -> Result<bool> {
        let target = resolve(path);
        if let Some(cache) = &self.cache {
            let cache = resolve(cache);
            return Ok(target.starts_with(&cache) || resolve(folder_of(path)).starts_with(&cache));
        }
        if model_files(&self.checkpoint)?.iter().any(|file| resolve(file) == target) {
            return Ok(true);
        }
        // A model has more files than the loader reads: a tokenizer, or the same weights in another format.
        let is_folder = self.argument.is_dir();
        let folder = if is_folder { &self.argument } else { folder_of(&self.argument) };
        let mut neighbours = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        Ok(neighbours.any(|file| {
            let is_gguf = file.extension().is_some_and(|extension| extension == "gguf");
            resolve(&file) == target && file.is_file() && (is_gguf || is_folder) && !may_be_an_output(&file)
        }))
    }
}

/// `path` without links or `..`. Its last part need not exist.
fn resolve(path: &Path) -> PathBuf {
    let within_folder = || Some(folder_of(path).canonicalize().ok()?.join(path.file_name()?));
    path.canonicalize().ok().or_else(within_folder).unwrap_or_else(|| path.into())
}

/// Whether `file` holds an earlier result, or is a placeholder under a name that a result would have.
fn may_be_an_output(file: &Path) -> bool {
    match TensorFile::open(file) {
        Ok(tensors) => tensors.contains("y"),
        Err(_) => file.extension().is_none_or(|extension| extension == "safetensors"),
    }
}
