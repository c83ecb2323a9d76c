//! The chains of norms and projections around a layer's router and experts. In most families all four are empty.
//!
//! ```text
//!  x -+- before_router -- router --+
//!     |                            v
//!     +- before_experts ------- experts -- after_experts --+-- after_all -- y
//!     |                                                    |
//!     +---------------------- shared expert ---------------+
//! ```
//!
//! Each transform has one matrix in the tape: the one on the side of the experts or the router. That is its output in
//! a chain before them, and its input in a chain after them. The backward pass has scratch for that matrix's gradient.

use super::Ownership;
use crate::contract::{BiasGradientRequest, Device, MatmulRequest, Runs, WeightGradientRequest};
use crate::ops::norm::{rms_norm_backward_into, rms_norm_into};
use crate::{Backend, DType, Gradients, Layout, OutputMode, Parameter, Result, Tensor, View, ViewMut};

/// A map from each token to a new one.
#[derive(Debug)]
pub(super) struct Transform<B: Device, O: Ownership<B>> {
    pub device: B,
    pub parameter: Parameter,
    pub weight: O::Tensor,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Norm { epsilon: f32 },
    Linear,
}

/// Something for each transform, in the order of the forward pass.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Chains<T> {
    pub before_router: Vec<T>,
    pub before_experts: Vec<T>,
    pub after_experts: Vec<T>,
    pub after_all: Vec<T>,
}

impl<T> Default for Chains<T> {
    fn default() -> Self {
        Self { before_router: vec![], before_experts: vec![], after_experts: vec![], after_all: vec![] }
    }
}

impl<T> Chains<T> {
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        [&self.before_router, &self.before_experts, &self.after_experts, &self.after_all]
            .into_iter()
            .flatten()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        [&mut self.before_router, &mut self.before_experts, &mut self.after_experts, &mut self.after_all]
            .into_iter()
            .flatten()
    }

    /// Visits the items in the order of [`iter`](Self::iter).
    pub fn try_map<'a, U>(&'a self, mut visit: impl FnMut(&'a T) -> Result<U>) -> Result<Chains<U>> {
        let mut chain = |items: &'a [T]| items.iter().map(&mut visit).collect::<Result<Vec<U>>>();
        Ok(Chains {
            before_router: chain(&self.before_router)?,
            before_experts: chain(&self.before_experts)?,
            after_experts: chain(&self.after_experts)?,
            after_all: chain(&self.after_all)?,
        })
    }
}

/// Where a gradient goes if it is wanted, and whether the old values there stay in the sum.
pub(super) type Destination<'a, B> = (Option<ViewMut<'a, B>>, bool);

impl<B: Backend, O: Ownership<B>> Transform<B, O> {
    /// The columns of its matrix in the tape.
    pub fn width(&self) -> usize {
        O::view(&self.weight).shape()[usize::from(self.parameter == Parameter::FromLatent)]
    }

    /// The gradient of its matrix in the tape, and a norm's terms of the gradient of its weight.
    pub fn backward_scratch(&self, tokens: usize, dtype: DType) -> Result<[Layout; 2]> {
        let terms = if let Kind::Norm { .. } = self.kind { self.width() } else { 0 };
        Ok([
            Layout::contiguous(dtype, &[tokens, self.width()])?,
            Layout::contiguous(DType::F32, &[tokens, terms])?,
        ])
    }

    fn forward(&self, out: ViewMut<'_, B>, x: View<'_, B>) -> Result<()> {
        let (device, weight) = (&self.device, O::view(&self.weight));
        match self.kind {
            Kind::Norm { epsilon } => rms_norm_into(device, out, [x, weight], epsilon),
            Kind::Linear => device.grouped_matmul(MatmulRequest::linear(out, x, weight)?),
        }
    }
}

/// Runs a `chain` that comes before the experts or the router on `x`, and returns what they read.
pub(super) fn run_before<'a, B: Backend, O: Ownership<B>>(
    chain: &[Transform<B, O>],
    saved: &'a mut [Tensor<B>],
    x: View<'a, B>,
) -> Result<View<'a, B>> {
    chain.iter().zip(saved).try_fold(x, |x, (transform, out)| {
        transform.forward(out.view_mut().narrow(0, 0, x.shape()[0])?, x)?;
        out.view().narrow(0, 0, x.shape()[0])
    })
}

/// Lets `produce` write the input of a `chain` that comes after the experts, and runs the chain into `out`.
pub(super) fn run_after<B: Backend, O: Ownership<B>>(
    chain: &[Transform<B, O>],
    saved: &mut [Tensor<B>],
    out: ViewMut<'_, B>,
    produce: impl FnOnce(ViewMut<'_, B>) -> Result<()>,
) -> Result<()> {
    let (Some((last, chain)), Some((input, saved))) = (chain.split_last(), saved.split_last_mut()) else {
        return produce(out);
    };
    let mut input = input.view_mut().narrow(0, 0, out.shape()[0])?;
    run_after(chain, saved, input.view_mut(), produce)?;
    last.forward(out, input.view())
}

/// A transform with all that its backward pass needs.
pub(super) struct BackwardStep<'a, B: Backend, O: Ownership<B>> {
    saved: View<'a, B>,
    grad_saved: ViewMut<'a, B>,
    kernel: BackwardKernel<'a, B, O>,
}

