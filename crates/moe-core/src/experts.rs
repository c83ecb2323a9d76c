//! The experts' MLPs, apart from the router.

use crate::check::{Check, WIDE_FLOATS, any, is};
use crate::contract::{Device, ExpertsRequest, ExpertsShape};
use crate::permute::check_weights;
use crate::{Activation, Backend, Result, Routing, Scratch, Tensor, View, ViewMut, Weights};

const CHECK: Check = Check("experts");

/// The borrowed weights of `E` MLPs, `down(activation(gate_up(x)))`.
pub struct Experts<'a, B: Device> {
    gate_up: Weights<'a, B>,
    down: Weights<'a, B>,
    activation: Activation,
    count: usize,
    hidden: usize,
    width: usize,
}

impl<'a, B: Device> Experts<'a, B> {
    /// `gate_up` is `[E, 2I, H]`, gate rows first, and `down` is `[E, H, I]`.
    pub fn new(
        gate_up: impl Into<Weights<'a, B>>,
        down: impl Into<Weights<'a, B>>,
        activation: Activation,
    ) -> Result<Self> {
        let (gate_up, down) = (gate_up.into(), down.into());
        let [count, hidden, width] =
            down.shape(CHECK, "down", [any("experts"), any("hidden"), any("width")])?;
        gate_up.shape(
            CHECK,
            "gate_up",
            [is("experts", count), is("2 * width", 2 * width), is("hidden", hidden)],
        )?;
        Ok(Self { gate_up, down, activation, count, hidden, width })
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
}

/// `out[t] = sum over k of weights[t, k] * MLP[expert of (t, k)](x[t])`, for `x` of `[T, H]`.
///
/// Intermediate rows are rounded to the dtype of `x`, which the result has too.
pub fn experts<'x, 'w, B: Backend>(
    device: &B,
    x: impl Into<View<'x, B>>,
    experts: &Experts<'_, B>,
    weights: impl Into<View<'w, B>>,
    routing: &Routing<B>,
) -> Result<Tensor<B>> {
    let (x, weights) = (x.into(), weights.into());
    check_inputs(x, experts, weights, routing)?;
    let mut scratch = Scratch::for_experts(device, experts, routing.rows(), x.dtype())?;
    let mut out = Tensor::empty(device, x.dtype(), x.shape())?;
    experts_into(device, &mut out, x, experts, weights, routing, &mut scratch)?;
    Ok(out)
}

/// [`experts`] into `out`, with `scratch` from [`Scratch::for_experts`].
pub fn experts_into<'o, 'x, 'w, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    x: impl Into<View<'x, B>>,
    experts: &Experts<'_, B>,
    weights: impl Into<View<'w, B>>,
    routing: &Routing<B>,
    scratch: &mut Scratch<B>,
) -> Result<()> {
    let (out, x, weights) = (out.into(), x.into(), weights.into());
    check_inputs(x, experts, weights, routing)?;
    let Experts { hidden, width, .. } = *experts;
    CHECK.tensor("out", out.layout(), WIDE_FLOATS, [is("tokens", routing.tokens()), is("hidden", hidden)])?;
    let layouts =
        device.experts_scratch(ExpertsShape { rows: routing.rows(), hidden, width, dtype: x.dtype() })?;
    let scratch = scratch.views(CHECK.0, layouts)?;
    device.experts(ExpertsRequest { out, x, experts, weights, routing, scratch })
}

fn check_inputs<B: Device>(
    x: View<'_, B>,
    experts: &Experts<'_, B>,
    weights: View<'_, B>,
    routing: &Routing<B>,
) -> Result<()> {
    CHECK.tensor(
        "x",
        x.layout(),
        WIDE_FLOATS,
        [is("tokens", routing.tokens()), is("hidden", experts.hidden)],
    )?;
    let planned = routing.groups().count();
    CHECK.that(planned == experts.count, || {
        format!("`routing` is for {planned} experts, but `experts` has {}", experts.count)
    })?;
    check_weights(CHECK, Some(weights), routing)
}
