//! A layer's forward pass.

use super::chain::{run_after, run_before};
use super::{CHECK, Layer, Owned, Ownership, Tape, Workspace};
use crate::contract::{RouterRequest, SequencesRequest};
use crate::internal::check::{INDICES, is};
use crate::routing::top_k::weigh_choices_into;
use crate::{Backend, ExpertsPass, Result, RoutingSpec, Scratch, Tensor, View, ViewMut};

/// A layer with the experts that each token of a call goes to, from [`Layer::routed_by`].
#[derive(Debug)]
pub struct RoutedLayer<'a, B: Backend, O: Ownership<B> = Owned> {
    pub(super) layer: &'a Layer<B, O>,
    /// Without them, the router chooses.
    ids: Option<View<'a, B>>,
}

impl<B: Backend, O: Ownership<B>> Layer<B, O> {
    /// The block's output for `x`, `[..., H]`, in the same shape and dtype.
    pub fn forward<'a>(&self, x: impl Into<View<'a, B>>) -> Result<Tensor<B>> {
        self.with_ids(None).forward(x)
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
        self.with_ids(None).forward_into(out, x, workspace)
    }

    /// [`forward`](Self::forward), with what [`backward`](Self::backward) needs.
    pub fn forward_taped<'a>(&self, x: impl Into<View<'a, B>>) -> Result<(Tensor<B>, Tape<B>)> {
        self.with_ids(None).forward_taped(x)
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
        self.with_ids(None).forward_taped_into(out, x, tape, scratch)
    }

    /// The forward passes with the caller's own choice of experts: `ids` is i32, u32 or i64 `[T, K]`. The router still gives
    /// their weights, and [`backward`](Self::backward) takes the tape as it does any other.
    ///
    /// An id outside `0..E` names no expert, and has the weight zero. A token may name an expert twice, but with a
    /// capacity factor no expert takes more than `T` pairs. A layer with a sequence capacity is refused.
    pub fn routed_by<'a>(&'a self, ids: impl Into<View<'a, B>>) -> RoutedLayer<'a, B, O> {
        self.with_ids(Some(ids.into().signed_ids()))
    }

    /// Refuses any forward pass but those of [`routed_by`](Self::routed_by). This is for a layer whose router was never
    /// trained to choose, such as those of DeepSeek-V4 that route by token id.
    #[must_use]
    pub fn requiring_ids(self) -> Self {
        Self { requires_ids: true, ..self }
    }

    /// Whether this layer runs only through [`routed_by`](Self::routed_by).
    pub fn requires_ids(&self) -> bool {
        self.requires_ids
    }

    pub(super) fn with_ids<'a>(&'a self, ids: Option<View<'a, B>>) -> RoutedLayer<'a, B, O> {
        RoutedLayer { layer: self, ids }
    }
}

