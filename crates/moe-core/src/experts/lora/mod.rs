//! Frozen experts with low-rank adapters (LoRA), which stay factored.

mod backward;
mod forward;

use super::CHECK;
use super::pass::BACKWARD;
use crate::contract::Device;
use crate::internal::check::{Check, WIDE_FLOATS, any, is};
use crate::{
    ActivationFormat, Backend, Error, ErrorKind, ExpertsPass, Gradients, Parameter, Result, Scratch, View,
    ViewMut,
};

/// The two factors of a projection's adapter. Expert `e` then computes `weights[e] * x + b[e] * (a[e] * x)`.
#[derive(Debug)]
pub struct Adapter<'a, B: Device> {
    a: View<'a, B>,
    b: View<'a, B>,
}

impl<'a, B: Device> Adapter<'a, B> {
    /// `a` is `[E, R, inputs]` and `b` is `[E, outputs, R]`, each f32, f16 or bf16. LoRA's scale belongs in `b`.
    ///
    /// GPUs are fastest if both have the dtype of the tokens, and the rank `R` is a multiple of 8.
    pub fn new(a: impl Into<View<'a, B>>, b: impl Into<View<'a, B>>) -> Self {
        Self { a: a.into(), b: b.into() }
    }

    fn check(self, device: &B, name: &str, [experts, outputs, inputs]: [usize; 3]) -> Result<()> {
        let ([a, b], experts) = (["a", "b"].map(|factor| format!("{name}.{factor}")), is("experts", experts));
        let shape = [experts, any("rank"), is("inputs", inputs)];
        let [_, rank, _] = CHECK.tensor(&a, self.a.layout(), WIDE_FLOATS, shape)?;
        CHECK.tensor(
            &b,
            self.b.layout(),
            WIDE_FLOATS,
            [experts, is("outputs", outputs), is("rank", rank)],
        )?;
        device.check_memory(CHECK.0, &a, self.a.memory())?;
        device.check_memory(CHECK.0, &b, self.b.memory())
    }
}

/// An [`ExpertsPass`] whose projections, dense or quantised, are frozen and have [`Adapter`]s.
///
/// The backward pass needs two matrices that the forward pass *saves*, both in the dtype of the tokens: the
/// pre-activation, and `[rows, R]` for the first projection's adapter. `R` is zero if it has none.
///
/// ```
/// # use moe_cpu as moekit;
/// use moekit::*;
///
/// let device = Cpu::new();
/// let one = |value: f32, shape: &[usize]| Tensor::from_slice(&device, &[value], shape);
/// let [up, down, a, b] = [1.0, 10.0, 2.0, 0.5].map(|value| one(value, &[1, 1, 1]).unwrap());
/// let (x, weights) = (one(3.0, &[1, 1])?, one(1.0, &[1, 1])?);
/// let routing = Routing::new(&device, &Tensor::from_slice(&device, &[0], &[1, 1])?, RoutingSpec::new(1))?;
/// let experts = Experts::new(&up, &down, Activation::Relu)?;
/// let pass = ExpertsPass::new(&device, &x, &experts, &weights, &routing)?;
/// let pass = pass.with_lora(Some(Adapter::new(&a, &b)), None)?;
///
/// let mut scratch = Scratch::for_lora_training(&pass)?;
/// let mut saved = pass.saved_shapes().map(|shape| Tensor::empty(&device, DType::F32, &shape).unwrap());
/// let (mut y, mut grad_b) = (one(0.0, &[1, 1])?, one(0.0, &[1, 1, 1])?);
/// pass.forward_into(&mut y, saved.each_mut().map(Tensor::view_mut), &mut scratch)?;
/// assert_eq!(y.to_vec::<f32>()?, [60.0]);
///
/// let wanted = Gradients::new().parameter(Parameter::GateUpLoraB, &mut grad_b);
/// pass.backward_into(wanted, &one(1.0, &[1, 1])?, saved.each_ref().map(Tensor::view), &mut scratch)?;
/// assert_eq!(grad_b.to_vec::<f32>()?, [60.0]);
/// # Ok::<(), moekit::Error>(())
/// ```
pub struct LoraPass<'a, B: Backend> {
    base: ExpertsPass<'a, B>,
    gate_up: Option<Adapter<'a, B>>,
    down: Option<Adapter<'a, B>>,
}

