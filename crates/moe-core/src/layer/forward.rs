//! A layer's forward pass.

use super::{Layer, Tape, Workspace};
use crate::contract::{RouterRequest, SequencesRequest};
use crate::{Backend, ExpertsPass, Result, RoutingSpec, Scratch, Tensor, View, ViewMut};

impl<B: Backend> Layer<B> {
    /// The block's output for `x`, `[..., H]`, in the same shape and dtype.
    pub fn forward<'a>(&self, x: impl Into<View<'a, B>>) -> Result<Tensor<B>> {
        self.with_even_rows("x", x.into(), |x| {
            let mut workspace = self.workspace(self.token_rows("x", x)?.shape()[0], x.dtype())?;
            let mut out = Tensor::empty(self.device(), x.dtype(), x.shape())?;
            self.forward_into(&mut out, x, &mut workspace)?;
            Ok(out)
        })
    }

    /// [`forward`](Self::forward) into `out`. Afterwards `workspace` holds the routing.
    ///
    /// The layer's `_into` forms have no memory to copy tokens to, so they need rows that are evenly spaced, as a matrix's
    /// always are. They refuse `x[:, 1:]` of `[B, S, H]`, which the allocating forms take.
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
        let device = self.device();
        self.with_even_rows("x", x.into(), |x| {
            let tokens = self.token_rows("x", x)?.shape()[0];
            let mut tape = self.tape(tokens, x.dtype())?;
            let mut scratch = Scratch::allocate(device, &self.forward_scratch(tokens, x.dtype())?)?;
            let mut out = Tensor::empty(device, x.dtype(), x.shape())?;
            self.forward_taped_into(&mut out, x, &mut tape, &mut scratch)?;
            Ok((out, tape))
        })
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
        saves: bool,
    ) -> Result<()> {
        self.refuse_shard()?;
        let rows = self.token_rows("x", x)?;
        let tokens = self.rows_like("out", out.view(), x)?.shape()[0];
        self.check_tape(if saves { "tape" } else { "workspace" }, tape, rows)?;
        // Asked for now, so that a refusal leaves the tape as it was.
        for layouts in self.forward_scratch(tokens, x.dtype())? {
            scratch.views(self.device(), "layer", layouts)?;
        }

        let (mut out, mut next) = (out.flatten_rows()?, Some(tape));
        for (index, branch) in self.branches().enumerate() {
            let tape = next.expect("the tape was checked to have each branch");
            branch.run_branch((out.view_mut(), index > 0), x, tape, scratch, saves)?;
            next = tape.shared.as_deref_mut();
        }
        Ok(())
    }

    /// One branch. The old values of `out`, `[T, H]`, stay in the sum if `add` is set.
    pub(super) fn run_branch(
        &self,
        (out, add): (ViewMut<'_, B>, bool),
        x: View<'_, B>,
        tape: &mut Tape<B>,
        scratch: &mut Scratch<B>,
        saves: bool,
    ) -> Result<()> {
        let tokens = out.shape()[0];
        self.route(x, self.spec(tokens)?, tape)?;
        let Tape { top, routing, pre_activation, .. } = tape;
        let (experts, weights) = (self.experts(), top.weights.view().narrow(0, 0, tokens)?);
        let saved = saves.then(|| pre_activation.view_mut().narrow(0, 0, routing.rows())).transpose()?;
        ExpertsPass::new(self.device(), x.flatten_rows()?, &experts, weights, routing)?
            .forward(out, add, saved, scratch)
    }

    /// Fills the logits, the choices and the routing of `tape`, for `x` of `[..., S, H]`.
    pub(super) fn route(&self, x: View<'_, B>, spec: RoutingSpec, tape: &mut Tape<B>) -> Result<()> {
        let (sequence, x) = (x.shape().iter().rev().nth(1).copied().unwrap_or(1), x.flatten_rows()?);
        let (device, tokens, experts) = (self.device(), x.shape()[0], self.router.shape()[0]);
        let Tape { logits, top, kept_ids, routing, .. } = tape;
        let mut router = RouterRequest {
            logits: logits.view_mut().narrow(0, 0, tokens)?,
            experts: top.experts.view_mut().narrow(0, 0, tokens)?,
            weights: top.weights.view_mut().narrow(0, 0, tokens)?,
            x,
            router: self.router(),
            router_bias: self.router_bias.as_ref().map(Tensor::view),
            selection_bias: self.selection_bias.as_ref().map(Tensor::view),
            rule: self.gate.0,
        };
        let pairs = sequence.saturating_mul(self.gate.top_k());
        let Some(capacity) = self.sequence_capacity.filter(|&capacity| capacity < pairs && tokens > 0) else {
            return routing.route(router, self.has_router, spec);
        };
        if self.has_router {
            device.grouped_matmul(router.product()?)?;
        }
        device.top_k(router.top_k())?;
        let (mut kept, shape) = (kept_ids.view_mut().narrow(0, 0, tokens)?, [tokens / sequence, pairs]);
        let (out, ids) = (kept.view_mut().reshape(&shape)?, router.experts.view().reshape(&shape)?);
        device.limit_sequences(SequencesRequest { out, ids, experts, capacity })?;
        routing.replan_as(kept.view(), spec)
    }
}
