//! The index of a sharded checkpoint, which says which file holds each tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use moe_core::Result;
use serde::Deserialize;

use crate::container::entries_under;
use crate::container::json::{self, Entries};
use crate::error::{file_error, repeated_tensor};

pub(super) struct Index {
    pub path: PathBuf,
    /// Files are as the index spells them.
    file_of_tensor: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct IndexFile {
    weight_map: Option<Entries<String>>,
}

impl Index {
    pub fn read(path: &Path) -> Result<Self> {
        let IndexFile { weight_map } = json::read_object(path)?;
        let Entries(mut entries) = weight_map.ok_or_else(|| file_error(path, "`weight_map` is missing"))?;
        entries.sort();
        if let Some(pair) = entries.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(repeated_tensor(path, &pair[0].0));
        }
        Ok(Self { path: path.into(), file_of_tensor: entries.into_iter().collect() })
    }

    pub fn contains(&self, name: &str) -> bool {
        self.file_of_tensor.contains_key(name)
    }

    /// Every shard that lies within the folder.
    pub fn shards(&self) -> impl Iterator<Item = String> {
        let spellings: BTreeSet<_> = self.file_of_tensor.values().collect();
        spellings.into_iter().filter_map(|file| within_folder(file))
    }

    /// The shards that hold the `wanted` tensors whose names start with `prefix`, each with those names.
    pub fn shards_under<'a>(
        &'a self,
        prefix: &'a str,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<BTreeMap<String, Vec<&'a str>>> {
        let mut shards = BTreeMap::<_, Vec<_>>::new();
        for (name, file) in entries_under(&self.file_of_tensor, prefix).filter(|(name, _)| wanted(name)) {
            let shard = within_folder(file).ok_or_else(|| {
                file_error(&self.path, format!("`{name}` is in {file:?}, which is not a file of this folder"))
            })?;
            shards.entry(shard).or_default().push(name.as_str());
        }
        Ok(shards)
    }
}

/// `file` without any `./`, or none if it leaves the folder: an index may come from anyone.
fn within_folder(file: &str) -> Option<String> {
    let parts = Path::new(file).components().filter(|part| *part != Component::CurDir);
    let name = |part| if let Component::Normal(name) = part { name.to_str() } else { None };
    Some(parts.map(name).collect::<Option<Vec<_>>>()?.join("/")).filter(|file| !file.is_empty())
}
