//! The whole layer: router, sort, experts and combine.

use moe_core::internal::stored_views;
use moe_core::{
    Activation, ActivationFormat, Backend, DType, Gate, Gradients, Layer, OwnedWeights, Packing, Parameter,
    Result, Tensor, View,
};

use super::recorded::Recorded;
use super::verify::{multiplied_weights, verify_fp8_copies, verify_input_gradient, verify_weight_gradients};
use super::{Prepared, random_tensor, verify_layer};
use crate::packed::HostWeights;

/// Decoding takes layers in turn until their weights pass this, so that none is found in a cache.
const ROTATED_BYTES: usize = 600 << 20;
const MAX_HELD_BYTES: usize = 2 << 30;
/// The check reads about this many weights, and at least one token's.
const CHECKED_WEIGHTS: usize = 200 << 20;

/// The sizes of a layer and of its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LayerShape {
    /// `T`.
    pub tokens: usize,
    /// `H`.
    pub hidden: usize,
    /// `I`.
    pub width: usize,
    /// `E`.
    pub experts: usize,
    /// `K`.
    pub top_k: usize,
}

impl LayerShape {
    /// Granite 3.1 1B, with 512 tokens.
    pub const GRANITE: Self = Self::new([512, 1024, 512, 32, 8]);

    /// From `[T, H, I, E, K]`.
    pub const fn new([tokens, hidden, width, experts, top_k]: [usize; 5]) -> Self {
        Self { tokens, hidden, width, experts, top_k }
    }

    /// The arithmetic of the experts' forward pass: `6 * T * K * H * I`.
    pub fn flops(&self) -> f64 {
        [self.tokens, self.top_k, self.hidden, self.width]
            .iter()
            .fold(6.0, |flops, &size| flops * size as f64)
    }

    /// A layer with seeded normal weights of standard deviation 0.02, and a renormalised softmax router.
    pub fn random_layer<B: Backend>(&self, device: &B, dtype: DType, seed: u64) -> Result<Layer<B>> {
        self.layer_of(self.random_router(device, dtype, seed)?, self.random_experts(device, dtype, seed)?)
    }

    /// Whether the rows of both projections can be in `packing`. Only FP8 may end with a short block.
    pub(super) fn fits(&self, packing: Packing) -> bool {
        packing == Packing::Fp8
            || [self.hidden, self.width].iter().all(|size| size.is_multiple_of(packing.block()))
    }

    fn layer_of<B: Backend>(
        &self,
        router: Tensor<B>,
        [gate_up, down]: [OwnedWeights<B>; 2],
    ) -> Result<Layer<B>> {
        Layer::new(router, Gate::softmax(self.top_k).renormalize(), gate_up, down, Activation::SwiGlu)
    }

    fn random_router<B: Backend>(&self, device: &B, dtype: DType, seed: u64) -> Result<Tensor<B>> {
        random_tensor(device, dtype, &[self.experts, self.hidden], 0.02, 3 * seed + 1)
    }

    /// The shape and the seed of each projection.
    fn projections(&self, seed: u64) -> [([usize; 3], u64); 2] {
        let Self { hidden, width, experts, .. } = *self;
        [([experts, 2 * width, hidden], 3 * seed + 2), ([experts, hidden, width], 3 * seed + 3)]
    }

    fn random_experts<B: Backend>(
        &self,
        device: &B,
        dtype: DType,
        seed: u64,
    ) -> Result<[OwnedWeights<B>; 2]> {
        let [gate_up, down] =
            self.projections(seed).map(|(shape, seed)| random_tensor(device, dtype, &shape, 0.02, seed));
        Ok([gate_up?.into(), down?.into()])
    }

    fn expert_weights(&self) -> usize {
        3 * self.hidden * self.width
    }
}

