//! The names of the tensors of [`Extras`](crate::families::Extras), and the namings of the families that have such
//! tensors or limit their SwiGLU. In a list, those of published checkpoints come first.

use moe_core::NormPlace;

use super::{DEEPSEEK, FUSED, GGUF, KIMI_LINEAR, MIXTRAL, Naming, Projections, SEPARATE};

#[derive(Clone, Copy)]
pub(crate) struct ExtraNames {
    /// The projection to the latent size, and the one back.
    pub latent: [&'static str; 2],
    /// The model multiplies this norm's weight by `1 / sqrt(H)`.
    pub router_norm: &'static str,
    pub experts_input_norm: &'static str,
    pub experts_output_norm: &'static str,
    pub output_norm: &'static str,
    pub expert_scales: &'static str,
    /// Integers `[vocabulary, K]`: the experts of each token id.
    pub token_experts: &'static str,
}

impl ExtraNames {
    /// Each as in the first family that had the tensor.
    pub const USUAL: Self = Self {
        latent: ["fc1_latent_proj.weight", "fc2_latent_proj.weight"],
        router_norm: "router.scale",
        experts_input_norm: "pre_feedforward_layernorm_2.weight",
        experts_output_norm: "post_feedforward_layernorm_2.weight",
        output_norm: "post_mlp_layernorm.weight",
        expert_scales: "router.per_expert_scale",
        token_experts: "gate.tid2eid",
    };

    pub const GGUF: Self = Self {
        latent: ["ffn_latent_down.weight", "ffn_latent_up.weight"],
        router_norm: "ffn_gate_inp.scale",
        experts_input_norm: "pre_ffw_norm_2.weight",
        experts_output_norm: "post_ffw_norm_2.weight",
        expert_scales: "ffn_down_exps.scale",
        token_experts: "ffn_gate_tid2eid.weight",
        ..Self::USUAL
    };

    pub fn norm(&self, place: NormPlace) -> &'static str {
        match place {
            NormPlace::Router => self.router_norm,
            NormPlace::ExpertsInput => self.experts_input_norm,
            NormPlace::ExpertsOutput => self.experts_output_norm,
            _ => self.output_norm,
        }
    }
}

const DEEPSEEK_SEPARATE: Naming = DEEPSEEK[0];
const DEEPSEEK_FUSED: Naming = DEEPSEEK[1];

pub(crate) const DEEPSEEK_V4: [Naming; 3] = [
    Naming {
        block: "layers.{n}.ffn.",
        selection_bias: "gate.bias",
        shared: Projections {
            gate_up: &["shared_experts.w1.weight", "shared_experts.w3.weight"],
            down: &["shared_experts.w2.weight"],
        },
        ..MIXTRAL
    },
    DEEPSEEK_FUSED,
    DEEPSEEK_SEPARATE,
];

/// When transformers saves the model, its new name for the attention's gate also hits the shared expert's.
pub(crate) const HY_V4: [Naming; 3] = [
    DEEPSEEK_FUSED,
    DEEPSEEK_SEPARATE,
    Naming {
        shared: Projections {
            gate_up: &["shared_experts.linear_gate.weight", "shared_experts.up_proj.weight"],
            ..DEEPSEEK_FUSED.shared
        },
        ..DEEPSEEK_FUSED
    },
];

pub(crate) const STEP3P7: [Naming; 2] = [
    Naming {
        block: "layers.{n}.",
        modules: &["moe.", "share_expert."],
        router: "moe.gate",
        selection_bias: "moe.router_bias",
        experts: Projections {
            gate_up: &["moe.gate_proj.weight", "moe.up_proj.weight"],
            down: &["moe.down_proj.weight"],
        },
        shared: Projections {
            gate_up: &["share_expert.gate_proj.weight", "share_expert.up_proj.weight"],
            down: &["share_expert.down_proj.weight"],
        },
        ..SEPARATE
    },
    DEEPSEEK_FUSED,
];

pub(crate) const BAILING_HYBRID: [Naming; 2] =
    [Naming { selection_bias: "gate.expert_bias", ..DEEPSEEK_SEPARATE }, DEEPSEEK_FUSED];