impl<B: Backend, O: Ownership<B>> RoutedLayer<'_, B, O> {
    /// See [`Layer::forward`].
    pub fn forward<'a>(&self, x: impl Into<View<'a, B>>) -> Result<Tensor<B>> {
        let layer = self.layer;
        layer.with_even_rows("x", x.into(), |x| {
            let mut workspace = layer.workspace(layer.token_rows("x", x)?.shape()[0], x.dtype())?;
            let mut out = Tensor::empty(layer.device(), x.dtype(), x.shape())?;
            self.forward_into(&mut out, x, &mut workspace)?;
            Ok(out)
        })
    }

    /// See [`Layer::forward_into`].
    pub fn forward_into<'o, 'x>(
        &self,
        out: impl Into<ViewMut<'o, B>>,
        x: impl Into<View<'x, B>>,
        workspace: &mut Workspace<B>,
    ) -> Result<()> {
        let Workspace { tape, scratch, .. } = workspace;
        self.layer.device().batch(|| self.run(out.into(), x.into(), tape, scratch, false))
    }

    /// See [`Layer::forward_taped`].
    pub fn forward_taped<'a>(&self, x: impl Into<View<'a, B>>) -> Result<(Tensor<B>, Tape<B>)> {
        let (layer, device) = (self.layer, self.layer.device());
        layer.with_even_rows("x", x.into(), |x| {
            let tokens = layer.token_rows("x", x)?.shape()[0];
            let mut tape = layer.tape(tokens, x.dtype())?;
            let mut scratch = Scratch::allocate(device, &layer.forward_scratch(tokens, x.dtype())?)?;
            let mut out = Tensor::empty(device, x.dtype(), x.shape())?;
            self.forward_taped_into(&mut out, x, &mut tape, &mut scratch)?;
            Ok((out, tape))
        })
    }

    /// See [`Layer::forward_taped_into`].
    pub fn forward_taped_into<'o, 'x>(
        &self,
        out: impl Into<ViewMut<'o, B>>,
        x: impl Into<View<'x, B>>,
        tape: &mut Tape<B>,
        scratch: &mut Scratch<B>,
    ) -> Result<()> {
        self.layer.device().batch(|| self.run(out.into(), x.into(), tape, scratch, true))
    }

    fn run(
        &self,
        out: ViewMut<'_, B>,
        x: View<'_, B>,
        tape: &mut Tape<B>,
        scratch: &mut Scratch<B>,
        saves: bool,
    ) -> Result<()> {
        let layer = self.layer;
        layer.refuse_shard()?;
        layer.refuse_stale()?;
        let rows = layer.token_rows("x", x)?;
        let tokens = layer.rows_like("out", out.view(), x)?.shape()[0];
        self.check_ids(tokens)?;
        layer.check_tape(if saves { "tape" } else { "workspace" }, tape, rows)?;
        // Asked for now, so that a refusal leaves the tape as it was.
        for layouts in layer.forward_scratch(tokens, x.dtype())? {
            scratch.views(layer.device(), CHECK.0, layouts)?;
        }
        self.run_checked((out.flatten_rows()?, false), x, tape, scratch, saves)
    }

    pub(super) fn check_ids(&self, tokens: usize) -> Result<()> {
        let layer = self.layer;
        let Some(ids) = self.ids else {
            return CHECK.that(!layer.requires_ids, || {
                "this layer routes by token id, so it needs each token's experts: pass them to `routed_by`".into()
            });
        };
        CHECK.that(layer.sequence_capacity.is_none(), || {
            "`ids` are given, but the layer has a sequence capacity".into()
        })?;
        CHECK.tensor(
            "ids",
            ids.layout(),
            INDICES,
            [is("tokens", tokens), is("top_k", layer.gate.top_k())],
        )?;
        layer.device().check_memory(CHECK.0, "ids", ids.memory())
    }

    /// The old values of `out`, `[T, H]`, stay in the sum if `add` is set, which it is only for a shared expert.
    pub(super) fn run_checked(
        &self,
        (out, add): (ViewMut<'_, B>, bool),
        x: View<'_, B>,
        tape: &mut Tape<B>,
        scratch: &mut Scratch<B>,
        saves: bool,
    ) -> Result<()> {
        let (layer, tokens) = (self.layer, out.shape()[0]);
        self.route_into(x, layer.spec(tokens)?, tape)?;
        layer.scale_weights(tape)?;
        let Tape { top, scaled, routing, pre_activation, transformed, shared, .. } = tape;
        let weights =
            scaled.as_ref().map_or(&top.weights, |[_, scaled]| scaled).view().narrow(0, 0, tokens)?;
        let saved = saves.then(|| pre_activation.view_mut().narrow(0, 0, routing.rows())).transpose()?;
        let (experts, transforms) = (layer.experts(), &layer.transforms);
        let input =
            run_before(&transforms.before_experts, &mut transformed.before_experts, x.flatten_rows()?)?;
        let pass = ExpertsPass::new(layer.device(), input, &experts, weights, routing)?;
        run_after(&transforms.after_all, &mut transformed.after_all, out, |mut sum| {
            run_after(&transforms.after_experts, &mut transformed.after_experts, sum.view_mut(), |out| {
                pass.forward(out, add, saved, scratch)
            })?;
            let (Some(expert), Some(tape)) = (&layer.shared, shared) else { return Ok(()) };
            expert.with_ids(None).run_checked((sum, true), x, tape, scratch, saves)
        })
    }

    /// Fills the logits, the choices and the routing of `tape`, for `x` of `[..., S, H]`. Returns whether a sequence's
    /// capacity had to be enforced, so that the plan is of the tape's `kept_ids`.
    pub(super) fn route_into(&self, x: View<'_, B>, spec: RoutingSpec, tape: &mut Tape<B>) -> Result<bool> {
        let (sequence, x) = (x.shape().iter().rev().nth(1).copied().unwrap_or(1), x.flatten_rows()?);
        let layer = self.layer;
        let (device, tokens, experts) = (layer.device(), x.shape()[0], layer.router().shape()[0]);
        let Tape { logits, top, kept_ids, routing, transformed, .. } = tape;
        let mut router = RouterRequest {
            logits: logits.view_mut().narrow(0, 0, tokens)?,
            experts: top.experts.view_mut().narrow(0, 0, tokens)?,
            weights: top.weights.view_mut().narrow(0, 0, tokens)?,
            x: run_before(&layer.transforms.before_router, &mut transformed.before_router, x)?,
            router: layer.router(),
            router_bias: layer.router_bias.as_ref().map(O::view),
            selection_bias: layer.selection_bias.as_ref().map(O::view),
            rule: layer.gate.0,
        };
        if let Some(ids) = self.ids {
            device.grouped_matmul(router.product()?)?;
            let outputs = [router.experts.view_mut(), router.weights.view_mut()];
            weigh_choices_into(device, outputs, router.logits.view(), ids, layer.gate)?;
            return routing.replan_as(router.experts.view(), spec).map(|()| false);
        }
        let pairs = sequence.saturating_mul(layer.gate.top_k());
        let Some(capacity) = layer.sequence_capacity.filter(|&capacity| capacity < pairs && tokens > 0)
        else {
            return routing.route(router, layer.has_router(), spec).map(|()| false);
        };
        if layer.has_router() {
            device.grouped_matmul(router.product()?)?;
        }
        device.top_k(router.top_k())?;
        let (mut kept, shape) = (kept_ids.view_mut().narrow(0, 0, tokens)?, [tokens / sequence, pairs]);
        let (out, ids) = (kept.view_mut().reshape(&shape)?, router.experts.view().reshape(&shape)?);
        device.limit_sequences(SequencesRequest { out, ids, experts, capacity })?;
        routing.replan_as(kept.view(), spec).map(|()| true)
    }
}
