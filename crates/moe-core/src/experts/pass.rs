//! Running the experts on routed tokens, forward and backward.

use super::CHECK;
use crate::contract::{ExpertsBackwardRequest, ExpertsInputs, ExpertsRequest, ExpertsShape};
use crate::internal::check::{Check, WIDE_FLOATS, is};
use crate::ops::permute::check_weights;
use crate::{Backend, Experts, Gradients, Result, Routing, Scratch, Tensor, View, ViewMut};

pub(super) const BACKWARD: Check = Check("experts_backward");

/// `out[t] = sum over k of weights[t, k] * MLP[expert of (t, k)](x[t])`, for `x` of `[T, H]`.
///
/// Intermediate rows are rounded to the dtype of `x`, which the result has too. For gradients, see [`ExpertsPass`].
///
/// ```
/// # use moe_cpu as moekit;
/// use moekit::{Activation, Cpu, Experts, Routing, RoutingSpec, Tensor};
///
/// let device = Cpu::new();
/// let up = Tensor::from_slice(&device, &[1.0f32, 2.0], &[2, 1, 1])?;
/// let down = Tensor::from_slice(&device, &[10.0f32, 100.0], &[2, 1, 1])?;
/// let experts = Experts::new(&up, &down, Activation::Relu)?;
///
/// let x = Tensor::from_slice(&device, &[4.0f32], &[1, 1])?;
/// let ids = Tensor::from_slice(&device, &[1, 0], &[1, 2])?;
/// let weights = Tensor::from_slice(&device, &[0.75f32, 0.25], &[1, 2])?;
/// let routing = Routing::new(&device, &ids, RoutingSpec::new(2))?;
/// let y = moekit::experts(&device, &x, &experts, &weights, &routing)?;
/// assert_eq!(y.to_vec::<f32>()?, [0.75 * 800.0 + 0.25 * 40.0]);
/// # Ok::<(), moekit::Error>(())
/// ```
pub fn experts<'x, 'w, B: Backend>(
    device: &B,
    x: impl Into<View<'x, B>>,
    experts: &Experts<'_, B>,
    weights: impl Into<View<'w, B>>,
    routing: &Routing<B>,
) -> Result<Tensor<B>> {
    let x = x.into();
    let pass = ExpertsPass::new(device, x, experts, weights.into(), routing)?;
    let mut scratch = Scratch::allocate(device, &[experts.forward_scratch(device, pass.shape())?])?;
    let mut out = Tensor::empty(device, x.dtype(), x.shape())?;
    pass.forward(out.view_mut(), false, None, &mut scratch)?;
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
    ExpertsPass::new(device, x.into(), experts, weights.into(), routing)?.forward(
        out.into(),
        false,
        None,
        scratch,
    )
}

/// The arguments of [`experts`], for training with a router of your own.
///
/// The backward pass needs them again, and the pre-activation, but never the gathered tokens or the experts' outputs.
/// Both passes take their scratch from [`Scratch::for_training`].
pub struct ExpertsPass<'a, B: Backend> {
    pub(super) device: &'a B,
    pub(crate) inputs: ExpertsInputs<'a, B>,
}

impl<'a, B: Backend> ExpertsPass<'a, B> {
    /// Checks the arguments, and runs nothing.
    pub fn new(
        device: &'a B,
        x: impl Into<View<'a, B>>,
        experts: &'a Experts<'a, B>,
        weights: impl Into<View<'a, B>>,
        routing: &'a Routing<B>,
    ) -> Result<Self> {
        let (x, weights, planned) = (x.into(), weights.into(), routing.groups().count());
        let pass = Self { device, inputs: ExpertsInputs { x, experts, weights, routing } };
        pass.check_tokens(CHECK, "x", x)?;
        CHECK.that(planned == experts.count, || {
            format!("`routing` is for {planned} experts, but `experts` has {}", experts.count)
        })?;
        check_weights(CHECK, Some(weights), routing)?;
        experts.refuse_stale(CHECK)?;
        experts.check_device(device, CHECK.0)?;
        device.check_memory(CHECK.0, "weights", weights.memory())?;
        device.check_memory(CHECK.0, "routing", routing.counts().memory())?;
        Ok(pass)
    }

