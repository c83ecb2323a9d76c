//! Checkpoints from the Hugging Face hub, through its standard cache and settings.
//!
//! The hf-hub crate is not used. Version 1.0 moves a download into the cache without checking its hash or its size,
//! and brings an async runtime. Its 0.x client asks for a file's version in a way that mirrors do not answer.

mod cache;
mod choice;
mod client;
mod download;
mod reference;
mod repository;
mod settings;
mod version;

use std::path::{Path, PathBuf};

use crate::Checkpoint;
use crate::container::gguf::RemoteGguf;
use crate::container::safetensors::{CONFIG, Folder, INDEX, MODELOPT_CONFIG, SINGLE, Source};
use crate::error::file_error;
use crate::families::CustomFamily;
use client::status_of;
use reference::{Choice, Reference};
use repository::Repository;

/// A cause. It becomes a [`moe_core::Error`] that names the model as it leaves this module.
type Failure = Box<dyn std::error::Error>;
type Result<T = (), E = Failure> = std::result::Result<T, E>;

/// What may be fetched if the cache lacks it.
#[derive(Clone, Copy, PartialEq)]
pub enum Downloads {
    /// Whatever a layer needs.
    All,
    /// The config, or the headers of GGUF files.
    Settings,
}

/// A checkpoint on the hub.
pub struct HubModel {
    /// It downloads weights as its layers need them.
    pub checkpoint: Checkpoint,
    /// Its repository's folder in the cache.
    pub folder: PathBuf,
    /// Its GGUF file, or one of them. None for safetensors.
    pub gguf_file: Option<String>,
}

/// The model that `path` names on the hub. None if that exists here, or is no id.
pub fn open(
    path: &Path,
    downloads: Downloads,
    custom: Option<&CustomFamily>,
) -> moe_core::Result<Option<HubModel>> {
    let named = |cause| file_error(path, cause);
    let Some(reference) = Reference::of(path).transpose().map_err(named)? else { return Ok(None) };
    let repository = Repository::new(&reference).map_err(named)?;
    let (folder, name) = (repository.cache().folder().to_owned(), path.to_owned());
    let file = gguf_file(&repository, &reference.choice).map_err(named)?;
    let checkpoint = match &file {
        Some(file) => open_gguf(repository, name, file, downloads, custom)?,
        None => {
            let fetch = move |files: &[&str]| {
                fetch_one_of(&repository, files, downloads).map_err(|cause| file_error(&name, cause))
            };
            let (container, description) =
                Folder::open(Source { name: path.into(), fetch: Box::new(fetch) }, custom)?;
            Checkpoint::new(container, description)
        }
    };
    Ok(Some(HubModel { checkpoint, folder, gguf_file: file }))
}

/// A file of the GGUF model that is meant, or none for safetensors.
fn gguf_file(repository: &Repository, wanted: &Choice) -> Result<Option<String>> {
    let is_cached = |file| repository.cache().find(file).is_some();
    match wanted {
        Choice::File(file) => Ok(Some(file.clone())),
        Choice::Quantization(name) => {
            let unlisted =
                || format!("no such folder, and the hub does not list its files; {}", repository.advice());
            let models = choice::models(&repository.files()?.ok_or_else(unlisted)?);
            choice::choose(&models, Some(name))
                .or_else(|cause| {
                    repository.require_online(&format!("one GGUF file of {name}")).and(Err(cause))
                })
                .map(Some)
        }
        Choice::Default if is_cached(SINGLE) || is_cached(INDEX) => Ok(None),
        // Only the list can tell, since many repositories of GGUF files have a config too.
        Choice::Default => {
            let files = match repository.files() {
                Err(_) if is_cached(CONFIG) => None,
                files => files?,
            };
            let files = files.filter(|files| !files.iter().any(|file| file == SINGLE || file == INDEX));
            let models = choice::models(&files.unwrap_or_default());
            (!models.is_empty()).then(|| choice::choose(&models, None)).transpose()
        }
    }
}

/// Only the headers are fetched here. They say which of a split model's files each layer needs.
fn open_gguf(
    repository: Repository,
    name: PathBuf,
    file: &str,
    downloads: Downloads,
    custom: Option<&CustomFamily>,
) -> moe_core::Result<Checkpoint> {
    let files = choice::splits(file);
    let header = |file: &String| repository.cache().find(file).map_or_else(|| repository.header(file), Ok);
    let headers =
        files.iter().map(header).collect::<Result<Vec<_>>>().map_err(|cause| file_error(&name, cause))?;
    let (gguf, description) = RemoteGguf::open(&name.clone(), &headers, custom, move |number| {
        let file = &files[number];
        match repository.cache().find(file) {
            None if downloads == Downloads::All => {
                let download = || repository.download(file).map_err(|error| repository.explain(file, error));
                let path = repository.require_online(file).and_then(|()| download());
                path.map(Some).map_err(|cause| file_error(&name, cause))
            }
            cached => Ok(cached),
        }
    })?;
    Ok(Checkpoint::new(gguf, description))
}

/// Any one of a safetensors model's `files`: from the cache if it has one, without asking the hub for a newer version.
fn fetch_one_of(repository: &Repository, files: &[&str], downloads: Downloads) -> Result<Option<PathBuf>> {
    let cache = repository.cache();
    if let Some(path) = files.iter().find_map(|file| cache.find(file)) {
        return Ok(Some(path));
    }
    let is_optional = files == [MODELOPT_CONFIG];
    if is_optional && (cache.is_absent(MODELOPT_CONFIG) || repository.is_offline()) {
        return Ok(None);
    }
    if downloads == Downloads::Settings && files != [CONFIG] && !is_optional {
        return Err("its weights have not been downloaded".into());
    }
    repository.require_online(&files.join(" or "))?;
    for &file in files {
        match repository.download(file) {
            Ok(path) => return Ok(Some(path)),
            Err(error) if file != CONFIG && status_of(&error) == Some(404) => {}
            Err(error) => return Err(repository.explain(file, error)),
        }
    }
    if is_optional {
        cache.mark_absent(MODELOPT_CONFIG);
    }
    Ok(None)
}
