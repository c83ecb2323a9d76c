//! A layer's backward pass.

use super::{CHECK, Layer, Tape};
use crate::contract::{
    BiasGradientRequest, Device, ExpertsBackwardRequest, MatmulRequest, Runs, TopKBackwardRequest,
    WeightGradientRequest,
};
use crate::internal::check::{WIDE_FLOATS, is};
use crate::{
    Backend, DType, ExpertsPass, Gradients, Layout, OutputMode, Parameter, Result, Scratch, Tensor, View,
    ViewMut, convert_into,
};

/// The router's gradient is a few tiles, each summed over every token. Cutting the tokens into parts fills a GPU.
const TOKENS_PER_PART: usize = 512;
const MAX_PARTS: usize = 16;

/// The result of [`Layer::backward`], each in the shape and dtype of what it is the gradient of.
#[derive(Debug)]
#[non_exhaustive]
pub struct LayerGradients<B: Device> {
    /// Of the tokens.
    pub input: Tensor<B>,
    /// In the order of [`Layer::parameters`].
    pub parameters: Vec<(Parameter, Tensor<B>)>,
}

/// The same tensors as destinations, for the next step.
impl<'a, B: Device> From<&'a mut LayerGradients<B>> for Gradients<'a, B> {
    fn from(all: &'a mut LayerGradients<B>) -> Self {
        let with = |gradients: Self, (parameter, out): &'a mut (Parameter, Tensor<B>)| {
            gradients.parameter(*parameter, out)
        };
        all.parameters.iter_mut().fold(Self::new().input(&mut all.input), with)
    }
}

impl<B: Backend> Layer<B> {
    /// Scratch for both passes on up to `tokens` tokens of `dtype`. Layers of one shape can share it.
    pub fn training_scratch(&self, tokens: usize, dtype: DType) -> Result<Scratch<B>> {
        let mut uses = self.forward_scratch(tokens, dtype)?;
        for branch in self.branches() {
            uses.push(branch.backward_scratch(tokens, dtype)?);
        }
        Scratch::allocate(self.device(), &uses)
    }

    /// Every gradient, from the `gradient` of the output and the `x` and `tape` of [`forward_taped`](Self::forward_taped).
    pub fn backward<'g, 'x>(
        &self,
        gradient: impl Into<View<'g, B>>,
        x: impl Into<View<'x, B>>,
        tape: &Tape<B>,
    ) -> Result<LayerGradients<B>> {
        self.with_even_rows("x", x.into(), |x| {
            self.with_even_rows("gradient", gradient.into(), |gradient| {
                let [_, rows] = self.check_backward(&Gradients::new(), gradient, None, x, tape)?;
                let mut scratch = self.training_scratch(rows.shape()[0], x.dtype())?;
                let mut all = self.empty_gradients(x)?;
                self.backward_into((&mut all).into(), gradient, None, x, tape, &mut scratch)?;
                Ok(all)
            })
        })
    }

    pub(super) fn empty_gradients(&self, x: View<'_, B>) -> Result<LayerGradients<B>> {
        let like = |view: View<'_, B>| Tensor::empty(self.device(), view.dtype(), view.shape());
        let parameters =
            self.parameters().map(|(parameter, view)| Ok((parameter, like(view)?))).collect::<Result<_>>()?;
        Ok(LayerGradients { input: like(x)?, parameters })
    }

