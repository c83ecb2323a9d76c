//! A whole MoE block: the router and its experts.

mod activation_format;
mod backward;
mod chain;
mod expert_scales;
mod forward;
mod ownership;
mod parameters;
mod precompile;
mod router_backward;
mod stages;
pub(crate) mod steps;
mod tape;
mod to_device;
mod transforms;

use std::ops::Range;

pub use backward::LayerGradients;
pub use forward::RoutedLayer;
pub use ownership::{Borrowed, Owned, Ownership};
pub use stages::ExpertChoices;
pub use tape::{Tape, Workspace, workspace_byte_count};
pub use transforms::{NormPlace, norm_epsilon};

use activation_format::Fp8Copy;
use chain::{Chains, Transform};

use crate::contract::{Device, MAX_EXTENT};
use crate::internal::check::{Axis, Check, WIDE_FLOATS, any, is};
use crate::{
    Activation, ActivationFormat, Backend, DType, Experts, Gate, OwnedWeights, Result, RoutingSpec, Tensor,
    View, ViewMut, Weights, convert,
};

const CHECK: Check = Check("layer");

/// A router and its experts, with their weights. The model's norm before the block, and the residual, are outside it.
///
/// ```
/// # use moe_cpu as moekit;
/// use moekit::{Activation, Cpu, DType, Gate, Layer, Tensor};
///
/// let device = Cpu::new();
/// let router = Tensor::zeros(&device, DType::F32, &[2, 1])?;
/// let up = Tensor::from_slice(&device, &[3.0f32, 1.0], &[2, 1, 1])?;
/// let down = Tensor::from_slice(&device, &[5.0f32, 7.0], &[2, 1, 1])?;
/// let layer = Layer::new(router, Gate::softmax(2), up, down, Activation::Relu)?;
///
/// let x = Tensor::from_slice(&device, &[2.0f32], &[1, 1])?;
/// assert_eq!(layer.forward(&x)?.to_vec::<f32>()?, [22.0]);
///
/// let (_, tape) = layer.forward_taped(&x)?;
/// let gradients = layer.backward(&Tensor::from_slice(&device, &[1.0f32], &[1, 1])?, &x, &tape)?;
/// assert_eq!(gradients.input.to_vec::<f32>()?, [11.0]);
/// # Ok::<(), moekit::Error>(())
/// ```
#[derive(Debug)]
pub struct Layer<B: Device, O: Ownership<B> = Owned> {
    device: B,
    router: Router<B, O::Tensor>,
    router_bias: Option<O::Tensor>,
    selection_bias: Option<O::Tensor>,
    expert_scales: Option<O::Tensor>,
    gate: Gate,
    requires_ids: bool,
    capacity_factor: Option<f64>,
    sequence_capacity: Option<usize>,
    /// The router's number for the first of the experts below. A shard has only some.
    first_expert: usize,
    gate_up: O::Weights,
    down: O::Weights,
    /// Of the two projections.
    biases: Option<[O::Tensor; 2]>,
    activation: Activation,
    weighs_inputs: bool,
    format: ActivationFormat,
    /// Of each projection that is dense, with FP8 activations.
    copies: [Option<Fp8Copy<B>>; 2],
    /// Whether the weights may have changed since the copies were written.
    is_stale: bool,
    /// The norms and the latent projections.
    transforms: Chains<Transform<B, O>>,
    /// A layer of one expert, whose output is added.
    shared: Option<Box<Self>>,
}

#[derive(Debug)]
enum Router<B: Device, T> {
    Weights(T),
    /// For a shared expert without a gate, whose logits stay zero. No product reads them.
    Zeros(Tensor<B>),
}

impl<B: Backend> Layer<B> {
    /// `router` is `[E, H]`; the rest is as for [`Experts::new`]. No pair is dropped.
    pub fn new(
        router: Tensor<B>,
        gate: Gate,
        gate_up: impl Into<OwnedWeights<B>>,
        down: impl Into<OwnedWeights<B>>,
        activation: Activation,
    ) -> Result<Self> {
        Self::build(
            router.device().clone(),
            Router::Weights(router),
            gate,
            [gate_up.into(), down.into()],
            activation,
            None,
            None,
        )
    }

    /// [`new`](Self::new) for one rank of expert parallelism: the router is whole, but `gate_up` and `down` hold only
    /// the experts from number `first_expert` on, and may hold none.
    ///
    /// A shard runs inside `moe_dist::ParallelLayer`, or through [`run_experts`](Self::run_experts). It refuses a whole
    /// pass by itself.
    pub fn shard(
        router: Tensor<B>,
        gate: Gate,
        gate_up: impl Into<OwnedWeights<B>>,
        down: impl Into<OwnedWeights<B>>,
        activation: Activation,
        first_expert: usize,
    ) -> Result<Self> {
        Self::build(
            router.device().clone(),
            Router::Weights(router),
            gate,
            [gate_up.into(), down.into()],
            activation,
            Some(first_expert),
            None,
        )
    }

