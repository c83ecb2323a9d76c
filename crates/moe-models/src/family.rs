//! What differs between model families. One loader reads these descriptions, whose defaults are transformers'.

use std::collections::HashSet;

use moe_core::{Activation, Gate, GroupScore, Result};

use crate::config::Config;
use crate::naming::{DEEPSEEK, FUSED, GPT_OSS, GRANITE, LLAMA4, MIXTRAL, Naming, SEPARATE, SWITCH};
use crate::settings::Settings;

pub(crate) struct Family {
    pub model_type: &'static str,
    /// The config's key for `I`.
    pub width_key: &'static str,
    /// The ways that its tensors are named in safetensors.
    pub namings: &'static [Naming],
    /// Changes the plainest block, a softmax router in every layer, into this family's.
    pub describe: fn(&mut Config, &Settings) -> Result<()>,
}

const WIDTH: &str = "intermediate_size";
const MOE_WIDTH: &str = "moe_intermediate_size";

pub(crate) const FAMILIES: &[Family] = &[
    Family { model_type: "mixtral", width_key: WIDTH, namings: &[MIXTRAL, FUSED], describe: renormalized },
    Family { model_type: "granitemoe", width_key: WIDTH, namings: &GRANITE, describe: renormalized },
    Family { model_type: "olmoe", width_key: WIDTH, namings: &[SEPARATE, FUSED], describe: olmoe },
    Family { model_type: "qwen2_moe", width_key: MOE_WIDTH, namings: &[SEPARATE, FUSED], describe: qwen2 },
    Family { model_type: "qwen3_moe", width_key: MOE_WIDTH, namings: &[SEPARATE, FUSED], describe: qwen3 },
    Family { model_type: "deepseek_v2", width_key: MOE_WIDTH, namings: &DEEPSEEK, describe: deepseek_v2 },
    Family { model_type: "deepseek_v3", width_key: MOE_WIDTH, namings: &DEEPSEEK, describe: deepseek_v3 },
    Family { model_type: "glm4_moe", width_key: MOE_WIDTH, namings: &DEEPSEEK, describe: glm4 },
    Family { model_type: "gpt_oss", width_key: WIDTH, namings: &[GPT_OSS], describe: gpt_oss },
    Family { model_type: "llama4_text", width_key: WIDTH, namings: &[LLAMA4], describe: llama4 },
    Family { model_type: SWITCH_TYPE, width_key: "d_ff", namings: &[SWITCH], describe: switch },
];

/// The one family that has no key for `K`, and no gate.
pub(crate) const SWITCH_TYPE: &str = "switch_transformers";

fn renormalized(config: &mut Config, _: &Settings) -> Result<()> {
    config.summary.gate = config.summary.gate.renormalize();
    Ok(())
}

fn renormalize_if(config: &mut Config, settings: &Settings, key: &str, default: bool) -> Result<()> {
    if settings.flag(key, default)? { renormalized(config, settings) } else { Ok(()) }
}

/// A set, because every layer is looked up in it, and a config may list millions.
fn layer_set(settings: &Settings, key: &str) -> Result<Option<HashSet<usize>>> {
    Ok(settings.counts(key)?.map(HashSet::from_iter))
}

fn olmoe(config: &mut Config, settings: &Settings) -> Result<()> {
    renormalize_if(config, settings, "norm_topk_prob", false)
}

fn qwen3(config: &mut Config, settings: &Settings) -> Result<()> {
    let step = settings.count("decoder_sparse_step")?.unwrap_or(1);
    let dense = layer_set(settings, "mlp_only_layers")?.unwrap_or_default();
    config.summary.moe_layers.retain(|layer| (layer + 1).is_multiple_of(step) && !dense.contains(layer));
    olmoe(config, settings)
}

fn qwen2(config: &mut Config, settings: &Settings) -> Result<()> {
    config.summary.shared_width = Some(settings.size(&["shared_expert_intermediate_size"])?);
    config.has_shared_gate = true;
    qwen3(config, settings)
}

/// What the DeepSeeks and GLM differ in when a key is missing.
struct Defaults {
    dense_layers: usize,
    shared_experts: usize,
    /// How many there are, and how many are kept.
    groups: [usize; 2],
    scale: f32,
}