    /// [`backward`](Self::backward) into the `gradients` that are wanted.
    ///
    /// `logits_gradient`, `[T, E]`, is that of any loss on the logits themselves: see
    /// [`RouterLosses`](crate::RouterLosses). `x` and the parameters must be as they were in the forward pass.
    pub fn backward_into<'g, 'x>(
        &self,
        mut gradients: Gradients<'_, B>,
        gradient: impl Into<View<'g, B>>,
        logits_gradient: Option<View<'_, B>>,
        x: impl Into<View<'x, B>>,
        tape: &Tape<B>,
        scratch: &mut Scratch<B>,
    ) -> Result<()> {
        self.refuse_shard()?;
        let inputs @ [_, x] =
            self.check_backward(&gradients, gradient.into(), logits_gradient, x.into(), tape)?;
        for branch in self.branches() {
            scratch.views(self.device(), CHECK.0, branch.backward_scratch(x.shape()[0], x.dtype())?)?;
        }
        let (shared_gradients, mut grad_x) =
            (gradients.take_shared(), gradients.input.take().map(ViewMut::flatten_rows).transpose()?);
        self.device().batch(|| {
            let first = (grad_x.as_mut().map(ViewMut::view_mut), false);
            self.run_backward(gradients, first, inputs, logits_gradient, tape, scratch)?;
            match (&self.shared, &tape.shared) {
                (Some(shared), Some(tape)) => {
                    shared.run_backward(shared_gradients, (grad_x, true), inputs, None, tape, scratch)
                }
                _ => Ok(()),
            }
        })
    }

