//! DeepSeek, and the families that took its block: routing within groups of experts, and shared experts.

use moe_core::GroupScore;

use super::*;
use crate::families::Groups;
use crate::families::Setting::NullableKey;

pub(super) const FAMILIES: &[Family] = &[
    DEEPSEEK_V2,
    DEEPSEEK_OCR2,
    UNLIMITED_OCR,
    DEEPSEEK_V3,
    DEEPSEEK_V32,
    GLM4,
    GLM4V,
    GLM4_LITE,
    GLM_DSA,
    SOLAR_OPEN,
    DOTS1,
    DOTS3_NOTE,
    EXAONE,
    MINICPM5,
    SARVAM,
    SARVAM_MLA,
    PARAM2,
    MIMO_V2,
    KIMI_LINEAR,
    AXK2,
    BEAM,
    MISTRAL4,
    MISTRAL_LARGE4,
];

const DEEPSEEK_V2: Family = Family {
    model_type: "deepseek_v2",
    // transformers ignores `norm_topk_prob` in this family, but llama.cpp heeds the key that it becomes.
    gguf: gguf("deepseek2", NORM_BY_KEY),
    namings: &naming::DEEPSEEK,
    width_key: "moe_intermediate_size",
    moe_layers: first_k_dense(0),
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
    shared_expert: shared_experts(Key("n_shared_experts", 2)),
    ..PLAIN
};

const DEEPSEEK_OCR2: Family = Family {
    model_type: "deepseek_ocr2",
    aliases: &["deepseek_ocr2_text"],
    gguf: gguf("deepseek2-ocr", NORM_BY_KEY),
    moe_layers: MoeLayers::Typed(&first_k_dense(0)),
    ..DEEPSEEK_V2.unnamed()
};

const UNLIMITED_OCR: Family = Family {
    model_type: "unlimited_ocr",
    aliases: &["unlimited_ocr_text"],
    moe_layers: MoeLayers::Typed(&first_k_dense(1)),
    ..DEEPSEEK_V2.unnamed()
};

pub(super) const DEEPSEEK_V3: Family = Family {
    model_type: "deepseek_v3",
    aliases: &["kimi_k2", "kimi_k25"],
    gguf: DEEPSEEK_V2.gguf,
    moe_layers: first_k_dense(3),
    router: Router {
        score: Score::Sigmoid,
        renormalize: Key("norm_topk_prob", true),
        scale: Key("routed_scaling_factor", 2.5),
        groups: Some(Groups::Always { score: GroupScore::BestTwo, count: 8, keep: 4 }),
        has_selection_bias: Fixed(true),
        ..DEEPSEEK_V2.router
    },
    shared_expert: shared_experts(Key("n_shared_experts", 1)),
    ..DEEPSEEK_V2.unnamed()
};

const DEEPSEEK_V32: Family = Family {
    model_type: "deepseek_v32",
    gguf: gguf("deepseek32", NORM_BY_KEY),
    moe_layers: MoeLayers::Typed(&first_k_dense(3)),
    ..DEEPSEEK_V3.unnamed()
};

pub(super) const GLM4: Family = Family {
    model_type: "glm4_moe",
    gguf: gguf("glm4moe", NORM_BY_KEY),
    moe_layers: first_k_dense(1),
    router: Router {
        scale: Key("routed_scaling_factor", 1.0),
        groups: Some(Groups::Always { score: GroupScore::BestTwo, count: 1, keep: 1 }),
        ..DEEPSEEK_V3.router
    },
    ..DEEPSEEK_V3.unnamed()
};

const GLM4V: Family =
    Family { model_type: "glm4v_moe", aliases: &["glm4v_moe_text"], gguf: GLM4.gguf, ..GLM4.unnamed() };

const GLM4_LITE: Family = Family {
    model_type: "glm4_moe_lite",
    gguf: DEEPSEEK_V3.gguf,
    moe_layers: TYPED_OR_FIRST_DENSE,
    router: Router { scale: Key("routed_scaling_factor", 1.8), ..GLM4.router },
    ..GLM4.unnamed()
};

const GLM_DSA: Family = Family {
    model_type: "glm_moe_dsa",
    gguf: gguf("glm-dsa", NORM_BY_KEY),
    moe_layers: MoeLayers::Typed(&first_k_dense(3)),
    router: Router { scale: Key("routed_scaling_factor", 2.5), ..GLM4.router },
    ..GLM4.unnamed()
};

const SOLAR_OPEN: Family =
    Family { model_type: "solar_open", gguf: GLM4.gguf, moe_layers: MoeLayers::All, ..GLM4.unnamed() };

const DOTS1: Family = Family {
    model_type: "dots1",
    gguf: gguf("dots1", NORM_BY_KEY),
    moe_layers: first_k_dense(0),
    router: Router { renormalize: Key("norm_topk_prob", false), ..GLM4.router },
    shared_expert: shared_experts(Key("n_shared_experts", 0)),
    ..GLM4.unnamed()
};