/// A layer and its input.
#[derive(Clone, Copy, Debug)]
pub(super) struct LayerWork {
    pub shape: LayerShape,
    /// The experts' format, unless they are dense.
    pub packing: Option<Packing>,
    /// With FP8, dense experts have FP8 copies.
    pub activations: ActivationFormat,
    /// The choices, unless they are those of a random router.
    pub recorded: Option<Recorded>,
}

impl LayerWork {
    pub fn dense(shape: LayerShape) -> Self {
        Self { shape, packing: None, activations: ActivationFormat::Float, recorded: None }
    }

    pub fn forward<B: Backend>(self, device: &B, dtype: DType) -> Result<Prepared> {
        self.prepare(vec![self.layers(device, dtype)?(0)?], self.input(device, dtype)?)
    }

    /// The forward pass of several layers in turn.
    pub fn decode<B: Backend>(self, device: &B, dtype: DType) -> Result<Prepared> {
        let (LayerShape { tokens, experts, top_k, .. }, layer) = (self.shape, self.layers(device, dtype)?);
        let mut layers = vec![layer(0)?];
        let bytes = expert_bytes(&layers[0]);
        let count = ROTATED_BYTES.div_ceil(experts.min(tokens * top_k) * bytes);
        for seed in 1..count.min(MAX_HELD_BYTES / (experts * bytes)) {
            layers.push(layer(seed as u64)?);
        }
        self.prepare(layers, self.input(device, dtype)?)
    }

    /// Both passes, with the gradients of the tokens and of every parameter. Quantised experts are frozen.
    pub fn train<B: Backend>(self, device: &B, dtype: DType) -> Result<Prepared> {
        let (shape, layer, x) = (self.shape, self.layers(device, dtype)?(0)?, self.input(device, dtype)?);
        let gradient = random_tensor(device, dtype, x.shape(), 1.0, 4)?;
        let (y, tape) = layer.forward_taped(&x)?;
        let (gradients, scratch) =
            (layer.backward(&gradient, &x, &tape)?, layer.training_scratch(shape.tokens, dtype)?);
        let views = [x.view(), gradient.view(), gradients.input.view()];
        verify_input_gradient(&layer, views, &tape, self.checked_tokens())?;
        if self.packing.is_none() {
            let [grad_gate_up, grad_down] = [Parameter::GateUp, Parameter::Down].map(|wanted| {
                let found = gradients.parameters.iter().find(|(parameter, _)| *parameter == wanted);
                found.expect("dense experts have both").1.view()
            });
            verify_weight_gradients(&layer, [x.view(), gradient.view(), grad_gate_up, grad_down], &tape)?;
        }

        // Each pass over the weights is a product: forward, back to the tokens, and for their own gradient.
        let passes = if self.packing.is_some() { 2 } else { 3 };
        let bytes =
            passes * shape.experts * expert_bytes(&layer) + 5 * shape.tokens * shape.hidden * dtype.size();
        let (kept_bytes, expert_ids) = (Some(tape.byte_count()), vec![tape.expert_ids().to_vec(device)?]);
        let (mut y, mut tape, mut all, mut scratch) = (y, tape, gradients, scratch);
        let run = move || {
            layer.forward_taped_into(&mut y, &x, &mut tape, &mut scratch)?;
            layer.backward_into(Gradients::from(&mut all), &gradient, None, &x, &tape, &mut scratch)
        };
        Ok(Prepared {
            kept_bytes,
            expert_ids,
            // The gradient of the tokens is FP8 too, unless the weights are frozen.
            fp8_flops: f64::from(passes as u32 - 1) * self.fp8_flops(),
            ..Prepared::new(run, passes as f64 * shape.flops(), bytes as f64)
        })
    }

    /// Writing the FP8 copies of dense experts, as a trainer does after each step.
    pub fn refresh<B: Backend>(self, device: &B, dtype: DType) -> Result<Prepared> {
        let mut layer = self.layers(device, dtype)?(0)?;
        verify_fp8_copies(&layer)?;
        let bytes = self.shape.experts * self.shape.expert_weights() * (dtype.size() + 2);
        Ok(Prepared::new(move || layer.refresh_fp8_copies(), 0.0, bytes as f64))
    }

