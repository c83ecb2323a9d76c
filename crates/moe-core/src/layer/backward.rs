//! A layer's backward pass.

use super::chain::{Destination, back_through_after, back_through_before};
use super::{CHECK, Layer, Ownership, Tape};
use crate::contract::{Device, ExpertsBackwardRequest};
use crate::internal::check::{WIDE_FLOATS, is};
use crate::tensor::scratch::Buffers;
use crate::{
    Backend, DType, ExpertsPass, Gradients, Layout, Parameter, Result, Scratch, Tensor, View, ViewMut,
    convert_into,
};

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

impl<B: Backend, O: Ownership<B>> Layer<B, O> {
    /// Scratch for both passes on up to `tokens` tokens of `dtype`. Layers of one shape can share it.
    pub fn training_scratch(&self, tokens: usize, dtype: DType) -> Result<Scratch<B>> {
        let mut uses = self.forward_scratch(tokens, dtype)?;
        uses.extend(self.backward_scratch(tokens, dtype)?);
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
        for layouts in self.backward_scratch(x.shape()[0], x.dtype())? {
            scratch.views(self.device(), CHECK.0, layouts)?;
        }
        let grad_x = gradients.input.take().map(ViewMut::flatten_rows).transpose()?;
        self.device().batch(|| {
            self.run_backward(gradients, (grad_x, false), inputs, logits_gradient, tape, scratch.buffers())
        })
    }

    /// The pass on checked arguments. The tokens' gradient is added to its destination only for a shared expert.
    pub(super) fn run_backward(
        &self,
        mut gradients: Gradients<'_, B>,
        (mut grad_x, add): Destination<'_, B>,
        [gradient, x]: [View<'_, B>; 2],
        logits_gradient: Option<View<'_, B>>,
        tape: &Tape<B>,
        buffers: Buffers<'_, B>,
    ) -> Result<()> {
        let (device, experts, tokens, dtype) = (self.device(), self.experts(), x.shape()[0], x.dtype());
        let (scratch, mut buffers) =
            buffers.split(device, CHECK.0, self.transforms_scratch(tokens, dtype)?)?;
        let mut steps = self.transforms.backward_steps(&tape.transformed, &mut gradients, scratch)?;
        let shared_gradients = gradients.take_shared();
        let (mut scratch, _) =
            buffers.reborrow().split(device, CHECK.0, self.branch_scratch(tokens, dtype)?)?;
        let mut own = || scratch.pop().expect("`branch_scratch` ends with these five");
        let (parts, grad_logits, by_row, by_pair, mut grad_weights) = (own(), own(), own(), own(), own());

        let grad_sum = back_through_after(&mut steps.after_all, gradient)?;
        let gradient = back_through_after(&mut steps.after_experts, grad_sum)?;
        let destination = (grad_x.as_mut().map(ViewMut::view_mut), add);
        back_through_before(&mut steps.before_experts, x, destination, |x, (grad_x, add)| {
            let request = ExpertsBackwardRequest {
                gradients: gradients.take_experts(grad_x, add, Some(grad_weights.view_mut())),
                gradient,
                pre_activation: tape.pre_activation(),
                inputs: ExpertsPass::new(device, x, &experts, tape.routing_weights(), tape.routing())?.inputs,
                scratch,
            };
            experts.backward(device, request)
        })?;
        if self.has_router() {
            if let Some(out) = gradients.routing_weights.take() {
                convert_into(device, out, grad_weights.view())?;
            }
            let mut products = [by_pair, by_row];
            let grad_weights =
                self.scales_backward(&mut gradients, grad_weights.view(), tape, &mut products)?;
            let destination = (grad_x.as_mut().map(ViewMut::view_mut), true);
            back_through_before(&mut steps.before_router, x, destination, |x, grad_x| {
                self.router_backward(
                    gradients,
                    grad_x,
                    [grad_weights, x],
                    logits_gradient,
                    tape,
                    [grad_logits, parts],
                )
            })?;
        }
        let (Some(shared), Some(tape)) = (&self.shared, &tape.shared) else { return Ok(()) };
        shared.run_backward(shared_gradients, (grad_x, true), [grad_sum, x], None, tape, buffers)
    }

    /// That of each branch. The transforms' comes first in both, since the shared expert's gradient may lie in it.
    fn backward_scratch(&self, tokens: usize, dtype: DType) -> Result<Vec<Vec<Layout>>> {
        let own = |branch: &Self| {
            let layouts = branch.branch_scratch(tokens, dtype)?;
            Ok([self.transforms_scratch(tokens, dtype)?, layouts].concat())
        };
        self.branches().map(own).collect()
    }

    fn transforms_scratch(&self, tokens: usize, dtype: DType) -> Result<Vec<Layout>> {
        let each = self.transforms.iter().map(|transform| transform.backward_scratch(tokens, dtype));
        Ok(each.collect::<Result<Vec<_>>>()?.concat())
    }

    /// The experts' scratch, and then the gradient of the weights, and the scratch of the scales and of the router.
    fn branch_scratch(&self, tokens: usize, dtype: DType) -> Result<Vec<Layout>> {
        let (experts, rows) = (self.experts(), self.rows(tokens, dtype)?);
        let mut layouts = experts.backward_scratch(self.device(), experts.shape(tokens, rows, dtype))?;
        layouts.push(Layout::contiguous(DType::F32, &[tokens, self.gate.top_k()])?);
        layouts.extend(self.scales_scratch(tokens, rows)?);
        layouts.extend(self.router_scratch(tokens, dtype)?);
        Ok(layouts)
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
        self.refuse_stale()?;
        let rows = self.token_rows("x", x)?;
        let (tokens, taped) = (rows.shape()[0], tape.routing().tokens());
        self.check_tape("tape", tape, rows)?;
        CHECK.that(tokens == taped, || {
            format!("`x` has {tokens} tokens, but `tape` holds a forward pass of {taped}")
        })?;
        if let Some(view) = logits_gradient {
            let shape = [is("tokens", tokens), is("experts", self.router().shape()[0])];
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
