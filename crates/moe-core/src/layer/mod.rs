//! A whole MoE block: the router and its experts.

mod backward;
mod forward;
mod tape;

pub use backward::LayerGradients;
pub use tape::{Tape, Workspace};

use crate::check::{Check, WIDE_FLOATS, is};
use crate::contract::Device;
use crate::{
    Activation, Backend, DType, Experts, Gate, Parameter, Result, RoutingSpec, Tensor, View, ViewMut,
};

const CHECK: Check = Check("layer");

/// A router and its experts, with their weights. The norm and the residual are outside it.
#[derive(Debug)]
pub struct Layer<B: Device> {
    router: Tensor<B>,
    router_bias: Option<Tensor<B>>,
    gate: Gate,
    capacity_factor: Option<f64>,
    gate_up: Tensor<B>,
    down: Tensor<B>,
    /// Of the two projections.
    biases: Option<[Tensor<B>; 2]>,
    activation: Activation,
}

impl<B: Backend> Layer<B> {
    /// `router` is `[E, H]`; the rest is as for [`Experts::new`]. No pair is dropped.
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
        Self {
            router,
            router_bias: None,
            gate,
            capacity_factor: None,
            gate_up,
            down,
            biases: None,
            activation,
        }
        .on_one_device()
    }

    /// Adds `router_bias`, `[E]`, to the logits.
    pub fn with_router_bias(self, router_bias: Tensor<B>) -> Result<Self> {
        CHECK.tensor(
            "router_bias",
            router_bias.view().layout(),
            WIDE_FLOATS,
            [is("experts", self.router.shape()[0])],
        )?;
        Self { router_bias: Some(router_bias), ..self }.on_one_device()
    }

    /// Gives the experts biases, as [`Experts::with_biases`] does.
    pub fn with_biases(self, gate_up_bias: Tensor<B>, down_bias: Tensor<B>) -> Result<Self> {
        self.experts().with_biases(&gate_up_bias, &down_bias)?;
        Self { biases: Some([gate_up_bias, down_bias]), ..self }.on_one_device()
    }

    /// Lets each expert take only its first `trunc(factor * T * K / E)` pairs of a call. Nothing is renormalised.
    pub fn with_capacity_factor(self, factor: f64) -> Result<Self> {
        RoutingSpec::new(1).capacity_factor(factor, 0)?;
        Ok(Self { capacity_factor: Some(factor), ..self })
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
        let experts = Experts::new(&self.gate_up, &self.down, self.activation);
        match &self.biases {
            Some([gate_up, down]) => experts.and_then(|experts| experts.with_biases(gate_up, down)),
            None => experts,
        }
        .expect("these weights were checked as they came")
    }

    /// Each parameter that the layer has.
    pub fn parameters(&self) -> impl Iterator<Item = (Parameter, View<'_, B>)> {
        let [gate_up_bias, down_bias] =
            self.biases.as_ref().map_or([None; 2], |biases| biases.each_ref().map(Some));
        let tensors = [
            Some(&self.router),
            self.router_bias.as_ref(),
            Some(&self.gate_up),
            gate_up_bias,
            Some(&self.down),
            down_bias,
        ];
        Parameter::ALL
            .into_iter()
            .zip(tensors)
            .filter_map(|(parameter, tensor)| Some((parameter, tensor?.view())))
    }

    /// The same in the same order, for an optimiser to change. Nothing is cached from them.
    pub fn parameters_mut(&mut self) -> impl Iterator<Item = (Parameter, ViewMut<'_, B>)> {
        let [gate_up_bias, down_bias] =
            self.biases.as_mut().map_or([None, None], |biases| biases.each_mut().map(Some));
        let tensors = [
            Some(&mut self.router),
            self.router_bias.as_mut(),
            Some(&mut self.gate_up),
            gate_up_bias,
            Some(&mut self.down),
            down_bias,
        ];
        Parameter::ALL
            .into_iter()
            .zip(tensors)
            .filter_map(|(parameter, tensor)| Some((parameter, tensor?.view_mut())))
    }

    fn on_one_device(self) -> Result<Self> {
        self.parameters().try_for_each(|(parameter, view)| {
            self.device().check_memory(CHECK.0, parameter.name(), view.memory())
        })?;
        Ok(self)
    }

    /// The layout of the rows of a call.
    fn spec(&self, tokens: usize) -> Result<RoutingSpec> {
        let packed = RoutingSpec::new(self.router.shape()[0]);
        let Some(factor) = self.capacity_factor else { return Ok(packed) };
        let capacity = packed.capacity_factor(factor, tokens.saturating_mul(self.gate.top_k()))?.0.capacity;
        // A token chooses an expert at most once, so more room would never be used.
        Ok(packed.capacity(capacity.unwrap_or(tokens).min(tokens)))
    }

    /// Checks tokens of `[..., H]`, and returns them as `[T, H]`.
    fn token_rows<'a>(&self, name: &str, x: View<'a, B>) -> Result<View<'a, B>> {
        let hidden = self.router.shape()[1];
        CHECK.dtype(name, x.dtype(), WIDE_FLOATS)?;
        CHECK.that(x.shape().last() == Some(&hidden), || {
            format!("`{name}` has shape {:?}, expected [..., hidden = {hidden}]", x.shape())
        })?;
        self.device().check_memory(CHECK.0, name, x.memory())?;
        x.flatten_rows().map_err(|_| CHECK.uneven_rows(name))
    }

    /// [`token_rows`](Self::token_rows) for something in the shape of `x`.
    fn rows_like<'a>(&self, name: &str, view: View<'a, B>, x: View<'_, B>) -> Result<View<'a, B>> {
        CHECK.that(view.shape() == x.shape(), || {
            format!("`{name}` has shape {:?}, but `x` has {:?}", view.shape(), x.shape())
        })?;
        self.token_rows(name, view)
    }
}