    /// Moves quantised experts, the shared one too, into the layout that the device multiplies fastest: see
    /// [`OwnedWeights::repacked`]. Layers from a checkpoint already have it. Experts with FP8 activations stay as they are.
    pub fn repacked(self) -> Result<Self> {
        let shared = self.shared.map(|shared| shared.repacked().map(Box::new)).transpose()?;
        if self.format == ActivationFormat::Fp8 {
            return Ok(Self { shared, ..self });
        }
        Ok(Self { gate_up: self.gate_up.repacked()?, down: self.down.repacked()?, shared, ..self })
    }

    /// The bias of [`with_selection_bias`](Self::with_selection_bias), for a trainer to balance the load with.
    pub fn selection_bias_mut(&mut self) -> Option<ViewMut<'_, B>> {
        self.selection_bias.as_mut().map(Tensor::view_mut)
    }
}

impl<'a, B: Backend> Layer<B, Borrowed<'a>> {
    /// [`new`](Layer::new) on weights that stay the caller's. They are only read, and may have any strides.
    ///
    /// The layer's other parts are then views too. It copies nothing, so it is cheap to make for each call.
    ///
    /// ```
    /// # use moe_cpu as moekit;
    /// use moekit::{Activation, Cpu, Gate, Layer, View};
    ///
    /// let (router, up, down) = ([0.0f32, 0.0], [3.0f32, 1.0], [5.0f32, 7.0]);
    /// let (up, down) = (View::from_slice(&up, &[2, 1, 1])?, View::from_slice(&down, &[2, 1, 1])?);
    /// let router = View::from_slice(&router, &[2, 1])?;
    /// let layer = Layer::borrowing(&Cpu::new(), router, Gate::softmax(2), up, down, Activation::Relu)?;
    /// assert_eq!(layer.forward(View::from_slice(&[2.0f32], &[1, 1])?)?.to_vec::<f32>()?, [22.0]);
    /// # Ok::<(), moekit::Error>(())
    /// ```
    pub fn borrowing(
        device: &B,
        router: impl Into<View<'a, B>>,
        gate: Gate,
        gate_up: impl Into<Weights<'a, B>>,
        down: impl Into<Weights<'a, B>>,
        activation: Activation,
    ) -> Result<Self> {
        let (router, projections) = (Router::Weights(router.into()), [gate_up.into(), down.into()]);
        Self::build(device.clone(), router, gate, projections, activation, None, None)
    }
}

impl<B: Backend, O: Ownership<B>> Layer<B, O> {
    /// `hidden` is the length of a token, if that is not the experts' own.
    fn build(
        device: B,
        router: Router<B, O::Tensor>,
        gate: Gate,
        [gate_up, down]: [O::Weights; 2],
        activation: Activation,
        first_expert: Option<usize>,
        hidden: Option<usize>,
    ) -> Result<Self> {
        let experts = Experts::new(O::weights(&gate_up), O::weights(&down), activation)?;
        let held = experts.count();
        let rows = if first_expert.is_some() { any("experts") } else { is("experts", held) };
        let shape = [rows, is("hidden", hidden.unwrap_or(experts.hidden()))];
        device.check_memory(CHECK.0, "router", Self::view_of(&router).memory())?;
        let [all, _] = CHECK.tensor("router", Self::view_of(&router).layout(), WIDE_FLOATS, shape)?;
        let first_expert = first_expert.unwrap_or(0);
        CHECK.that(first_expert.saturating_add(held) <= all, || {
            format!("`first_expert` is {first_expert} and `down` has {held} experts, but `router` has {all}")
        })?;
        gate.validate(CHECK, all)?;
        experts.check_device(&device, CHECK.0)?;
        Ok(Self {
            device,
            router,
            router_bias: None,
            selection_bias: None,
            expert_scales: None,
            gate,
            requires_ids: false,
            capacity_factor: None,
            sequence_capacity: None,
            first_expert,
            gate_up,
            down,
            biases: None,
            activation,
            weighs_inputs: false,
            format: ActivationFormat::Float,
            copies: [None, None],
            is_stale: false,
            transforms: Chains::default(),
            shared: None,
        })
    }

    /// Adds `router_bias`, `[E]`, to the logits.
    pub fn with_router_bias(self, router_bias: O::Tensor) -> Result<Self> {
        self.check_router_part(
            "router_bias",
            &router_bias,
            WIDE_FLOATS,
            [is("experts", self.router().shape()[0])],
        )?;
        Ok(Self { router_bias: Some(router_bias), ..self })
    }

