//! Describing the block from a GGUF header, with llama.cpp's keys and defaults.
//!
//! Which layers have experts, and how wide those are, is read off the tensors: older files lack the keys.

use std::collections::BTreeMap;

use moe_core::{Gate, Result};
use serde_json::Value;

use super::extras::applied_keys;
use crate::container::{Metadata, StoredTensor};
use crate::description::{Description, Summary};
use crate::error::{file_error, invalid_argument, missing_tensor, unsupported};
use crate::families::naming::{GGUF, Naming};
use crate::families::{
    CustomFamily, Family, GgufFamily, Mixing, Router, Score, Setting, SharedWidth, unknown_name,
};
use crate::quant::Quantization;

/// Keys that start so mean that a rotation was folded into the weights, which the tokens would need too.
const UNAPPLIED_PREFIXES: &[&str] = &["prism.hadamard."];
/// The architecture's keys that change the block's result unless they are zero, and that we apply in few families or none.
const UNAPPLIED_KEYS: &[&str] =
    &["swiglu_clamp_exp", "swiglu_clamp_shexp", "moe_latent_size", "expert_group_scale", "experts_per_group"];
/// The naming of today's files. The others differ from it only in the routed experts.
const NAMING: &Naming = &GGUF[0];

pub(super) struct Reader<'a> {
    pub metadata: &'a Metadata,
    tensors: &'a BTreeMap<String, StoredTensor>,
    architecture: &'a str,
}

/// As a family of the file's architecture, unless the caller gives a `custom` one.
pub(super) fn describe(
    metadata: &Metadata,
    tensors: &BTreeMap<String, StoredTensor>,
    custom: Option<&CustomFamily>,
) -> Result<Description> {
    let file =
        Reader { metadata, tensors, architecture: metadata.get("general.architecture")?.unwrap_or_default() };
    let candidates = custom.map_or_else(|| file.families(), custom_candidate)?;
    file.refuse_unapplied_keys(&applied_keys(candidates[0].family))?;

    // Layers that only predict further tokens come last.
    let extra_layers = metadata.get(&file.key("nextn_predict_layers"))?.unwrap_or(0);
    let layers = metadata.layer_count(&file.key("block_count"))?.saturating_sub(extra_layers);
    let router = format!("{}.weight", NAMING.router);
    let moe_layers: Vec<_> = (0..layers).filter(|&layer| file.tensor(layer, &router).is_some()).collect();
    let first = *moe_layers
        .first()
        .ok_or_else(|| file_error(&metadata.path, format!("it has no MoE layer: no block has `{router}`")))?;
    let down = GGUF.iter().find_map(|naming| file.tensor(first, naming.experts.down[0]));
    let down =
        down.ok_or_else(|| missing_tensor(&metadata.path, &tensor_name(first, NAMING.experts.down[0])));
    let width = inputs_of(down?)?;

    let mut namings = candidates.iter().flat_map(|candidate| candidate.gguf.namings);
    // The first layers have none if they route by token id.
    let is_in_a_layer = |name| moe_layers.iter().any(|&layer| file.tensor(layer, name).is_some());
    let has_selection_bias = namings.any(|naming| is_in_a_layer(naming.selection_bias));
    let stored_shared_width = file.tensor(first, NAMING.shared.down[0]).map(inputs_of).transpose()?;
    let Candidate { family, gguf, router } = match custom.and_then(|custom| custom.gate) {
        Some(_) => candidates[0],
        None => file.choose_family(&candidates, has_selection_bias, stored_shared_width.is_some())?,
    };
    let custom = custom.cloned().unwrap_or(CustomFamily::from(family));
    let experts = metadata.size(&file.key("expert_count"))?;
    let (shared_width, shared_count_key) = match family.shared_expert.map(|shared| shared.width) {
        None => (None, None),
        Some(SharedWidth::Experts(Setting::Key(..))) => {
            let key = file.key("expert_shared_count");
            let counted = metadata.get::<usize>(&key)?.map(|count| count.saturating_mul(width));
            (counted.or(stored_shared_width).filter(|&width| width > 0), Some(key))
        }
        Some(SharedWidth::Optional(_)) => (stored_shared_width, None),
        Some(SharedWidth::Key(_) | SharedWidth::Experts(_) | SharedWidth::Times(..)) => {
            (stored_shared_width.or(Some(width)), None)
        }
    };
    let mixing = family.shared_expert.filter(|_| shared_width.is_some()).map(|shared| shared.mixing);
    let (extras, names) = (family.extras, gguf.namings[0].extras);
    let has_table = |layer: &usize| {
        extras.token_id_layers.is_some() && file.tensor(*layer, names.token_experts).is_some()
    };
    let from_latent = extras.latent_key.and_then(|_| file.tensor(first, names.latent[1]));
    let description = Description {
        summary: Summary {
            model_type: family.model_type,
            layers,
            token_id_layers: moe_layers.iter().copied().filter(has_table).collect(),
            moe_layers,
            latent: from_latent.map(inputs_of).transpose()?,
            hidden: metadata.size(&file.key("embedding_length"))?,
            width,
            experts,
            shared_width,
            gate: custom.gate_or(experts, || file.gate(router, gguf.renormalize, experts))?,
            declared_format: None,
            outside_block: family.outside_block,
        },
        namings: gguf.namings,
        renames: custom.renames.clone(),
        activation: custom.activation.map_or_else(|| file.activation(family), Ok)?,
        clamp: if custom.activation.is_some() { None } else { file.clamp(family, layers)? },
        norms: file.norms(family, &names, first)?,
        has_expert_scales: extras.has_expert_scales,
        has_router_bias: family.router.has_bias.default(),
        // llama.cpp takes this tensor as optional.
        has_selection_bias: family.router.has_selection_bias.default() && has_selection_bias,
        has_expert_biases: family.has_expert_biases,
        has_shared_gate: mixing == Some(Mixing::Gated),
        halves_shared_expert: false,
        shared_count_key,
        weighs_inputs: family.weighs_inputs,
        sequence_capacity: family.sequence_capacity.map(Setting::default),
        declared_dtype: None,
        quantization: Quantization::default(),
    };
    // GGUF has no key for the choice, and llama.cpp always averages.
    if matches!(mixing, Some(Mixing::SumOrAverage(_))) { description.averaged() } else { Ok(description) }
}

