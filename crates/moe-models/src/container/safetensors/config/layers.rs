//! Which layers a config gives an MoE block.

use std::collections::HashSet;

use moe_core::Result;
use serde_json::Value;

use super::keys::{EXPERTS, Keys, LAYERS};
use crate::families::{MoeLayers, Setting};

const TYPES: &str = "mlp_layer_types";
const FREQUENCY: &str = "moe_layer_freq";
const KINDS: &str = "layers_block_type";
const PATTERN: &str = "hybrid_override_pattern";

pub(super) fn layer_count(config: &Keys<'_>, rule: &MoeLayers) -> Result<usize> {
    match rule {
        MoeLayers::BlockKinds => config.metadata.within_layer_limit(block_kinds(config)?.len()),
        _ => config.metadata.layer_count(config.name(LAYERS)),
    }
}

/// Whether each layer is an MoE block, in a model whose layers are one block each.
fn block_kinds(config: &Keys<'_>) -> Result<Vec<bool>> {
    if let Some(kinds) = config.get_nullable::<Vec<&str>>(KINDS)? {
        return Ok(kinds.into_iter().map(|kind| kind == "moe").collect());
    }
    let pattern = config
        .get_nullable::<&str>(PATTERN)?
        .filter(|pattern| pattern.chars().all(|kind| "ME*-".contains(kind)));
    let pattern = pattern.ok_or_else(|| {
        config.wrong(PATTERN, &format!("one of M, E, * and - for each layer, or else `{KINDS}`"))
    })?;
    Ok(pattern.chars().map(|kind| kind == 'E').collect())
}

/// The numbers under `key`, in a list or between the commas of a string.
fn enumerated(config: &Keys<'_>, key: &'static str) -> Result<Option<Vec<usize>>> {
    let Some(text) = config.value(key).and_then(Value::as_str) else { return config.get_nullable(key) };
    let numbers = text.split(',').map(str::trim).filter(|number| !number.is_empty()).map(str::parse);
    numbers.collect::<Result<_, _>>().map(Some).map_err(|_| config.wrong(key, "whole numbers between commas"))
}

pub(super) fn moe_layers(config: &Keys<'_>, rule: &MoeLayers, layers: usize) -> Result<Vec<usize>> {
    // A set, because every layer is looked up in it, and a config may list millions.
    let layer_set =
        |key| config.get_nullable::<Vec<usize>>(key).map(|list| list.map(HashSet::<_>::from_iter));
    let every = |step: usize| (0..layers).filter(move |layer| (layer + 1).is_multiple_of(step));
    // A list may go on to the layers that only predict further tokens.
    let for_each_layer = |what| format!("{what} for each of the {layers} layers");
    Ok(match *rule {
        MoeLayers::All => (0..layers).collect(),
        MoeLayers::AfterDense(dense) => (config.setting(dense)?..layers).collect(),
        MoeLayers::Typed(otherwise) => match config.get_nullable::<Vec<&str>>(TYPES)? {
            None => moe_layers(config, otherwise, layers)?,
            Some(types)
                if types.len() >= layers && types.iter().all(|kind| ["dense", "sparse"].contains(kind)) =>
            {
                (0..layers).filter(|&layer| types[layer] == "sparse").collect()
            }
            Some(_) => return Err(config.wrong(TYPES, &for_each_layer(r#""dense" or "sparse""#))),
        },
        MoeLayers::ByFrequency(dense) if config.value(FREQUENCY).is_some_and(Value::is_array) => {
            let flags = config.get::<Vec<usize>>(FREQUENCY)?.filter(|flags| flags.len() >= layers);
            let flags = flags.ok_or_else(|| config.wrong(FREQUENCY, &for_each_layer("0 or 1")))?;
            (config.setting(dense)?..layers).filter(|&layer| flags[layer] != 0).collect()
        }
        MoeLayers::ByFrequency(dense) => {
            let period = config.get_nullable(FREQUENCY)?.unwrap_or(1);
            (config.setting(dense)?..layers).filter(|layer| layer.checked_rem(period) == Some(0)).collect()
        }
        MoeLayers::EveryExcept { step, except, default } => {
            let dense = layer_set(except)?.unwrap_or_else(|| default.iter().copied().collect());
            every(config.setting(step)?).filter(|layer| !dense.contains(layer)).collect()
        }
        MoeLayers::EveryBetween { step, first, last } => {
            let last =
                if config.value(last).is_some_and(|last| last == -1) { None } else { config.get(last)? };
            let between = config.setting(first)?..=last.unwrap_or(layers);
            every(config.setting(step)?).filter(|layer| between.contains(layer)).collect()
        }
        MoeLayers::Periodic { period, offset } => {
            let (period, offset, is_sparse) =
                (config.setting(period)?, config.setting(offset)?, config.size(EXPERTS)? > 1);
            (0..layers).filter(|layer| is_sparse && layer.checked_rem(period) == Some(offset)).collect()
        }
        MoeLayers::ListedOrEvery { list, step } => match layer_set(list)? {
            Some(listed) => (0..layers).filter(|layer| listed.contains(layer)).collect(),
            None => every(config.setting(step)?).collect(),
        },
        MoeLayers::Enumerated { list, dense } => match enumerated(config, list)?.map(HashSet::<_>::from_iter)
        {
            Some(listed) => (0..layers).filter(|layer| listed.contains(layer)).collect(),
            None if config.value(FREQUENCY).is_some_and(Value::is_array) => {
                moe_layers(config, &MoeLayers::ByFrequency(Setting::Fixed(0)), layers)?
            }
            None => (config.setting(dense)?..layers).collect(),
        },
        MoeLayers::BlockKinds => block_kinds(config)?
            .into_iter()
            .zip(0..)
            .filter_map(|(is_moe, layer)| is_moe.then_some(layer))
            .collect(),
        MoeLayers::SecondOfEvery { step, count } => {
            let step = config.get(step)?.unwrap_or(layers / config.setting(count)?.max(1));
            (0..layers).filter(|layer| step == 1 || layer.checked_rem(step) == Some(1)).collect()
        }
    })
}