    /// One branch. The tokens' gradient goes to `grad_x`, whose old values stay in the sum if `add` is set.
    pub(super) fn run_backward(
        &self,
        mut gradients: Gradients<'_, B>,
        (mut grad_x, add): (Option<ViewMut<'_, B>>, bool),
        [gradient, x]: [View<'_, B>; 2],
        logits_gradient: Option<View<'_, B>>,
        tape: &Tape<B>,
        scratch: &mut Scratch<B>,
    ) -> Result<()> {
        let (device, experts) = (self.device(), self.experts());
        let inputs = ExpertsPass::new(device, x, &experts, tape.routing_weights(), tape.routing())?.inputs;
        let mut scratch = scratch.views(device, CHECK.0, self.backward_scratch(x.shape()[0], x.dtype())?)?;
        let mut own = || scratch.pop().expect("`backward_scratch` ends with these three");
        let (parts, grad_logits, mut grad_weights) = (own(), own(), own());

        let request = ExpertsBackwardRequest {
            gradients: gradients.take_experts(
                grad_x.as_mut().map(ViewMut::view_mut),
                add,
                Some(grad_weights.view_mut()),
            ),
            gradient,
            pre_activation: tape.pre_activation(),
            inputs,
            scratch,
        };
        experts.backward(device, request)?;
        if !self.has_router {
            return Ok(());
        }
        self.router_backward(
            gradients,
            grad_x,
            [grad_weights.view(), x],
            logits_gradient,
            tape,
            [grad_logits, parts],
        )
    }

    /// From the gradient of the routing weights to those of the router. Its share of the tokens' is added to `grad_x`.
    pub(super) fn router_backward(
        &self,
        mut gradients: Gradients<'_, B>,
        grad_x: Option<ViewMut<'_, B>>,
        [grad_weights, x]: [View<'_, B>; 2],
        logits_gradient: Option<View<'_, B>>,
        tape: &Tape<B>,
        [mut grad_logits, parts]: [ViewMut<'_, B>; 2],
    ) -> Result<()> {
        let device = self.device();
        if let Some(out) = gradients.routing_weights.take() {
            convert_into(device, out, grad_weights)?;
        }
        device.top_k_backward(TopKBackwardRequest {
            out: grad_logits.view_mut(),
            base: logits_gradient,
            gradient: grad_weights,
            logits: tape.logits(),
            experts: tape.expert_ids(),
            rule: self.gate.0,
        })?;
        if let Some(out) = grad_x {
            let product = MatmulRequest::linear(out, grad_logits.view(), self.router().transpose(0, 1)?)?;
            device.grouped_matmul(MatmulRequest { mode: OutputMode::Add, ..product })?;
        }
        self.router_gradients(gradients, grad_logits.view(), x, parts)
    }

    /// `parts` is f32 `[E, parts, more than H]`, for the sums over each part of the tokens. Column `H` is the bias's.
    fn router_gradients(
        &self,
        mut gradients: Gradients<'_, B>,
        grad_logits: View<'_, B>,
        x: View<'_, B>,
        mut parts: ViewMut<'_, B>,
    ) -> Result<()> {
        let (device, add) = (self.device(), gradients.accumulate);
        let (experts, count, hidden) = (parts.shape()[0], parts.shape()[1], x.shape()[1]);
        let token_groups = Runs::Even { rows: x.shape()[0], count };
        if let Some(out) = gradients.take(Parameter::Router) {
            let mut parts = parts.view_mut().narrow(2, 0, hidden)?;
            device.weight_gradient(WeightGradientRequest::new(
                parts.view_mut().transpose(0, 1)?,
                [grad_logits, x],
                token_groups,
                false,
            ))?;
            let part_groups = Runs::Even { rows: experts * count, count: experts };
            device.bias_gradient(BiasGradientRequest::new(
                out,
                parts.view().flatten_rows()?,
                part_groups,
                add,
            ))?;
        }
        if let Some(out) = gradients.take(Parameter::RouterBias) {
            let mut parts = parts.transpose(0, 2)?.select(hidden)?;
            device.bias_gradient(BiasGradientRequest::new(
                parts.view_mut(),
                grad_logits,
                token_groups,
                false,
            ))?;
            let part_groups = Runs::Even { rows: count, count: 1 };
            device.bias_gradient(BiasGradientRequest::new(
                out.flatten_rows()?,
                parts.view(),
                part_groups,
                add,
            ))?;
        }
        Ok(())
    }

    /// The experts' scratch, and then the gradients of the weights and of the logits, and the router's parts.
    fn backward_scratch(&self, tokens: usize, dtype: DType) -> Result<Vec<Layout>> {
        let mut layouts = self.experts().backward_scratch(self.device(), self.rows(tokens, dtype)?, dtype)?;
        layouts.push(Layout::contiguous(DType::F32, &[tokens, self.gate.top_k()])?);
        layouts.extend(self.router_scratch(tokens, dtype)?);
        Ok(layouts)
    }

    /// That of [`router_backward`](Self::router_backward).
    pub(super) fn router_scratch(&self, tokens: usize, dtype: DType) -> Result<[Layout; 2]> {
        let hidden = self.router.shape()[1];
        let (experts, parts) = (self.router.shape()[0], tokens.div_ceil(TOKENS_PER_PART).clamp(1, MAX_PARTS));
        CHECK.extent("the number of sums in the router's gradient", experts * parts)?;
        Ok([
            // It meets both the tokens and the router in a matmul, which is fast when all agree.
            Layout::padded(if dtype == self.router.dtype() { dtype } else { DType::F32 }, tokens, experts)?,
            Layout::contiguous(DType::F32, &[experts, parts, (hidden + 1).next_multiple_of(4)])?,
        ])
    }

    /// Returns `gradient` and `x` as `[T, H]`.
    pub(super) fn check_backward<'a>(
        &self,
        gradients: &Gradients<'_, B>,
        gradient: View<'a, B>,
        logits_gradient: Option<View<'_, B>>,
        x: View<'a, B>,
        tape: &Tape<B>,
    ) -> Result<[View<'a, B>; 2]> {
        let rows = self.token_rows("x", x)?;
        let (tokens, taped) = (rows.shape()[0], tape.routing().tokens());
        self.check_tape("tape", tape, rows)?;
        CHECK.that(tokens == taped, || {
            format!("`x` has {tokens} tokens, but `tape` holds a forward pass of {taped}")
        })?;
        if let Some(view) = logits_gradient {
            let shape = [is("tokens", tokens), is("experts", self.router.shape()[0])];
            CHECK.tensor("logits_gradient", view.layout(), WIDE_FLOATS, shape)?;
            self.device().check_memory(CHECK.0, "logits_gradient", view.memory())?;
        }
        let shape_of =
            |wanted| Some(self.parameters().find(|&(parameter, _)| parameter == wanted)?.1.shape().to_vec());
        gradients.validate(CHECK, self.device(), [x.shape(), tape.routing_weights().shape()], shape_of)?;
        if let Some(out) = &gradients.input {
            self.token_rows("gradients.input", out.view())?;
        }
        Ok([self.rows_like("gradient", gradient, x)?, rows])
    }
}