/// A family that a file may be of, with one of its routing rules.
#[derive(Clone, Copy)]
struct Candidate {
    family: &'static Family,
    gguf: GgufFamily,
    router: &'static Router,
}

/// There are none for a family that has no GGUF form.
fn candidates_of(family: &'static Family) -> impl Iterator<Item = Candidate> + Clone {
    family.router.choices().filter_map(move |router| Some(Candidate { family, gguf: family.gguf?, router }))
}

fn custom_candidate(custom: &CustomFamily) -> Result<Vec<Candidate>> {
    let CustomFamily { known, spellings, renames, .. } = custom;
    if !(spellings.is_empty() && renames.is_empty()) {
        return Err(invalid_argument(
            "`family` renames keys or tensors, which is only for safetensors".into(),
        ));
    }
    match known.gguf {
        Some(_) => Ok(candidates_of(known).collect()),
        None => {
            Err(invalid_argument(format!("`family` is like {}, which has no GGUF form", known.model_type)))
        }
    }
}

impl Reader<'_> {
    /// The whole name of one of the architecture's keys.
    pub fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }

    pub fn tensor(&self, layer: usize, name: &str) -> Option<&StoredTensor> {
        self.tensors.get(&tensor_name(layer, name))
    }

    /// The families that have this architecture. There is at least one.
    fn families(&self) -> Result<Vec<Candidate>> {
        let all = Family::all().flat_map(candidates_of);
        let own: Vec<_> =
            all.clone().filter(|candidate| candidate.gguf.architecture == self.architecture).collect();
        if own.is_empty() {
            let unknown = unknown_name(self.architecture, all.map(|candidate| candidate.gguf.architecture));
            return Err(unsupported(&self.metadata.path, format!("`general.architecture` is {unknown}")));
        }
        Ok(own)
    }

    /// The first candidate with the file's score, and with a shared expert if the file has one. Files from before the
    /// score's key have a selection bias only with a sigmoid.
    fn choose_family(
        &self,
        candidates: &[Candidate],
        has_selection_bias: bool,
        has_shared_expert: bool,
    ) -> Result<Candidate> {
        let key = self.key("expert_gating_func");
        let with = |score| {
            let scored = candidates.iter().copied().filter(|candidate| candidate.router.score == score);
            scored.min_by_key(|candidate| has_shared_expert && candidate.family.shared_expert.is_none())
        };
        let named = match self.metadata.get::<usize>(&key)? {
            None | Some(0) => {
                let likely = if has_selection_bias { Score::Sigmoid } else { Score::Softmax };
                return Ok(with(candidates[0].gguf.default_score.unwrap_or(likely)).unwrap_or(candidates[0]));
            }
            Some(1) => Score::Softmax,
            Some(2) => Score::Sigmoid,
            Some(4) => Score::SqrtSoftplus,
            Some(_) => {
                return Err(self
                    .metadata
                    .wrong(&key, "1 for a softmax, 2 for a sigmoid or 4 for the root of a softplus"));
            }
        };
        with(named).ok_or_else(|| self.metadata.unapplied(&key))
    }

    fn gate(&self, router: &Router, renormalize: Setting<bool>, experts: usize) -> Result<Gate> {
        let metadata = self.metadata;
        let norm_key = self.key(renormalize.key().unwrap_or("expert_weights_norm"));
        let renormalize = self.allowed(&norm_key, metadata.get(&norm_key)?, renormalize)?;
        // llama.cpp takes a scale of zero as no scale, and has no default for any family.
        let scale_key = self.key("expert_weights_scale");
        let has_scale = metadata.values.get(&scale_key).is_some_and(|scale| !is_zero(scale));
        let given = if has_scale { metadata.get(&scale_key)? } else { router.scale.key().map(|_| 1.0) };
        let scale = self.allowed(&scale_key, given, router.scale)?;
        let gate = router.gate(metadata.top_k(&self.key("expert_used_count"), experts)?, renormalize, scale);

        let (count_key, keep_key) = (self.key("expert_group_count"), self.key("expert_group_used_count"));
        let Some(count @ 2..) = metadata.get::<usize>(&count_key)? else { return Ok(gate) };
        let groups = router.groups.ok_or_else(|| metadata.unapplied(&count_key))?;
        let gate = groups.limit(gate, count, metadata.size(&keep_key)?);
        metadata.check_groups(gate, experts, [&count_key, &keep_key])
    }

    /// The value `given` under `key`, which must agree with a `setting` that the family fixes.
    fn allowed<T: Copy + PartialEq>(&self, key: &str, given: Option<T>, setting: Setting<T>) -> Result<T> {
        match (setting, given) {
            (Setting::Fixed(fixed), Some(given)) if given != fixed => Err(self.metadata.unapplied(key)),
            _ => Ok(given.unwrap_or(setting.default())),
        }
    }

    fn refuse_unapplied_keys(&self, applied: &[&str]) -> Result<()> {
        let own_prefix = self.key("");
        let is_unapplied = |(key, value): &(&String, &Value)| {
            let is_listed = key
                .strip_prefix(&own_prefix)
                .is_some_and(|own| UNAPPLIED_KEYS.contains(&own) && !applied.contains(&own));
            (is_listed && !is_zero(value)) || UNAPPLIED_PREFIXES.iter().any(|prefix| key.starts_with(prefix))
        };
        self.metadata
            .values
            .iter()
            .find(is_unapplied)
            .map_or(Ok(()), |(key, _)| Err(self.metadata.unapplied(key)))
    }
}

/// That of expert 0, where each has its own.
fn tensor_name(layer: usize, name: &str) -> String {
    NAMING.block.replace("{n}", &layer.to_string()) + &name.replace("{e}", "0")
}

/// The inputs of a down projection, which are its expert's width.
fn inputs_of(down: &StoredTensor) -> Result<usize> {
    let inputs = down.shape.last().copied().filter(|inputs| (1..=1_000_000_000).contains(inputs));
    inputs.ok_or_else(|| down.wrong(&format!("has shape {:?}, expected 1 to 10^9 inputs", down.shape)))
}

/// Whether a number is zero, or a list with one for each layer has only zeros.
fn is_zero(value: &Value) -> bool {
    value.as_array().map_or(value.as_f64() == Some(0.0), |list| list.iter().all(is_zero))
}
