//! Describing the block from a GGUF header, with llama.cpp's keys and defaults.
//!
//! Which layers have experts, and how wide those are, is read off the tensors: older files lack the keys.

use std::collections::BTreeMap;

use moe_core::{Gate, Result};
use serde_json::Value;

use crate::container::{Metadata, StoredTensor};
use crate::description::{Description, Summary};
use crate::error::{file_error, missing_tensor, unsupported};
use crate::families::naming::{GGUF, Naming};
use crate::families::{FAMILIES, Family, GgufFamily, Router, Score, Setting, SharedWidth};
use crate::quant::Quantization;

/// Keys that start so mean that a rotation was folded into the weights, which the tokens would need too.
const UNAPPLIED_PREFIXES: &[&str] = &["prism.hadamard."];
/// The architecture's keys that change the block's result unless they are zero, and that we do not apply.
const UNAPPLIED_KEYS: &[&str] =
    &["swiglu_clamp_exp", "swiglu_clamp_shexp", "moe_latent_size", "expert_group_scale", "experts_per_group"];
/// The naming of today's files. The others differ from it only in the routed experts.
const NAMING: &Naming = &GGUF[0];

struct Reader<'a> {
    metadata: &'a Metadata,
    tensors: &'a BTreeMap<String, StoredTensor>,
    architecture: &'a str,
}

pub(super) fn describe(metadata: &Metadata, tensors: &BTreeMap<String, StoredTensor>) -> Result<Description> {
    let file =
        Reader { metadata, tensors, architecture: metadata.get("general.architecture")?.unwrap_or_default() };
    let candidates = file.families()?;
    file.refuse_unapplied_keys()?;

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

    let has_selection_bias = file.tensor(first, NAMING.selection_bias).is_some();
    let (family, stored_as) = file.choose_family(&candidates, has_selection_bias)?;
    let experts = metadata.size(&file.key("expert_count"))?;
    let stored_shared_width = file.tensor(first, NAMING.shared.down[0]).map(inputs_of).transpose()?;
    let (shared_width, shared_count_key) = match family.shared_expert.as_ref().map(|shared| &shared.width) {
        None => (None, None),
        Some(SharedWidth::Experts(Setting::Key(..))) => {
            let key = file.key("expert_shared_count");
            let counted = metadata.get::<usize>(&key)?.map(|count| count.saturating_mul(width));
            (counted.or(stored_shared_width).filter(|&width| width > 0), Some(key))
        }
        Some(SharedWidth::Key(_) | SharedWidth::Experts(Setting::Fixed(_))) => {
            (stored_shared_width.or(Some(width)), None)
        }
    };
    Ok(Description {
        summary: Summary {
            model_type: family.model_type,
            layers,
            moe_layers,
            hidden: metadata.size(&file.key("embedding_length"))?,
            width,
            experts,
            shared_width,
            gate: file.gate(&family.router, stored_as, experts)?,
            declared_format: None,
        },
        namings: &GGUF,
        activation: family.activation.default(),
        has_router_bias: family.router.has_bias.default(),
        // llama.cpp takes this tensor as optional.
        has_selection_bias: family.router.has_selection_bias && has_selection_bias,
        has_expert_biases: family.has_expert_biases,
        has_shared_gate: family.shared_expert.as_ref().is_some_and(|shared| shared.has_gate),
        shared_count_key,
        weighs_inputs: family.weighs_inputs,
        sequence_capacity: family.sequence_capacity.map(Setting::default),
        declared_dtype: None,
        quantization: Quantization::default(),
    })
}

type Candidate = (&'static Family, &'static GgufFamily);

impl Reader<'_> {
    /// The whole name of one of the architecture's keys.
    fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }

    fn tensor(&self, layer: usize, name: &str) -> Option<&StoredTensor> {
        self.tensors.get(&tensor_name(layer, name))
    }

    /// The families that have this architecture. There is at least one.
    fn families(&self) -> Result<Vec<Candidate>> {
        let all = FAMILIES.iter().filter_map(|family| Some((family, family.gguf.as_ref()?)));
        let own: Vec<_> = all.clone().filter(|(_, gguf)| gguf.architecture == self.architecture).collect();
        if own.is_empty() {
            let mut known: Vec<_> = all.map(|(_, gguf)| gguf.architecture).collect();
            known.sort_unstable();
            known.dedup();
            let cause = format!("is {:?}; supported are {}", self.architecture, known.join(", "));
            return Err(unsupported(&self.metadata.path, format!("`general.architecture` {cause}")));
        }
        Ok(own)
    }

    /// The candidate with the file's score. Files from before the key have a selection bias only with a sigmoid.
    fn choose_family(&self, candidates: &[Candidate], has_selection_bias: bool) -> Result<Candidate> {
        let key = self.key("expert_gating_func");
        let with = |score| candidates.iter().copied().find(|(family, _)| family.router.score == score);
        let named = match self.metadata.get::<usize>(&key)? {
            None | Some(0) => {
                let likely = if has_selection_bias { Score::Sigmoid } else { Score::Softmax };
                return Ok(with(likely).unwrap_or(candidates[0]));
            }
            Some(1) => Score::Softmax,
            Some(2) => Score::Sigmoid,
            Some(_) => return Err(self.metadata.wrong(&key, "1 for a softmax or 2 for a sigmoid")),
        };
        with(named).ok_or_else(|| self.metadata.unapplied(&key))
    }

    fn gate(&self, router: &Router, stored_as: &GgufFamily, experts: usize) -> Result<Gate> {
        let metadata = self.metadata;
        let norm_key = self.key(stored_as.renormalize.key().unwrap_or("expert_weights_norm"));
        let renormalize = self.allowed(&norm_key, metadata.get(&norm_key)?, stored_as.renormalize)?;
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

    fn refuse_unapplied_keys(&self) -> Result<()> {
        let own_prefix = self.key("");
        let is_unapplied = |(key, value): &(&String, &Value)| {
            let is_listed = key.strip_prefix(&own_prefix).is_some_and(|own| UNAPPLIED_KEYS.contains(&own));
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
