//! GPT-OSS, and the families that took its clamped SwiGLU.

use super::*;

pub(super) const FAMILIES: &[Family] = &[GPT_OSS, PRIVACY_FILTER, MINIMAX_M3];

const GPT_OSS: Family = Family {
    model_type: "gpt_oss",
    gguf: gguf("gpt-oss", Fixed(true)),
    namings: &naming::GPT_OSS,
    router: Router { has_bias: Fixed(true), ..RENORMALIZED_SOFTMAX },
    // Its config has a `hidden_act`, which the model does not use.
    activation: ActivationRule::ClampedSwiGlu {
        limit: Key("swiglu_limit", 7.0),
        alpha: Key("swiglu_alpha", 1.702),
    },
    has_expert_biases: true,
    ..PLAIN
};

const PRIVACY_FILTER: Family =
    Family { model_type: "openai_privacy_filter", namings: &[naming::PRIVACY_FILTER], ..GPT_OSS.unnamed() };

const MINIMAX_M3: Family = Family {
    model_type: "minimax_m3_vl",
    aliases: &["minimax_m3_vl_text", "minimax_m3"],
    gguf: gguf("minimax-m3", NORM_BY_KEY),
    namings: &naming::MINIMAX_M3,
    neutral_values: &[("use_routing_bias", &["true"])],
    moe_layers: MoeLayers::Typed(&MoeLayers::ByFrequency(Fixed(0))),
    router: Router { scale: Key("routed_scaling_factor", 2.0), ..BIASED_SIGMOID },
    activation: GPT_OSS.activation,
    shared_expert: shared_expert(SharedWidth::Key("shared_intermediate_size")),
    ..PLAIN
};
