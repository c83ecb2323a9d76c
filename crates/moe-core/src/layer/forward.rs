//! A layer's forward pass.

use super::{Layer, Tape, Workspace};
use crate::contract::MatmulRequest;
use crate::{Backend, ExpertsPass, Result, Scratch, Tensor, View, ViewMut, top_k_into};

impl<B: Backend> Layer<B> {
    /// The block's output for `x`, `[..., H]`, in the same shape and dtype.
    pub fn forward<'a>(&self, x: impl Into<View<'a, B>>) -> Result<Tensor<B>> {
        let x = x.into();
        let mut workspace = self.workspace(self.token_rows("x", x)?.shape()[0], x.dtype())?;
        let mut out = Tensor::empty(self.device(), x.dtype(), x.shape())?;
        self.forward_into(&mut out, x, &mut workspace)?;
        Ok(out)
    }

    /// [`forward`](Self::forward) into `out`. Afterwards `workspace` holds the routing.
    pub fn forward_into<'o, 'x>(
        &self,
        out: impl Into<ViewMut<'o, B>>,
        x: impl Into<View<'x, B>>,
        workspace: &mut Workspace<B>,
    ) -> Result<()> {
        let Workspace { tape, scratch, .. } = workspace;
        self.device().batch(|| self.run(out.into(), x.into(), tape, scratch, false))
    }

    /// [`forward`](Self::forward), with what [`backward`](Self::backward) needs.
    pub fn forward_taped<'a>(&self, x: impl Into<View<'a, B>>) -> Result<(Tensor<B>, Tape<B>)> {
        let (x, device) = (x.into(), self.device());
        let tokens = self.token_rows("x", x)?.shape()[0];
        let mut tape = self.tape(tokens, x.dtype())?;
        let mut scratch =
            Scratch::for_experts(device, &self.experts(), self.rows(tokens, x.dtype())?, x.dtype())?;
        let mut out = Tensor::empty(device, x.dtype(), x.shape())?;
        self.forward_taped_into(&mut out, x, &mut tape, &mut scratch)?;
        Ok((out, tape))
    }

    /// [`forward_taped`](Self::forward_taped) into `out` and `tape`, with `scratch` from
    /// [`training_scratch`](Self::training_scratch).
    pub fn forward_taped_into<'o, 'x>(
        &self,
        out: impl Into<ViewMut<'o, B>>,
        x: impl Into<View<'x, B>>,
        tape: &mut Tape<B>,
        scratch: &mut Scratch<B>,
    ) -> Result<()> {
        self.device().batch(|| self.run(out.into(), x.into(), tape, scratch, true))
    }

    fn run(
        &self,
        out: ViewMut<'_, B>,
        x: View<'_, B>,
        tape: &mut Tape<B>,
        scratch: &mut Scratch<B>,
        keeps: bool,
    ) -> Result<()> {
        let (device, experts, rows) = (self.device(), self.experts(), self.token_rows("x", x)?);
        let tokens = self.rows_like("out", out.view(), x)?.shape()[0];
        self.check_tape(if keeps { "tape" } else { "workspace" }, tape, rows)?;
        // Asked for now, so that a refusal leaves the tape as it was.
        let shape = experts.shape(self.rows(tokens, x.dtype())?, x.dtype());
        scratch.views(device, "layer", device.experts_scratch(shape)?)?;

        let Tape { logits, top, routing, pre_activation, .. } = tape;
        let mut logits = logits.view_mut().narrow(0, 0, tokens)?;
        let mut ids = top.experts.view_mut().narrow(0, 0, tokens)?;
        let mut weights = top.weights.view_mut().narrow(0, 0, tokens)?;
        let bias =
            self.router_bias.as_ref().map(|bias| bias.view().broadcast(&[1, experts.count()])).transpose()?;
        device.grouped_matmul(MatmulRequest {
            bias,
            ..MatmulRequest::linear(logits.view_mut(), rows, self.router())?
        })?;
        top_k_into(device, &mut ids, &mut weights, logits.view(), self.gate)?;
        routing.replan_as(ids.view(), self.spec(tokens)?)?;
        let kept = keeps.then(|| pre_activation.view_mut().narrow(0, 0, routing.rows())).transpose()?;
        ExpertsPass::new(device, rows, &experts, weights.view(), routing)?.forward(
            out.flatten_rows()?,
            kept,
            scratch,
        )
    }
}