fn grouped(
    config: &mut Config,
    settings: &Settings,
    score: Option<GroupScore>,
    defaults: Defaults,
) -> Result<()> {
    let dense = settings.count("first_k_dense_replace")?.unwrap_or(defaults.dense_layers);
    config.summary.moe_layers.retain(|&layer| layer >= dense);
    // Here alone, `null` is not the default.
    let default = if settings.values.contains_key("n_shared_experts") { 0 } else { defaults.shared_experts };
    let shared = settings.count("n_shared_experts")?.unwrap_or(default);
    config.summary.shared_width = (shared > 0).then(|| shared.saturating_mul(config.summary.width));
    config.summary.gate =
        config.summary.gate.scale(settings.positive("routed_scaling_factor", defaults.scale)?);
    let count = settings.count("n_group")?.unwrap_or(defaults.groups[0]);
    let keep = settings.count("topk_group")?.unwrap_or(defaults.groups[1]);
    if let Some(score) = score.filter(|_| count > 1 && keep != count) {
        config.summary.gate = config.summary.gate.groups(count, keep, score);
    }
    Ok(())
}

/// transformers ignores this key, but a model that sets another was trained with it.
fn expect_scoring(settings: &Settings, own: &str) -> Result<()> {
    match settings.text("scoring_func")? {
        Some(other) if other != own => {
            Err(settings.wrong("scoring_func", &format!("{own:?} in this family")))
        }
        _ => Ok(()),
    }
}

fn deepseek_v2(config: &mut Config, settings: &Settings) -> Result<()> {
    let score = match settings.text("topk_method")? {
        None | Some("greedy") => None,
        Some("group_limited_greedy") => Some(GroupScore::Best),
        _ => return Err(settings.wrong("topk_method", "\"greedy\" or \"group_limited_greedy\"")),
    };
    expect_scoring(settings, "softmax")?;
    // transformers ignores `norm_topk_prob` here, but llama.cpp heeds a GGUF file's key.
    renormalize_if(config, settings, "expert_weights_norm", false)?;
    grouped(
        config,
        settings,
        score,
        Defaults { dense_layers: 0, shared_experts: 2, groups: [1, 1], scale: 1.0 },
    )
}

fn biased_sigmoid(config: &mut Config, settings: &Settings, defaults: Defaults) -> Result<()> {
    expect_scoring(settings, "sigmoid")?;
    (config.summary.gate, config.has_selection_bias) = (Gate::sigmoid(config.summary.gate.top_k()), true);
    renormalize_if(config, settings, "norm_topk_prob", true)?;
    grouped(config, settings, Some(GroupScore::BestTwo), defaults)
}

fn deepseek_v3(config: &mut Config, settings: &Settings) -> Result<()> {
    biased_sigmoid(
        config,
        settings,
        Defaults { dense_layers: 3, shared_experts: 1, groups: [8, 4], scale: 2.5 },
    )
}

fn glm4(config: &mut Config, settings: &Settings) -> Result<()> {
    biased_sigmoid(
        config,
        settings,
        Defaults { dense_layers: 1, shared_experts: 1, groups: [1, 1], scale: 1.0 },
    )
}

fn gpt_oss(config: &mut Config, settings: &Settings) -> Result<()> {
    let (limit, alpha) = (settings.positive("swiglu_limit", 7.0)?, settings.positive("swiglu_alpha", 1.702)?);
    config.activation = Activation::ClampedSwiGlu { limit, alpha };
    (config.has_router_bias, config.has_biases) = (true, true);
    renormalized(config, settings)
}

fn llama4(config: &mut Config, settings: &Settings) -> Result<()> {
    let (listed, step) =
        (layer_set(settings, "moe_layers")?, settings.count("interleave_moe_layer_step")?.unwrap_or(1));
    let is_moe = |layer: &usize| {
        listed.as_ref().map_or((layer + 1).is_multiple_of(step), |listed| listed.contains(layer))
    };
    config.summary.moe_layers.retain(is_moe);
    config.summary.shared_width = Some(config.summary.width);
    (config.summary.gate, config.weighs_inputs) = (Gate::sigmoid(config.summary.gate.top_k()), true);
    Ok(())
}

fn switch(config: &mut Config, settings: &Settings) -> Result<()> {
    let sparse = settings.count("num_sparse_encoder_layers")?.unwrap_or(3).max(1);
    let step = settings.count("encoder_sparse_step")?.unwrap_or(config.summary.layers / sparse);
    config.summary.moe_layers.retain(|layer| step == 1 || layer.checked_rem(step) == Some(1));
    config.sequence_capacity = Some(settings.count("expert_capacity")?.unwrap_or(64));
    config.has_router_bias = settings.flag("router_bias", false)?;
    Ok(())
}