    /// [`experts_into`], which also fills `pre_activation` for the backward pass.
    ///
    /// That is `[rows, 2I]`, or `[rows, I]` without a gate, in the dtype of `x`. Its unused rows hold anything.
    pub fn forward_into<'o, 'p>(
        &self,
        out: impl Into<ViewMut<'o, B>>,
        pre_activation: impl Into<ViewMut<'p, B>>,
        scratch: &mut Scratch<B>,
    ) -> Result<()> {
        self.forward(out.into(), false, Some(pre_activation.into()), scratch)
    }

    /// Fills `gradients` from the `gradient` of the result, `[T, H]`, and the forward pass's `pre_activation`.
    pub fn backward_into<'g, 'p>(
        &self,
        mut gradients: Gradients<'_, B>,
        gradient: impl Into<View<'g, B>>,
        pre_activation: impl Into<View<'p, B>>,
        scratch: &mut Scratch<B>,
    ) -> Result<()> {
        let (&Self { device, inputs }, gradient, pre_activation) =
            (self, gradient.into(), pre_activation.into());
        self.check_tokens(BACKWARD, "gradient", gradient)?;
        self.check_pre_activation(BACKWARD, pre_activation)?;
        let shape_of = |parameter| Some(inputs.experts.parameter(parameter)?.shape().to_vec());
        gradients.validate(BACKWARD, device, [inputs.x.shape(), inputs.weights.shape()], shape_of)?;
        let layouts = inputs.experts.backward_scratch(device, self.shape())?;
        let scratch = scratch.views(device, BACKWARD.0, layouts)?;
        let (x, weights) = (gradients.input.take(), gradients.routing_weights.take());
        let gradients = gradients.take_experts(x, false, weights);
        let request = ExpertsBackwardRequest { gradients, gradient, pre_activation, inputs, scratch };
        inputs.experts.backward(device, request)
    }

    pub(crate) fn forward(
        &self,
        out: ViewMut<'_, B>,
        add: bool,
        pre_activation: Option<ViewMut<'_, B>>,
        scratch: &mut Scratch<B>,
    ) -> Result<()> {
        self.check_tokens(CHECK, "out", out.view())?;
        pre_activation.iter().try_for_each(|saved| self.check_pre_activation(CHECK, saved.view()))?;
        let &Self { device, inputs } = self;
        let layouts = inputs.experts.forward_scratch(device, self.shape())?;
        let scratch = scratch.views(device, CHECK.0, layouts)?;
        inputs.experts.forward(device, ExpertsRequest { out, add, pre_activation, inputs, scratch })
    }

    pub(super) fn shape(&self) -> ExpertsShape {
        let ExpertsInputs { x, experts, routing, .. } = self.inputs;
        experts.shape(routing.tokens(), routing.rows(), x.dtype())
    }

    pub(super) fn check_tokens(&self, check: Check, name: &str, matrix: View<'_, B>) -> Result<()> {
        let shape = [is("tokens", self.inputs.routing.tokens()), is("hidden", self.inputs.experts.hidden)];
        check.tensor(name, matrix.layout(), WIDE_FLOATS, shape)?;
        self.device.check_memory(check.0, name, matrix.memory())
    }

    pub(super) fn check_pre_activation(&self, check: Check, matrix: View<'_, B>) -> Result<()> {
        let ExpertsShape { rows, projected, dtype, .. } = self.shape();
        check.tensor(
            "pre_activation",
            matrix.layout(),
            &[dtype],
            [is("rows", rows), is("columns", projected)],
        )?;
        self.device.check_memory(check.0, "pre_activation", matrix.memory())
    }
}
