//! The whole layer: router, sort, experts and combine.

use moe_core::{
    Activation, Backend, DType, Gate, Gradients, Layer, Packing, Parameter, Result, Tensor, View, Weights,
    convert_into,
};

use super::verify::{verify_input_gradient, verify_weight_gradients};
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
        self.with_router(
            random_tensor(device, dtype, &[self.experts, self.hidden], 0.02, 3 * seed + 1)?,
            seed,
        )
    }

    fn with_router<B: Backend>(&self, router: Tensor<B>, seed: u64) -> Result<Layer<B>> {
        let Self { hidden, width, experts, top_k, .. } = *self;
        let weights =
            |shape: [usize; 3], seed| random_tensor(router.device(), router.dtype(), &shape, 0.02, seed);
        let gate_up = weights([experts, 2 * width, hidden], 3 * seed + 2)?;
        let down = weights([experts, hidden, width], 3 * seed + 3)?;
        Layer::new(router, Gate::softmax(top_k).renormalize(), gate_up, down, Activation::SwiGlu)
    }

    fn packed_layer<B: Backend>(
        &self,
        device: &B,
        packing: Packing,
        dtype: DType,
        seed: u64,
    ) -> Result<Layer<B>> {
        let Self { hidden, width, experts, top_k, .. } = *self;
        let weights = |shape, seed| HostWeights::random(packing, shape, 128, 0.02, seed)?.upload(device);
        let router = random_tensor(device, dtype, &[experts, hidden], 0.02, 3 * seed + 1)?;
        let (gate_up, down) = (
            weights([experts, 2 * width, hidden], 3 * seed + 2)?,
            weights([experts, hidden, width], 3 * seed + 3)?,
        );
        Layer::new(router, Gate::softmax(top_k).renormalize(), gate_up, down, Activation::SwiGlu)
    }

    fn expert_weights(&self) -> usize {
        3 * self.hidden * self.width
    }

    fn checked_tokens(&self) -> usize {
        (CHECKED_WEIGHTS / (self.top_k * self.expert_weights())).max(1)
    }

    fn random_input<B: Backend>(&self, device: &B, dtype: DType) -> Result<Tensor<B>> {
        random_tensor(device, dtype, &[self.tokens, self.hidden], 1.0, 0)
    }
}

pub(super) fn forward<B: Backend>(device: &B, shape: LayerShape, dtype: DType) -> Result<Prepared> {
    prepare(shape, vec![shape.random_layer(device, dtype, 0)?], shape.random_input(device, dtype)?)
}

/// Both passes, with the gradients of the tokens and of every parameter.
pub(super) fn train<B: Backend>(device: &B, shape: LayerShape, dtype: DType) -> Result<Prepared> {
    let (layer, x) = (shape.random_layer(device, dtype, 0)?, shape.random_input(device, dtype)?);
    let gradient = random_tensor(device, dtype, x.shape(), 1.0, 4)?;
    let (y, tape) = layer.forward_taped(&x)?;
    let (gradients, scratch) =
        (layer.backward(&gradient, &x, &tape)?, layer.training_scratch(shape.tokens, dtype)?);
    let of = |wanted| {
        gradients.parameters.iter().find(|(parameter, _)| *parameter == wanted).map(|(_, out)| out.view())
    };
    let [grad_gate_up, grad_down] =
        [Parameter::GateUp, Parameter::Down].map(|wanted| of(wanted).expect("every layer has both"));
    verify_input_gradient(
        &layer,
        [x.view(), gradient.view(), gradients.input.view()],
        &tape,
        shape.checked_tokens(),
    )?;
    verify_weight_gradients(&layer, [x.view(), gradient.view(), grad_gate_up, grad_down], &tape)?;

    let (kept_bytes, (mut y, mut tape, mut all, mut scratch)) =
        (tape.byte_count(), (y, tape, gradients, scratch));
    let run = move || {
        layer.forward_taped_into(&mut y, &x, &mut tape, &mut scratch)?;
        layer.backward_into(Gradients::from(&mut all), &gradient, None, &x, &tape, &mut scratch)
    };
    let values = 3 * shape.experts * shape.expert_weights() + 5 * shape.tokens * shape.hidden;
    Ok(Prepared {
        kept_bytes: Some(kept_bytes),
        ..Prepared::new(run, 3.0 * shape.flops(), (values * dtype.size()) as f64)
    })
}

