//! The families with latent projections or norms inside their block.

use moe_core::NormPlace;

use super::deepseek::{DEEPSEEK_V3, GLM4, KIMI_LINEAR_KEYS};
use super::*;
use crate::families::Setting::NullableKey;

pub(super) const FAMILIES: &[Family] = &[NEMOTRON_H, KIMI_K3, GEMMA4, DIFFUSION_GEMMA, AXK1];

const NEMOTRON_H: Family = Family {
    model_type: "nemotron_h",
    gguf: gguf("nemotron_h_moe", NORM_BY_KEY),
    namings: &naming::NEMOTRON_H,
    spellings: &[("layers_block_type", "layer_types")],
    neutral_values: &[("mlp_bias", &["false"])],
    moe_layers: MoeLayers::BlockKinds,
    activation: ActivationRule::Named {
        key: "mlp_hidden_act",
        choices: &[
            ("relu2", Activation::ReluSquared),
            ("relu", Activation::Relu),
            ("gelu", Activation::Gelu),
        ],
    },
    shared_expert: shared_expert(SharedWidth::Key("moe_shared_expert_intermediate_size")),
    extras: Extras { latent_key: Some("moe_latent_size"), ..Extras::NONE },
    ..GLM4.unnamed()
};

/// transformers does not have this family. Its arithmetic and its names are those that SGLang, TensorRT-LLM and
/// Megatron-Bridge agree on.
pub(super) const KIMI_K3: Family = Family {
    model_type: "kimi_k3",
    gguf: Some(GgufFamily { namings: &[naming::KIMI_K3_GGUF], ..GgufFamily::new("kimi-k3", NORM_BY_KEY) }),
    namings: &[naming::KIMI_K3],
    spellings: KIMI_LINEAR_KEYS,
    neutral_values: &[("hidden_act", &["\"situ\""])],
    moe_layers: MoeLayers::ByFrequency(Key("first_k_dense_replace", 1)),
    // Without a cap the up value stays as it is, as it does under so large a one.
    activation: ActivationRule::SoftCappedSwiGlu([
        NullableKey("activation_situ_beta", 1.0),
        NullableKey("activation_situ_linear_beta", 1e18),
    ]),
    extras: Extras {
        latent_key: Some("routed_expert_hidden_size"),
        norms: &[(NormPlace::ExpertsOutput, Key("latent_moe_use_norm", false))],
        ..Extras::NONE
    },
    outside_block: Some("the model attends over the outputs of earlier layers instead of adding them up"),
    ..GLM4.unnamed()
};

const GEMMA4: Family = Family {
    model_type: "gemma4",
    aliases: &["gemma4_text"],
    gguf: Some(GgufFamily { namings: &naming::GEMMA4_GGUF, ..GgufFamily::new("gemma4", Fixed(true)) }),
    namings: &naming::GEMMA4,
    spellings: &[("num_experts_per_tok", "top_k_experts")],
    neutral_values: &[("enable_moe_block", &["true"])],
    width_key: "moe_intermediate_size",
    router: RENORMALIZED_SOFTMAX,
    activation: ActivationRule::Named {
        key: "hidden_activation",
        choices: &[
            ("gelu_pytorch_tanh", Activation::GeGluTanh),
            ("gelu", Activation::GeGlu),
            ("silu", Activation::SwiGlu),
        ],
    },
    extras: Extras {
        norms: &[
            (NormPlace::Router, Fixed(true)),
            (NormPlace::ExpertsInput, Fixed(true)),
            (NormPlace::ExpertsOutput, Fixed(true)),
        ],
        has_expert_scales: true,
        ..Extras::NONE
    },
    outside_block: Some(
        "the model gives the block its residual stream with no norm, adds a dense MLP's output to the block's, and norms the sum",
    ),
    ..PLAIN
};

const DIFFUSION_GEMMA: Family = Family {
    model_type: "diffusion_gemma",
    aliases: &["diffusion_gemma_text"],
    namings: &naming::DIFFUSION_GEMMA,
    ..GEMMA4.unnamed()
};

const AXK1: Family = Family {
    model_type: "axk1",
    namings: &naming::AXK1,
    moe_layers: MoeLayers::Typed(&MoeLayers::ByFrequency(Key("first_k_dense_replace", 1))),
    extras: Extras { norms: &[(NormPlace::Output, Fixed(true))], ..Extras::NONE },
    ..DEEPSEEK_V3.unnamed()
};
