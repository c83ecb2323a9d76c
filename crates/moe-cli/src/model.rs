//! The `MODEL` argument: a checkpoint on disk or on the hub.

use std::path::{Path, PathBuf};

use moekit::models::Checkpoint;
use moekit::models::internal::{TensorFile, model_files, printable};

use crate::Result;
use crate::hub::{self, Downloads, Repository};
use crate::output::folder_of;

pub struct Model {
    argument: PathBuf,
    pub checkpoint: Checkpoint,
    /// For a model from the hub, its folder in the cache.
    cache: Option<PathBuf>,
}

impl Model {
    /// `argument` is a path if it exists or cannot be a hub id.
    pub fn open(argument: &Path, downloads: Downloads) -> Result<Self> {
        let id =
            argument.to_str().filter(|id| !argument.exists() && hub::is_id(id) && !id.ends_with(".gguf"));
        let (cache, checkpoint) = match id {
            Some(id) => {
                let repository = Repository::new(id, downloads)?;
                (Some(repository.folder().into()), repository.into_checkpoint()?)
            }
            None => (None, Checkpoint::open(argument)?),
        };
        Ok(Self { argument: argument.into(), checkpoint, cache })
    }

    pub fn name(&self) -> String {
        printable(self.argument.display())
    }

    pub fn is_from_hub(&self) -> bool {
        self.cache.is_some()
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
