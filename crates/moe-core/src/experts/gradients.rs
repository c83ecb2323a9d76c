//! What a backward pass can compute, and where it goes.

use crate::contract::{Device, ExpertsGradients};
use crate::internal::check::{Check, WIDE_FLOATS};
use crate::{Result, ViewMut};

/// A tensor that training changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Parameter {
    /// `[E, H]`.
    Router,
    /// `[E]`, added to the logits.
    RouterBias,
    /// The first projection: `[E, 2I, H]`, or `[E, I, H]` without a gate.
    GateUp,
    /// `[E, 2I]`, or `[E, I]` without a gate.
    GateUpBias,
    /// The second projection: `[E, H, I]`.
    Down,
    /// `[E, H]`.
    DownBias,
    /// `[1, H]`, the gate of the shared expert.
    SharedGate,
    /// The shared expert's first projection, as [`GateUp`](Self::GateUp) with one expert.
    SharedGateUp,
    /// Its second projection.
    SharedDown,
    /// `[L, H]`, the projection to the latent size that the experts work in.
    ToLatent,
    /// `[H, L]`, the projection back.
    FromLatent,
    /// `[H]`, the weight of the norm at [`NormPlace::Router`](crate::NormPlace::Router).
    RouterNorm,
    /// `[H]`, that at [`NormPlace::ExpertsInput`](crate::NormPlace::ExpertsInput).
    ExpertsInputNorm,
    /// `[H]` or `[L]`, that at [`NormPlace::ExpertsOutput`](crate::NormPlace::ExpertsOutput).
    ExpertsOutputNorm,
    /// `[H]`, that at [`NormPlace::Output`](crate::NormPlace::Output).
    OutputNorm,
    /// `[E]`, each expert's factor on its routing weights.
    ExpertScales,
    /// `[E, R, H]`, the first factor of the first projection's [`Adapter`](crate::Adapter).
    GateUpLoraA,
    /// `[E, 2I, R]`, or `[E, I, R]` without a gate: its second factor.
    GateUpLoraB,
    /// `[E, R, I]`, the first factor of the second projection's adapter.
    DownLoraA,
    /// `[E, H, R]`, its second factor.
    DownLoraB,
}

impl Parameter {
    /// Each parameter of a shared expert, with its name in a layer that has only that expert.
    pub(crate) const SHARED: [(Self, Self); 3] = [
        (Self::SharedGate, Self::Router),
        (Self::SharedGateUp, Self::GateUp),
        (Self::SharedDown, Self::Down),
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Router => "router",
            Self::RouterBias => "router_bias",
            Self::GateUp => "gate_up",
            Self::GateUpBias => "gate_up_bias",
            Self::Down => "down",
            Self::DownBias => "down_bias",
            Self::SharedGate => "shared_gate",
            Self::SharedGateUp => "shared_gate_up",
            Self::SharedDown => "shared_down",
            Self::ToLatent => "to_latent",
            Self::FromLatent => "from_latent",
            Self::RouterNorm => "router_norm",
            Self::ExpertsInputNorm => "experts_input_norm",
            Self::ExpertsOutputNorm => "experts_output_norm",
            Self::OutputNorm => "output_norm",
            Self::ExpertScales => "expert_scales",
            Self::GateUpLoraA => "gate_up_lora_a",
            Self::GateUpLoraB => "gate_up_lora_b",
            Self::DownLoraA => "down_lora_a",
            Self::DownLoraB => "down_lora_b",
        }
    }
}

/// Destinations for the gradients that are wanted. The work for any other is skipped, so to freeze a parameter,
/// leave it out.
///
/// Each has the shape of what it belongs to, and is f32, f16 or bf16.
#[derive(Debug)]
pub struct Gradients<'a, B: Device> {
    pub(crate) input: Option<ViewMut<'a, B>>,
    pub(crate) routing_weights: Option<ViewMut<'a, B>>,
    /// A parameter has at most one entry.
    parameters: Vec<(Parameter, ViewMut<'a, B>)>,
    pub(crate) accumulate: bool,
}

