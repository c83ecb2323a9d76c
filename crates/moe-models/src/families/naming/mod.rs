//! How the tensors of an MoE block are named and arranged on disk.

mod extras;
mod published;

pub(crate) use extras::*;
pub(crate) use published::*;

/// One way to store a block. In a name, `{n}` is the layer's number and `{e}` the expert's.
#[derive(Clone, Copy)]
pub(crate) struct Naming {
    /// What all the other names start with.
    pub block: &'static str,
    /// The modules under `block` that make the MoE block, where it is not all of them. Each ends in a dot.
    pub modules: &'static [&'static str],
    /// The router's name, without `.weight` or `.bias`.
    pub router: &'static str,
    pub selection_bias: &'static str,
    pub experts: Projections,
    pub biases: Projections,
    pub shared: Projections,
    pub shared_gate: &'static str,
    /// One bias for the sum of the routed experts, whose weights must add up to one.
    pub output_bias: Option<&'static str>,
    pub extras: ExtraNames,
    pub layout: Layout,
    /// Whether gate and up rows alternate.
    pub is_interleaved: bool,
}

/// How the routed experts' matrices lie.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Layout {
    /// `[outputs, inputs]`.
    Linear,
    /// `[inputs, outputs]`.
    Transposed,
    /// Either of those, under the same names. The two projections are never both square, so a shape tells.
    ByShape,
    /// `[E * I, H]` in every projection, so that only the down projection is transposed.
    Flat,
    /// `Linear`, but the router is transposed. A second set of experts, router and selection bias follows, for images.
    TextThenImages,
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
    modules: &[""],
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
    output_bias: None,
    extras: ExtraNames::USUAL,
    layout: Layout::Linear,
    is_interleaved: false,
};

/// What transformers writes with `save_original_format=False`.
pub(crate) const FUSED: Naming = Naming {
    experts: Projections { gate_up: &["experts.gate_up_proj"], down: &["experts.down_proj"] },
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
    extras: ExtraNames::GGUF,
    ..SEPARATE
};

const GGUF_FUSED: Naming = Naming {
    experts: Projections { gate_up: &["ffn_gate_up_exps.weight"], down: GGUF_STACKED.experts.down },
    biases: Projections { gate_up: &["ffn_gate_up_exps.bias"], down: GGUF_STACKED.biases.down },
    ..GGUF_STACKED
};

/// GGUF names most families alike. Only the first Mixtral files have a tensor for each expert.
pub(crate) const GGUF: [Naming; 3] = [
    GGUF_STACKED,
    GGUF_FUSED,
    Naming {
        experts: Projections {
            gate_up: &["ffn_gate.{e}.weight", "ffn_up.{e}.weight"],
            down: &["ffn_down.{e}.weight"],
        },
        ..GGUF_STACKED
    },
];

pub(crate) const GGUF_HY_V3: [Naming; 4] = [
    Naming { selection_bias: "exp_probs_b", ..GGUF_STACKED },
    Naming { selection_bias: "exp_probs_b", ..GGUF_FUSED },
    GGUF_STACKED,
    GGUF_FUSED,
];

/// The tensor that is named for the up projection holds the gate projection too.
const GGUF_JOINED_SHARED: Projections =
    Projections { gate_up: &["ffn_up_shexp.weight"], down: GGUF_STACKED.shared.down };
pub(crate) const GGUF_GRANITE_SWA: [Naming; 2] = [
    Naming { shared: GGUF_JOINED_SHARED, ..GGUF_FUSED },
    Naming { shared: GGUF_JOINED_SHARED, ..GGUF_STACKED },
];