pub(crate) const INKLING2: [Naming; 2] = [
    Naming {
        block: "llm.layers.{n}.mlp.",
        selection_bias: "gate.bias",
        experts: Projections { gate_up: &["experts.w13_weight"], down: &["experts.w2_weight"] },
        is_interleaved: true,
        ..SEPARATE
    },
    FUSED,
];

const NEMOTRON_H_SEPARATE: Naming = Naming { block: "backbone.layers.{n}.mixer.", ..DEEPSEEK_SEPARATE };
pub(crate) const NEMOTRON_H: [Naming; 3] = [
    NEMOTRON_H_SEPARATE,
    Naming {
        block: "layers.{n}.mixer.",
        experts: Projections { gate_up: &["experts.up_proj"], down: FUSED.experts.down },
        ..NEMOTRON_H_SEPARATE
    },
    Naming { block: "layers.{n}.mixer.", ..NEMOTRON_H_SEPARATE },
];

pub(crate) const KIMI_K3: Naming = Naming {
    extras: ExtraNames {
        latent: ["routed_expert_down_proj.weight", "routed_expert_up_proj.weight"],
        experts_output_norm: "routed_expert_norm.weight",
        ..ExtraNames::USUAL
    },
    ..KIMI_LINEAR[0]
};

/// Its layers also have `ffn_res_score`, which is not of the block.
pub(crate) const KIMI_K3_GGUF: Naming = Naming {
    modules: &[
        "ffn_gate_inp.",
        "exp_probs_b.",
        "ffn_gate_exps.",
        "ffn_up_exps.",
        "ffn_down_exps.",
        "ffn_gate_shexp.",
        "ffn_up_shexp.",
        "ffn_down_shexp.",
        "ffn_routed_down.",
        "ffn_routed_up.",
        "ffn_routed_norm.",
    ],
    extras: ExtraNames {
        latent: ["ffn_routed_down.weight", "ffn_routed_up.weight"],
        experts_output_norm: "ffn_routed_norm.weight",
        ..ExtraNames::GGUF
    },
    ..GGUF[0]
};

const GEMMA4_FUSED: Naming = Naming {
    block: "layers.{n}.",
    modules: &["router.", "experts.", "pre_feedforward_layernorm_2.", "post_feedforward_layernorm_2."],
    router: "router.proj",
    ..FUSED
};
/// Quantised checkpoints have a tensor for each expert.
pub(crate) const GEMMA4: [Naming; 2] = [GEMMA4_FUSED, Naming { experts: SEPARATE.experts, ..GEMMA4_FUSED }];

/// The encoder has the decoder's weights.
pub(crate) const DIFFUSION_GEMMA: [Naming; 2] = [
    Naming { block: "decoder.layers.{n}.", ..GEMMA4[0] },
    Naming { block: "decoder.layers.{n}.", ..GEMMA4[1] },
];

/// Its layers also have a dense MLP, which is not of the block.
const GEMMA4_GGUF_MODULES: &[&str] = &[
    "ffn_gate_inp.",
    "ffn_gate_up_exps.",
    "ffn_gate_exps.",
    "ffn_up_exps.",
    "ffn_down_exps.",
    "pre_ffw_norm_2.",
    "post_ffw_norm_2.",
];
pub(crate) const GEMMA4_GGUF: [Naming; 2] =
    [Naming { modules: GEMMA4_GGUF_MODULES, ..GGUF[0] }, Naming { modules: GEMMA4_GGUF_MODULES, ..GGUF[1] }];

/// Published checkpoints have the norm beside the block.
pub(crate) const AXK1: [Naming; 2] = [
    Naming {
        block: "layers.{n}.",
        modules: &["mlp.", "post_mlp_layernorm."],
        router: "mlp.gate",
        selection_bias: "mlp.gate.e_score_correction_bias",
        experts: Projections {
            gate_up: &["mlp.experts.{e}.gate_proj.weight", "mlp.experts.{e}.up_proj.weight"],
            down: &["mlp.experts.{e}.down_proj.weight"],
        },
        shared: Projections {
            gate_up: &["mlp.shared_experts.gate_proj.weight", "mlp.shared_experts.up_proj.weight"],
            down: &["mlp.shared_experts.down_proj.weight"],
        },
        ..SEPARATE
    },
    DEEPSEEK_FUSED,
];
