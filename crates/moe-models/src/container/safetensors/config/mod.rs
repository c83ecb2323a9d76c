//! Describing the block from a `config.json`, as transformers reads it.

mod extras;
mod keys;
mod layers;

use std::path::Path;

use moe_core::{Activation, Gate, Result};
use serde_json::{Map, Value};

use super::{CONFIG, MODELOPT_CONFIG, Source};
use crate::container::json;
use crate::container::metadata::{Limit, Metadata};
use crate::description::{Description, Summary};
use crate::error::{file_error, unsupported};
use crate::families::{ActivationRule, CustomFamily, Family, Groups, Mixing, Router, Setting, SharedWidth};
use crate::quant::{ModeloptFile, Quantization};
use keys::{EXPERTS, HIDDEN, Keys, TOP_K};

const DTYPE: &[&str] = &["dtype", "torch_dtype"];
const GROUPS: [&str; 2] = ["n_group", "topk_group"];

/// Where a model with images or sound has its language model's keys, from the outermost inwards.
const NESTINGS: &[&str] = &["thinker_config", "language_config", "text_config"];
/// Overrides for single layers, which transformers applies in every family.
const PER_LAYER: &str = "per_layer_config";
/// A key with one of these words sets up the attention, so overriding it leaves the MoE block alone.
const ATTENTION_WORDS: &[&str] = &["attention", "head", "heads", "lora", "rope", "window"];
/// The keys that hold for the whole of a model with images, so that `null` in its `text_config` does not clear them.
const WHOLE_MODEL: &[&str] = &["model_type", "dtype", "torch_dtype", QUANTIZATION];
const QUANTIZATION: &str = "quantization_config";

/// As the family that the config names, unless the caller gives a `custom` one.
pub(super) fn describe(source: &Source, custom: Option<&CustomFamily>) -> Result<Description> {
    let metadata = read(&source.require(&[CONFIG])?)?;
    let custom = custom.cloned().map_or_else(|| find_family(&metadata).map(CustomFamily::from), Ok)?;
    let (config, family) = (Keys::new(&metadata, &custom)?, custom.known);
    config.check_neutral_values()?;
    let experts = config.size(EXPERTS)?;
    let (layers, width) = (layers::layer_count(&config, &family.moe_layers)?, config.size(family.width_key)?);
    let quantization = quantization(&metadata, source)?;
    let dtype = metadata.values.get(metadata.spelling(DTYPE)).and_then(Value::as_str);
    let (shared_width, shared_count_key) = match family.shared_expert {
        Some(shared) => shared_width(&config, shared.width, width)?,
        None => (0, None),
    };
    let mixing = family.shared_expert.filter(|_| shared_width > 0).map(|shared| shared.mixing);
    let averages_shared_expert = averages(&config, mixing)?;
    let gate = custom.gate_or(experts, || gate(&config, &family.router, experts))?;
    let description = Description {
        summary: Summary {
            model_type: family.model_type,
            layers,
            moe_layers: layers::moe_layers(&config, &family.moe_layers, layers)?,
            token_id_layers: extras::token_id_layers(&config, &family.extras, layers)?,
            hidden: config.size(HIDDEN)?,
            latent: extras::latent(&config, &family.extras)?,
            width,
            experts,
            shared_width: (shared_width > 0).then_some(shared_width),
            gate,
            declared_format: quantization.method.or(dtype).map(String::from),
            outside_block: family.outside_block,
        },
        namings: family.namings,
        renames: custom.renames.clone(),
        activation: custom.activation.map_or_else(|| activation(&config, &family.activation), Ok)?,
        clamp: if custom.activation.is_some() {
            None
        } else {
            extras::clamp(&config, &family.activation, layers)?
        },
        norms: extras::norms(&config, &family.extras)?,
        has_expert_scales: family.extras.has_expert_scales,
        has_router_bias: config.setting(family.router.has_bias)?,
        has_selection_bias: config.setting(family.router.has_selection_bias)?,
        has_expert_biases: family.has_expert_biases,
        has_shared_gate: mixing == Some(Mixing::Gated),
        halves_shared_expert: false,
        shared_count_key: shared_count_key.map(|key| config.name(key).into()),
        weighs_inputs: family.weighs_inputs,
        sequence_capacity: family.sequence_capacity.map(|capacity| config.setting(capacity)).transpose()?,
        declared_dtype: dtype.map(String::from),
        quantization,
    };
    config.check_spellings_were_used()?;
    if averages_shared_expert { description.averaged() } else { Ok(description) }
}

fn quantization(config: &Metadata, source: &Source) -> Result<Quantization> {
    Quantization::find(config, || {
        Ok(match (source.fetch)(&[MODELOPT_CONFIG]) {
            Ok(Some(path)) => ModeloptFile::Found(Metadata { values: json::read_object(&path)?, path }),
            Ok(None) => ModeloptFile::Absent,
            Err(error) => ModeloptFile::OutOfReach(error),
        })
    })
}

/// The keys of the language model.
fn read(path: &Path) -> Result<Metadata> {
    let mut config = Metadata { path: path.into(), values: json::read_object(path)? };
    refuse_per_layer_settings(&config)?;
    for key in NESTINGS {
        let Some(Value::Object(mut nested)) = config.values.remove(*key) else { continue };
        nested.retain(|key, value| !(value.is_null() && WHOLE_MODEL.contains(&key.as_str())));
        // As in transformers, the whole model's quantisation holds over one that the language model was left with.
        if config.object(QUANTIZATION)?.is_some_and(|settings| !settings.values.is_empty()) {
            nested.remove(QUANTIZATION);
        }
        config.values.extend(nested);
        refuse_per_layer_settings(&config)?;
    }
    Ok(config)
}

