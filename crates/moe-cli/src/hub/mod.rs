//! Checkpoints from the Hugging Face hub, through its standard cache and settings.

mod download;

use std::env;
use std::path::{Path, PathBuf};

use moekit::models::Checkpoint;
use moekit::{Error, ErrorKind};

use crate::Result;
use download::Repository;

/// What may be fetched if the cache lacks it.
#[derive(Clone, Copy, PartialEq)]
pub enum Downloads {
    All,
    Config,
}

/// `model` is a path if it exists or cannot be an id.
pub fn id_of(model: &Path) -> Option<&str> {
    model.to_str().filter(|id| !model.exists() && is_hub_id(id) && !id.ends_with(".gguf"))
}

pub fn open_checkpoint(model: &Path, downloads: Downloads) -> moekit::Result<Checkpoint> {
    let Some(id) = id_of(model).map(String::from) else { return Checkpoint::open(model) };
    Checkpoint::with_fetcher(model, move |files| {
        fetch(&id, files, downloads)
            .map_err(|cause| Error::new(ErrorKind::File, "load", format!("{id}: {cause}")))
    })
}

/// `owner/name`.
fn is_hub_id(text: &str) -> bool {
    text.split_once('/').is_some_and(|(owner, name)| is_plain_name(owner) && is_plain_name(name))
}

/// Whether `text` is safe as one part of a path or a URL.
fn is_plain_name(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
}

/// Any one of `files`: from the cache if it has one, without asking the hub for a newer version.
fn fetch(id: &str, files: &[&str], downloads: Downloads) -> Result<Option<PathBuf>> {
    let user_cache =
        || setting("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(dirs::home_dir()?.join(".cache")));
    let home = setting("HF_HOME").map(PathBuf::from).or_else(|| Some(user_cache()?.join("huggingface")));
    let home = home.ok_or("there is no home folder for the cache; set HF_HOME")?;
    let chosen = setting("HF_HUB_CACHE").or_else(|| setting("HUGGINGFACE_HUB_CACHE"));
    let cache =
        chosen.map_or(home.join("hub"), PathBuf::from).join(format!("models--{}", id.replace('/', "--")));
    if let Some(path) = files.iter().find_map(|file| download::cached(&cache, file)) {
        return Ok(Some(path));
    }
    if downloads == Downloads::Config && files != ["config.json"] {
        return Err("its weights have not been downloaded".into());
    }
    if is_on("HF_HUB_OFFLINE") {
        let files = files.join(" or ");
        return Err(format!("no such folder, {files} is not in the cache, and HF_HUB_OFFLINE is set").into());
    }

    let token_file = setting("HF_TOKEN_PATH").map_or(home.join("token"), PathBuf::from);
    let token = setting("HF_TOKEN").or_else(|| std::fs::read_to_string(token_file).ok());
    let endpoint = setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let repository = Repository {
        url: format!("{}/{id}/resolve", endpoint.trim_end_matches('/')),
        token: token.map(|token| token.trim().into()).filter(|token: &String| !token.is_empty()),
        cache,
        shows_progress: !is_on("HF_HUB_DISABLE_PROGRESS_BARS"),
    };
    for file in files {
        let error = match repository.download(file) {
            Ok(path) => return Ok(Some(path)),
            Err(error) => error,
        };
        match error.downcast_ref() {
            Some(ureq::Error::StatusCode(404)) if *file != "config.json" => {}
            Some(ureq::Error::StatusCode(status @ (401 | 403 | 404))) => {
                let advice = "check the name, or set HF_TOKEN if the model is gated";
                return Err(
                    format!("no such folder, and the hub answers {status} for {file}; {advice}").into()
                );
            }
            _ => return Err(format!("downloading {file} from {endpoint} failed: {error}").into()),
        }
    }
    Ok(None)
}

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    setting(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}
