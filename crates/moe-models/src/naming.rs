//! How the tensors of an MoE block are named and arranged on disk.

/// One way to store a block. In a name, `{n}` is the layer's number and `{e}` the expert's.
#[derive(Clone, Copy)]
pub(crate) struct Naming {
    /// What all the other names start with.
    pub block: &'static str,
    /// Before `.weight` and `.bias`.
    pub router: &'static str,
    pub selection_bias: &'static str,
    /// The first projection and the second. Each is one tensor, or several whose rows follow each other.
    pub experts: [&'static [&'static str]; 2],
    pub biases: [&'static [&'static str]; 2],
    pub shared: [&'static [&'static str]; 2],
    pub shared_gate: &'static str,
    /// Whether the experts' dense matrices are `[inputs, outputs]`.
    pub is_transposed: bool,
    /// Whether gate and up rows take turns.
    pub is_interleaved: bool,
}

/// A tensor for each expert, as most families are published.
pub(crate) const SEPARATE: Naming = Naming {
    block: "layers.{n}.mlp.",
    router: "gate",
    selection_bias: "gate.e_score_correction_bias",
    experts: [
        &["experts.{e}.gate_proj.weight", "experts.{e}.up_proj.weight"],
        &["experts.{e}.down_proj.weight"],
    ],
    biases: [&["experts.gate_up_proj_bias"], &["experts.down_proj_bias"]],
    shared: [
        &["shared_expert.gate_proj.weight", "shared_expert.up_proj.weight"],
        &["shared_expert.down_proj.weight"],
    ],
    shared_gate: "shared_expert_gate.weight",
    is_transposed: false,
    is_interleaved: false,
};

/// What transformers writes with `save_original_format=False`.
pub(crate) const FUSED: Naming =
    Naming { experts: [&["experts.gate_up_proj"], &["experts.down_proj"]], ..SEPARATE };

pub(crate) const MIXTRAL: Naming = Naming {
    block: "layers.{n}.block_sparse_moe.",
    experts: [&["experts.{e}.w1.weight", "experts.{e}.w3.weight"], &["experts.{e}.w2.weight"]],
    ..SEPARATE
};

const GRANITE_FUSED: Naming = Naming { block: MIXTRAL.block, router: "router", ..FUSED };
pub(crate) const GRANITE: [Naming; 2] = [
    Naming {
        router: "router.layer",
        experts: [&["input_linear.weight"], &["output_linear.weight"]],
        ..GRANITE_FUSED
    },
    GRANITE_FUSED,
];

const DEEPSEEK_SEPARATE: Naming = Naming {
    shared: [
        &["shared_experts.gate_proj.weight", "shared_experts.up_proj.weight"],
        &["shared_experts.down_proj.weight"],
    ],
    ..SEPARATE
};
pub(crate) const DEEPSEEK: [Naming; 2] =
    [DEEPSEEK_SEPARATE, Naming { experts: FUSED.experts, ..DEEPSEEK_SEPARATE }];

pub(crate) const GPT_OSS: Naming =
    Naming { router: "router", is_transposed: true, is_interleaved: true, ..FUSED };

pub(crate) const LLAMA4: Naming =
    Naming { block: "layers.{n}.feed_forward.", router: "router", is_transposed: true, ..FUSED };

pub(crate) const SWITCH: Naming = Naming {
    block: "encoder.block.{n}.layer.1.mlp.",
    router: "router.classifier",
    experts: [&["experts.expert_{e}.wi.weight"], &["experts.expert_{e}.wo.weight"]],
    ..SEPARATE
};

const GGUF_STACKED: Naming = Naming {
    block: "blk.{n}.",
    router: "ffn_gate_inp",
    selection_bias: "exp_probs_b.bias",
    experts: [&["ffn_gate_exps.weight", "ffn_up_exps.weight"], &["ffn_down_exps.weight"]],
    biases: [&["ffn_gate_exps.bias", "ffn_up_exps.bias"], &["ffn_down_exps.bias"]],
    shared: [&["ffn_gate_shexp.weight", "ffn_up_shexp.weight"], &["ffn_down_shexp.weight"]],
    shared_gate: "ffn_gate_inp_shexp.weight",
    ..SEPARATE
};

/// Of every family. The last is that of the first Mixtral files.
pub(crate) const GGUF: [Naming; 3] = [
    GGUF_STACKED,
    Naming {
        experts: [&["ffn_gate_up_exps.weight"], GGUF_STACKED.experts[1]],
        biases: [&["ffn_gate_up_exps.bias"], GGUF_STACKED.biases[1]],
        ..GGUF_STACKED
    },
    Naming {
        experts: [&["ffn_gate.{e}.weight", "ffn_up.{e}.weight"], &["ffn_down.{e}.weight"]],
        ..GGUF_STACKED
    },
];

/// What may come before a block's name: a model without its head has nothing, and one with images has more.
pub(crate) const ROOTS: [&str; 4] = ["model.", "", "language_model.model.", "model.language_model."];