impl<'a, B: Backend> ExpertsPass<'a, B> {
    /// Freezes the projections, and gives either or both an adapter. It checks them, and runs nothing.
    ///
    /// Experts that weigh their inputs, have a column order or take FP8 activations are unsupported.
    pub fn with_lora(
        self,
        gate_up: Option<Adapter<'a, B>>,
        down: Option<Adapter<'a, B>>,
    ) -> Result<LoraPass<'a, B>> {
        let experts = self.inputs.experts;
        let obstacles = [
            (experts.weighs_inputs, "weigh their inputs"),
            (experts.gate_up.has_column_order(), "have a column order"),
            (experts.format != ActivationFormat::Float, "take quantised activations"),
        ];
        if let Some((_, cause)) = obstacles.into_iter().find(|&(is_present, _)| is_present) {
            let message = format!("`experts` {cause}, so they cannot have adapters");
            return Err(Error::new(ErrorKind::Unsupported, CHECK.0, message));
        }
        let (count, hidden) = (experts.count, experts.hidden);
        if let Some(adapter) = gate_up {
            adapter.check(self.device, "gate_up_lora", [count, experts.projected(), hidden])?;
        }
        if let Some(adapter) = down {
            adapter.check(self.device, "down_lora", [count, hidden, experts.width])?;
        }
        Ok(LoraPass { base: self, gate_up, down })
    }
}

impl<B: Backend> LoraPass<'_, B> {
    /// The shapes of the two matrices that the forward pass saves.
    pub fn saved_shapes(&self) -> [[usize; 2]; 2] {
        let shape = self.base.shape();
        [[shape.rows, shape.projected], [shape.rows, self.ranks()[0]]]
    }

    /// Fills `out`, `[T, H]`, and the two `saved` matrices, whose unused rows hold anything.
    pub fn forward_into<'o>(
        &self,
        out: impl Into<ViewMut<'o, B>>,
        saved: [ViewMut<'_, B>; 2],
        scratch: &mut Scratch<B>,
    ) -> Result<()> {
        let (out, device) = (out.into(), self.base.device);
        self.base.check_tokens(CHECK, "out", out.view())?;
        self.check_saved(CHECK, saved.each_ref().map(ViewMut::view))?;
        let scratch = scratch.views(device, CHECK.0, self.forward_scratch()?)?;
        device.batch(|| self.forward(out, saved, scratch))
    }

    /// Fills `gradients` from the `gradient` of the result. The adapters' factors and the biases are the parameters.
    pub fn backward_into<'g>(
        &self,
        gradients: Gradients<'_, B>,
        gradient: impl Into<View<'g, B>>,
        saved: [View<'_, B>; 2],
        scratch: &mut Scratch<B>,
    ) -> Result<()> {
        let (gradient, device, inputs) = (gradient.into(), self.base.device, self.base.inputs);
        self.base.check_tokens(BACKWARD, "gradient", gradient)?;
        self.check_saved(BACKWARD, saved)?;
        let shape_of = |parameter| Some(self.parameter(parameter)?.shape().to_vec());
        gradients.validate(BACKWARD, device, [inputs.x.shape(), inputs.weights.shape()], shape_of)?;
        let scratch = scratch.views(device, BACKWARD.0, self.backward_scratch()?)?;
        device.batch(|| self.backward(gradients, gradient, saved, scratch))
    }

    fn parameter(&self, parameter: Parameter) -> Option<View<'_, B>> {
        match parameter {
            Parameter::GateUpLoraA => self.gate_up.map(|adapter| adapter.a),
            Parameter::GateUpLoraB => self.gate_up.map(|adapter| adapter.b),
            Parameter::DownLoraA => self.down.map(|adapter| adapter.a),
            Parameter::DownLoraB => self.down.map(|adapter| adapter.b),
            Parameter::GateUpBias | Parameter::DownBias => self.base.inputs.experts.parameter(parameter),
            _ => None,
        }
    }

    /// Of the two projections' adapters.
    fn ranks(&self) -> [usize; 2] {
        [self.gate_up, self.down].map(|adapter| adapter.map_or(0, |adapter| adapter.a.shape()[1]))
    }

    fn check_saved(&self, check: Check, [pre_activation, reduced]: [View<'_, B>; 2]) -> Result<()> {
        self.base.check_pre_activation(check, pre_activation)?;
        let [_, [rows, rank]] = self.saved_shapes();
        let shape = [is("rows", rows), is("rank", rank)];
        check.tensor("saved[1]", reduced.layout(), &[pre_activation.dtype()], shape)?;
        self.base.device.check_memory(check.0, "saved[1]", reduced.memory())
    }
}

impl<B: Backend> Scratch<B> {
    /// Room for the forward pass of `pass`, or of one like it with fewer rows.
    pub fn for_lora(pass: &LoraPass<'_, B>) -> Result<Self> {
        Self::allocate(pass.base.device, &[pass.forward_scratch()?])
    }

    /// Room for both of its passes.
    pub fn for_lora_training(pass: &LoraPass<'_, B>) -> Result<Self> {
        Self::allocate(pass.base.device, &[pass.forward_scratch()?, pass.backward_scratch()?])
    }
}

impl<B: Device> Clone for Adapter<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Device> Copy for Adapter<'_, B> {}