fn refuse_per_layer_settings(config: &Metadata) -> Result<()> {
    let overrides: Option<&Map<_, _>> = config.get_nullable(PER_LAYER)?;
    let is_of_attention = |key: &String| key.split('_').any(|word| ATTENTION_WORDS.contains(&word));
    let is_harmless = |layer: &Value| layer.as_object().is_some_and(|keys| keys.keys().all(is_of_attention));
    match overrides.is_none_or(|layers| layers.values().all(is_harmless)) {
        true => Ok(()),
        false => Err(config.unapplied(PER_LAYER)),
    }
}

fn find_family(config: &Metadata) -> Result<&'static Family> {
    let name: &str =
        config.get("model_type")?.ok_or_else(|| file_error(&config.path, "`model_type` is missing"))?;
    let family = Family::find(name)
        .map_err(|unknown| unsupported(&config.path, format!("`model_type` is {unknown}")))?;
    let successor =
        family.successor.filter(|(key, _)| config.value(key).is_some_and(|value| !value.is_null()));
    Ok(successor.map_or(family, |(_, successor)| successor))
}

/// The width of the shared expert, where a routed one has `width`, and the key that can make it zero.
fn shared_width(config: &Keys<'_>, rule: SharedWidth, width: usize) -> Result<(usize, Option<&'static str>)> {
    let (count, each) = match rule {
        SharedWidth::Key(key) => return Ok((config.size(key)?, None)),
        SharedWidth::Experts(count) => (count, width),
        SharedWidth::Times(count, key) => (count, config.size(key)?),
        SharedWidth::Optional(width) => (width, 1),
    };
    Ok(match count {
        // In DeepSeek's own configs, `null` means that there is no shared expert.
        Setting::Key(key, _) if config.value(key).is_some_and(Value::is_null) => (0, Some(key)),
        _ => (config.setting(count)?.saturating_mul(each), count.key()),
    })
}

/// Whether the block's output is half the sum of the routed and the shared experts'.
fn averages(config: &Keys<'_>, mixing: Option<Mixing>) -> Result<bool> {
    let Some(Mixing::SumOrAverage(key)) = mixing else { return Ok(false) };
    match config.get(key)? {
        Some("sum") => Ok(false),
        Some("average") | None => Ok(true),
        Some(_) => Err(config.wrong(key, r#""sum" or "average""#)),
    }
}

fn gate(config: &Keys<'_>, router: &Router, experts: usize) -> Result<Gate> {
    let mut router = router;
    if let Some(key) = router.score_key
        && let Some(named) = config.get_nullable::<&str>(key)?
    {
        let choices = router.choices();
        router = choices.clone().find(|choice| choice.score.name() == named).ok_or_else(|| {
            let names: Vec<_> = choices.map(|choice| format!("{:?}", choice.score.name())).collect();
            config.wrong(key, &format!("{} in this family", names.join(" or ")))
        })?;
    }
    let top_k = router.fixed_top_k.map_or_else(|| config.metadata.top_k(config.name(TOP_K), experts), Ok)?;
    let gate = router.gate(top_k, config.setting(router.renormalize)?, config.setting(router.scale)?);
    let Some(groups) = router.groups else { return Ok(gate) };
    let [count_key, keep_key] = GROUPS;
    let (count, keep) = match groups {
        Groups::Always { count, keep, .. } => {
            (config.get(count_key)?.unwrap_or(count), config.get(keep_key)?.unwrap_or(keep))
        }
        Groups::Optional { .. } => match config.get_nullable(count_key)? {
            Some(count) => (count, config.size(keep_key)?),
            None => return Ok(gate),
        },
        Groups::ByMethod { method, on, off, .. } => match config.get(method)?.unwrap_or(off) {
            name if name == on => (config.size(count_key)?, config.size(keep_key)?),
            name if name == off => return Ok(gate),
            _ => return Err(config.wrong(method, &format!("{off:?} or {on:?}"))),
        },
    };
    config.metadata.check_groups(groups.limit(gate, count, keep), experts, GROUPS.map(|key| config.name(key)))
}

fn activation(config: &Keys<'_>, rule: &ActivationRule) -> Result<Activation> {
    match *rule {
        ActivationRule::Fixed(activation) => Ok(activation),
        ActivationRule::Named { key, choices } => {
            let Some(name) = config.get::<&str>(key)? else { return Ok(rule.default()) };
            choices.iter().find(|(own, _)| *own == name).map(|&(_, activation)| activation).ok_or_else(|| {
                let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
                config.metadata.unsupported_value(config.name(key), &names)
            })
        }
        ActivationRule::ClampedSwiGlu { limit, alpha } => {
            let given = limit.key().map_or(Ok(None), |key| config.get(key))?;
            let limit = given.map_or(limit.default(), |Limit(limit)| limit);
            Ok(Activation::ClampedSwiGlu { limit, alpha: config.setting(alpha)? })
        }
        ActivationRule::SwiGluWith(_) => Ok(rule.default()),
        ActivationRule::SoftCappedSwiGlu([gate, up]) => {
            Ok(Activation::SoftCappedSwiGlu { gate_cap: config.setting(gate)?, up_cap: config.setting(up)? })
        }
    }
}
