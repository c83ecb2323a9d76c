//! What a call of a layer leaves behind.

use super::chain::Chains;
use super::{CHECK, Layer, Ownership};
use crate::contract::Device;
use crate::internal::check::WIDE_FLOATS;
use crate::tensor::scratch::scratch_buffers;
use crate::{Backend, DType, Layout, Parameter, Result, Routing, RoutingSpec, Scratch, Tensor, TopK, View};

/// What a forward pass saves for the backward one: the router's results and the experts' pre-activation.
#[derive(Debug)]
pub struct Tape<B: Device> {
    made_for: Sizes,
    pub(super) logits: Tensor<B>,
    pub(super) top: TopK<B>,
    /// If the experts have scales: that of each choice, and the weights times those.
    pub(super) scaled: Option<[Tensor<B>; 2]>,
    /// A matrix for each norm and each latent projection.
    pub(super) transformed: Chains<Tensor<B>>,
    /// The choices that a capacity for each sequence leaves. It has no rows without one.
    pub(super) kept_ids: Tensor<B>,
    pub(super) routing: Routing<B>,
    /// It has no rows inside a [`Workspace`].
    pub(super) pre_activation: Tensor<B>,
    pub(super) shared: Option<Box<Self>>,
}

/// Everything that [`Layer::forward_into`] needs between its input and its output.
#[derive(Debug)]
pub struct Workspace<B: Device> {
    pub(super) tape: Tape<B>,
    pub(super) scratch: Scratch<B>,
}

/// What layers must agree on to share a tape or a workspace.
#[derive(Clone, Debug, PartialEq)]
struct Sizes {
    hidden: usize,
    width: usize,
    projected: usize,
    experts: usize,
    top_k: usize,
    capacity_factor: Option<f64>,
    limits_sequences: bool,
    has_router: bool,
    shared_width: Option<usize>,
    has_expert_scales: bool,
    transforms: Vec<(Parameter, usize)>,
}

impl<B: Backend, O: Ownership<B>> Layer<B, O> {
    /// Room for inputs of `dtype` with up to `tokens` tokens. Layers of one shape can share it.
    pub fn workspace(&self, tokens: usize, dtype: DType) -> Result<Workspace<B>> {
        let scratch = Scratch::allocate(self.device(), &self.forward_scratch(tokens, dtype)?)?;
        Ok(Workspace { tape: self.tape_for(tokens, dtype, false)?, scratch })
    }

    /// The bytes on the device that [`workspace`](Self::workspace) would take. It allocates nothing.
    pub fn workspace_bytes(&self, tokens: usize, dtype: DType) -> Result<usize> {
        let mut bytes: usize = Scratch::<B>::buffer_sizes(&self.forward_scratch(tokens, dtype)?).sum();
        for branch in self.branches() {
            let sizes = branch.sizes();
            // The ids and the weights, the ids within a capacity, and the scales and the scaled weights.
            let by_pair = 2 + usize::from(sizes.limits_sequences) + 2 * usize::from(sizes.has_expert_scales);
            let widths: usize = sizes.transforms.iter().map(|&(_, width)| width).sum();
            let by_token = size_of::<f32>() * (sizes.experts + by_pair * sizes.top_k) + dtype.size() * widths;
            let routing = Routing::bytes_for(self.device(), [tokens, sizes.top_k], branch.spec(tokens)?)?;
            bytes = bytes.saturating_add(routing).saturating_add(tokens.saturating_mul(by_token));
        }
        Ok(bytes)
    }

    /// A tape for inputs of `dtype` with up to `tokens` tokens. Each layer in training needs its own.
    pub fn tape(&self, tokens: usize, dtype: DType) -> Result<Tape<B>> {
        self.tape_for(tokens, dtype, true)
    }

    /// Checks a size and a dtype of input, and returns the rows that it takes.
    pub(super) fn rows(&self, tokens: usize, dtype: DType) -> Result<usize> {
        CHECK.dtype("dtype", dtype, WIDE_FLOATS)?;
        let pairs = CHECK.extent("the number of pairs", tokens.saturating_mul(self.gate.top_k()))?;
        self.spec(tokens)?.rows(CHECK, pairs)
    }

    /// That of each branch.
    pub(super) fn forward_scratch(&self, tokens: usize, dtype: DType) -> Result<Vec<Vec<Layout>>> {
        let own = |branch: &Self| {
            let experts = branch.experts();
            experts.forward_scratch(self.device(), experts.shape(tokens, branch.rows(tokens, dtype)?, dtype))
        };
        self.branches().map(own).collect()
    }

    fn tape_for(&self, tokens: usize, dtype: DType, saves: bool) -> Result<Tape<B>> {
        let rows = self.rows(tokens, dtype)?;
        self.tape_with(tokens, dtype, self.spec(tokens)?, if saves { rows } else { 0 }, saves)
    }

