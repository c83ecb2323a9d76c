//! Where the files of a checkpoint's folder come from.

use std::path::PathBuf;

use moe_core::Result;

use crate::error::file_error;

type Fetch = dyn Fn(&[&str]) -> Result<Option<PathBuf>> + Send + Sync;

pub(crate) struct Source {
    /// The folder, or else what errors call the checkpoint.
    pub name: PathBuf,
    pub fetch: Box<Fetch>,
}

impl Source {
    /// The path of any one of `files`.
    pub fn require(&self, files: &[&str]) -> Result<PathBuf> {
        (self.fetch)(files)?.ok_or_else(|| {
            let has = |extension: &str| {
                let mut entries = self.name.read_dir().into_iter().flatten().flatten();
                entries.any(|entry| entry.path().extension().is_some_and(|own| own == extension))
            };
            let advice = match files {
                [_, _] if has("bin") => "; .bin weights cannot be read, so convert them to safetensors",
                ["config.json"] | [_, _] if has("gguf") => "; to load a GGUF file, name the file itself",
                _ => "",
            };
            file_error(&self.name, format!("there is no {}{advice}", files.join(" or ")))
        })
    }
}
