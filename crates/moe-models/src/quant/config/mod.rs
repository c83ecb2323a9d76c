//! What a checkpoint's settings say about quantisation: which [`Scheme`] each module has.
//!
//! A module's own tensors say whether it is quantised at all, since exporters list the others in many loose ways.
//! Those lists serve only to estimate the memory before any tensor is at hand.

mod exporters;
mod modules;

use std::collections::{BTreeSet, HashMap};
use std::iter::successors;

use moe_core::{Error, Result};
use regex::bytes::Regex;
use serde_json::Value;

use super::Scheme;
use crate::container::Metadata;
use crate::error::{file_error, unsupported};
use exporters::{EXPERT_DTYPE, EXPORTERS, MODELOPT};
use modules::{Exclusion, compile, dotted, has_pieces, module_of, without_root};

#[derive(Default)]
pub(crate) struct Quantization {
    /// The `quant_method`.
    pub method: Option<&'static str>,
    /// Schemes for the modules of these names, and for all within them. See [`without_root`].
    named: HashMap<String, Scheme>,
    /// Schemes for other modules. The first match holds.
    patterns: Vec<(Regex, Scheme)>,
    /// The scheme of all the rest.
    otherwise: Option<Scheme>,
    /// The modules that were left dense.
    excluded: Vec<Exclusion>,
}

/// The result of looking for `hf_quant_config.json`.
pub(crate) enum ModeloptFile {
    Found(Metadata),
    Absent,
    OutOfReach(Error),
}

pub(crate) struct Predictor<'a> {
    quantization: &'a Quantization,
    /// The exclusions of each kind.
    pieces: Vec<&'a [String]>,
    regexes: Vec<Regex>,
}

impl Quantization {
    /// From a model's `config`, or else from the keys of modelopt's own file, which `read_modelopt` gives if it exists.
    pub fn find(config: &Metadata, read_modelopt: impl FnOnce() -> Result<ModeloptFile>) -> Result<Self> {
        // compressed-tensors had the second name at first.
        let settings = config.object(config.spelling(&["quantization_config", "compression_config"]))?;
        let settings = settings.filter(|settings| !settings.values.is_empty()).map(unnested).transpose()?;
        // A config may say only that modelopt made the checkpoint.
        let is_whole = |settings: &Metadata| has_algorithm(settings) || method_of(settings) != MODELOPT;
        let mut settings = match settings {
            Some(settings) if is_whole(&settings) => settings,
            partial => match read_modelopt()? {
                ModeloptFile::Found(file) => unnested(file)?,
                ModeloptFile::Absent => match partial {
                    Some(settings) => settings,
                    None => return Ok(Self::default()),
                },
                // Most checkpoints have no such file, and must load from a cache while their hub is out of reach.
                ModeloptFile::OutOfReach(error) => {
                    return Ok(Self::all(Scheme::Unknown(format!(
                        "its settings could not be fetched ({error})"
                    ))));
                }
            },
        };
        // DeepSeek-V4 has this among the model's keys, and its successor among those of the quantisation.
        if let Some(dtype) = config.values.get(EXPERT_DTYPE) {
            settings.values.entry(EXPERT_DTYPE).or_insert_with(|| dtype.clone());
        }
        Self::from_settings(&settings)
    }

    fn from_settings(settings: &Metadata) -> Result<Self> {
        let name = method_of(settings);
        let (method, read) = EXPORTERS.iter().find(|(method, _)| name == *method).ok_or_else(|| {
            let known = EXPORTERS.iter().map(|(method, _)| *method).collect::<Vec<_>>().join(", ");
            let cause =
                format!("the weights are quantised with `quant_method` {name}; supported are {known}");
            unsupported(&settings.path, cause)
        })?;
        Ok(Self { method: Some(method), ..read(settings)? })
    }

    fn all(scheme: Scheme) -> Self {
        Self { otherwise: Some(scheme), ..Self::default() }
    }

    /// Gives `scheme` to a module and to all within it.
    fn add_module(&mut self, name: &str, scheme: Scheme) {
        self.named.insert(without_root(name).into(), scheme);
    }

    /// Gives `scheme` to the modules whose names start with a match of `pattern`.
    fn add_pattern(&mut self, config: &Metadata, pattern: &str, scheme: Scheme) -> Result<()> {
        let regex = compile(pattern).map_err(|cause| file_error(&config.path, cause))?;
        self.patterns.push((regex, scheme));
        Ok(())
    }

    /// Notes the modules that the list `key` leaves dense. `read` translates an entry.
    fn excluding(mut self, config: &Metadata, key: &str, read: fn(&str) -> Exclusion) -> Self {
        let entries = config.values.get(key).and_then(Value::as_array).into_iter().flatten();
        self.excluded.extend(entries.filter_map(Value::as_str).map(read));
        self
    }

    /// The scheme of the weights with this whole name, if they are quantised.
    pub(super) fn scheme(&self, name: &str) -> Option<&Scheme> {
        self.scheme_of_any(&[name])
    }

    /// The most specific scheme that any of `names` has.
    fn scheme_of_any(&self, names: &[impl AsRef<str>]) -> Option<&Scheme> {
        let modules = || names.iter().map(|name| module_of(name.as_ref()));
        let enclosing =
            |module| successors(Some(without_root(module)), |name| Some(name.rsplit_once('.')?.0));
        let matches =
            |(pattern, _): &&(Regex, _)| modules().any(|module| pattern.is_match(module.as_bytes()));
        let named = modules().flat_map(enclosing).find_map(|name| self.named.get(name));
        named.or_else(|| Some(&self.patterns.iter().find(matches)?.1)).or(self.otherwise.as_ref())
    }

    /// What says, before any tensor is at hand, how weights are stored. It fails if a list cannot be understood.
    pub fn predictor(&self) -> Result<Predictor<'_>, String> {
        let (mut pieces, mut regexes) = (Vec::new(), Vec::new());
        for exclusion in &self.excluded {
            match exclusion {
                Exclusion::Pieces(own) => pieces.push(own.as_slice()),
                Exclusion::Regex(pattern) => regexes.push(compile(pattern)?),
            }
        }
        Ok(Predictor { quantization: self, pieces, regexes })
    }
}

impl<'a> Predictor<'a> {
    /// The scheme of weights that have one of several `names`, or none if they are dense.
    pub fn scheme(&self, names: &[String]) -> Option<&'a Scheme> {
        let modules = || names.iter().map(|name| module_of(name));
        let dotted: BTreeSet<_> = modules().map(dotted).collect();
        let is_excluded = dotted.iter().any(|name| self.pieces.iter().any(|pieces| has_pieces(name, pieces)))
            || modules().any(|module| self.regexes.iter().any(|regex| regex.is_match(module.as_bytes())));
        self.quantization.scheme_of_any(names).filter(|_| !is_excluded)
    }
}

/// modelopt's older form has the settings within `quantization`.
fn unnested(settings: Metadata) -> Result<Metadata> {
    Ok(settings.object("quantization")?.unwrap_or(settings))
}

fn has_algorithm(settings: &Metadata) -> bool {
    settings.values.contains_key("quant_algo")
}

/// modelopt may write no `quant_method`, add the format to its own name, or keep that of the model that it started from.
fn method_of(settings: &Metadata) -> Value {
    let method = settings.values.get("quant_method").cloned().unwrap_or_default();
    let is_modelopt =
        has_algorithm(settings) || method.as_str().is_some_and(|name| name.starts_with(MODELOPT));
    if is_modelopt { MODELOPT.into() } else { method }
}
