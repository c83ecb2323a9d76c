//! The MoE block that a config describes.

use std::path::Path;

use moe_core::{Activation, Gate, Result};
use serde_json::Value;

use crate::family::{FAMILIES, SWITCH_TYPE};
use crate::naming::Naming;
use crate::settings::Settings;
use crate::{file_error, json, unsupported};

/// The deepest real model has about a hundred.
pub(crate) const MAX_LAYERS: usize = 1 << 16;

/// What a checkpoint says of itself, before any weight is read.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// The family, as `config.json` names it.
    pub model_type: &'static str,
    /// The number of layers. For Switch, those of the encoder.
    pub layers: usize,
    /// Those that have an MoE block, in order.
    pub moe_layers: Vec<usize>,
    /// `H`.
    pub hidden: usize,
    /// `I`.
    pub width: usize,
    /// `E`.
    pub experts: usize,
    /// The width of the shared expert, if there is one.
    pub shared_width: Option<usize>,
    /// The router's rule.
    pub gate: Gate,
    /// The config's `quant_method`, or else its `dtype`, if it has either.
    pub declared_format: Option<String>,
}

impl Summary {
    /// For messages: such as `3 to 60`, or `1, 3, 5`.
    #[doc(hidden)]
    pub fn moe_layers_in_words(&self) -> String {
        let words = |run: &[usize]| match run {
            [first, .., last] => format!("{first} to {last}"),
            _ => run[0].to_string(),
        };
        let runs: Vec<_> = self.moe_layers.chunk_by(|layer, next| layer + 1 == *next).map(words).collect();
        if runs.is_empty() { "none".into() } else { runs.join(", ") }
    }
}

pub(crate) struct Config {
    pub summary: Summary,
    pub namings: &'static [Naming],
    pub activation: Activation,
    pub has_router_bias: bool,
    pub has_selection_bias: bool,
    pub has_biases: bool,
    pub has_shared_gate: bool,
    pub weighs_inputs: bool,
    pub sequence_capacity: Option<usize>,
    /// The rows and the columns that share an FP8 scale, or none if a whole matrix does.
    pub scale_block: Option<[usize; 2]>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let mut values = json::read_object(path)?;
        // A model with images keeps its language model's keys apart.
        if let Some(Value::Object(nested)) = values.remove("text_config") {
            values.extend(
                nested.into_iter().filter(|(key, value)| !value.is_null() || key == "n_shared_experts"),
            );
        }
        Self::new(&Settings { path: path.into(), values })
    }

    pub fn new(settings: &Settings) -> Result<Self> {
        let path = &settings.path;
        let model_type =
            settings.text("model_type")?.ok_or_else(|| file_error(path, "`model_type` is missing"))?;
        let own_type = if model_type == "llama4" { "llama4_text" } else { model_type };
        let family = FAMILIES.iter().find(|family| own_type == family.model_type).ok_or_else(|| {
            let known: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
            unsupported(path, format!("`model_type` is {model_type:?}; supported are {}", known.join(", ")))
        })?;
        let is_switch = own_type == SWITCH_TYPE;
        let experts = settings.size(&["num_local_experts", "num_experts", "n_routed_experts"])?;
        let top_k =
            if is_switch { 1 } else { settings.size(&["num_experts_per_tok", "experts_per_token"])? };
        if top_k > experts {
            return Err(file_error(
                path,
                format!("`num_experts_per_tok` is {top_k}, but there are {experts} experts"),
            ));
        }
        let layers = settings.size(&["num_hidden_layers", "num_layers"])?;
        if layers > MAX_LAYERS {
            return Err(file_error(
                path,
                format!("there are {layers} layers, above the limit of {MAX_LAYERS}"),
            ));
        }
        let (method, scale_block) = quantization(settings)?;
        let dtype = ["dtype", "torch_dtype"].iter().find_map(|key| settings.get(key)?.as_str());
        let mut config = Self {
            summary: Summary {
                model_type: family.model_type,
                layers,
                moe_layers: (0..layers).collect(),
                hidden: settings.size(&["hidden_size", "d_model"])?,
                width: settings.size(&[family.width_key])?,
                experts,
                gate: Gate::softmax(top_k),
                shared_width: None,
                declared_format: method.or(dtype).map(String::from),
            },
            namings: family.namings,
            // GPT-OSS has a `hidden_act`, but does not use it.
            activation: if own_type == "gpt_oss" {
                Activation::SwiGlu
            } else {
                activation(settings, is_switch)?
            },
            has_router_bias: false,
            has_selection_bias: false,
            has_biases: false,
            has_shared_gate: false,
            weighs_inputs: false,
            sequence_capacity: None,
            scale_block,
        };
        (family.describe)(&mut config, settings)?;
        config
            .summary
            .gate
            .rule(experts)
            .map_err(|error| file_error(path, format!("`n_group` and `topk_group` do not fit ({error})")))?;
        Ok(config)
    }
}

fn activation(settings: &Settings, is_switch: bool) -> Result<Activation> {
    use Activation::*;
    let (key, known): (_, &[(&str, Activation)]) = match is_switch {
        true => (
            "dense_act_fn",
            &[
                ("relu", Relu),
                ("relu2", ReluSquared),
                ("gelu", Gelu),
                ("gelu_new", GeluTanh),
                ("gelu_pytorch_tanh", GeluTanh),
            ],
        ),
        false => (
            "hidden_act",
            &[
                ("silu", SwiGlu),
                ("swish", SwiGlu),
                ("gelu", GeGlu),
                ("gelu_new", GeGluTanh),
                ("gelu_pytorch_tanh", GeGluTanh),
            ],
        ),
    };
    let name = settings.text(key)?.unwrap_or(known[0].0);
    known.iter().find(|(own, _)| *own == name).map(|&(_, activation)| activation).ok_or_else(|| {
        let names: Vec<_> = known.iter().map(|(name, _)| *name).collect();
        unsupported(&settings.path, format!("`{key}` is {name:?}; supported are {}", names.join(", ")))
    })
}

/// The method, and [`Config::scale_block`].
fn quantization(settings: &Settings) -> Result<(Option<&str>, Option<[usize; 2]>)> {
    const BLOCK: Option<[usize; 2]> = Some([128; 2]);
    let Some(all) = settings.get("quantization_config") else { return Ok((None, BLOCK)) };
    let method = &all["quant_method"];
    if method != "fp8" && method != "mxfp4" {
        let cause =
            format!("the weights are quantised with `quant_method` {method}; supported are fp8 and mxfp4");
        return Err(unsupported(&settings.path, cause));
    }
    let own = Settings { path: settings.path.clone(), values: all.as_object().cloned().unwrap_or_default() };
    let block = match own.counts("weight_block_size")?.as_deref() {
        None => BLOCK.filter(|_| !own.values.contains_key("weight_block_size")),
        Some(&[rows, columns]) if rows.min(columns) > 0 && columns.is_multiple_of(128) => {
            Some([rows, columns])
        }
        Some(_) => return Err(own.wrong("weight_block_size", "[rows, a multiple of 128]")),
    };
    Ok((method.as_str(), block))
}
