//! The names that each family gives its tensors. In a list, those of published checkpoints come first, and then those
//! that transformers has in memory.

use super::{FUSED, Layout, Naming, Projections, SEPARATE};

/// `naming` with all the experts in one tensor for each projection.
const fn fused(naming: Naming) -> Naming {
    Naming { experts: FUSED.experts, ..naming }
}

pub(crate) const MIXTRAL: Naming = Naming {
    block: "layers.{n}.block_sparse_moe.",
    experts: Projections {
        gate_up: &["experts.{e}.w1.weight", "experts.{e}.w3.weight"],
        down: &["experts.{e}.w2.weight"],
    },
    ..SEPARATE
};

const GRANITE_FUSED: Naming = Naming {
    block: "layers.{n}.",
    modules: &["block_sparse_moe.", "shared_mlp."],
    router: "block_sparse_moe.router",
    experts: Projections {
        gate_up: &["block_sparse_moe.experts.gate_up_proj"],
        down: &["block_sparse_moe.experts.down_proj"],
    },
    shared: Projections {
        gate_up: &["shared_mlp.input_linear.weight"],
        down: &["shared_mlp.output_linear.weight"],
    },
    ..SEPARATE
};
pub(crate) const GRANITE: [Naming; 2] = [
    Naming {
        router: "block_sparse_moe.router.layer",
        experts: Projections {
            gate_up: &["block_sparse_moe.input_linear.weight"],
            down: &["block_sparse_moe.output_linear.weight"],
        },
        ..GRANITE_FUSED
    },
    GRANITE_FUSED,
];

const DEEPSEEK_SEPARATE: Naming = Naming {
    shared: Projections {
        gate_up: &["shared_experts.gate_proj.weight", "shared_experts.up_proj.weight"],
        down: &["shared_experts.down_proj.weight"],
    },
    ..SEPARATE
};
const DEEPSEEK_FUSED: Naming = fused(DEEPSEEK_SEPARATE);
/// transformers saves Kimi-K2.5 with `blocks` for `layers`.
pub(crate) const DEEPSEEK: [Naming; 3] =
    [DEEPSEEK_SEPARATE, DEEPSEEK_FUSED, Naming { block: "blocks.{n}.mlp.", ..DEEPSEEK_SEPARATE }];

const GPT_OSS_FUSED: Naming =
    Naming { router: "router", layout: Layout::Transposed, is_interleaved: true, ..FUSED };
/// Quantisers that handle only linear modules make some for each expert, with gate and up together or apart.
pub(crate) const GPT_OSS: [Naming; 3] = [
    GPT_OSS_FUSED,
    Naming {
        experts: Projections { gate_up: &["experts.{e}.gate_up_proj.weight"], down: SEPARATE.experts.down },
        biases: Projections {
            gate_up: &["experts.{e}.gate_up_proj.bias"],
            down: &["experts.{e}.down_proj.bias"],
        },
        layout: Layout::Linear,
        ..GPT_OSS_FUSED
    },
    Naming {
        router: "router",
        biases: Projections {
            gate_up: &["experts.{e}.gate_proj.bias", "experts.{e}.up_proj.bias"],
            down: &["experts.{e}.down_proj.bias"],
        },
        ..SEPARATE
    },
];

/// Most quantised checkpoints have a tensor for each expert, which is not transposed.
const LLAMA4_SEPARATE: Naming = Naming { block: "layers.{n}.feed_forward.", router: "router", ..SEPARATE };
pub(crate) const LLAMA4: [Naming; 2] =
    [Naming { experts: FUSED.experts, layout: Layout::Transposed, ..LLAMA4_SEPARATE }, LLAMA4_SEPARATE];

pub(crate) const SWITCH: Naming = Naming {
    block: "encoder.block.{n}.layer.1.mlp.",
    router: "router.classifier",
    experts: Projections {
        gate_up: &["experts.expert_{e}.wi.weight"],
        down: &["experts.expert_{e}.wo.weight"],
    },
    ..SEPARATE
};

pub(crate) const PRIVACY_FILTER: Naming = Naming { is_interleaved: false, ..GPT_OSS_FUSED };

/// Published checkpoints are transposed, and those that transformers saves are not.
pub(crate) const QWEN3_VL: [Naming; 2] = [Naming { layout: Layout::ByShape, ..FUSED }, SEPARATE];

pub(crate) const EXAONE: [Naming; 3] = [
    Naming { selection_bias: "e_score_correction_bias", ..DEEPSEEK_SEPARATE },
    DEEPSEEK_FUSED,
    DEEPSEEK_SEPARATE,
];

pub(crate) const SARVAM: [Naming; 2] =
    [Naming { selection_bias: "gate.expert_bias", ..DEEPSEEK_SEPARATE }, DEEPSEEK_FUSED];

