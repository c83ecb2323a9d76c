//! One record for each family. Each says how it differs from [`PLAIN`], or from the family that it follows.

use moe_core::{Activation, GroupScore};

use super::Setting::{Fixed, Key};
use super::{
    ActivationRule, Family, GgufFamily, Groups, MoeLayers, Router, Score, SharedExpert, SharedWidth, naming,
};

pub(crate) const FAMILIES: &[Family] =
    &[MIXTRAL, GRANITE, OLMOE, QWEN2, QWEN3, DEEPSEEK_V2, DEEPSEEK_V3, GLM4, GPT_OSS, LLAMA4, SWITCH];

/// A softmax over all the experts, and then top-k.
const SOFTMAX: Router = Router {
    score: Score::Softmax,
    score_key: None,
    fixed_top_k: None,
    renormalize: Fixed(false),
    scale: Fixed(1.0),
    groups: None,
    has_bias: Fixed(false),
    has_selection_bias: false,
};

/// Gated experts in every layer, and nothing else.
const PLAIN: Family = Family {
    model_type: "",
    aliases: &[],
    gguf: None,
    namings: &[naming::SEPARATE, naming::FUSED],
    width_key: "intermediate_size",
    moe_layers: MoeLayers::All,
    router: SOFTMAX,
    activation: ActivationRule::Named {
        key: "hidden_act",
        choices: &[
            ("silu", Activation::SwiGlu),
            ("swish", Activation::SwiGlu),
            ("gelu", Activation::GeGlu),
            ("gelu_new", Activation::GeGluTanh),
            ("gelu_pytorch_tanh", Activation::GeGluTanh),
        ],
    },
    has_expert_biases: false,
    shared_expert: None,
    weighs_inputs: false,
    sequence_capacity: None,
};

const MIXTRAL: Family = Family {
    model_type: "mixtral",
    gguf: Some(GgufFamily { architecture: "llama", renormalize: Fixed(true) }),
    namings: &[naming::MIXTRAL, naming::FUSED],
    router: Router { renormalize: Fixed(true), ..SOFTMAX },
    ..PLAIN
};

const GRANITE: Family = Family {
    model_type: "granitemoe",
    gguf: Some(GgufFamily { architecture: "granitemoe", renormalize: Fixed(true) }),
    namings: &naming::GRANITE,
    ..MIXTRAL
};

const OLMOE: Family = Family {
    model_type: "olmoe",
    gguf: Some(GgufFamily { architecture: "olmoe", renormalize: Key("expert_weights_norm", false) }),
    router: Router { renormalize: Key("norm_topk_prob", false), ..SOFTMAX },
    ..PLAIN
};

const QWEN2: Family = Family {
    model_type: "qwen2_moe",
    gguf: Some(GgufFamily { architecture: "qwen2moe", renormalize: Key("expert_weights_norm", false) }),
    shared_expert: Some(SharedExpert {
        width: SharedWidth::Key("shared_expert_intermediate_size"),
        has_gate: true,
    }),
    ..QWEN3
};

const QWEN3: Family = Family {
    model_type: "qwen3_moe",
    gguf: Some(GgufFamily { architecture: "qwen3moe", renormalize: Key("expert_weights_norm", true) }),
    width_key: "moe_intermediate_size",
    moe_layers: MoeLayers::EveryExcept { step: Key("decoder_sparse_step", 1), except: "mlp_only_layers" },
    ..OLMOE
};

const DEEPSEEK_V2: Family = Family {
    model_type: "deepseek_v2",
    // transformers ignores `norm_topk_prob` in this family, but llama.cpp heeds the key that it becomes.
    gguf: Some(GgufFamily { architecture: "deepseek2", renormalize: Key("expert_weights_norm", false) }),
    namings: &naming::DEEPSEEK,
    width_key: "moe_intermediate_size",
    moe_layers: MoeLayers::AfterDense(Key("first_k_dense_replace", 0)),
    router: Router {
        score_key: Some("scoring_func"),
        scale: Key("routed_scaling_factor", 1.0),
        groups: Some(Groups::ByMethod {
            score: GroupScore::Best,
            method: "topk_method",
            on: "group_limited_greedy",
            off: "greedy",
        }),
        ..SOFTMAX
    },
    shared_expert: Some(SharedExpert {
        width: SharedWidth::Experts(Key("n_shared_experts", 2)),
        has_gate: false,
    }),
    ..PLAIN
};

const DEEPSEEK_V3: Family = Family {
    model_type: "deepseek_v3",
    moe_layers: MoeLayers::AfterDense(Key("first_k_dense_replace", 3)),
    router: Router {
        score: Score::Sigmoid,
        renormalize: Key("norm_topk_prob", true),
        scale: Key("routed_scaling_factor", 2.5),
        groups: Some(Groups::Always { score: GroupScore::BestTwo, count: 8, keep: 4 }),
        has_selection_bias: true,
        ..DEEPSEEK_V2.router
    },
    shared_expert: Some(SharedExpert {
        width: SharedWidth::Experts(Key("n_shared_experts", 1)),
        has_gate: false,
    }),
    ..DEEPSEEK_V2
};

const GLM4: Family = Family {
    model_type: "glm4_moe",
    gguf: Some(GgufFamily { architecture: "glm4moe", renormalize: Key("expert_weights_norm", false) }),
    moe_layers: MoeLayers::AfterDense(Key("first_k_dense_replace", 1)),
    router: Router {
        scale: Key("routed_scaling_factor", 1.0),
        groups: Some(Groups::Always { score: GroupScore::BestTwo, count: 1, keep: 1 }),
        ..DEEPSEEK_V3.router
    },
    ..DEEPSEEK_V3
};

const GPT_OSS: Family = Family {
    model_type: "gpt_oss",
    gguf: Some(GgufFamily { architecture: "gpt-oss", renormalize: Fixed(true) }),
    namings: &naming::GPT_OSS,
    router: Router { renormalize: Fixed(true), has_bias: Fixed(true), ..SOFTMAX },
    // Its config has a `hidden_act`, which the model does not use.
    activation: ActivationRule::ClampedSwiGlu {
        limit: Key("swiglu_limit", 7.0),
        alpha: Key("swiglu_alpha", 1.702),
    },
    has_expert_biases: true,
    ..PLAIN
};

const LLAMA4: Family = Family {
    model_type: "llama4_text",
    aliases: &["llama4"],
    gguf: Some(GgufFamily { architecture: "llama4", renormalize: Fixed(false) }),
    namings: &naming::LLAMA4,
    moe_layers: MoeLayers::ListedOrEvery { list: "moe_layers", step: Key("interleave_moe_layer_step", 1) },
    router: Router { score: Score::Sigmoid, ..SOFTMAX },
    shared_expert: Some(SharedExpert { width: SharedWidth::Experts(Fixed(1)), has_gate: false }),
    weighs_inputs: true,
    ..PLAIN
};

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
