//! Describing the block from a `config.json`, as transformers reads it.

use std::collections::HashSet;
use std::path::Path;

use moe_core::{Activation, Gate, Result};
use serde_json::{Map, Value};

use super::{CONFIG, MODELOPT_CONFIG, Source};
use crate::container::json;
use crate::container::metadata::{Limit, Metadata};
use crate::description::{Description, Summary};
use crate::error::{file_error, unsupported};
use crate::families::{ActivationRule, FAMILIES, Family, Groups, MoeLayers, Router, Setting, SharedWidth};
use crate::quant::Quantization;

// The spellings of the keys that all families share.
const LAYERS: &[&str] = &["num_hidden_layers", "num_layers"];
const HIDDEN: &[&str] = &["hidden_size", "d_model"];
const EXPERTS: &[&str] = &["num_local_experts", "num_experts", "n_routed_experts"];
const TOP_K: &[&str] = &["num_experts_per_tok", "experts_per_token"];
const DTYPE: &[&str] = &["dtype", "torch_dtype"];
const GROUPS: [&str; 2] = ["n_group", "topk_group"];

/// Overrides for single layers, which transformers applies in every family.
const PER_LAYER: &str = "per_layer_config";
/// The keys that hold for the whole of a model with images, so that `null` in its `text_config` does not clear them.
const WHOLE_MODEL: &[&str] = &["model_type", "dtype", "torch_dtype", "quantization_config"];

pub(super) fn describe(source: &Source) -> Result<Description> {
    let config = read(&source.require(&[CONFIG])?)?;
    let family = find_family(&config)?;
    let experts = config.size(config.spelling(EXPERTS))?;
    let gate = gate(&config, &family.router, experts)?;
    let (layers, width) = (config.layer_count(config.spelling(LAYERS))?, config.size(family.width_key)?);
    let quantization = quantization(&config, source)?;
    let dtype = config.values.get(config.spelling(DTYPE)).and_then(Value::as_str);
    let (shared_width, shared_count_key) = match family.shared_expert.as_ref().map(|shared| &shared.width) {
        None => (0, None),
        Some(SharedWidth::Key(key)) => (config.size(key)?, None),
        // In DeepSeek's own configs, `null` means that there is no shared expert.
        Some(&SharedWidth::Experts(Setting::Key(key, _))) if config.is_null(key) => (0, Some(key)),
        Some(&SharedWidth::Experts(count)) => (config.setting(count)?.saturating_mul(width), count.key()),
    };
    Ok(Description {
        summary: Summary {
            model_type: family.model_type,
            layers,
            moe_layers: moe_layers(&config, &family.moe_layers, layers)?,
            hidden: config.size(config.spelling(HIDDEN))?,
            width,
            experts,
            shared_width: (shared_width > 0).then_some(shared_width),
            gate,
            declared_format: quantization.method.or(dtype).map(String::from),
        },
        namings: family.namings,
        activation: activation(&config, &family.activation)?,
        has_router_bias: config.setting(family.router.has_bias)?,
        has_selection_bias: family.router.has_selection_bias,
        has_expert_biases: family.has_expert_biases,
        has_shared_gate: family.shared_expert.as_ref().is_some_and(|shared| shared.has_gate),
        shared_count_key: shared_count_key.map(String::from),
        weighs_inputs: family.weighs_inputs,
        sequence_capacity: family.sequence_capacity.map(|capacity| config.setting(capacity)).transpose()?,
        declared_dtype: dtype.map(String::from),
        quantization,
    })
}

fn quantization(config: &Metadata, source: &Source) -> Result<Quantization> {
    // compressed-tensors had the second name at first.
    if let Some(settings) = config.object(config.spelling(&["quantization_config", "compression_config"]))? {
        return Quantization::from_config(&settings);
    }
    let path = match (source.fetch)(&[MODELOPT_CONFIG]) {
        Ok(Some(path)) => path,
        Ok(None) => return Ok(Quantization::default()),
        // Most checkpoints have no such file, and must load from a cache while their hub is out of reach.
        Err(error) => {
            return Ok(Quantization::unknown(format!("its settings could not be fetched ({error})")));
        }
    };
    let file = Metadata { values: json::read_object(&path)?, path };
    Quantization::from_config(&file.object("quantization")?.unwrap_or(file))
}

/// The keys of the language model. A model with images nests them in `text_config`.
fn read(path: &Path) -> Result<Metadata> {
    let mut config = Metadata { path: path.into(), values: json::read_object(path)? };
    refuse_per_layer_settings(&config)?;
    if let Some(Value::Object(mut nested)) = config.values.remove("text_config") {
        nested.retain(|key, value| !(value.is_null() && WHOLE_MODEL.contains(&key.as_str())));
        config.values.extend(nested);
        refuse_per_layer_settings(&config)?;
    }
    Ok(config)
}