pub(crate) const KIMI_LINEAR: [Naming; 2] =
    [Naming { shared: DEEPSEEK_SEPARATE.shared, ..MIXTRAL }, DEEPSEEK_FUSED];

pub(crate) const MINIMAX_M2: [Naming; 2] = [
    Naming { selection_bias: "e_score_correction_bias", ..MIXTRAL },
    Naming { selection_bias: "e_score_correction_bias", ..FUSED },
];

pub(crate) const MINIMAX_M3: [Naming; 2] = [
    Naming { shared: DEEPSEEK_SEPARATE.shared, ..MINIMAX_M2[0] },
    Naming {
        shared: Projections {
            gate_up: &["shared_experts.gate_up_proj.weight"],
            down: DEEPSEEK_SEPARATE.shared.down,
        },
        ..FUSED
    },
];

pub(crate) const MISTRAL_LARGE4: [Naming; 2] = [
    Naming {
        block: "layers.{n}.",
        modules: &["gate.", "experts.", "shared_experts."],
        shared: Projections {
            gate_up: &["shared_experts.w1.weight", "shared_experts.w3.weight"],
            down: &["shared_experts.w2.weight"],
        },
        ..MIXTRAL
    },
    DEEPSEEK_FUSED,
];

pub(crate) const JETMOE: Naming = Naming {
    router: "router.layer",
    experts: Projections { gate_up: &["input_linear.weight"], down: &["output_linear.weight"] },
    output_bias: Some("bias"),
    ..SEPARATE
};

const ARIA_FUSED: Naming = Naming { router: "router", layout: Layout::Transposed, ..DEEPSEEK_FUSED };
pub(crate) const ARIA: [Naming; 2] = [
    Naming {
        experts: Projections { gate_up: &["experts.fc1.weight"], down: &["experts.fc2.weight"] },
        ..ARIA_FUSED
    },
    ARIA_FUSED,
];

const HUNYUAN_V1_SEPARATE: Naming = Naming {
    router: "gate.wg",
    shared: Projections {
        gate_up: &["shared_mlp.gate_proj.weight", "shared_mlp.up_proj.weight"],
        down: &["shared_mlp.down_proj.weight"],
    },
    ..SEPARATE
};
pub(crate) const HUNYUAN_V1: [Naming; 2] = [HUNYUAN_V1_SEPARATE, fused(HUNYUAN_V1_SEPARATE)];

const AFMOE_SEPARATE: Naming =
    Naming { router: "router.gate", selection_bias: "expert_bias", ..DEEPSEEK_SEPARATE };
pub(crate) const AFMOE: [Naming; 2] = [AFMOE_SEPARATE, fused(AFMOE_SEPARATE)];

pub(crate) const HY_V3: [Naming; 2] = [
    Naming { shared: HUNYUAN_V1_SEPARATE.shared, ..AFMOE_SEPARATE },
    Naming { selection_bias: "e_score_correction_bias", ..DEEPSEEK_FUSED },
];

pub(crate) const LAGUNA: [Naming; 2] =
    [Naming { selection_bias: "experts.e_score_correction_bias", ..SEPARATE }, DEEPSEEK_FUSED];

const LFM2_SEPARATE: Naming =
    Naming { block: LLAMA4_SEPARATE.block, selection_bias: "expert_bias", ..MIXTRAL };
pub(crate) const LFM2: [Naming; 2] = [LFM2_SEPARATE, fused(LFM2_SEPARATE)];

pub(crate) const JAMBA: [Naming; 2] = [LLAMA4_SEPARATE, fused(LLAMA4_SEPARATE)];

pub(crate) const DBRX: Naming = Naming {
    block: "blocks.{n}.ffn.",
    router: "router.layer",
    experts: Projections { gate_up: &["experts.mlp.w1", "experts.mlp.v1"], down: &["experts.mlp.w2"] },
    layout: Layout::Flat,
    ..SEPARATE
};

pub(crate) const ERNIE: [Naming; 2] = [
    Naming { selection_bias: "moe_statics.e_score_correction_bias", ..DEEPSEEK_SEPARATE },
    Naming { selection_bias: "gate.moe_statics.e_score_correction_bias", ..DEEPSEEK_FUSED },
];

pub(crate) const ERNIE_VL: [Naming; 2] = [
    Naming { layout: Layout::TextThenImages, ..ERNIE[0] },
    Naming {
        modules: &["text_moe.", "shared_experts."],
        router: "text_moe.gate",
        selection_bias: "text_moe.gate.moe_statics.e_score_correction_bias",
        experts: Projections {
            gate_up: &["text_moe.experts.gate_up_proj"],
            down: &["text_moe.experts.down_proj"],
        },
        ..DEEPSEEK_SEPARATE
    },
];
