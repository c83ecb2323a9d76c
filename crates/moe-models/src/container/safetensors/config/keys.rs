//! The keys of a `config.json`, under the names that a family gives them.

use std::cell::RefCell;
use std::collections::HashSet;

use moe_core::{Error, Result};
use serde_json::Value;

use crate::container::metadata::{FromValue, Metadata};
use crate::error::{file_error, invalid_argument};
use crate::families::{CustomFamily, Setting};

pub(super) const LAYERS: &str = "num_hidden_layers";
pub(super) const HIDDEN: &str = "hidden_size";
pub(super) const EXPERTS: &str = "num_local_experts";
pub(super) const TOP_K: &str = "num_experts_per_tok";

/// Names that mean the same in every family. The earliest that a config has wins.
const SYNONYMS: &[&[&str]] = &[
    &[LAYERS, "num_layers"],
    &[HIDDEN, "d_model"],
    &[EXPERTS, "num_experts", "n_routed_experts"],
    &[TOP_K, "experts_per_token"],
];

/// Its methods are those of [`Metadata`], but take a key's usual name. Errors give the name in the file.
pub(super) struct Keys<'a> {
    pub metadata: &'a Metadata,
    family: &'a CustomFamily,
    /// The caller's spellings that have been used.
    used: RefCell<HashSet<&'a str>>,
}

impl<'a> Keys<'a> {
    pub fn new(metadata: &'a Metadata, family: &'a CustomFamily) -> Result<Self> {
        if let Some((_, own)) = family.spellings.iter().find(|(_, own)| metadata.value(own).is_none()) {
            return Err(file_error(&metadata.path, format!("`{own}` is missing")));
        }
        Ok(Self { metadata, family, used: RefCell::default() })
    }

    /// The name that the key has in this config, or should have.
    pub fn name(&self, usual: &'static str) -> &'a str {
        let own = self.family.known.spellings.iter().filter(|pair| pair.0 == usual).map(|pair| pair.1);
        let synonyms = SYNONYMS.iter().filter(|names| names[0] == usual).flat_map(|names| &names[1..]);
        let names: Vec<_> = own.chain([usual]).chain(synonyms.copied()).collect();
        let Some((known, own)) =
            self.family.spellings.iter().find(|(known, _)| names.contains(&known.as_str()))
        else {
            return self.metadata.spelling(&names);
        };
        self.used.borrow_mut().insert(known);
        own
    }

    pub fn get<T: FromValue<'a>>(&self, key: &'static str) -> Result<Option<T>> {
        self.metadata.get(self.name(key))
    }

    pub fn get_nullable<T: FromValue<'a>>(&self, key: &'static str) -> Result<Option<T>> {
        self.metadata.get_nullable(self.name(key))
    }

    pub fn size(&self, key: &'static str) -> Result<usize> {
        self.metadata.size(self.name(key))
    }

    pub fn value(&self, key: &'static str) -> Option<&'a Value> {
        self.metadata.value(self.name(key))
    }

    pub fn wrong(&self, key: &'static str, expected: &str) -> Error {
        self.metadata.wrong(self.name(key), expected)
    }

    pub fn setting<T: FromValue<'a>>(&self, setting: Setting<T>) -> Result<T> {
        match setting {
            Setting::Fixed(value) => Ok(value),
            Setting::Key(key, default) => Ok(self.get(key)?.unwrap_or(default)),
            Setting::NullableKey(key, default) => Ok(self.get_nullable(key)?.unwrap_or(default)),
            Setting::KeyBySize(key, default, (hidden, own)) => {
                Ok(self.get(key)?.unwrap_or(if self.size(HIDDEN)? == hidden { own } else { default }))
            }
        }
    }

    /// Refuses a value that would change the result in a way that we do not apply.
    pub fn check_neutral_values(&self) -> Result<()> {
        for &(key, neutral) in self.family.known.neutral_values {
            // Python writes 1.0 or 1 as it pleases.
            let text =
                |value: &Value| value.as_f64().map_or_else(|| value.to_string(), |number| number.to_string());
            if self.value(key).is_some_and(|value| !neutral.contains(&text(value).as_str())) {
                return Err(self.metadata.unsupported_value(self.name(key), neutral));
            }
        }
        Ok(())
    }

    /// Call it last. A misspelt key of the caller's would leave a default in force, with no sign of it.
    pub fn check_spellings_were_used(&self) -> Result<()> {
        let Some((unused, _)) =
            self.family.spellings.iter().find(|(usual, _)| !self.used.borrow().contains(&**usual))
        else {
            return Ok(());
        };
        let known = self.family.known.model_type;
        Err(invalid_argument(format!(
            "`family` respells `{unused}`, which {known} does not read in this config"
        )))
    }
}