/// The part of a step that is apart from the tape's matrix.
struct BackwardKernel<'a, B: Backend, O: Ownership<B>> {
    transform: &'a Transform<B, O>,
    terms: ViewMut<'a, B>,
    grad_weight: Destination<'a, B>,
}

impl<B: Backend, O: Ownership<B>> Chains<Transform<B, O>> {
    /// Takes the transforms' destinations from `gradients`. `scratch` has each transform's `backward_scratch`.
    pub fn backward_steps<'a, 'g: 'a>(
        &'a self,
        saved: &'a Chains<Tensor<B>>,
        gradients: &mut Gradients<'g, B>,
        scratch: Vec<ViewMut<'a, B>>,
    ) -> Result<Chains<BackwardStep<'a, B, O>>> {
        const CHECKED: &str = "the tape and the scratch were checked to suit each transform";
        let (mut saved, mut scratch) = (saved.iter(), scratch.into_iter());
        self.try_map(|transform| {
            let (grad_saved, terms) = (scratch.next().expect(CHECKED), scratch.next().expect(CHECKED));
            let saved = saved.next().expect(CHECKED).view().narrow(0, 0, grad_saved.shape()[0])?;
            let grad_weight = (gradients.take(transform.parameter), gradients.accumulate);
            Ok(BackwardStep { saved, grad_saved, kernel: BackwardKernel { transform, terms, grad_weight } })
        })
    }
}

impl<B: Backend, O: Ownership<B>> BackwardKernel<'_, B, O> {
    /// From the `gradient` of the output, and the input `x`.
    fn run(
        &mut self,
        (grad_x, add): Destination<'_, B>,
        gradient: View<'_, B>,
        x: View<'_, B>,
    ) -> Result<()> {
        let Self { transform, terms, grad_weight: (grad_weight, accumulate) } = self;
        let (device, weight) = (&transform.device, O::view(&transform.weight));
        let (grad_weight, all_tokens) = (grad_weight.take(), Runs::Even { rows: x.shape()[0], count: 1 });
        if let Kind::Norm { epsilon } = transform.kind {
            let wanted_terms = grad_weight.is_some().then(|| terms.view_mut());
            rms_norm_backward_into(device, (grad_x, add), wanted_terms, [gradient, x, weight], epsilon)?;
            let Some(out) = grad_weight else { return Ok(()) };
            return device.bias_gradient(BiasGradientRequest::new(
                out.flatten_rows()?,
                terms.view(),
                all_tokens,
                *accumulate,
            ));
        }
        if let Some(out) = grad_x {
            let product = MatmulRequest::linear(out, gradient, weight.transpose(0, 1)?)?;
            let mode = if add { OutputMode::Add } else { product.mode };
            device.grouped_matmul(MatmulRequest { mode, ..product })?;
        }
        let Some(out) = grad_weight else { return Ok(()) };
        let out = out.reshape(&[1, weight.shape()[0], weight.shape()[1]])?;
        device.weight_gradient(WeightGradientRequest::new(out, [gradient, x], all_tokens, *accumulate))
    }
}

/// Carries the `gradient` of the output of a chain after the experts back, and returns that of its input.
pub(super) fn back_through_after<'a, B: Backend, O: Ownership<B>>(
    chain: &'a mut [BackwardStep<'_, B, O>],
    gradient: View<'a, B>,
) -> Result<View<'a, B>> {
    chain.iter_mut().rev().try_fold(gradient, |gradient, step| {
        step.kernel.run((Some(step.grad_saved.view_mut()), false), gradient, step.saved)?;
        Ok(step.grad_saved.view())
    })
}

/// Gives `consume` the output of a chain before the experts or the router, and the destination of its gradient. Then
/// carries that back to `grad_x`, the gradient of the chain's input `x`.
pub(super) fn back_through_before<B: Backend, O: Ownership<B>>(
    chain: &mut [BackwardStep<'_, B, O>],
    x: View<'_, B>,
    grad_x: Destination<'_, B>,
    consume: impl FnOnce(View<'_, B>, Destination<'_, B>) -> Result<()>,
) -> Result<()> {
    let Some((first, chain)) = chain.split_first_mut() else { return consume(x, grad_x) };
    back_through_before(chain, first.saved, (Some(first.grad_saved.view_mut()), false), consume)?;
    first.kernel.run(grad_x, first.grad_saved.view(), x)
}