const DOTS3_NOTE: Family = Family {
    model_type: "dots3_note",
    aliases: &["dots3_note_text"],
    gguf: gguf("dots3note", NORM_BY_KEY),
    spellings: &[("shared_experts_intermediate_size", "moe_shared_expert_intermediate_size")],
    moe_layers: MoeLayers::Typed(&MoeLayers::ByFrequency(Key("first_k_dense_replace", 1))),
    shared_expert: shared_expert(SharedWidth::Times(
        Key("n_shared_experts", 1),
        "shared_experts_intermediate_size",
    )),
    ..GLM4.unnamed()
};

const EXAONE: Family = Family {
    model_type: "exaone_moe",
    gguf: gguf("exaone-moe", NORM_BY_KEY),
    namings: &naming::EXAONE,
    moe_layers: MoeLayers::Typed(&first_k_dense(1)),
    router: Router { scale: Key("routed_scaling_factor", 2.5), ..GLM4.router },
    shared_expert: shared_experts(Key("num_shared_experts", 1)),
    ..GLM4.unnamed()
};

const MINICPM5: Family = Family {
    model_type: "minicpm5_moe",
    moe_layers: MoeLayers::Typed(&first_k_dense(1)),
    router: Router { scale: Key("routed_scaling_factor", 3.66), ..GLM4.router },
    ..GLM4.unnamed()
};

const SARVAM: Family = Family {
    model_type: "sarvam_moe",
    namings: &naming::SARVAM,
    spellings: &[("n_shared_experts", "num_shared_experts"), ("scoring_func", "score_function")],
    router: Router { scale: Key("routed_scaling_factor", 2.5), ..GLM4.router },
    ..GLM4.unnamed()
};

const SARVAM_MLA: Family =
    Family { model_type: "sarvam_mla", namings: &naming::DEEPSEEK, ..SARVAM.unnamed() };

const PARAM2: Family = Family {
    model_type: "param2moe",
    shared_expert: shared_experts(Key("n_shared_experts", 2)),
    ..SARVAM.unnamed()
};

const MIMO_V2: Family = Family {
    model_type: "mimo_v2_flash",
    gguf: gguf("mimo2", Fixed(true)),
    moe_layers: MoeLayers::Typed(&MoeLayers::ByFrequency(Fixed(1))),
    router: Router { scale: NullableKey("routed_scaling_factor", 1.0), ..GLM4.router },
    shared_expert: None,
    ..GLM4.unnamed()
};

pub(super) const KIMI_LINEAR_KEYS: &[(&str, &str)] = &[
    ("num_experts_per_tok", "num_experts_per_token"),
    ("norm_topk_prob", "moe_renormalize"),
    ("n_group", "num_expert_group"),
    ("n_shared_experts", "num_shared_experts"),
    ("scoring_func", "moe_router_activation_func"),
];

const KIMI_LINEAR: Family = Family {
    model_type: "kimi_linear",
    gguf: gguf("kimi-linear", Fixed(true)),
    namings: &naming::KIMI_LINEAR,
    spellings: KIMI_LINEAR_KEYS,
    successor: Some(("activation_situ_beta", &projected::KIMI_K3)),
    neutral_values: &[("routed_expert_hidden_size", &["null"])],
    moe_layers: MoeLayers::Typed(&first_k_dense(1)),
    router: Router { scale: Key("routed_scaling_factor", 2.446), ..GLM4.router },
    ..GLM4.unnamed()
};

const AXK2: Family = Family {
    model_type: "axk2",
    moe_layers: MoeLayers::Typed(&MoeLayers::ByFrequency(Key("first_k_dense_replace", 1))),
    router: Router { groups: Some(Groups::Optional { score: GroupScore::BestTwo }), ..DEEPSEEK_V3.router },
    ..DEEPSEEK_V3.unnamed()
};

const BEAM: Family = Family {
    model_type: "beam",
    gguf: gguf("beam", NORM_BY_KEY),
    moe_layers: MoeLayers::Typed(&MoeLayers::AfterDense(Fixed(3))),
    shared_expert: None,
    outside_block: Some(
        "the model applies `post_feedforward_layernorm` to the output, and scales the residual sum by depth",
    ),
    ..DEEPSEEK_V3.unnamed()
};

const MISTRAL4: Family = Family {
    model_type: "mistral4",
    gguf: gguf("mistral4", NORM_BY_KEY),
    moe_layers: first_k_dense(0),
    router: Router { score: Score::Softmax, has_selection_bias: Fixed(false), ..GLM4.router },
    ..GLM4.unnamed()
};

const MISTRAL_LARGE4: Family = Family {
    model_type: "mistral_large4",
    aliases: &["mistral_large4_text"],
    gguf: gguf("mistral-large4", NORM_BY_KEY),
    namings: &naming::MISTRAL_LARGE4,
    moe_layers: MoeLayers::Typed(&first_k_dense(1)),
    router: Router { renormalize: Fixed(true), ..MISTRAL4.router },
    ..MISTRAL4.unnamed()
};
