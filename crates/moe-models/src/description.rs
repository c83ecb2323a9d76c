//! The description of a model's MoE blocks, which is the same whichever container filled it.

use moe_core::{Activation, Gate, NormPlace, Result};

use crate::families::Renames;
use crate::families::naming::Naming;
use crate::quant::Quantization;

/// What a checkpoint says of itself, before any weight is read.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// The family, by its `model_type`. One with several is known by the first, so Kimi K2 is `deepseek_v3`.
    pub model_type: &'static str,
    /// The number of layers. For Switch, those of the encoder.
    pub layers: usize,
    /// The layers that have an MoE block, in order.
    pub moe_layers: Vec<usize>,
    /// Those of them that route by token id: see [`Checkpoint::experts_of_tokens`](crate::Checkpoint::experts_of_tokens).
    pub token_id_layers: Vec<usize>,
    /// `H`, the size of a token.
    pub hidden: usize,
    /// The size of the tokens that the routed experts work on, if those are projected to another than `H`.
    pub latent: Option<usize>,
    /// `I`, the intermediate size of a routed expert.
    pub width: usize,
    /// `E`, the number of routed experts.
    pub experts: usize,
    /// The width of the shared expert, if there is one.
    pub shared_width: Option<usize>,
    /// The router's rule.
    pub gate: Gate,
    /// The config's `quant_method`, or else its `dtype`, if it has either.
    pub declared_format: Option<String>,
    /// What the model's MoE step has beyond the loaded block, the norm before it and a plain residual sum. It is a
    /// clause to show to a reader, such as "the model multiplies the output by `residual_multiplier`".
    pub outside_block: Option<&'static str>,
}

/// For messages: such as `3 to 60`, or `1, 3, 5`.
pub fn moe_layers_in_words(summary: &Summary) -> String {
    let words = |range: &[usize]| match range {
        [first, .., last] => format!("{first} to {last}"),
        _ => range[0].to_string(),
    };
    let ranges: Vec<_> = summary.moe_layers.chunk_by(|layer, next| layer + 1 == *next).map(words).collect();
    if ranges.is_empty() { "none".into() } else { ranges.join(", ") }
}

/// All that the loader knows of a block before it looks at the tensors.
pub(crate) struct Description {
    pub summary: Summary,
    /// The ways in which the tensors may be named.
    pub namings: &'static [Naming],
    pub renames: Renames,
    /// That of a layer without a clamp.
    pub activation: Activation,
    pub clamp: Option<LayerClamps>,
    /// Where the block has an RMS norm, and its epsilon.
    pub norms: Vec<(NormPlace, f32)>,
    pub has_expert_scales: bool,
    pub has_router_bias: bool,
    pub has_selection_bias: bool,
    pub has_expert_biases: bool,
    /// Whether a sigmoid of the token scales the shared expert's output.
    pub has_shared_gate: bool,
    /// Whether half of the shared expert's output is added.
    pub halves_shared_expert: bool,
    /// The key that counts the shared experts, if one does. Errors name it.
    pub shared_count_key: Option<String>,
    /// Whether routing weights scale the experts' inputs rather than their outputs.
    pub weighs_inputs: bool,
    pub sequence_capacity: Option<usize>,
    /// The config's `dtype`, which weights that are not quantised should have.
    pub declared_dtype: Option<String>,
    pub quantization: Quantization,
}

/// The clamps of a SwiGLU.
pub(crate) struct LayerClamps {
    /// Whether the gate is clamped after its SiLU, and not before.
    pub follows_silu: bool,
    /// For the routed experts and for the shared one, each layer's limit. It is infinite where there is no clamp.
    pub limits: [Vec<f32>; 2],
}

impl Description {
    /// Those of the routed experts and of the shared one.
    pub fn activations(&self, layer: usize) -> [Activation; 2] {
        let Some(LayerClamps { follows_silu, limits }) = &self.clamp else { return [self.activation; 2] };
        limits.each_ref().map(|limits| match limits[layer] {
            f32::INFINITY => self.activation,
            limit if *follows_silu => Activation::PostClampedSwiGlu { limit },
            limit => Activation::PreClampedSwiGlu { limit },
        })
    }

    /// With half the sum of the routed and the shared experts as its output.
    pub fn averaged(mut self) -> Result<Self> {
        let Summary { gate, experts, .. } = &mut self.summary;
        *gate = gate.scale(gate.rule(*experts)?.scale / 2.0);
        Ok(Self { halves_shared_expert: true, ..self })
    }
}
