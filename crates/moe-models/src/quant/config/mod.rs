//! What a checkpoint's settings say about quantisation: which [`Scheme`] each module has.
//!
//! A module's own tensors say whether it is quantised at all, since exporters list the others in many loose ways.
//! Those lists serve only to estimate the memory before any tensor is at hand.

mod exporters;

use std::collections::HashMap;

use moe_core::Result;
use regex::bytes::{Regex, RegexBuilder};
use serde_json::Value;

use super::Scheme;
use crate::container::Metadata;
use crate::error::{file_error, unsupported};
use exporters::{EXPORTERS, MODELOPT};

/// The most memory that one of a config's regular expressions may take.
const MAX_PATTERN_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct Quantization {
    /// The `quant_method`.
    pub method: Option<&'static str>,
    /// Schemes for the modules of these names, and for all within them.
    named: HashMap<String, Scheme>,
    /// Schemes for other modules. The first match holds.
    patterns: Vec<(Regex, Scheme)>,
    /// The scheme of all the rest.
    otherwise: Option<Scheme>,
    /// Regular expressions for the modules that were left dense.
    excluded: Vec<String>,
}

impl Quantization {
    /// From the keys of `quantization_config`.
    pub fn from_config(config: &Metadata) -> Result<Self> {
        // modelopt may write no `quant_method`, or keep that of the model that it started from.
        let name = match config.values.contains_key("quant_algo") {
            true => MODELOPT.into(),
            false => config.values.get("quant_method").cloned().unwrap_or_default(),
        };
        let (method, read) = EXPORTERS.iter().find(|(method, _)| name == *method).ok_or_else(|| {
            let known = EXPORTERS.iter().map(|(method, _)| *method).collect::<Vec<_>>().join(", ");
            let cause =
                format!("the weights are quantised with `quant_method` {name}; supported are {known}");
            unsupported(&config.path, cause)
        })?;
        Ok(Self { method: Some(method), ..read(config)? })
    }

    /// For settings that could not be had. Only a quantised tensor then fails.
    pub fn unknown(cause: String) -> Self {
        Self::all(Scheme::Unknown(cause))
    }

    fn all(scheme: Scheme) -> Self {
        Self { otherwise: Some(scheme), ..Self::default() }
    }

    /// Gives `scheme` to the modules whose names start with a match of `pattern`.
    fn add_pattern(&mut self, config: &Metadata, pattern: &str, scheme: Scheme) -> Result<()> {
        let regex = compile(pattern).map_err(|error| {
            let cause = error.to_string();
            let cause = cause.lines().last().unwrap_or_default();
            file_error(&config.path, format!("the pattern {pattern:?} cannot be used ({cause})"))
        })?;
        self.patterns.push((regex, scheme));
        Ok(())
    }

    /// Notes the modules that the list `key` leaves dense. `as_regex` translates an entry.
    fn excluding(mut self, config: &Metadata, key: &str, as_regex: fn(&str) -> String) -> Self {
        let entries = config.values.get(key).and_then(Value::as_array).into_iter().flatten();
        self.excluded.extend(entries.filter_map(Value::as_str).map(as_regex));
        self
    }

    /// The scheme of the weights with this whole name, if they are quantised.
    pub(super) fn scheme(&self, name: &str) -> Option<&Scheme> {
        self.own_scheme(name).or(self.otherwise.as_ref())
    }

    fn own_scheme(&self, name: &str) -> Option<&Scheme> {
        let module = module_of(name);
        let mut enclosing = std::iter::successors(Some(module), |name| Some(name.rsplit_once('.')?.0));
        enclosing.find_map(|name| self.named.get(name)).or_else(|| {
            let matching = self.patterns.iter().find(|(pattern, _)| pattern.is_match(module.as_bytes()));
            matching.map(|(_, scheme)| scheme)
        })
    }

    /// A function that gives the likely scheme of weights that have one of several names, or none if they are dense.
    pub fn predictor<'a>(&'a self) -> impl Fn(&[String]) -> Option<&'a Scheme> {
        let excluded: Vec<_> = self.excluded.iter().filter_map(|pattern| compile(pattern).ok()).collect();
        move |names| {
            let is_excluded =
                |name: &String| excluded.iter().any(|pattern| pattern.is_match(module_of(name).as_bytes()));
            let scheme = names.iter().find_map(|name| self.own_scheme(name)).or(self.otherwise.as_ref());
            scheme.filter(|_| !names.iter().any(is_excluded))
        }
    }
}

fn module_of(name: &str) -> &str {
    name.strip_suffix(".weight").unwrap_or(name)
}

/// It matches at the start of a name, as Python's `re.match` does.
fn compile(pattern: &str) -> Result<Regex, regex::Error> {
    RegexBuilder::new(&format!("^(?:{pattern})")).unicode(false).size_limit(MAX_PATTERN_BYTES).build()
}
