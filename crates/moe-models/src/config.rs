//! The parts of `config.json` that describe the MoE block.

use std::path::Path;

use moe_core::{Activation, Gate, Result};
use serde_json::Value;

use crate::family::{FAMILIES, Family};
use crate::{file_error, json, unsupported};

pub(crate) struct Config {
    pub family: &'static Family,
    pub layers: usize,
    pub hidden: usize,
    pub width: usize,
    pub experts: usize,
    pub gate: Gate,
    pub activation: Activation,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let object = json::read_object(path)?;
        let get = |key: &str| object.get(key).filter(|value| !value.is_null());
        let size = |keys: &[&str]| {
            let found = keys.iter().find_map(|key| Some((key, get(key)?)));
            let (key, value) = found.ok_or_else(|| file_error(path, format!("`{}` is missing", keys[0])))?;
            let size = value.as_f64().filter(|size| size.fract() == 0.0 && (1.0..=1e9).contains(size));
            size.map(|size| size as usize).ok_or_else(|| {
                file_error(path, format!("`{key}` is {value}, expected a whole number from 1 to 10^9"))
            })
        };

        let model_type = get("model_type").ok_or_else(|| file_error(path, "`model_type` is missing"))?;
        let family = FAMILIES.iter().find(|family| model_type == family.model_type).ok_or_else(|| {
            let known: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
            unsupported(path, format!("`model_type` is {model_type}; supported are {}", known.join(", ")))
        })?;
        if let Some(quantization) = get("quantization_config") {
            let method = quantization.get("quant_method").unwrap_or(&Value::Null);
            return Err(unsupported(
                path,
                format!("the weights are quantised (`quant_method` is {method}), which is not supported"),
            ));
        }
        let activation = match get("hidden_act") {
            Some(name) if name != "silu" && name != "swish" => {
                return Err(unsupported(path, format!("`hidden_act` is {name}; supported is \"silu\"")));
            }
            _ => Activation::SwiGlu,
        };
        let (experts, top_k) = (size(family.experts_keys)?, size(&["num_experts_per_tok"])?);
        if top_k > experts {
            return Err(file_error(
                path,
                format!("`num_experts_per_tok` is {top_k}, but there are {experts} experts"),
            ));
        }
        Ok(Self {
            family,
            layers: size(&["num_hidden_layers"])?,
            hidden: size(&["hidden_size"])?,
            width: size(family.width_keys)?,
            experts,
            gate: (family.gate)(top_k),
            activation,
        })
    }
}