    /// Adds `bias`, f32 `[E]`, to the scores for the choice alone, as [`Gate::with_selection_bias`] does. It has no gradient.
    pub fn with_selection_bias(self, bias: O::Tensor) -> Result<Self> {
        self.check_router_part("bias", &bias, &[DType::F32], [is("experts", self.router().shape()[0])])?;
        Ok(Self { selection_bias: Some(bias), ..self })
    }

    /// Gives the experts biases, as [`Experts::with_biases`] does.
    pub fn with_biases(self, gate_up_bias: O::Tensor, down_bias: O::Tensor) -> Result<Self> {
        self.experts()
            .with_biases(O::view(&gate_up_bias), O::view(&down_bias))?
            .check_device(self.device(), CHECK.0)?;
        Ok(Self { biases: Some([gate_up_bias, down_bias]), ..self })
    }

    /// See [`Experts::weighing_inputs`].
    #[must_use]
    pub fn weighing_inputs(self) -> Self {
        Self { weighs_inputs: true, ..self }
    }

    /// Adds the output of one more expert, which takes every token. It has the same activation, and any width.
    ///
    /// `gate_up` and `down` hold one matrix each. With a `gate`, `[1, H]`, the output is multiplied by
    /// `sigmoid(gate * x)`.
    pub fn with_shared_expert(
        self,
        gate_up: impl Into<O::Weights>,
        down: impl Into<O::Weights>,
        gate: Option<O::Tensor>,
    ) -> Result<Self> {
        let (down, hidden) = (down.into(), self.hidden());
        let [one, inputs] = [is("experts", 1), is("hidden", hidden)];
        O::weights(&down).shape(CHECK, "down", [one, inputs, any("width")])?;
        gate.iter().try_for_each(|gate| self.check_router_part("gate", gate, WIDE_FLOATS, [one, inputs]))?;
        let (router, rule) = match gate {
            Some(gate) => (Router::Weights(gate), Gate::sigmoid(1)),
            // The softmax of one logit is one.
            None => {
                (Router::Zeros(Tensor::zeros(self.device(), DType::F32, &[1, hidden])?), Gate::softmax(1))
            }
        };
        let shared = Self::build(
            self.device.clone(),
            router,
            rule,
            [gate_up.into(), down],
            self.activation,
            None,
            None,
        )?;
        Ok(Self { shared: Some(self.as_shared_expert(shared)?), ..self })
    }

    /// Gives the shared expert an activation of its own, which must take as many operands as the one that it has.
    pub fn with_shared_activation(mut self, activation: Activation) -> Result<Self> {
        let shared =
            self.shared.as_mut().ok_or_else(|| CHECK.error("there is no shared expert for `activation`"))?;
        Experts::new(O::weights(&shared.gate_up), O::weights(&shared.down), activation)?;
        shared.activation = activation;
        Ok(self)
    }

    /// Lets each expert take only its first `capacity` pairs of each sequence, as Switch does. Inputs are then
    /// `[..., S, H]`. A routing counts the other pairs as invalid.
    #[must_use]
    pub fn with_sequence_capacity(self, capacity: usize) -> Self {
        Self { sequence_capacity: Some(capacity), ..self }
    }

    /// Lets each expert take only its first `trunc(factor * T * K / E)` pairs of a call. Nothing is renormalised.
    pub fn with_capacity_factor(self, factor: f64) -> Result<Self> {
        RoutingSpec::new(1).capacity_factor(factor, 0)?;
        Ok(Self { capacity_factor: Some(factor), ..self })
    }

    /// The device that holds the weights.
    pub fn device(&self) -> &B {
        &self.device
    }

    /// The dtype of the experts' weights. Inputs of this dtype take the fastest kernels. If the weights are quantised, it is
    /// the router's, and any 16-bit inputs are fast.
    pub fn dtype(&self) -> DType {
        O::weights(&self.gate_up).dense().map_or(self.router().dtype(), |weights| weights.dtype())
    }

    /// `H`, the length of a token. In a [`latent`](Self::latent) layer, that of the experts is another.
    pub fn hidden(&self) -> usize {
        self.router().shape()[1]
    }

