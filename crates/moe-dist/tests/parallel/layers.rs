//! Seeded layers, whole or as shards, and the fixture checkpoints.

use std::ops::Range;
use std::path::{Path, PathBuf};

use moe_conformance::internal::random_tensor;
use moe_core::{Activation, ActivationFormat, Backend, DType, Gate, Layer, Tensor, View, convert};
use moe_models::Checkpoint;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub dtype: DType,
    pub hidden: usize,
    pub experts: usize,
    pub top_k: usize,
    /// Added to the logits of the first `top_k` experts.
    pub skew: f32,
    /// Biases, and a shared expert with a gate.
    pub has_extras: bool,
    pub weighs_inputs: bool,
    pub activations: ActivationFormat,
    pub capacity_factor: Option<f64>,
    pub seed: u64,
}

impl Case {
    /// No number of ranks from 2 to 4 divides its experts.
    pub const PLAIN: Self = Self {
        dtype: DType::F32,
        hidden: 24,
        experts: 7,
        top_k: 3,
        skew: 0.0,
        has_extras: false,
        weighs_inputs: false,
        activations: ActivationFormat::Float,
        capacity_factor: None,
        seed: 0,
    };

    pub fn random<B: Backend>(&self, device: &B, shape: &[usize], spread: f32, seed: u64) -> Tensor<B> {
        random_tensor(device, self.dtype, shape, spread, 16 * self.seed + seed).unwrap()
    }

    pub fn layer<B: Backend>(&self, device: &B, held: Range<usize>) -> Layer<B> {
        let Self { hidden, experts, top_k, .. } = *self;
        let width = hidden / 2;
        let random = |shape: &[usize], seed| self.random(device, shape, (hidden as f32).powf(-0.5), seed);
        let own = |shape: &[usize], seed| copy(device, part(&random(shape, seed), &held));
        let (gate_up, down) = (own(&[experts, 2 * width, hidden], 2), own(&[experts, hidden, width], 3));
        let (router, gate) = (random(&[experts, hidden], 1), Gate::softmax(top_k).renormalize());
        let skew: Vec<_> = (0..experts).map(|expert| if expert < top_k { self.skew } else { 0.0 }).collect();
        let mut layer = Layer::shard(router, gate, gate_up, down, Activation::SwiGlu, held.start)
            .and_then(|layer| layer.with_router_bias(Tensor::from_slice(device, &skew, &[experts])?))
            .unwrap();
        if self.has_extras {
            layer = layer.with_biases(own(&[experts, 2 * width], 4), own(&[experts, hidden], 5)).unwrap();
            let [gate_up, down] = [random(&[1, 2 * hidden, hidden], 6), random(&[1, hidden, hidden], 7)];
            layer = layer.with_shared_expert(gate_up, down, Some(random(&[1, hidden], 8))).unwrap();
        }
        if let Some(factor) = self.capacity_factor {
            layer = layer.with_capacity_factor(factor).unwrap();
        }
        let layer = layer.with_activation_format(self.activations).unwrap();
        if self.weighs_inputs { layer.weighing_inputs() } else { layer }
    }
}

/// Some entries of the first axis.
pub fn part<'a, B: Backend>(whole: impl Into<View<'a, B>>, range: &Range<usize>) -> View<'a, B> {
    whole.into().narrow(0, range.start, range.len()).unwrap()
}

pub fn copy<B: Backend>(device: &B, view: View<'_, B>) -> Tensor<B> {
    convert(device, view, view.dtype()).unwrap()
}

/// A folder of this checkout's fixtures, or of those beside a bundled test.
pub fn fixture(name: &str) -> PathBuf {
    let bundled = std::env::current_exe().unwrap().with_file_name("fixtures");
    if bundled.exists() {
        bundled
    } else {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures")
    }
    .join(name)
}

pub fn all_fixtures() -> Vec<String> {
    let names = |kind: &'static str| {
        fixture(kind)
            .read_dir()
            .unwrap()
            .map(move |entry| format!("{kind}/{}", entry.unwrap().file_name().display()))
    };
    let mut all: Vec<_> = ["checkpoints", "quantized"].into_iter().flat_map(names).collect();
    all.sort();
    assert!(all.len() >= 32);
    all
}

/// The folder's checkpoint, or that of its GGUF file.
pub fn checkpoint(name: &str) -> Checkpoint {
    let files = fixture(name).read_dir().unwrap().map(|file| file.unwrap().path());
    let gguf = files.filter(|path| path.extension().is_some_and(|end| end == "gguf")).max();
    Checkpoint::open(gguf.unwrap_or(fixture(name))).unwrap()
}
