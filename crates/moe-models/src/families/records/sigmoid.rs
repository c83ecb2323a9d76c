//! Other families that score each expert with a sigmoid.

use super::*;

pub(super) const FAMILIES: &[Family] = &[LLAMA4, MINIMAX_M2, AFMOE, HY_V3, LAGUNA, LFM2, FLINT];

const LLAMA4: Family = Family {
    model_type: "llama4_text",
    aliases: &["llama4"],
    gguf: gguf("llama4", Fixed(false)),
    namings: &naming::LLAMA4,
    moe_layers: MoeLayers::ListedOrEvery { list: "moe_layers", step: Key("interleave_moe_layer_step", 1) },
    router: Router { score: Score::Sigmoid, ..SOFTMAX },
    shared_expert: shared_experts(Fixed(1)),
    weighs_inputs: true,
    ..PLAIN
};

const MINIMAX_M2: Family = Family {
    model_type: "minimax_m2",
    gguf: gguf("minimax-m2", Fixed(true)),
    namings: &naming::MINIMAX_M2,
    neutral_values: &[("use_routing_bias", &["true"])],
    router: BIASED_SIGMOID,
    ..PLAIN
};

const AFMOE: Family = Family {
    model_type: "afmoe",
    gguf: gguf("afmoe", NORM_BY_KEY),
    namings: &naming::AFMOE,
    spellings: &[("scoring_func", "score_func")],
    neutral_values: &[("route_norm", &["true"]), ("n_group", &["1"])],
    width_key: "moe_intermediate_size",
    moe_layers: MoeLayers::AfterDense(Key("num_dense_layers", 1)),
    router: Router { scale: Key("route_scale", 1.0), ..BIASED_SIGMOID },
    shared_expert: shared_experts(Key("num_shared_experts", 2)),
    outside_block: Some("the model applies `post_mlp_layernorm` to the output"),
    ..PLAIN
};

const HY_V3: Family = Family {
    model_type: "hy_v3",
    gguf: Some(GgufFamily { namings: &naming::GGUF_HY_V3, ..GgufFamily::new("hy_v3", NORM_BY_KEY) }),
    namings: &naming::HY_V3,
    neutral_values: &[("route_norm", &["true"]), ("moe_router_use_sigmoid", &["true"])],
    width_key: "moe_intermediate_size",
    moe_layers: TYPED_OR_FIRST_DENSE,
    router: Router { scale: Key("router_scaling_factor", 2.826), ..BIASED_SIGMOID },
    shared_expert: shared_experts(Key("num_shared_experts", 1)),
    ..PLAIN
};

const LAGUNA: Family = Family {
    model_type: "laguna",
    gguf: gguf("laguna", NORM_BY_KEY),
    namings: &naming::LAGUNA,
    neutral_values: &[
        ("moe_router_logit_softcapping", &["0"]),
        ("moe_apply_router_weight_on_input", &["false"]),
    ],
    width_key: "moe_intermediate_size",
    moe_layers: TYPED_OR_FIRST_DENSE,
    router: Router { scale: Key("moe_routed_scaling_factor", 1.0), ..BIASED_SIGMOID },
    shared_expert: shared_expert(SharedWidth::Key("shared_expert_intermediate_size")),
    ..PLAIN
};

const LFM2: Family = Family {
    model_type: "lfm2_moe",
    gguf: gguf("lfm2moe", Fixed(true)),
    namings: &naming::LFM2,
    width_key: "moe_intermediate_size",
    moe_layers: MoeLayers::AfterDense(Key("num_dense_layers", 2)),
    router: Router {
        renormalize: Key("norm_topk_prob", true),
        scale: Key("routed_scaling_factor", 1.0),
        has_selection_bias: Key("use_expert_bias", true),
        ..BIASED_SIGMOID
    },
    activation: ActivationRule::Fixed(Activation::SwiGlu),
    ..PLAIN
};

const FLINT: Family = Family {
    model_type: "flint",
    gguf: gguf("flint", NORM_BY_KEY),
    width_key: "moe_intermediate_size",
    moe_layers: MoeLayers::EveryExcept {
        step: Key("decoder_sparse_step", 1),
        except: "mlp_only_layers",
        default: &[0, 1],
    },
    router: Router { score: Score::Sigmoid, renormalize: Key("norm_topk_prob", true), ..SOFTMAX },
    shared_expert: shared_expert(SharedWidth::Key("shared_expert_intermediate_size")),
    ..PLAIN
};
