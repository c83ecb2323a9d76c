//! Mixtral and Granite, and the families that route as they do: by the softmax of the chosen logits.

use super::*;

pub(super) const FAMILIES: &[Family] =
    &[MIXTRAL, MINIMAX, GRANITE, GRANITE_SHARED, GRANITE_SWA, GRANITE_HYBRID, JETMOE, ARIA, HUNYUAN_V1];

const MIXTRAL: Family = Family {
    model_type: "mixtral",
    gguf: gguf("llama", Fixed(true)),
    namings: &[naming::MIXTRAL, naming::FUSED],
    router: RENORMALIZED_SOFTMAX,
    ..PLAIN
};

const MINIMAX: Family = Family {
    model_type: "minimax",
    gguf: gguf("minimax-01", Fixed(true)),
    outside_block: Some(
        "the model multiplies the output by `mlp_beta_factor`, and the residual by `mlp_alpha_factor`",
    ),
    ..MIXTRAL.unnamed()
};

const GRANITE: Family = Family {
    model_type: "granitemoe",
    gguf: gguf("granitemoe", Fixed(true)),
    namings: &naming::GRANITE,
    outside_block: Some("the model multiplies the output by `residual_multiplier`"),
    ..MIXTRAL.unnamed()
};

/// Its shared MLP lies beside the MoE module, and is loaded as the shared expert.
const GRANITE_SHARED: Family = Family {
    model_type: "granitemoeshared",
    gguf: GRANITE.gguf,
    shared_expert: shared_expert(SharedWidth::Optional(Key("shared_intermediate_size", 0))),
    ..GRANITE.unnamed()
};

const GRANITE_SWA: Family = Family {
    model_type: "granitemoe_swa",
    gguf: Some(GgufFamily {
        namings: &naming::GGUF_GRANITE_SWA,
        ..GgufFamily::new("granite_swa", Fixed(true))
    }),
    ..GRANITE_SHARED.unnamed()
};

const GRANITE_HYBRID: Family = Family {
    model_type: "granitemoehybrid",
    gguf: gguf("granitehybrid", Fixed(true)),
    shared_expert: shared_expert(SharedWidth::Optional(Key("shared_intermediate_size", 1024))),
    ..GRANITE.unnamed()
};

const JETMOE: Family = Family {
    model_type: "jetmoe",
    namings: &[naming::JETMOE],
    activation: ActivationRule::Named { key: "activation_function", choices: GATED },
    outside_block: Some("the attention has experts too"),
    ..MIXTRAL.unnamed()
};

const ARIA: Family = Family {
    model_type: "aria",
    aliases: &["aria_text"],
    namings: &naming::ARIA,
    spellings: &[("num_local_experts", "moe_num_experts"), ("num_experts_per_tok", "moe_topk")],
    // Its routed experts use SiLU whatever the key says, and its shared expert heeds the key.
    activation: ActivationRule::Named { key: "hidden_act", choices: &[("silu", Activation::SwiGlu)] },
    shared_expert: shared_experts(Key("moe_num_shared_experts", 2)),
    ..MIXTRAL.unnamed()
};

const HUNYUAN_V1: Family = Family {
    model_type: "hunyuan_v1_moe",
    gguf: gguf("hunyuan-moe", Fixed(true)),
    namings: &naming::HUNYUAN_V1,
    spellings: &[("num_experts_per_tok", "moe_topk")],
    shared_expert: shared_experts(Fixed(1)),
    ..MIXTRAL.unnamed()
};