    /// With `rows` rows of the routed experts' pre-activation.
    pub(super) fn tape_with(
        &self,
        tokens: usize,
        dtype: DType,
        spec: RoutingSpec,
        rows: usize,
        saves_shared: bool,
    ) -> Result<Tape<B>> {
        let (device, sizes) = (self.device(), self.sizes());
        let logits = if self.has_router() { Tensor::empty } else { Tensor::zeros };
        let shared =
            self.shared.as_ref().map(|shared| shared.tape_for(tokens, dtype, saves_shared).map(Box::new));
        let by_pair = || Tensor::empty(device, DType::F32, &[tokens, self.gate.top_k()]);
        Ok(Tape {
            routing: Routing::with_room(device, [tokens, sizes.top_k], spec)?,
            logits: logits(device, DType::F32, &[tokens, sizes.experts])?,
            top: TopK::empty(device, tokens, sizes.top_k)?,
            kept_ids: Tensor::empty(
                device,
                DType::I32,
                &[if sizes.limits_sequences { tokens } else { 0 }, sizes.top_k],
            )?,
            pre_activation: Tensor::empty(device, dtype, &[rows, sizes.projected])?,
            scaled: if sizes.has_expert_scales { Some([by_pair()?, by_pair()?]) } else { None },
            transformed: self.matrices_of(tokens, dtype)?,
            shared: shared.transpose()?,
            made_for: sizes,
        })
    }

    /// Room for the matrix of each transform.
    pub(super) fn matrices_of(&self, tokens: usize, dtype: DType) -> Result<Chains<Tensor<B>>> {
        self.transforms.try_map(|transform| Tensor::empty(self.device(), dtype, &[tokens, transform.width()]))
    }

    fn sizes(&self) -> Sizes {
        let experts = self.experts();
        Sizes {
            hidden: experts.hidden(),
            width: experts.width(),
            projected: experts.projected(),
            experts: self.router().shape()[0],
            top_k: self.gate.top_k(),
            capacity_factor: self.capacity_factor,
            limits_sequences: self.sequence_capacity.is_some(),
            has_router: self.has_router(),
            shared_width: self.shared_expert().map(|shared| shared.width()),
            has_expert_scales: self.expert_scales.is_some(),
            transforms: self
                .transforms
                .iter()
                .map(|transform| (transform.parameter, transform.width()))
                .collect(),
        }
    }

    /// Checks that `tape`, the argument `name`, has room for `x`, `[T, H]`.
    pub(super) fn check_tape(&self, name: &str, tape: &Tape<B>, x: View<'_, B>) -> Result<()> {
        let (tokens, room, dtype) = (x.shape()[0], tape.logits.shape()[0], tape.pre_activation.dtype());
        CHECK.that(tokens <= room && x.dtype() == dtype, || {
            format!("`x` has {tokens} tokens of {}, but `{name}` is for {room} of {dtype}", x.dtype())
        })?;
        let (made_for, needed) = (&tape.made_for, self.sizes());
        CHECK.that(*made_for == needed, || {
            format!("`{name}` is for {made_for:?}, but the layer has {needed:?}")
        })?;
        self.device().check_memory(CHECK.0, name, tape.logits.view().memory())?;
        self.shared.iter().zip(&tape.shared).try_for_each(|(shared, tape)| shared.check_tape(name, tape, x))
    }
}

impl<B: Device> Tape<B> {
    /// The last call's plan.
    pub fn routing(&self) -> &Routing<B> {
        &self.routing
    }

    /// The last call's logits: f32 `[T, E]`.
    pub fn logits(&self) -> View<'_, B> {
        first_rows(&self.logits, self.routing.tokens())
    }

    /// The last call's choices: i32 `[T, K]`, best first unless the caller made them.
    pub fn expert_ids(&self) -> View<'_, B> {
        first_rows(&self.top.experts, self.routing.tokens())
    }

    /// The weights of those choices: f32 `[T, K]`.
    pub fn routing_weights(&self) -> View<'_, B> {
        first_rows(
            self.scaled.as_ref().map_or(&self.top.weights, |[_, scaled]| scaled),
            self.routing.tokens(),
        )
    }

    /// The last call's first projection, with a row for each of the routing's. Unused rows hold anything.
    pub fn pre_activation(&self) -> View<'_, B> {
        first_rows(&self.pre_activation, self.routing.rows())
    }

    /// The bytes held on the device.
    pub fn byte_count(&self) -> usize {
        let tensors =
            [&self.logits, &self.top.experts, &self.top.weights, &self.kept_ids, &self.pre_activation];
        let tensors = tensors.into_iter().chain(self.scaled.iter().flatten()).chain(self.transformed.iter());
        self.routing.byte_count()
            + self.shared.as_ref().map_or(0, |shared| shared.byte_count())
            + tensors.map(|tensor| tensor.view().layout().byte_end()).sum::<usize>()
    }
}

impl<B: Device> Workspace<B> {
    /// The last call's plan.
    pub fn routing(&self) -> &Routing<B> {
        self.tape.routing()
    }

    /// The last call's logits: f32 `[T, E]`.
    pub fn logits(&self) -> View<'_, B> {
        self.tape.logits()
    }

    /// The last call's choices: i32 `[T, K]`, best first.
    pub fn expert_ids(&self) -> View<'_, B> {
        self.tape.expert_ids()
    }

    /// The weights of those choices: f32 `[T, K]`.
    pub fn routing_weights(&self) -> View<'_, B> {
        self.tape.routing_weights()
    }
}

fn first_rows<B: Device>(matrix: &Tensor<B>, rows: usize) -> View<'_, B> {
    matrix.view().narrow(0, 0, rows).expect("the last call fitted")
}

/// The bytes that `workspace` holds on the device.
pub fn workspace_byte_count<B: Device>(workspace: &mut Workspace<B>) -> usize {
    workspace.tape.byte_count()
        + scratch_buffers(&mut workspace.scratch).map(|buffer| buffer.shape()[0]).sum::<usize>()
}