    /// Makes the layer of each seed. Quantised weights are drawn once, and each layer gets a copy of its own.
    pub(super) fn layers<B: Backend>(
        self,
        device: &B,
        dtype: DType,
    ) -> Result<impl Fn(u64) -> Result<Layer<B>>> {
        let shape = self.shape;
        let draw = |packing| {
            let [gate_up, down] = shape
                .projections(0)
                .map(|(shape, seed)| HostWeights::random(packing, shape, 128, 0.02, seed));
            gate_up.and_then(|gate_up| Ok([gate_up, down?]))
        };
        let packed = self.packing.map(draw).transpose()?;
        Ok(move |seed| {
            let router = match self.recorded {
                Some(_) => Recorded::router(device, shape, dtype)?,
                None => shape.random_router(device, dtype, seed)?,
            };
            let experts = match &packed {
                Some([gate_up, down]) => [gate_up.upload(device)?, down.upload(device)?],
                None => shape.random_experts(device, dtype, seed)?,
            };
            shape.layer_of(router, experts)?.with_activation_format(self.activations)?.repacked()
        })
    }

    fn input<B: Backend>(self, device: &B, dtype: DType) -> Result<Tensor<B>> {
        let mut x = random_tensor(device, dtype, &[self.shape.tokens, self.shape.hidden], 1.0, 0)?;
        self.recorded.map_or(Ok(()), |recorded| recorded.write_logits(self.shape, &mut x))?;
        Ok(x)
    }

    /// Of the forward pass.
    fn fp8_flops(self) -> f64 {
        if self.activations == ActivationFormat::Fp8 { self.shape.flops() } else { 0.0 }
    }

    pub(super) fn checked_tokens(self) -> usize {
        let dense = (CHECKED_WEIGHTS / (self.shape.top_k * self.shape.expert_weights())).max(1);
        // The reference decodes a weight at a time, which takes ten times as long as multiplying it.
        dense.div_ceil(if self.packing.is_some() || self.activations != ActivationFormat::Float {
            10
        } else {
            1
        })
    }

    fn prepare<B: Backend>(self, layers: Vec<Layer<B>>, x: Tensor<B>) -> Result<Prepared> {
        let shape = self.shape;
        let mut workspace = layers[0].workspace(shape.tokens, x.dtype())?;
        let mut y = Tensor::empty(x.device(), x.dtype(), x.shape())?;
        let (mut touched, mut expert_ids) = (0, Vec::new());
        for layer in layers.iter().rev() {
            layer.forward_into(&mut y, &x, &mut workspace)?;
            touched += workspace.routing().statistics()?.load.iter().filter(|&&load| load > 0).count();
            expert_ids.insert(0, workspace.expert_ids().to_vec(x.device())?);
        }
        verify_layer(&layers[0], x.view(), y.view(), &workspace, self.checked_tokens())?;

        let weights = (touched * expert_bytes(&layers[0])) as f64 / layers.len() as f64;
        let bytes = weights + ((shape.experts + 2 * shape.tokens) * shape.hidden * x.dtype().size()) as f64;
        let mut turn = 0;
        let run = move || {
            turn = (turn + 1) % layers.len();
            layers[turn].forward_into(&mut y, &x, &mut workspace)
        };
        Ok(Prepared { expert_ids, fp8_flops: self.fp8_flops(), ..Prepared::new(run, shape.flops(), bytes) })
    }
}

pub(super) fn expert_bytes<B: Backend>(layer: &Layer<B>) -> usize {
    let (experts, bytes) =
        (layer.experts(), |view: View<'_, B>| view.layout().element_count() * view.dtype().size());
    let views = multiplied_weights(&experts).into_iter().flat_map(stored_views);
    views.map(bytes).sum::<usize>() / experts.count()
}
