//! The keys of a `config.json` or of a GGUF header, read with their types.
//!
//! Only an absent key takes a default. `null`, NaN and the infinities mean what they mean to transformers, or are errors.

use std::path::PathBuf;

use moe_core::{Error, Gate, Result};
use serde_json::{Map, Value, json};

use crate::error::{file_error, unsupported};

/// JSON has no number that is not finite, so transformers writes `{"__float__": "Infinity"}`. We hold them so too.
pub(super) const FLOAT_TAG: &str = "__float__";
/// The deepest real model has about a hundred.
const MAX_LAYERS: usize = 1 << 16;

#[derive(Clone)]
pub(crate) struct Metadata {
    pub path: PathBuf,
    pub values: Map<String, Value>,
}

/// A type that a key may be read as.
pub(crate) trait FromValue<'a>: Sized {
    /// For the error where `from_value` gives none.
    const EXPECTED: &'static str;

    fn from_value(value: &'a Value) -> Option<Self>;
}

/// A whole number above zero.
struct Size(usize);

/// A bound above zero. Infinity means that there is none.
pub(super) struct Limit(pub f32);

impl Metadata {
    /// Unless there is a key of that whole name, dots in `key` lead into objects and lists.
    pub fn value(&self, key: &str) -> Option<&Value> {
        self.values.get(key).or_else(|| {
            let (outermost, inner) = key.split_once('.')?;
            inner.split('.').try_fold(self.values.get(outermost)?, |value, step| {
                value.get(step).or_else(|| value.get(step.parse::<usize>().ok()?))
            })
        })
    }

    /// None if the key is absent.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let convert = |value| T::from_value(value).ok_or_else(|| self.wrong(key, T::EXPECTED));
        self.value(key).map(convert).transpose()
    }

    /// For a key that transformers lets be `None`: none if it is absent or `null`.
    pub fn get_nullable<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        if self.is_null(key) { Ok(None) } else { self.get(key) }
    }

    /// The keys of the object `key`: none if it is absent or `null`.
    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        let values = self.get_nullable::<&Map<_, _>>(key)?;
        Ok(values.map(|values| Self { path: self.path.clone(), values: values.clone() }))
    }

    pub fn is_null(&self, key: &str) -> bool {
        self.value(key).is_some_and(Value::is_null)
    }

    /// A whole number that must be there, and above zero.
    pub fn size(&self, key: &str) -> Result<usize> {
        let cause = if self.is_null(key) { ": it is null" } else { "" };
        let size = self.get_nullable(key)?.map(|Size(size)| size);
        size.ok_or_else(|| file_error(&self.path, format!("`{key}` is missing{cause}")))
    }

    /// The first of a key's `spellings` that has a value, or else the one to report as missing.
    pub fn spelling<'a>(&self, spellings: &[&'a str]) -> &'a str {
        let present = spellings.iter().filter(|key| self.value(key).is_some());
        present.min_by_key(|key| self.is_null(key)).unwrap_or(&spellings[0])
    }

    /// The number of layers. Each gets an entry in a list, so there is a limit.
    pub fn layer_count(&self, key: &str) -> Result<usize> {
        self.within_layer_limit(self.size(key)?)
    }

    pub fn within_layer_limit(&self, layers: usize) -> Result<usize> {
        match layers {
            layers @ ..=MAX_LAYERS => Ok(layers),
            layers => Err(file_error(
                &self.path,
                format!("there are {layers} layers, above the limit of {MAX_LAYERS}"),
            )),
        }
    }

    pub fn top_k(&self, key: &str, experts: usize) -> Result<usize> {
        match self.size(key)? {
            top_k if top_k <= experts => Ok(top_k),
            top_k => {
                Err(file_error(&self.path, format!("`{key}` is {top_k}, but there are {experts} experts")))
            }
        }
    }

    /// A clamp's limit for each of so many `layers`, from one number or a list. Zero, and no key, give infinity.
    pub fn limits(&self, key: &str, layers: usize) -> Result<Vec<f32>> {
        let limit = |value: &Value| match value.is_null() || value.as_f64() == Some(0.0) {
            true => Some(f32::INFINITY),
            false => Limit::from_value(value).map(|Limit(limit)| limit),
        };
        let limits = match self.value(key).unwrap_or(&Value::Null) {
            // It may go on to the layers that only predict further tokens.
            Value::Array(list) => list.get(..layers).and_then(|list| list.iter().map(limit).collect()),
            one => limit(one).map(|limit| vec![limit; layers]),
        };
        limits
            .ok_or_else(|| self.wrong(key, &format!("a limit of 0 or more for each of the {layers} layers")))
    }

    /// Checks the groups of `gate`, which came from the keys `count` and `keep`.
    pub fn check_groups(&self, gate: Gate, experts: usize, [count, keep]: [&str; 2]) -> Result<Gate> {
        let misfit = |error| file_error(&self.path, format!("`{count}` and `{keep}` do not fit ({error})"));
        gate.rule(experts).map(|_| gate).map_err(misfit)
    }

    pub fn wrong(&self, key: &str, expected: &str) -> Error {
        file_error(&self.path, format!("`{key}` is {}, expected {expected}", self.shown(key)))
    }

    /// For a value that has a meaning, but is not one of those that we can apply.
    pub fn unsupported_value(&self, key: &str, supported: &[&str]) -> Error {
        unsupported(
            &self.path,
            format!("`{key}` is {}; supported are {}", self.shown(key), supported.join(", ")),
        )
    }

    fn shown(&self, key: &str) -> String {
        let value = self.value(key).unwrap_or(&Value::Null);
        value[FLOAT_TAG].as_str().map_or_else(|| value.to_string(), String::from)
    }

    /// For a setting that changes the result, and that we do not apply.
    pub fn unapplied(&self, key: &str) -> Error {
        unsupported(&self.path, format!("`{key}` is set, which changes the result and is not supported"))
    }
}