fn refuse_per_layer_settings(config: &Metadata) -> Result<()> {
    let overrides: Option<&Map<_, _>> = config.get_nullable(PER_LAYER)?;
    let is_empty = |layer: &Value| layer.as_object().is_some_and(Map::is_empty);
    match overrides.is_none_or(|layers| layers.values().all(is_empty)) {
        true => Ok(()),
        false => Err(config.unapplied(PER_LAYER)),
    }
}

fn find_family(config: &Metadata) -> Result<&'static Family> {
    let name: &str =
        config.get("model_type")?.ok_or_else(|| file_error(&config.path, "`model_type` is missing"))?;
    FAMILIES.iter().find(|family| family.model_type == name || family.aliases.contains(&name)).ok_or_else(
        || {
            let known: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
            unsupported(&config.path, format!("`model_type` is {name:?}; supported are {}", known.join(", ")))
        },
    )
}

fn moe_layers(config: &Metadata, rule: &MoeLayers, layers: usize) -> Result<Vec<usize>> {
    // A set, because every layer is looked up in it, and a config may list millions.
    let layer_set =
        |key| config.get_nullable::<Vec<usize>>(key).map(|list| list.map(HashSet::<_>::from_iter));
    let every = |step: usize| (0..layers).filter(move |layer| (layer + 1).is_multiple_of(step));
    Ok(match *rule {
        MoeLayers::All => (0..layers).collect(),
        MoeLayers::AfterDense(dense) => (config.setting(dense)?..layers).collect(),
        MoeLayers::EveryExcept { step, except } => {
            let dense = layer_set(except)?.unwrap_or_default();
            every(config.setting(step)?).filter(|layer| !dense.contains(layer)).collect()
        }
        MoeLayers::ListedOrEvery { list, step } => match layer_set(list)? {
            Some(listed) => (0..layers).filter(|layer| listed.contains(layer)).collect(),
            None => every(config.setting(step)?).collect(),
        },
        MoeLayers::SecondOfEvery { step, count } => {
            let step = config.get(step)?.unwrap_or(layers / config.setting(count)?.max(1));
            (0..layers).filter(|layer| step == 1 || layer.checked_rem(step) == Some(1)).collect()
        }
    })
}

fn gate(config: &Metadata, router: &Router, experts: usize) -> Result<Gate> {
    let score = router.score.name();
    if let Some(key) = router.score_key
        && config.get_nullable::<&str>(key)?.is_some_and(|named| named != score)
    {
        return Err(config.wrong(key, &format!("{score:?} in this family")));
    }
    let top_k = router.fixed_top_k.map_or_else(|| config.top_k(config.spelling(TOP_K), experts), Ok)?;
    let gate = router.gate(top_k, config.setting(router.renormalize)?, config.setting(router.scale)?);
    let Some(groups) = router.groups else { return Ok(gate) };
    let [count_key, keep_key] = GROUPS;
    let (count, keep) = match groups {
        Groups::Always { count, keep, .. } => {
            (config.get(count_key)?.unwrap_or(count), config.get(keep_key)?.unwrap_or(keep))
        }
        Groups::ByMethod { method, on, off, .. } => match config.get(method)?.unwrap_or(off) {
            name if name == on => (config.size(count_key)?, config.size(keep_key)?),
            name if name == off => return Ok(gate),
            _ => return Err(config.wrong(method, &format!("{off:?} or {on:?}"))),
        },
    };
    config.check_groups(groups.limit(gate, count, keep), experts, GROUPS)
}

fn activation(config: &Metadata, rule: &ActivationRule) -> Result<Activation> {
    match *rule {
        ActivationRule::Named { key, choices } => {
            let Some(name) = config.get::<&str>(key)? else { return Ok(rule.default()) };
            choices.iter().find(|(own, _)| *own == name).map(|&(_, activation)| activation).ok_or_else(|| {
                let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
                unsupported(&config.path, format!("`{key}` is {name:?}; supported are {}", names.join(", ")))
            })
        }
        ActivationRule::ClampedSwiGlu { limit, alpha } => {
            let given = limit.key().map_or(Ok(None), |key| config.get(key))?;
            let limit = given.map_or(limit.default(), |Limit(limit)| limit);
            Ok(Activation::ClampedSwiGlu { limit, alpha: config.setting(alpha)? })
        }
    }
}
