//! What differs between model families. One loader reads these descriptions.

use moe_core::Gate;

pub(crate) struct Family {
    pub model_type: &'static str,
    /// The spellings of the config's keys for `E` and `I`.
    pub experts_keys: &'static [&'static str],
    pub width_keys: &'static [&'static str],
    /// The router's rule, given `K`.
    pub gate: fn(usize) -> Gate,
    /// The ways that its tensors are named on disk.
    pub namings: &'static [Naming],
}

/// Tensor names, after `model.layers.N.`.
pub(crate) struct Naming {
    pub block: &'static str,
    pub router: &'static str,
    pub experts: ExpertNames,
}

pub(crate) enum ExpertNames {
    /// `[E, 2I, H]` and `[E, H, I]`.
    Stacked { gate_up: &'static str, down: &'static str },
    /// After `experts.{e}.`: `[I, H]`, `[I, H]` and `[H, I]`.
    Separate { gate: &'static str, up: &'static str, down: &'static str },
}

/// What transformers writes with `save_original_format=False`.
const FUSED: ExpertNames =
    ExpertNames::Stacked { gate_up: "experts.gate_up_proj", down: "experts.down_proj" };

pub(crate) const FAMILIES: &[Family] = &[
    Family {
        model_type: "granitemoe",
        experts_keys: &["num_local_experts", "num_experts"],
        width_keys: &["intermediate_size"],
        gate: |top_k| Gate::softmax(top_k).renormalize(),
        namings: &[
            Naming {
                block: "block_sparse_moe",
                router: "router.layer.weight",
                experts: ExpertNames::Stacked {
                    gate_up: "input_linear.weight",
                    down: "output_linear.weight",
                },
            },
            Naming { block: "block_sparse_moe", router: "router.weight", experts: FUSED },
        ],
    },
    Family {
        model_type: "mixtral",
        experts_keys: &["num_local_experts", "num_experts"],
        width_keys: &["intermediate_size"],
        gate: |top_k| Gate::softmax(top_k).renormalize(),
        namings: &[
            Naming {
                block: "block_sparse_moe",
                router: "gate.weight",
                experts: ExpertNames::Separate { gate: "w1.weight", up: "w3.weight", down: "w2.weight" },
            },
            Naming { block: "mlp", router: "gate.weight", experts: FUSED },
        ],
    },
];
