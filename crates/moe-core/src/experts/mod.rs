//! The experts' MLPs, apart from the router.

mod activation_format;
pub(crate) mod composed;
pub(crate) mod gradients;
pub(crate) mod lora;
pub(crate) mod multiplier;
mod pass;
mod path;
mod weighted_inputs;

pub use pass::{ExpertsPass, experts, experts_into};

use crate::contract::{Device, ExpertsShape};
use crate::internal::check::{Check, WIDE_FLOATS, any, is};
use crate::{Activation, ActivationFormat, DType, Packed, Parameter, Result, View, Weights};

const CHECK: Check = Check("experts");

/// The borrowed weights of `E` MLPs, `down(activation(gate_up(x)))`.
#[derive(Debug)]
pub struct Experts<'a, B: Device> {
    gate_up: Weights<'a, B>,
    down: Weights<'a, B>,
    biases: Option<[View<'a, B>; 2]>,
    activation: Activation,
    weighs_inputs: bool,
    format: ActivationFormat,
    /// For each dense projection that has them, its FP8 copy and that of its transpose.
    copies: [Option<[Packed<'a, B>; 2]>; 2],
    /// Whether the layer that lent the copies has let its weights change since.
    is_stale: bool,
    count: usize,
    hidden: usize,
    width: usize,
}

impl<'a, B: Device> Experts<'a, B> {
    /// `gate_up` is `[E, 2I, H]`, gate rows first, or `[E, I, H]` if the activation has no gate. `down` is `[E, H, I]`.
    pub fn new(
        gate_up: impl Into<Weights<'a, B>>,
        down: impl Into<Weights<'a, B>>,
        activation: Activation,
    ) -> Result<Self> {
        let (gate_up, down) = (gate_up.into(), down.into());
        activation.validate(CHECK)?;
        for (name, weights) in [("gate_up", gate_up), ("down", down)] {
            CHECK.that(!weights.is_quantized_and_transposed(), || {
                format!("`{name}` is packed and transposed, which only a matmul takes")
            })?;
        }
        CHECK.that(!matches!(down, Weights::Composite(_)), || {
            "`down` has two halves or a column order, which only `gate_up` can have".into()
        })?;
        let [count, hidden, width] =
            down.shape(CHECK, "down", [any("experts"), any("hidden"), any("width")])?;
        gate_up.shape(
            CHECK,
            "gate_up",
            [
                is("experts", count),
                is(["width", "2 * width"][activation.operands() - 1], activation.operands() * width),
                is("hidden", hidden),
            ],
        )?;
        Ok(Self {
            gate_up,
            down,
            biases: None,
            activation,
            weighs_inputs: false,
            format: ActivationFormat::Float,
            copies: [None; 2],
            is_stale: false,
            count,
            hidden,
            width,
        })
    }

    /// Adds a bias to each projection: `gate_up_bias` is `[E, 2I]` or `[E, I]`, and `down_bias` is `[E, H]`.
    pub fn with_biases(
        self,
        gate_up_bias: impl Into<View<'a, B>>,
        down_bias: impl Into<View<'a, B>>,
    ) -> Result<Self> {
        let (gate_up, down, experts) = (gate_up_bias.into(), down_bias.into(), is("experts", self.count));
        CHECK.tensor(
            "gate_up_bias",
            gate_up.layout(),
            WIDE_FLOATS,
            [experts, is("outputs", self.projected())],
        )?;
        CHECK.tensor("down_bias", down.layout(), WIDE_FLOATS, [experts, is("hidden", self.hidden)])?;
        Ok(Self { biases: Some([gate_up, down]), ..self })
    }

    /// Applies the routing weights to the experts' inputs instead of their outputs, as Llama-4 does.
    #[must_use]
    pub fn weighing_inputs(self) -> Self {
        Self { weighs_inputs: true, ..self }
    }

    /// `E`.
    pub fn count(&self) -> usize {
        self.count
    }

    /// `H`.
    pub fn hidden(&self) -> usize {
        self.hidden
    }

    /// `I`.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The first projection.
    pub fn gate_up(&self) -> Weights<'a, B> {
        self.gate_up
    }

    /// The second projection.
    pub fn down(&self) -> Weights<'a, B> {
        self.down
    }

    /// The function between them.
    pub fn activation(&self) -> Activation {
        self.activation
    }

    /// The bias of the first projection.
    pub fn gate_up_bias(&self) -> Option<View<'a, B>> {
        self.biases.map(|[bias, _]| bias)
    }

    /// The bias of the second projection.
    pub fn down_bias(&self) -> Option<View<'a, B>> {
        self.biases.map(|[_, bias]| bias)
    }

    /// The outputs of the first projection.
    pub(crate) fn projected(&self) -> usize {
        self.activation.operands() * self.width
    }

    pub(crate) fn shape(&self, tokens: usize, rows: usize, dtype: DType) -> ExpertsShape {
        ExpertsShape {
            rows,
            tokens,
            hidden: self.hidden,
            width: self.width,
            projected: self.projected(),
            dtype,
        }
    }

    pub(crate) fn parameter(&self, parameter: Parameter) -> Option<View<'a, B>> {
        match parameter {
            Parameter::GateUp => self.gate_up.dense(),
            Parameter::GateUpBias => self.gate_up_bias(),
            Parameter::Down => self.down.dense(),
            Parameter::DownBias => self.down_bias(),
            _ => None,
        }
    }
}

/// Whether `experts` [weigh their inputs](Experts::weighing_inputs).
pub fn weighs_inputs<B: Device>(experts: &Experts<'_, B>) -> bool {
    experts.weighs_inputs
}