pub(super) fn decode<B: Backend>(
    device: &B,
    shape: LayerShape,
    packing: Option<Packing>,
    dtype: DType,
) -> Result<Prepared> {
    let layer = |seed| match packing {
        Some(packing) => shape.packed_layer(device, packing, dtype, seed),
        None => shape.random_layer(device, dtype, seed),
    };
    let mut layers = vec![layer(0)?];
    let bytes = expert_bytes(&layers[0]);
    let count = ROTATED_BYTES.div_ceil(shape.experts.min(shape.tokens * shape.top_k) * bytes);
    for seed in 1..count.min(MAX_HELD_BYTES / (shape.experts * bytes)) {
        layers.push(layer(seed as u64)?);
    }
    prepare(shape, layers, shape.random_input(device, dtype)?)
}

fn expert_bytes<B: Backend>(layer: &Layer<B>) -> usize {
    let (experts, bytes) =
        (layer.experts(), |view: View<'_, B>| view.layout().element_count() * view.dtype().size());
    let all = [experts.gate_up(), experts.down()].map(|weights| match weights {
        Weights::Packed(packed) => bytes(packed.codes()) + bytes(packed.scales()),
        Weights::Dense(view) => bytes(view),
        _ => unreachable!("the benchmarks make no other weights"),
    });
    (all[0] + all[1]) / experts.count()
}

/// The layer with recorded `choices`, `[T, K]`. Its router reads them off the first columns of the input.
pub(super) fn replayed<B: Backend>(
    device: &B,
    shape: LayerShape,
    choices: &[u8],
    dtype: DType,
) -> Result<Prepared> {
    let LayerShape { tokens, hidden, experts, top_k, .. } = shape;
    let (mut logits, mut identity) = (vec![0f32; tokens * experts], vec![0f32; experts * hidden]);
    for (pair, &expert) in choices.iter().enumerate() {
        logits[pair / top_k * experts + usize::from(expert)] = 2.0 - (pair % top_k) as f32 / 8.0;
    }
    identity.iter_mut().step_by(hidden + 1).for_each(|one| *one = 1.0);
    let mut x = shape.random_input(device, dtype)?;
    convert_into(
        device,
        x.view_mut().narrow(1, 0, experts)?,
        &Tensor::from_slice(device, &logits, &[tokens, experts])?,
    )?;
    let router =
        moe_core::convert(device, &Tensor::from_slice(device, &identity, &[experts, hidden])?, dtype)?;
    prepare(shape, vec![shape.with_router(router, 0)?], x)
}

fn prepare<B: Backend>(shape: LayerShape, layers: Vec<Layer<B>>, x: Tensor<B>) -> Result<Prepared> {
    let mut workspace = layers[0].workspace(shape.tokens, x.dtype())?;
    let mut y = Tensor::empty(x.device(), x.dtype(), x.shape())?;
    let mut touched = 0;
    for layer in layers.iter().rev() {
        layer.forward_into(&mut y, &x, &mut workspace)?;
        touched += workspace.routing().statistics()?.load.iter().filter(|&&load| load > 0).count();
    }
    // The reference decodes a weight at a time, which takes ten times as long as multiplying it.
    let is_packed = matches!(layers[0].experts().gate_up(), Weights::Packed(_));
    let checked = shape.checked_tokens().div_ceil(if is_packed { 10 } else { 1 });
    verify_layer(&layers[0], x.view(), y.view(), &workspace, checked)?;

    let weights = (touched * expert_bytes(&layers[0])) as f64 / layers.len() as f64;
    let bytes = weights + ((shape.experts + 2 * shape.tokens) * shape.hidden * x.dtype().size()) as f64;
    let mut turn = 0;
    let run = move || {
        turn = (turn + 1) % layers.len();
        layers[turn].forward_into(&mut y, &x, &mut workspace)
    };
    Ok(Prepared::new(run, shape.flops(), bytes))
}
