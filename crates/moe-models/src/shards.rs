//! Finding a tensor among a checkpoint's files, and opening only those that are needed.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Component, Path, PathBuf};

use moe_core::Result;
use serde_json::{Map, Value};

use crate::source::Source;
use crate::stored::{Stored, Tensors, missing};
use crate::{TensorFile, file_error, json};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub(crate) enum Shards<'a> {
    Single(TensorFile),
    Indexed {
        source: &'a Source,
        index: PathBuf,
        file_of_tensor: Map<String, Value>,
        open: HashMap<String, TensorFile>,
    },
}

impl<'a> Shards<'a> {
    pub fn open(source: &'a Source) -> Result<Self> {
        let path = source.require(&[SINGLE, INDEX])?;
        if !path.ends_with(INDEX) {
            return Ok(Self::Single(TensorFile::open(path)?));
        }
        let Some(Value::Object(file_of_tensor)) = json::read_object(&path)?.remove("weight_map") else {
            return Err(file_error(&path, "`weight_map` is missing"));
        };
        Ok(Self::Indexed { source, index: path, file_of_tensor, open: HashMap::new() })
    }
}

impl Tensors for Shards<'_> {
    fn names(&self) -> Vec<String> {
        match self {
            Self::Single(file) => file.names(),
            Self::Indexed { file_of_tensor, .. } => file_of_tensor.keys().cloned().collect(),
        }
    }

    fn contains(&self, name: &str) -> bool {
        match self {
            Self::Single(file) => file.contains(name),
            Self::Indexed { file_of_tensor, .. } => file_of_tensor.contains_key(name),
        }
    }

    fn get(&mut self, name: &str) -> Result<Stored> {
        let (source, index, file_of_tensor, open) = match self {
            Self::Single(file) => return file.stored(name),
            Self::Indexed { source, index, file_of_tensor, open } => (source, index, file_of_tensor, open),
        };
        let entry = file_of_tensor.get(name).ok_or_else(|| missing(index, name))?;
        // An index may come from anyone, and must not reach outside its folder.
        let stays_inside =
            |file: &&str| Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
        let file = entry.as_str().filter(stays_inside);
        let file = file.ok_or_else(|| {
            file_error(index, format!("`{name}` is in {entry}, which is not a file of this folder"))
        })?;
        match open.entry(file.into()) {
            Entry::Occupied(entry) => entry.get().stored(name),
            Entry::Vacant(entry) => entry.insert(TensorFile::open(source.require(&[file])?)?).stored(name),
        }
    }
}
