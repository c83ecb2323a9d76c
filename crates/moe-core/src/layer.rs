//! A whole MoE block: the router and its experts.

use crate::check::{Check, WIDE_FLOATS, is};
use crate::contract::Device;
use crate::{
    Activation, Backend, DType, Experts, Gate, Result, Routing, RoutingSpec, Scratch, Tensor, TopK, View,
    ViewMut, experts_into, linear_into, top_k_into,
};

const CHECK: Check = Check("layer");

/// A router and its experts, with their weights. The norm and the residual are outside it.
#[derive(Debug)]
pub struct Layer<B: Device> {
    router: Tensor<B>,
    gate: Gate,
    gate_up: Tensor<B>,
    down: Tensor<B>,
    activation: Activation,
}

/// Everything that [`Layer::forward_into`] needs between its input and its output.
#[derive(Debug)]
pub struct Workspace<B: Device> {
    dtype: DType,
    /// Of the layer that it was made for.
    sizes: [usize; 4],
    logits: Tensor<B>,
    top: TopK<B>,
    routing: Routing<B>,
    scratch: Scratch<B>,
}

impl<B: Backend> Layer<B> {
    /// `router` is `[E, H]`; the rest is as for [`Experts::new`].
    pub fn new(
        router: Tensor<B>,
        gate: Gate,
        gate_up: Tensor<B>,
        down: Tensor<B>,
        activation: Activation,
    ) -> Result<Self> {
        let experts = Experts::new(&gate_up, &down, activation)?;
        let shape = [is("experts", experts.count()), is("hidden", experts.hidden())];
        CHECK.tensor("router", router.view().layout(), WIDE_FLOATS, shape)?;
        gate.validate(CHECK, experts.count())?;
        Ok(Self { router, gate, gate_up, down, activation })
    }

    /// The device that holds the weights.
    pub fn device(&self) -> &B {
        self.router.device()
    }

    /// The dtype of the experts' weights. Inputs of this dtype take the fastest kernels.
    pub fn dtype(&self) -> DType {
        self.gate_up.dtype()
    }

    /// The router's weight, `[E, H]`.
    pub fn router(&self) -> View<'_, B> {
        self.router.view()
    }

    /// The router's rule.
    pub fn gate(&self) -> Gate {
        self.gate
    }

    /// The experts, to call with a routing of your own.
    pub fn experts(&self) -> Experts<'_, B> {
        Experts::new(&self.gate_up, &self.down, self.activation).expect("`new` checked these weights")
    }

    /// Room for inputs of `dtype` with up to `tokens` tokens.
    pub fn workspace(&self, tokens: usize, dtype: DType) -> Result<Workspace<B>> {
        CHECK.dtype("dtype", dtype, WIDE_FLOATS)?;
        let (device, experts, top_k) = (self.device(), self.experts(), self.gate.top_k());
        let routing = Routing::with_room(device, [tokens, top_k], RoutingSpec::new(experts.count()))?;
        Ok(Workspace {
            dtype,
            sizes: self.sizes(),
            logits: Tensor::empty(device, DType::F32, &[tokens, experts.count()])?,
            top: TopK::empty(device, tokens, top_k)?,
            scratch: Scratch::for_experts(device, &experts, tokens * top_k, dtype)?,
            routing,
        })
    }

    /// The block's output for `x`, `[..., H]`, in the same shape and dtype.
    pub fn forward<'a>(&self, x: impl Into<View<'a, B>>) -> Result<Tensor<B>> {
        let x = x.into();
        let mut workspace = self.workspace(self.token_rows(x)?.shape()[0], x.dtype())?;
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
        let (out, x) = (out.into(), x.into());
        let rows = self.token_rows(x)?;
        let tokens = rows.shape()[0];
        CHECK.dtype("out", out.dtype(), WIDE_FLOATS)?;
        CHECK.same_shape(out.layout(), x.layout())?;
        let out = out.flatten_rows().map_err(|_| CHECK.uneven_rows("out"))?;
        self.check_workspace(workspace, tokens, x.dtype())?;

        let Workspace { logits, top, routing, scratch, .. } = workspace;
        let mut logits = logits.view_mut().narrow(0, 0, tokens)?;
        let mut ids = top.experts.view_mut().narrow(0, 0, tokens)?;
        let mut weights = top.weights.view_mut().narrow(0, 0, tokens)?;
        let device = self.device();
        linear_into(device, &mut logits, rows, &self.router)?;
        top_k_into(device, &mut ids, &mut weights, logits.view(), self.gate)?;
        routing.replan(ids.view())?;
        experts_into(device, out, rows, &self.experts(), weights.view(), routing, scratch)
    }

    /// `[H, I, E, K]`.
    fn sizes(&self) -> [usize; 4] {
        let experts = self.experts();
        [experts.hidden(), experts.width(), experts.count(), self.gate.top_k()]
    }

    /// Checks `x`, and returns it as `[T, H]`.
    fn token_rows<'a>(&self, x: View<'a, B>) -> Result<View<'a, B>> {
        let hidden = self.router.shape()[1];
        CHECK.dtype("x", x.dtype(), WIDE_FLOATS)?;
        CHECK.that(x.shape().last() == Some(&hidden), || {
            format!("`x` has shape {:?}, expected [..., hidden = {hidden}]", x.shape())
        })?;
        x.flatten_rows().map_err(|_| CHECK.uneven_rows("x"))
    }

    fn check_workspace(&self, workspace: &Workspace<B>, tokens: usize, dtype: DType) -> Result<()> {
        let room = workspace.logits.shape()[0];
        CHECK.that(tokens <= room && dtype == workspace.dtype, || {
            format!(
                "`x` has {tokens} tokens of {dtype}, but `workspace` is for {room} of {}",
                workspace.dtype
            )
        })?;
        let (made_for, needed) = (workspace.sizes, self.sizes());
        CHECK.that(made_for == needed, || {
            format!("`workspace` is for [hidden, width, experts, top_k] = {made_for:?}, but the layer has {needed:?}")
        })
    }
}

impl<B: Device> Workspace<B> {
    /// The last call's plan.
    pub fn routing(&self) -> &Routing<B> {
        &self.routing
    }

    /// The last call's choices: i32 `[T, K]`, best first.
    pub fn expert_ids(&self) -> View<'_, B> {
        self.last_call(&self.top.experts)
    }

    /// The weights of those choices: f32 `[T, K]`.
    pub fn expert_weights(&self) -> View<'_, B> {
        self.last_call(&self.top.weights)
    }

    fn last_call<'a>(&self, tensor: &'a Tensor<B>) -> View<'a, B> {
        tensor.view().narrow(0, 0, self.routing.tokens()).expect("the last call fitted")
    }
}
