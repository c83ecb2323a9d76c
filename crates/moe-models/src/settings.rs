//! The keys of a config, read with their types. A key may have several spellings, and `null` counts as absent.

use std::path::PathBuf;

use moe_core::{Error, Result};
use serde_json::{Map, Value};

use crate::file_error;

pub(crate) struct Settings {
    pub path: PathBuf,
    pub values: Map<String, Value>,
}

impl Settings {
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    pub fn wrong(&self, key: &str, expected: &str) -> Error {
        file_error(
            &self.path,
            format!("`{key}` is {}, expected {expected}", self.get(key).unwrap_or(&Value::Null)),
        )
    }

    fn typed<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        self.get(key).map(|value| convert(value).ok_or_else(|| self.wrong(key, expected))).transpose()
    }

    /// A number that must be there, and above zero.
    pub fn size(&self, keys: &[&str]) -> Result<usize> {
        let key = keys.iter().find(|key| self.get(key).is_some()).unwrap_or(&keys[0]);
        self.typed(key, "a whole number from 1 to 10^9", |value| whole(value).filter(|&size| size > 0))?
            .ok_or_else(|| file_error(&self.path, format!("`{key}` is missing")))
    }

    pub fn count(&self, key: &str) -> Result<Option<usize>> {
        self.typed(key, "a whole number up to 10^9", whole)
    }

    pub fn counts(&self, key: &str) -> Result<Option<Vec<usize>>> {
        self.typed(key, "a list of whole numbers", |value| value.as_array()?.iter().map(whole).collect())
    }

    pub fn positive(&self, key: &str, default: f32) -> Result<f32> {
        let convert =
            |value: &Value| Some(value.as_f64()? as f32).filter(|number| number.is_finite() && *number > 0.0);
        Ok(self.typed(key, "a number above 0", convert)?.unwrap_or(default))
    }

    pub fn flag(&self, key: &str, default: bool) -> Result<bool> {
        Ok(self.typed(key, "true or false", Value::as_bool)?.unwrap_or(default))
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.typed(key, "a string", Value::as_str)
    }
}

fn whole(value: &Value) -> Option<usize> {
    value
        .as_f64()
        .filter(|number| number.fract() == 0.0 && (0.0..=1e9).contains(number))
        .map(|number| number as usize)
}
