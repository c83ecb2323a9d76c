//! The families that limit the operands of their SwiGLU, with a clamp or a soft cap.

use moe_core::GroupScore;

use super::deepseek::GLM4;
use super::*;
use crate::families::{Clamp, Groups, Limits};

pub(super) const FAMILIES: &[Family] =
    &[DEEPSEEK_V4, GLM5_NEXT, HY_V4, HY_V4_VL, STEP3P7, BAILING_HYBRID, INKLING2, INKLING2_LOOP];

const SILU: (&str, &[&str]) = ("hidden_act", &["\"silu\""]);
const LIMIT: Limits = Limits::Common("swiglu_limit", 10.0);
const BEFORE_SILU: Clamp = Clamp { follows_silu: false, routed: LIMIT, shared: LIMIT };
const AFTER_SILU: Clamp = Clamp {
    follows_silu: true,
    routed: Limits::ByLayer("swiglu_limits"),
    shared: Limits::ByLayer("swiglu_limits_shared"),
};
const HYPER_CONNECTIONS: Option<&str> =
    Some("a hyper-connection mixes the input from several streams, and weighs the output");

/// SGLang's FP8 exports call the family `deepseek_ref`, and may lack the scale. The defaults are then those of DeepSeek's
/// own configs: Flash's, which is also transformers', and Pro's.
const SCALED_SIGMOID: Router =
    Router { scale: Setting::KeyBySize("routed_scaling_factor", 1.5, (7168, 2.5)), ..BIASED_SIGMOID };

const DEEPSEEK_V4: Family = Family {
    model_type: "deepseek_v4",
    aliases: &["deepseek_ref"],
    gguf: Some(GgufFamily {
        default_score: Some(Score::SqrtSoftplus),
        ..GgufFamily::new("deepseek4", NORM_BY_KEY)
    }),
    namings: &naming::DEEPSEEK_V4,
    // transformers always renormalises, but DeepSeek's own code would not.
    neutral_values: &[SILU, ("norm_topk_prob", &["true"])],
    width_key: "moe_intermediate_size",
    router: Router { score: Score::SqrtSoftplus, alternative: Some(&SCALED_SIGMOID), ..SCALED_SIGMOID },
    activation: ActivationRule::SwiGluWith(BEFORE_SILU),
    shared_expert: shared_experts(Fixed(1)),
    extras: Extras { token_id_layers: Some(Key("num_hash_layers", 3)), ..Extras::NONE },
    outside_block: HYPER_CONNECTIONS,
    ..PLAIN
};

const GLM5_NEXT: Family = Family {
    model_type: "glm5_next",
    aliases: &["glm5_next_text"],
    gguf: gguf("glm5-next", NORM_BY_KEY),
    neutral_values: &[SILU],
    moe_layers: MoeLayers::Typed(&MoeLayers::AfterDense(Fixed(3))),
    router: Router { scale: Key("routed_scaling_factor", 2.5), ..GLM4.router },
    activation: ActivationRule::SwiGluWith(BEFORE_SILU),
    outside_block: HYPER_CONNECTIONS,
    ..GLM4.unnamed()
};

const HY_V4: Family = Family {
    model_type: "hy_v4",
    gguf: gguf("hy_v4", NORM_BY_KEY),
    namings: &naming::HY_V4,
    moe_layers: TYPED_OR_FIRST_DENSE,
    router: Router { scale: Key("routed_scaling_factor", 2.827), ..GLM4.router },
    activation: ActivationRule::SwiGluWith(Clamp { shared: Limits::Unclamped, ..BEFORE_SILU }),
    ..GLM5_NEXT.unnamed()
};

const HY_V4_VL: Family = Family { model_type: "hy_v4_vl", aliases: &["hy_v4_vl_text"], ..HY_V4.unnamed() };

const STEP3P7: Family = Family {
    model_type: "step3p7",
    aliases: &["step3p5"],
    gguf: gguf("step35", NORM_BY_KEY),
    namings: &naming::STEP3P7,
    spellings: &[
        ("num_local_experts", "moe_num_experts"),
        ("num_local_experts", "n_routed_experts"),
        ("num_experts_per_tok", "moe_top_k"),
        ("share_expert_dim", "share_expert_dims"),
        ("scoring_func", "moe_router_activation"),
    ],
    neutral_values: &[SILU, ("use_moe_router_bias", &["true"]), ("norm_expert_weight", &["true"])],
    width_key: "moe_intermediate_size",
    moe_layers: MoeLayers::Typed(&MoeLayers::Enumerated { list: "moe_layers_enum", dense: Fixed(3) }),
    router: Router { scale: Key("moe_router_scaling_factor", 1.0), ..BIASED_SIGMOID },
    activation: ActivationRule::SwiGluWith(AFTER_SILU),
    shared_expert: shared_expert(SharedWidth::Key("share_expert_dim")),
    ..PLAIN
};

const BAILING_HYBRID: Family = Family {
    model_type: "bailing_hybrid",
    gguf: gguf("bailingmoe3", NORM_BY_KEY),
    namings: &naming::BAILING_HYBRID,
    spellings: &[
        ("num_experts_per_tok", "num_experts_per_token"),
        ("norm_topk_prob", "moe_renormalize"),
        ("n_group", "num_expert_group"),
        ("n_shared_experts", "num_shared_experts"),
        ("swiglu_limits", "expert_swiglu_limit_list"),
        ("swiglu_limits_shared", "share_expert_swiglu_limit_list"),
    ],
    neutral_values: &[SILU],
    moe_layers: MoeLayers::Typed(&first_k_dense(2)),
    router: Router {
        groups: Some(Groups::Always { score: GroupScore::BestTwo, count: 8, keep: 4 }),
        ..GLM5_NEXT.router
    },
    activation: ActivationRule::SwiGluWith(AFTER_SILU),
    ..GLM4.unnamed()
};

const INKLING2: Family = Family {
    model_type: "inkling2",
    aliases: &["inkling2_text"],
    namings: &naming::INKLING2,
    spellings: &[("routed_scaling_factor", "route_scale")],
    width_key: "moe_intermediate_size",
    router: Router { scale: Key("routed_scaling_factor", 8.0), ..BIASED_SIGMOID },
    activation: ActivationRule::SoftCappedSwiGlu([Key("mlp_gate_softcap", 4.0), Key("mlp_up_softcap", 25.0)]),
    outside_block: Some(
        "the model convolves the output along the sequence, and attends over the outputs of earlier layers",
    ),
    ..PLAIN
};

const INKLING2_LOOP: Family =
    Family { model_type: "inkling2_loop", aliases: &["inkling2_loop_text"], ..INKLING2.unnamed() };
