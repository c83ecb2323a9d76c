//! The environment variables of huggingface_hub, read as it reads them.

use std::path::PathBuf;
use std::{env, fs};

use super::Result;

pub const OFFICIAL_ENDPOINT: &str = "https://huggingface.co";

pub struct Settings {
    /// Without a slash at its end.
    pub endpoint: String,
    /// The folder that holds each model's folder.
    pub cache: PathBuf,
    pub token: Option<String>,
    /// Whether the user has asked that no token is sent.
    pub withholds_token: bool,
    /// The variable that forbids downloads, if one does.
    pub offline_by: Option<&'static str>,
    pub shows_progress: bool,
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        let user_cache = path("XDG_CACHE_HOME")?.or_else(|| Some(dirs::home_dir()?.join(".cache")));
        let home = path("HF_HOME")?.or_else(|| Some(user_cache?.join("huggingface")));
        let in_home = |name| home.as_ref().map(|home| home.join(name));
        let cache = path("HF_HUB_CACHE")?.or(path("HUGGINGFACE_HUB_CACHE")?).or(in_home("hub"));

        let withholds_token = is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN");
        let token_file = path("HF_TOKEN_PATH")?.or(in_home("token"));
        let clean = |token: String| Some(token.trim().to_string()).filter(|token| !token.is_empty());
        let token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).and_then(clean);
        let token = token.or_else(|| clean(fs::read_to_string(token_file?).ok()?));

        // The first that is set decides, so HF_HUB_OFFLINE=0 overrides the older name.
        let offline =
            ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| text(name).is_some());
        Ok(Self {
            endpoint: text("HF_ENDPOINT")
                .as_deref()
                .unwrap_or(OFFICIAL_ENDPOINT)
                .trim_end_matches('/')
                .into(),
            cache: cache.ok_or("there is no home folder for the cache; set HF_HOME")?,
            token: token.filter(|_| !withholds_token),
            withholds_token,
            offline_by: offline.filter(|name| is_on(name)),
            shows_progress: !is_on("HF_HUB_DISABLE_PROGRESS_BARS"),
        })
    }
}

fn text(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

/// With `~` and `$NAME` expanded, which a Dockerfile or a `.env` file leaves as they are.
fn path(name: &str) -> Result<Option<PathBuf>> {
    let Some(value) = env::var_os(name).filter(|value| !value.is_empty()) else { return Ok(None) };
    let Some(value) = value.to_str() else { return Ok(Some(value.into())) };
    let home = || dirs::home_dir()?.into_os_string().into_string().ok();
    let expanded = shellexpand::full_with_context_no_errors(value, home, |name| env::var(name).ok());
    if expanded.starts_with('~') {
        return Err(format!("{name} is {value}, whose `~` cannot be expanded; give the whole path").into());
    }
    Ok(Some(expanded.as_ref().into()))
}
