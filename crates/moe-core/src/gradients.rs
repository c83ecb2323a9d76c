//! What a backward pass can compute, and where it goes.

use crate::check::{Check, WIDE_FLOATS};
use crate::contract::{Device, ExpertsGradients};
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
}

impl Parameter {
    pub(crate) const ALL: [Self; 9] = {
        use Parameter::*;
        [Router, RouterBias, GateUp, GateUpBias, Down, DownBias, SharedGate, SharedGateUp, SharedDown]
    };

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
    parameters: [Option<ViewMut<'a, B>>; Parameter::ALL.len()],
    pub(crate) accumulate: bool,
}

impl<'a, B: Device> Gradients<'a, B> {
    /// None yet.
    pub fn new() -> Self {
        Self { input: None, routing_weights: None, parameters: Default::default(), accumulate: false }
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
        self.parameters[parameter as usize] = Some(out.into());
        self
    }

    /// Adds the parameters' gradients to their destinations, which are best f32. The others are still replaced.
    #[must_use]
    pub fn accumulate(self) -> Self {
        Self { accumulate: true, ..self }
    }

    pub(crate) fn take(&mut self, parameter: Parameter) -> Option<ViewMut<'a, B>> {
        self.parameters[parameter as usize].take()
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
                check.error(format!("`{name}` is set, but there is no such parameter, or it is packed"))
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
        Parameter::ALL.into_iter().zip(&self.parameters).try_for_each(|(parameter, out)| {
            out.iter().try_for_each(|out| validate(parameter.name(), out, shape_of(parameter).as_deref()))
        })
    }

    /// The experts' share, with these destinations for the tokens and the routing weights.
    pub(crate) fn of_experts<'b>(
        &'b mut self,
        x: Option<ViewMut<'b, B>>,
        add_to_x: bool,
        weights: Option<ViewMut<'b, B>>,
    ) -> ExpertsGradients<'b, B> {
        let [_, _, gate_up, gate_up_bias, down, down_bias, ..] =
            self.parameters.each_mut().map(|out| out.as_mut().map(ViewMut::view_mut));
        ExpertsGradients {
            x,
            weights,
            gate_up,
            gate_up_bias,
            down,
            down_bias,
            add: self.accumulate,
            add_to_x,
        }
    }

    /// Takes the shared expert's share, under the names that its parameters have in a layer of their own.
    pub(crate) fn of_shared(&mut self) -> Self {
        let [.., router, gate_up, down] = &mut self.parameters;
        let parameters = [router.take(), None, gate_up.take(), None, down.take(), None, None, None, None];
        Self { parameters, accumulate: self.accumulate, ..Self::new() }
    }
}

impl<B: Device> Default for Gradients<'_, B> {
    fn default() -> Self {
        Self::new()
    }
}