/// `Value::from` would turn a number that is not finite into `null`.
pub(super) fn float_value(number: f64) -> Value {
    match number {
        f64::INFINITY => json!({ FLOAT_TAG: "Infinity" }),
        f64::NEG_INFINITY => json!({ FLOAT_TAG: "-Infinity" }),
        _ if number.is_nan() => json!({ FLOAT_TAG: "NaN" }),
        _ => number.into(),
    }
}

impl FromValue<'_> for bool {
    const EXPECTED: &'static str = "true or false";

    /// A model tests a flag with Python's `if`, so `null` is false whatever the default, and 0 and 1 are flags too.
    fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::Null => Some(false),
            Value::Number(_) => {
                usize::from_value(value).filter(|&number| number <= 1).map(|number| number == 1)
            }
            _ => value.as_bool(),
        }
    }
}

impl FromValue<'_> for usize {
    const EXPECTED: &'static str = "a whole number up to 10^9";

    fn from_value(value: &Value) -> Option<Self> {
        let is_whole = |number: &f64| number.fract() == 0.0 && (0.0..=1e9).contains(number);
        value.as_f64().filter(is_whole).map(|number| number as usize)
    }
}

impl FromValue<'_> for Size {
    const EXPECTED: &'static str = "a whole number from 1 to 10^9";

    /// Some families list a size once for each layer. We take that where all agree.
    fn from_value(value: &Value) -> Option<Self> {
        let value = match value.as_array().map(Vec::as_slice) {
            Some([first, rest @ ..]) if rest.iter().all(|other| other == first) => first,
            _ => value,
        };
        usize::from_value(value).filter(|&size| size > 0).map(Self)
    }
}

impl FromValue<'_> for Vec<usize> {
    const EXPECTED: &'static str = "a list of whole numbers";

    fn from_value(value: &Value) -> Option<Self> {
        value.as_array()?.iter().map(usize::from_value).collect()
    }
}

impl<'a> FromValue<'a> for Vec<&'a str> {
    const EXPECTED: &'static str = "a list of strings";

    fn from_value(value: &'a Value) -> Option<Self> {
        value.as_array()?.iter().map(Value::as_str).collect()
    }
}

impl FromValue<'_> for f32 {
    const EXPECTED: &'static str = "a finite number above 0";

    fn from_value(value: &Value) -> Option<Self> {
        Limit::from_value(value).map(|Limit(number)| number).filter(|number| number.is_finite())
    }
}

impl FromValue<'_> for Limit {
    const EXPECTED: &'static str = "a number above 0";

    fn from_value(value: &Value) -> Option<Self> {
        let number = if value[FLOAT_TAG] == "Infinity" { f32::INFINITY } else { value.as_f64()? as f32 };
        (number > 0.0).then_some(Self(number))
    }
}

impl<'a> FromValue<'a> for &'a str {
    const EXPECTED: &'static str = "a string";

    fn from_value(value: &'a Value) -> Option<Self> {
        value.as_str()
    }
}

impl<'a> FromValue<'a> for &'a Map<String, Value> {
    const EXPECTED: &'static str = "an object";

    fn from_value(value: &'a Value) -> Option<Self> {
        value.as_object().filter(|object| !object.contains_key(FLOAT_TAG))
    }
}
