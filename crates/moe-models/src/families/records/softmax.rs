//! Other families that score the experts with a softmax.

use super::*;

pub(super) const FAMILIES: &[Family] = &[SWITCH, JAMBA, DBRX, ERNIE, ERNIE_VL, COHERE2];

const SWITCH: Family = Family {
    model_type: "switch_transformers",
    namings: &[naming::SWITCH],
    width_key: "d_ff",
    moe_layers: MoeLayers::SecondOfEvery {
        step: "encoder_sparse_step",
        count: Key("num_sparse_encoder_layers", 3),
    },
    router: Router { fixed_top_k: Some(1), has_bias: Key("router_bias", false), ..SOFTMAX },
    activation: ActivationRule::Named {
        key: "dense_act_fn",
        choices: &[
            ("relu", Activation::Relu),
            ("relu2", Activation::ReluSquared),
            ("gelu", Activation::Gelu),
            ("gelu_new", Activation::GeluTanh),
            ("gelu_pytorch_tanh", Activation::GeluTanh),
        ],
    },
    sequence_capacity: Some(Key("expert_capacity", 64)),
    ..PLAIN
};

const JAMBA: Family = Family {
    model_type: "jamba",
    gguf: gguf("jamba", Fixed(false)),
    namings: &naming::JAMBA,
    moe_layers: MoeLayers::Periodic {
        period: Key("expert_layer_period", 2),
        offset: Key("expert_layer_offset", 1),
    },
    ..PLAIN
};

/// The order of the norm that divides the routing weights, or `null` for none.
const DBRX_NORM: &str = "ffn_config.moe_normalize_expert_weights";

const DBRX: Family = Family {
    model_type: "dbrx",
    gguf: gguf("dbrx", Fixed(true)),
    namings: &[naming::DBRX],
    spellings: &[
        ("num_hidden_layers", "n_layers"),
        ("num_local_experts", "ffn_config.moe_num_experts"),
        ("num_experts_per_tok", "ffn_config.moe_top_k"),
    ],
    neutral_values: &[(DBRX_NORM, &["1", "null"])],
    width_key: "ffn_config.ffn_hidden_size",
    router: Router { renormalize: Key(DBRX_NORM, true), ..SOFTMAX },
    activation: ActivationRule::Named { key: "ffn_config.ffn_act_fn.name", choices: GATED },
    ..PLAIN
};

const ERNIE: Family = Family {
    model_type: "ernie4_5_moe",
    gguf: gguf("ernie4_5-moe", Fixed(true)),
    namings: &naming::ERNIE,
    spellings: &[("num_local_experts", "moe_num_experts"), ("num_experts_per_tok", "moe_k")],
    width_key: "moe_intermediate_size",
    moe_layers: MoeLayers::EveryBetween {
        step: Key("moe_layer_interval", 1),
        first: Key("moe_layer_start_index", 1),
        last: "moe_layer_end_index",
    },
    router: Router { has_selection_bias: Fixed(true), ..RENORMALIZED_SOFTMAX },
    shared_expert: shared_experts(Key("moe_num_shared_experts", 2)),
    ..PLAIN
};

const ERNIE_VL: Family = Family {
    model_type: "ernie4_5_vl_moe",
    aliases: &["ernie4_5_vl_moe_text"],
    namings: &naming::ERNIE_VL,
    width_key: "moe_intermediate_size.0",
    moe_layers: TYPED_OR_FIRST_DENSE,
    outside_block: Some(
        "the block is that of text tokens, and image tokens have routed experts of their own",
    ),
    ..ERNIE.unnamed()
};

const COHERE2: Family = Family {
    model_type: "cohere2_moe",
    gguf: Some(GgufFamily {
        default_score: Some(Score::Sigmoid),
        ..GgufFamily::new("cohere2moe", NORM_BY_KEY)
    }),
    namings: &naming::DEEPSEEK,
    moe_layers: MoeLayers::Typed(&first_k_dense(0)),
    router: Router {
        score_key: Some("expert_selection_fn"),
        alternative: Some(&Router {
            score: Score::Sigmoid,
            renormalize: Key("norm_topk_prob", true),
            ..SOFTMAX
        }),
        ..RENORMALIZED_SOFTMAX
    },
    shared_expert: Some(SharedExpert {
        width: SharedWidth::Experts(Key("num_shared_experts", 0)),
        mixing: Mixing::SumOrAverage("shared_expert_combination_strategy"),
    }),
    ..PLAIN
};
