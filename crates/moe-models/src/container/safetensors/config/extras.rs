//! The clamps, the latent size, the norms and the layers that route by token id, from a `config.json`.

use moe_core::{NormPlace, Result};

use super::keys::Keys;
use crate::container::metadata::Limit;
use crate::description::LayerClamps;
use crate::families::{ActivationRule, Extras, Limits};

pub(super) fn clamp(config: &Keys<'_>, rule: &ActivationRule, layers: usize) -> Result<Option<LayerClamps>> {
    let ActivationRule::SwiGluWith(clamp) = rule else { return Ok(None) };
    let limits = |limits| match limits {
        Limits::Unclamped => Ok(vec![f32::INFINITY; layers]),
        Limits::Common(key, default) => {
            Ok(vec![config.get(key)?.map_or(default, |Limit(limit)| limit); layers])
        }
        Limits::ByLayer(key) => config.metadata.limits(config.name(key), layers),
    };
    Ok(Some(LayerClamps {
        follows_silu: clamp.follows_silu,
        limits: [limits(clamp.routed)?, limits(clamp.shared)?],
    }))
}

pub(super) fn latent(config: &Keys<'_>, extras: &Extras) -> Result<Option<usize>> {
    let is_set = |key: &&'static str| config.value(key).is_some_and(|value| !value.is_null());
    extras.latent_key.filter(is_set).map(|key| config.size(key)).transpose()
}

pub(super) fn norms(config: &Keys<'_>, extras: &Extras) -> Result<Vec<(NormPlace, f32)>> {
    let mut norms = Vec::new();
    for &(place, is_present) in extras.norms {
        if config.setting(is_present)? {
            norms.push((place, config.setting(extras.epsilon)?));
        }
    }
    Ok(norms)
}

pub(super) fn token_id_layers(config: &Keys<'_>, extras: &Extras, layers: usize) -> Result<Vec<usize>> {
    const TYPES: &str = "mlp_layer_types";
    let Some(count) = extras.token_id_layers else { return Ok(Vec::new()) };
    match config.get_nullable::<Vec<&str>>(TYPES)? {
        None => Ok((0..config.setting(count)?.min(layers)).collect()),
        Some(types)
            if types.len() >= layers && types.iter().all(|kind| ["hash_moe", "moe"].contains(kind)) =>
        {
            Ok((0..layers).filter(|&layer| types[layer] == "hash_moe").collect())
        }
        Some(_) => {
            Err(config.wrong(TYPES, &format!(r#""hash_moe" or "moe" for each of the {layers} layers"#)))
        }
    }
}