impl<'a, B: Device> Gradients<'a, B> {
    /// None yet.
    pub fn new() -> Self {
        Self { input: None, routing_weights: None, parameters: Vec::new(), accumulate: false }
    }

    /// Asks for the gradient of the tokens.
    #[must_use]
    pub fn input(self, out: impl Into<ViewMut<'a, B>>) -> Self {
        Self { input: Some(out.into()), ..self }
    }

    /// Asks for the gradient of the routing weights, `[T, K]`.
    #[must_use]
    pub fn routing_weights(self, out: impl Into<ViewMut<'a, B>>) -> Self {
        Self { routing_weights: Some(out.into()), ..self }
    }

    /// Asks for the gradient of `parameter`.
    #[must_use]
    pub fn parameter(mut self, parameter: Parameter, out: impl Into<ViewMut<'a, B>>) -> Self {
        self.take(parameter);
        self.parameters.push((parameter, out.into()));
        self
    }

    /// Adds the parameters' gradients to their destinations, which are best f32. The others are still replaced.
    #[must_use]
    pub fn accumulate(self) -> Self {
        Self { accumulate: true, ..self }
    }

    pub(crate) fn take(&mut self, parameter: Parameter) -> Option<ViewMut<'a, B>> {
        let index = self.parameters.iter().position(|&(key, _)| key == parameter)?;
        Some(self.parameters.remove(index).1)
    }

    /// Checks each destination against the shape of the input, of the routing weights, or of its parameter.
    pub(crate) fn validate(
        &self,
        check: Check,
        device: &B,
        [input, routing_weights]: [&[usize]; 2],
        shape_of: impl Fn(Parameter) -> Option<Vec<usize>>,
    ) -> Result<()> {
        let validate = |name: &str, out: &ViewMut<'_, B>, shape: Option<&[usize]>| {
            let name = format!("gradients.{name}");
            let shape = shape.ok_or_else(|| {
                check.error(format!(
                    "`{name}` is set, but there is no such parameter, or it is packed or frozen"
                ))
            })?;
            check.dtype(&name, out.dtype(), WIDE_FLOATS)?;
            check.that(out.shape() == shape, || {
                format!("`{name}` has shape {:?}, expected {shape:?}", out.shape())
            })?;
            device.check_memory(check.0, &name, out.view().memory())
        };
        self.input.iter().try_for_each(|out| validate("input", out, Some(input)))?;
        self.routing_weights
            .iter()
            .try_for_each(|out| validate("routing_weights", out, Some(routing_weights)))?;
        self.parameters
            .iter()
            .try_for_each(|(parameter, out)| validate(parameter.name(), out, shape_of(*parameter).as_deref()))
    }

    /// Takes the routed experts' share, and adds these destinations for the tokens and the routing weights.
    pub(crate) fn take_experts<'b>(
        &mut self,
        x: Option<ViewMut<'b, B>>,
        add_to_x: bool,
        weights: Option<ViewMut<'b, B>>,
    ) -> ExpertsGradients<'b, B>
    where
        'a: 'b,
    {
        ExpertsGradients {
            x,
            weights,
            gate_up: self.take(Parameter::GateUp),
            gate_up_bias: self.take(Parameter::GateUpBias),
            down: self.take(Parameter::Down),
            down_bias: self.take(Parameter::DownBias),
            add: self.accumulate,
            add_to_x,
        }
    }

    /// Takes the shared expert's share, under the names that its parameters have in a layer of their own.
    pub(crate) fn take_shared(&mut self) -> Self {
        let renamed = |(shared, own)| Some((own, self.take(shared)?));
        let parameters = Parameter::SHARED.into_iter().filter_map(renamed).collect();
        Self { parameters, accumulate: self.accumulate, ..Self::new() }
    }
}

impl<B: Device> Default for Gradients<'_, B> {
    fn default() -> Self {
        Self::new()
    }
}
