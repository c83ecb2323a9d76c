//! Checkpoints from the Hugging Face hub, through its standard cache and settings.
//!
//! The hf-hub crate is not used. Version 1.0 moves a download into the cache without checking its hash or its size,
//! and brings an async runtime. Its 0.x client asks for a file's version in a way that mirrors do not answer.

mod cache;
mod client;
mod download;
mod settings;
mod version;

use std::path::{Path, PathBuf};

use moekit::models::Checkpoint;
use moekit::{Error, ErrorKind};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::Result;
use cache::Cache;
use client::Client;
use settings::Settings;
use version::Version;

const CONFIG: &str = "config.json";
/// The settings that a few quantised checkpoints have beside their config.
const OPTIONAL_CONFIG: &str = "hf_quant_config.json";
/// The characters of a file's name that a URL must escape.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// What may be fetched if the cache lacks it.
#[derive(Clone, Copy, PartialEq)]
pub enum Downloads {
    All,
    Config,
}

/// One model on the hub.
pub struct Repository {
    id: String,
    downloads: Downloads,
    settings: Settings,
    cache: Cache,
}

/// Whether `text` has the form `owner/name`.
pub fn is_id(text: &str) -> bool {
    text.split_once('/').is_some_and(|(owner, name)| is_plain_name(owner) && is_plain_name(name))
}

/// Whether `text` is safe as one part of a path or a URL.
fn is_plain_name(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
}

impl Repository {
    pub fn new(id: &str, downloads: Downloads) -> Result<Self> {
        let settings = Settings::from_environment()?;
        Ok(Self { id: id.into(), downloads, cache: Cache::new(&settings.cache, id), settings })
    }

    /// The model's folder in the cache.
    pub fn folder(&self) -> &Path {
        self.cache.folder()
    }

    pub fn into_checkpoint(self) -> moekit::Result<Checkpoint> {
        Checkpoint::with_fetcher(self.id.clone(), move |files| {
            self.fetch(files)
                .map_err(|cause| Error::new(ErrorKind::File, "load", format!("{}: {cause}", self.id)))
        })
    }

    /// Any one of `files`: from the cache if it has one, without asking the hub for a newer version.
    fn fetch(&self, files: &[&str]) -> Result<Option<PathBuf>> {
        if let Some(path) = files.iter().find_map(|file| self.cache.find(file)) {
            return Ok(Some(path));
        }
        let is_optional = files == [OPTIONAL_CONFIG];
        if is_optional && (self.cache.is_absent(OPTIONAL_CONFIG) || self.settings.offline_by.is_some()) {
            return Ok(None);
        }
        if self.downloads == Downloads::Config && files != [CONFIG] && !is_optional {
            return Err("its weights have not been downloaded".into());
        }
        if let Some(variable) = self.settings.offline_by {
            let files = files.join(" or ");
            return Err(format!("no such folder, {files} is not in the cache, and {variable} is set").into());
        }
        for &file in files {
            let error = match self.download(file) {
                Ok(path) => return Ok(Some(path)),
                Err(error) => error,
            };
            let message = match error.downcast_ref() {
                Some(ureq::Error::StatusCode(404)) if file != CONFIG => continue,
                Some(ureq::Error::StatusCode(status @ (401 | 403 | 404))) => {
                    format!("no such folder, and the hub answers {status} for {file}; {}", self.advice())
                }
                _ => format!("downloading {file} from {} failed: {error}", self.settings.endpoint),
            };
            return Err(message.into());
        }
        if is_optional {
            self.cache.mark_absent(OPTIONAL_CONFIG);
        }
        Ok(None)
    }

    fn advice(&self) -> &'static str {
        match self.settings.withholds_token {
            true => "check the name, or unset HF_HUB_DISABLE_IMPLICIT_TOKEN if the model is gated",
            false => "check the name, or set HF_TOKEN if the model is gated",
        }
    }

    fn download(&self, file: &str) -> Result<PathBuf> {
        // Later files come from the commit of the first, so that they fit together.
        let pinned = self.cache.commit();
        let (revision, name) = (pinned.as_deref().unwrap_or("main"), utf8_percent_encode(file, ESCAPED));
        let url = format!("{}/{}/resolve/{revision}/{name}", self.settings.endpoint, self.id);
        let client = Client::new(&self.settings);
        let version = Version::ask(&client, &url)?;
        if pinned.as_ref().is_some_and(|commit| *commit != version.commit) {
            return Err(format!("the answer is for commit {}, expected {revision}", version.commit).into());
        }
        let _lock = self.cache.lock(&version.etag)?;
        download::ensure_blob(&client, &url, &version, &self.cache.blob(&version.etag)?, file)?;
        Ok(self.cache.add(file, &version)?)
    }
}
