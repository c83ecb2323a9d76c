//! How the tensors of an MoE block are named and arranged on disk.

/// One way to store a block. In a name, `{n}` is the layer's number and `{e}` the expert's.
#[derive(Clone, Copy)]
pub(crate) struct Naming {
    /// What all the other names start with.
    pub block: &'static str,
    /// The router's name, without `.weight` or `.bias`.
    pub router: &'static str,
    pub selection_bias: &'static str,
    pub experts: Projections,
    pub biases: Projections,
    pub shared: Projections,
    pub shared_gate: &'static str,
    /// Whether the experts' dense matrices are `[inputs, outputs]`.
    pub is_transposed: bool,
    /// Whether gate and up rows alternate.
    pub is_interleaved: bool,
}

/// The names of an expert's two projections. Each is one tensor, or several whose rows follow each other.
#[derive(Clone, Copy)]
pub(crate) struct Projections {
    pub gate_up: &'static [&'static str],
    pub down: &'static [&'static str],
}

/// A tensor for each expert, as most families are published.
pub(crate) const SEPARATE: Naming = Naming {
    block: "layers.{n}.mlp.",
    router: "gate",
    selection_bias: "gate.e_score_correction_bias",
    experts: Projections {
        gate_up: &["experts.{e}.gate_proj.weight", "experts.{e}.up_proj.weight"],
        down: &["experts.{e}.down_proj.weight"],
    },
    biases: Projections { gate_up: &["experts.gate_up_proj_bias"], down: &["experts.down_proj_bias"] },
    shared: Projections {
        gate_up: &["shared_expert.gate_proj.weight", "shared_expert.up_proj.weight"],
        down: &["shared_expert.down_proj.weight"],
    },
    shared_gate: "shared_expert_gate.weight",
    is_transposed: false,
    is_interleaved: false,
};

/// What transformers writes with `save_original_format=False`.
pub(crate) const FUSED: Naming = Naming {
    experts: Projections { gate_up: &["experts.gate_up_proj"], down: &["experts.down_proj"] },
    ..SEPARATE
};

pub(crate) const MIXTRAL: Naming = Naming {
    block: "layers.{n}.block_sparse_moe.",
    experts: Projections {
        gate_up: &["experts.{e}.w1.weight", "experts.{e}.w3.weight"],
        down: &["experts.{e}.w2.weight"],
    },
    ..SEPARATE
};

const GRANITE_FUSED: Naming = Naming { block: MIXTRAL.block, router: "router", ..FUSED };
pub(crate) const GRANITE: [Naming; 2] = [
    Naming {
        router: "router.layer",
        experts: Projections { gate_up: &["input_linear.weight"], down: &["output_linear.weight"] },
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
pub(crate) const DEEPSEEK: [Naming; 2] =
    [DEEPSEEK_SEPARATE, Naming { experts: FUSED.experts, ..DEEPSEEK_SEPARATE }];

const GPT_OSS_FUSED: Naming = Naming { router: "router", is_transposed: true, is_interleaved: true, ..FUSED };
/// Quantisers that handle only linear modules make some for each expert, with gate and up together or apart.
pub(crate) const GPT_OSS: [Naming; 3] = [
    GPT_OSS_FUSED,
    Naming {
        experts: Projections { gate_up: &["experts.{e}.gate_up_proj.weight"], down: SEPARATE.experts.down },
        biases: Projections {
            gate_up: &["experts.{e}.gate_up_proj.bias"],
            down: &["experts.{e}.down_proj.bias"],
        },
        is_transposed: false,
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
    [Naming { experts: FUSED.experts, is_transposed: true, ..LLAMA4_SEPARATE }, LLAMA4_SEPARATE];

pub(crate) const SWITCH: Naming = Naming {
    block: "encoder.block.{n}.layer.1.mlp.",
    router: "router.classifier",
    experts: Projections {
        gate_up: &["experts.expert_{e}.wi.weight"],
        down: &["experts.expert_{e}.wo.weight"],
    },
    ..SEPARATE
};

const GGUF_STACKED: Naming = Naming {
    block: "blk.{n}.",
    router: "ffn_gate_inp",
    selection_bias: "exp_probs_b.bias",
    experts: Projections {
        gate_up: &["ffn_gate_exps.weight", "ffn_up_exps.weight"],
        down: &["ffn_down_exps.weight"],
    },
    biases: Projections {
        gate_up: &["ffn_gate_exps.bias", "ffn_up_exps.bias"],
        down: &["ffn_down_exps.bias"],
    },
    shared: Projections {
        gate_up: &["ffn_gate_shexp.weight", "ffn_up_shexp.weight"],
        down: &["ffn_down_shexp.weight"],
    },
    shared_gate: "ffn_gate_inp_shexp.weight",
    ..SEPARATE
};

/// GGUF names every family alike. Only the first Mixtral files have a tensor for each expert.
pub(crate) const GGUF: [Naming; 3] = [
    GGUF_STACKED,
    Naming {
        experts: Projections { gate_up: &["ffn_gate_up_exps.weight"], down: GGUF_STACKED.experts.down },
        biases: Projections { gate_up: &["ffn_gate_up_exps.bias"], down: GGUF_STACKED.biases.down },
        ..GGUF_STACKED
    },
    Naming {
        experts: Projections {
            gate_up: &["ffn_gate.{e}.weight", "ffn_up.{e}.weight"],
            down: &["ffn_down.{e}.weight"],
        },
        ..GGUF_STACKED
    },
];
