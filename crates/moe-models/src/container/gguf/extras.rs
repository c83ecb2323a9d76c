//! The clamps, the soft caps and the norms, from a GGUF header.

use moe_core::{Activation, NormPlace, Result};

use super::describe::Reader;
use crate::description::LayerClamps;
use crate::error::file_error;
use crate::families::naming::ExtraNames;
use crate::families::{ActivationRule, Family, Limits, Setting};

const ROUTED_LIMITS: &str = "swiglu_clamp_exp";
const SHARED_LIMITS: &str = "swiglu_clamp_shexp";

/// Those of the architecture's keys that `family` applies, and that any other must refuse.
pub(super) fn applied_keys(family: &Family) -> Vec<&'static str> {
    let clamp = if let ActivationRule::SwiGluWith(clamp) = family.activation { Some(clamp) } else { None };
    let keys = [
        (ROUTED_LIMITS, clamp.is_some()),
        (SHARED_LIMITS, clamp.is_some_and(|clamp| clamp.shared != Limits::Unclamped)),
        ("moe_latent_size", family.extras.latent_key.is_some()),
    ];
    keys.into_iter().filter_map(|(key, is_applied)| is_applied.then_some(key)).collect()
}

impl Reader<'_> {
    pub fn activation(&self, family: &Family) -> Result<Activation> {
        let ActivationRule::SoftCappedSwiGlu(_) = family.activation else {
            return Ok(family.activation.default());
        };
        Ok(Activation::SoftCappedSwiGlu {
            gate_cap: self.number("activation.situ_beta")?,
            up_cap: self.number("activation.situ_linear_beta")?,
        })
    }

    pub fn clamp(&self, family: &Family, layers: usize) -> Result<Option<LayerClamps>> {
        let ActivationRule::SwiGluWith(clamp) = family.activation else { return Ok(None) };
        // Where the config has one limit for both, llama.cpp lets that of the routed experts stand for both too.
        let is_common =
            clamp.shared == clamp.routed && self.metadata.value(&self.key(SHARED_LIMITS)).is_none();
        let limits = |key| self.metadata.limits(&self.key(key), layers);
        let limits = [limits(ROUTED_LIMITS)?, limits(if is_common { ROUTED_LIMITS } else { SHARED_LIMITS })?];
        Ok(Some(LayerClamps { follows_silu: clamp.follows_silu, limits }))
    }

    /// A norm that a config may turn off is there if `layer` has its weight.
    pub fn norms(&self, family: &Family, names: &ExtraNames, layer: usize) -> Result<Vec<(NormPlace, f32)>> {
        let is_present = |&&(place, setting): &&(NormPlace, Setting<bool>)| {
            setting.key().is_none() || self.tensor(layer, names.norm(place)).is_some()
        };
        let with_epsilon =
            |&(place, _): &(NormPlace, _)| Ok((place, self.number("attention.layer_norm_rms_epsilon")?));
        family.extras.norms.iter().filter(is_present).map(with_epsilon).collect()
    }

    /// One of the architecture's keys that must be there.
    fn number(&self, name: &str) -> Result<f32> {
        let key = self.key(name);
        self.metadata.get(&key)?.ok_or_else(|| file_error(&self.metadata.path, format!("`{key}` is missing")))
    }
}
