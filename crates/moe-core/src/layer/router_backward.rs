//! The backward pass of a layer's router.

use super::chain::Destination;
use super::{CHECK, Layer, Ownership, Tape};
use crate::contract::{BiasGradientRequest, MatmulRequest, Runs, TopKBackwardRequest, WeightGradientRequest};
use crate::{Backend, DType, Gradients, Layout, OutputMode, Parameter, Result, View, ViewMut};

/// The router's gradient is a few tiles, each summed over every token. Cutting the tokens into parts fills a GPU.
const TOKENS_PER_PART: usize = 512;
const MAX_PARTS: usize = 16;

impl<B: Backend, O: Ownership<B>> Layer<B, O> {
    /// From the gradient of the router's weights to those of its parameters and of its input `x`.
    pub(super) fn router_backward(
        &self,
        gradients: Gradients<'_, B>,
        (grad_x, add): Destination<'_, B>,
        [grad_weights, x]: [View<'_, B>; 2],
        logits_gradient: Option<View<'_, B>>,
        tape: &Tape<B>,
        [mut grad_logits, parts]: [ViewMut<'_, B>; 2],
    ) -> Result<()> {
        let device = self.device();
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
            let mode = if add { OutputMode::Add } else { product.mode };
            device.grouped_matmul(MatmulRequest { mode, ..product })?;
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

    /// That of [`router_backward`](Self::router_backward).
    pub(super) fn router_scratch(&self, tokens: usize, dtype: DType) -> Result<[Layout; 2]> {
        let hidden = self.hidden();
        let (experts, parts) =
            (self.router().shape()[0], tokens.div_ceil(TOKENS_PER_PART).clamp(1, MAX_PARTS));
        CHECK.extent("the number of sums in the router's gradient", experts * parts)?;
        Ok([
            // It meets both the tokens and the router in a matmul, which is fast when all agree.
            Layout::padded(if dtype == self.router().dtype() { dtype } else { DType::F32 }, tokens, experts)?,
            Layout::contiguous(DType::F32, &[experts, parts, (hidden + 1).next_multiple_of(4)])?,
        ])
    }
}