    /// The router's weight, `[E, H]`.
    pub fn router(&self) -> View<'_, B> {
        Self::view_of(&self.router)
    }

    fn view_of(router: &Router<B, O::Tensor>) -> View<'_, B> {
        match router {
            Router::Weights(weights) => O::view(weights),
            Router::Zeros(zeros) => zeros.view(),
        }
    }

    fn has_router(&self) -> bool {
        matches!(self.router, Router::Weights(_))
    }

    /// The router's rule.
    pub fn gate(&self) -> Gate {
        self.gate
    }

    /// The experts, to call with a routing of your own.
    pub fn experts(&self) -> Experts<'_, B> {
        let experts = Experts::new(O::weights(&self.gate_up), O::weights(&self.down), self.activation);
        let experts = match &self.biases {
            Some([gate_up, down]) => {
                experts.and_then(|experts| experts.with_biases(O::view(gate_up), O::view(down)))
            }
            None => experts,
        };
        let copies = self.copies.each_ref().map(|copy| copy.as_ref().map(Fp8Copy::packed));
        let experts = experts.expect("these weights were checked as they came").in_mode(
            self.format,
            copies,
            self.is_stale,
        );
        if self.weighs_inputs { experts.weighing_inputs() } else { experts }
    }

    /// The router's numbers for [`experts`](Self::experts): all of them, unless this is a [`shard`](Self::shard).
    pub fn held_experts(&self) -> Range<usize> {
        self.first_expert..self.first_expert + self.experts().count()
    }

    /// The limit of [`with_sequence_capacity`](Self::with_sequence_capacity), if there is one.
    pub fn sequence_capacity(&self) -> Option<usize> {
        self.sequence_capacity
    }

    /// The shared expert, if there is one.
    pub fn shared_expert(&self) -> Option<Experts<'_, B>> {
        self.shared.as_ref().map(|shared| shared.experts())
    }

    /// This layer, and then its shared expert.
    fn branches(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.shared.as_deref())
    }

    fn refuse_shard(&self) -> Result<()> {
        let (held, all) = (self.held_experts(), self.router().shape()[0]);
        CHECK.that(held.len() == all, || {
            format!("this shard holds the experts {held:?} of {all}, so it runs only in a `ParallelLayer`, or by `run_experts`")
        })
    }

    fn check_router_part<const N: usize>(
        &self,
        name: &str,
        part: &O::Tensor,
        dtypes: &[DType],
        shape: [Axis; N],
    ) -> Result<()> {
        CHECK.tensor(name, O::view(part).layout(), dtypes, shape)?;
        self.device().check_memory(CHECK.0, name, O::view(part).memory())
    }

    /// The layout of the rows of a call.
    fn spec(&self, tokens: usize) -> Result<RoutingSpec> {
        let dropless = RoutingSpec::new(self.router().shape()[0]);
        let Some(factor) = self.capacity_factor else { return Ok(dropless) };
        let capacity = dropless.capacity_factor(factor, tokens.saturating_mul(self.gate.top_k()))?.0.capacity;
        // The router gives a token an expert at most once, so it would never use more room.
        Ok(dropless.capacity(capacity.unwrap_or(tokens).min(tokens)))
    }

    fn check_tokens(&self, name: &str, x: View<'_, B>) -> Result<()> {
        let hidden = self.hidden();
        CHECK.dtype(name, x.dtype(), WIDE_FLOATS)?;
        CHECK.that(x.shape().last() == Some(&hidden), || {
            format!("`{name}` has shape {:?}, expected [..., hidden = {hidden}]", x.shape())
        })?;
        self.device().check_memory(CHECK.0, name, x.memory())
    }

    /// Checks tokens of `[..., H]`, and returns them as `[T, H]`.
    fn token_rows<'a>(&self, name: &str, x: View<'a, B>) -> Result<View<'a, B>> {
        self.check_tokens(name, x)?;
        let rows = x.flatten_rows().map_err(|_| CHECK.uneven_rows(name))?;
        let pairs = rows.shape()[0].saturating_mul(self.gate.top_k());
        CHECK.that(pairs <= MAX_EXTENT, || {
            format!("`{name}` makes {pairs} pairs of a token and an expert, above the limit of {MAX_EXTENT}")
        })?;
        Ok(rows)
    }

    /// Calls `pass` with `x`, or with a copy if its rows are not evenly spaced, as those of `x[:, 1:]` are not.
    fn with_even_rows<T>(
        &self,
        name: &str,
        x: View<'_, B>,
        pass: impl FnOnce(View<'_, B>) -> Result<T>,
    ) -> Result<T> {
        match self.evenly_spaced_copy(name, x)? {
            Some(copy) => pass(copy.view()),
            None => pass(x),
        }
    }

    fn evenly_spaced_copy(&self, name: &str, x: View<'_, B>) -> Result<Option<Tensor<B>>> {
        self.check_tokens(name, x)?;
        x.flatten_rows().is_err().then(|| convert(self.device(), x, x.dtype())).transpose()
    }

    /// [`token_rows`](Self::token_rows) for something in the shape of `x`.
    fn rows_like<'a>(&self, name: &str, view: View<'a, B>, x: View<'_, B>) -> Result<View<'a, B>> {
        CHECK.that(view.shape() == x.shape(), || {
            format!("`{name}` has shape {:?}, but `x` has {:?}", view.shape(), x.shape())
        })?;
        self.token_rows(name, view)
    }
}
