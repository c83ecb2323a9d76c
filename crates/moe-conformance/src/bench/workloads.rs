//! The table of workloads.

use moe_core::DType::{self, BF16, F16, F32, I32};
use moe_core::{ActivationFormat, Packing, Result, RoutingSpec};
use moe_sparse::SparseBackend;

use super::attention::Layout;
use super::layer::LayerWork;
use super::matmul::Pass;
use super::permute::{Permutation, Step};
use super::recorded::Recorded;
use super::sparse::{self, Sparsity};
use super::{LayerShape, Prepared, lora, matmul};
use crate::packed::packings;

const GRANITE: LayerShape = LayerShape::GRANITE;
const QWEN3: LayerShape = LayerShape::new([16384, 2048, 768, 128, 8]);
const QWEN3_5: LayerShape = LayerShape::new([16384, 2048, 512, 256, 8]);
const GPT_OSS: LayerShape = LayerShape::new([4096, 2880, 2880, 32, 4]);
/// These are also timed on any power of two of tokens, and with the choices of a real model.
const DECODED_SHAPES: [LayerShape; 4] = [GRANITE, QWEN3, QWEN3_5, GPT_OSS];
const LARGE_SHAPES: [(&str, LayerShape); 4] = [
    ("fine-7b", LayerShape::new([24576, 1536, 256, 128, 8])),
    ("olmoe", LayerShape::new([16384, 2048, 1024, 64, 8])),
    ("qwen3-30b", QWEN3),
    ("mixtral", LayerShape::new([8192, 4096, 14336, 8, 2])),
];
/// Shapes that nothing was tuned on, and one for counting threads.
const OTHER_SHAPES: [(&str, LayerShape); 5] = [
    ("gpt-oss", GPT_OSS),
    ("qwen3.5-35b", QWEN3_5),
    ("qwen3-next", LayerShape::new([8192, 2048, 512, 512, 10])),
    ("olmoe-777", LayerShape::new([777, 2048, 1024, 64, 8])),
    ("olmoe-2048", LayerShape::new([2048, 2048, 1024, 64, 8])),
];
/// A shape, and then ten times its tokens or its experts.
const GROWING_SHAPES: [(&str, LayerShape); 3] = [
    ("base", LayerShape { tokens: 8192, ..GRANITE }),
    ("tokens", LayerShape { tokens: 81920, ..GRANITE }),
    ("experts", LayerShape { tokens: 8192, experts: 320, ..GRANITE }),
];
/// The formats that run when no workload is named.
const USUAL_FORMATS: [Packing; 6] =
    [Packing::Fp8, Packing::Mxfp4, Packing::Q8_0, Packing::Q4K, Packing::Q6K, Packing::Int4];

#[derive(Clone, Copy, Debug)]
enum Work {
    Layer(LayerWork),
    Train(LayerWork),
    Decode(LayerWork),
    Refresh(LayerWork),
    /// Frozen experts, and whether they have adapters.
    Frozen(LayerWork, bool),
    /// With the inputs and outputs of one projection.
    Matmul(LayerShape, [usize; 2], Pass),
    Permute(Permutation, Step),
    Sparse(Sparsity, sparse::Step),
    /// Fused attention, and whether its backward pass follows.
    Attention(Layout, bool),
}

/// Where a workload runs when none is named.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Suits {
    Cpu,
    Gpu,
    Both,
    Neither,
}

/// Something to time.
#[derive(Clone, Debug)]
pub struct Workload {
    name: String,
    dtypes: &'static [DType],
    suits: Suits,
    work: Work,
}

impl Workload {
    /// Such as `layer/granite`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The dtypes that it is timed in.
    pub fn dtypes(&self) -> &[DType] {
        self.dtypes
    }

    /// Whether it runs by default on a GPU, or else on a CPU.
    pub fn suits(&self, gpu: bool) -> bool {
        self.suits == Suits::Both || self.suits == if gpu { Suits::Gpu } else { Suits::Cpu }
    }

    /// Puts the data on the device, runs once, and checks the result.
    pub fn prepare<B: SparseBackend>(&self, device: &B, dtype: DType) -> Result<Prepared> {
        match self.work {
            Work::Layer(work) => work.forward(device, dtype),
            Work::Train(work) => work.train(device, dtype),
            Work::Decode(work) => work.decode(device, dtype),
            Work::Refresh(work) => work.refresh(device, dtype),
            Work::Frozen(work, has_lora) => lora::prepare(device, work, has_lora, dtype),
            Work::Matmul(shape, sizes, pass) => matmul::prepare(device, shape, sizes, pass, dtype),
            Work::Permute(permutation, step) => permutation.prepare(device, step, dtype),
            Work::Sparse(sparsity, step) => sparse::prepare(device, sparsity, step, dtype),
            Work::Attention(layout, trains) => layout.prepare(device, trains, dtype),
        }
    }
}

/// `work` with dense experts, in each format that fits its shape, and with quantised activations, each with the end of its name.
fn in_every_format(work: LayerWork) -> impl Iterator<Item = (String, LayerWork)> {
    let fitting = packings().filter(move |&packing| work.shape.fits(packing));
    let quantized =
        fitting.map(move |packing| (format!("/{packing}"), LayerWork { packing: Some(packing), ..work }));
    let rounded = quantized.clone().flat_map(|(name, work)| {
        let formats: &[_] = match work.packing {
            Some(Packing::Fp8) => &[ActivationFormat::Fp8],
            Some(Packing::Mxfp4) => &[ActivationFormat::Fp8, ActivationFormat::Int8],
            _ => &[ActivationFormat::Int8],
        };
        formats
            .iter()
            .map(move |&activations| (format!("{name}-{activations}"), LayerWork { activations, ..work }))
    });
    [(String::new(), work)].into_iter().chain(quantized).chain(rounded)
}

/// A named shape with a random router, and then with each recorded text if decoding is timed on it.
fn with_every_routing(name: &str, shape: LayerShape) -> Vec<(String, LayerWork)> {
    let random = LayerWork::dense(shape);
    let texts = Recorded::TEXTS.into_iter().filter(|_| DECODED_SHAPES.contains(&shape));
    let recorded = texts
        .map(|(text, choices)| (format!("{name}-{text}"), LayerWork { recorded: Some(choices), ..random }));
    [(name.into(), random)].into_iter().chain(recorded).collect()
}

/// The workloads of a whole layer.
fn add_layers(mut add: impl FnMut(String, &'static [DType], Suits, Work)) {
    let shapes = || [("granite", GRANITE)].into_iter().chain(LARGE_SHAPES).chain(OTHER_SHAPES);
    let usually = |is_usual, suits| if is_usual { suits } else { Suits::Neither };
    for (name, shape) in shapes() {
        let suits = if shape == GRANITE { Suits::Both } else { usually(shape != QWEN3_5, Suits::Gpu) };
        let has_every_dtype = shape == GRANITE || LARGE_SHAPES.contains(&(name, shape));
        for (name, routed) in with_every_routing(name, shape) {
            for (format, work) in in_every_format(routed) {
                let is_plain = work.packing.is_none() && work.recorded.is_none();
                let dtypes: &[_] = if is_plain && has_every_dtype { &[BF16, F16, F32] } else { &[BF16] };
                let is_usual = is_plain || (work.packing.is_none() && shape == GRANITE);
                add(format!("layer/{name}{format}"), dtypes, usually(is_usual, suits), Work::Layer(work));
            }
        }
        let with_copies = LayerWork { activations: ActivationFormat::Fp8, ..LayerWork::dense(shape) };
        add(format!("refresh/{name}"), &[BF16], Suits::Neither, Work::Refresh(with_copies));
        for (format, work) in in_every_format(LayerWork::dense(shape)) {
            let is_dense = work.packing.is_none();
            // Training in FP8 changes dense weights, and multiplies by their FP8 copies.
            let work = if format == "/fp8-fp8" { with_copies } else { work };
            let dtypes: &[_] = if is_dense && shape == GRANITE { &[BF16, F32] } else { &[BF16] };
            add(format!("train/{name}{format}"), dtypes, usually(is_dense, suits), Work::Train(work));
            if work.activations == ActivationFormat::Float {
                for (kind, has_lora) in [("frozen", false), ("lora", true)] {
                    add(
                        format!("{kind}/{name}{format}"),
                        &[BF16],
                        Suits::Neither,
                        Work::Frozen(work, has_lora),
                    );
                }
            }
        }
    }
    for (name, shape) in GROWING_SHAPES {
        add(format!("growth/{name}"), &[BF16], Suits::Neither, Work::Train(LayerWork::dense(shape)));
    }
    for (name, shape) in shapes().filter(|(_, shape)| DECODED_SHAPES.contains(shape)) {
        let (suits, batches, quantized_batch): (_, &[usize], _) = match shape {
            GRANITE => (Suits::Cpu, &[1, 16], 1),
            QWEN3 => (Suits::Gpu, &[1, 16, 128], 16),
            _ => (Suits::Neither, &[], 0),
        };
        for (name, routed) in with_every_routing(name, shape) {
            for tokens in (0..=14).map(|power| 1 << power) {
                for (format, work) in
                    in_every_format(LayerWork { shape: LayerShape { tokens, ..shape }, ..routed })
                {
                    let is_usual = match work.packing {
                        Some(packing) => tokens == quantized_batch && USUAL_FORMATS.contains(&packing),
                        None => batches.contains(&tokens),
                    };
                    let suits = usually(
                        is_usual && work.recorded.is_none() && work.activations == ActivationFormat::Float,
                        suits,
                    );
                    add(format!("decode/{name}-{tokens}{format}"), &[BF16], suits, Work::Decode(work));
                }
            }
        }
    }
}

/// Every workload.
pub fn workloads() -> Vec<Workload> {
    let mut all = Vec::new();
    let mut add = |name: String, dtypes, suits, work| all.push(Workload { name, dtypes, suits, work });

    add_layers(&mut add);
    for (name, shape) in [("granite", GRANITE)].into_iter().chain(LARGE_SHAPES) {
        let suits = if shape == GRANITE { Suits::Cpu } else { Suits::Gpu };
        for (projection, sizes) in
            [("up", [shape.hidden, 2 * shape.width]), ("down", [shape.width, shape.hidden])]
        {
            for (step, pass) in [
                ("forward", Pass::Forward),
                ("input-gradient", Pass::InputGradient),
                ("weight-gradient", Pass::WeightGradient),
            ] {
                add(
                    format!("gmm/{name}-{projection}/{step}"),
                    &[BF16],
                    suits,
                    Work::Matmul(shape, sizes, pass),
                );
            }
        }
    }

    // The grid of MegaBlocks' benchmark: one choice a token, and a capacity factor of one.
    for tokens in [16384, 131_072] {
        for experts in [2, 4, 8, 16, 32, 64, 128] {
            let suits = if (tokens, experts) == (131_072, 128) { Suits::Both } else { Suits::Neither };
            let packed = RoutingSpec::new(experts);
            let (binned, padded) = (packed.capacity(tokens / experts), packed.pad_to(128));
            let steps = [
                ("copy", packed, Step::Copy),
                ("binned-gather", binned, Step::Gather),
                ("binned-scatter", binned, Step::Scatter),
                ("padded-gather", padded, Step::Gather),
                ("padded-scatter", padded, Step::Scatter),
            ];
            for (name, spec, step) in steps {
                let permutation = Permutation { tokens, hidden: 768, experts, top_k: 1, spec, masked: false };
                add(
                    format!("permute/{tokens}x768-e{experts}/{name}"),
                    &[F16],
                    suits,
                    Work::Permute(permutation, step),
                );
            }
        }
    }
    // TransformerEngine's four timings, with each of its two maps.
    for (tokens, hidden, experts, top_k, suits) in
        [(4096, 4096, 16, 5, Suits::Both), (16384, 2048, 128, 8, Suits::Gpu)]
    {
        for (map, masked) in [("index", false), ("mask", true)] {
            let spec = RoutingSpec::new(experts).max_pairs(tokens * top_k);
            let permutation = Permutation { tokens, hidden, experts, top_k, spec, masked };
            let steps = [
                ("permute", Step::Gather),
                ("permute-backward", Step::Scatter),
                ("unpermute", Step::Combine),
                ("unpermute-backward", Step::CombineBackward),
            ];
            for (name, step) in steps {
                add(
                    format!("permute/{tokens}x{hidden}-e{experts}-k{top_k}/{map}/{name}"),
                    &[BF16],
                    suits,
                    Work::Permute(permutation, step),
                );
            }
            add(
                format!("plan/{}-e{experts}/{map}", tokens * top_k),
                &[I32],
                Suits::Both,
                Work::Permute(permutation, Step::Plan),
            );
        }
    }

    let csr =
        [("csr-10", Sparsity::Csr(100)), ("csr-1", Sparsity::Csr(10)), ("csr-skewed", Sparsity::Skewed)];
    for (op, step) in
        [("spmm", sparse::Step::Spmm), ("sddmm", sparse::Step::Sddmm), ("softmax", sparse::Step::Softmax)]
    {
        for (name, sparsity) in csr {
            add(format!("{op}/{name}"), &[F32], Suits::Both, Work::Sparse(sparsity, step));
        }
        for block in [32, 64, 128] {
            add(
                format!("{op}/block-{block}"),
                &[BF16],
                Suits::Both,
                Work::Sparse(Sparsity::Blocks(block), step),
            );
        }
    }
    add(
        "unfused-attention/block-128".into(),
        &[BF16],
        Suits::Both,
        Work::Sparse(Sparsity::Blocks(128), sparse::Step::Attention),
    );
    for (name, layout, suits) in [
        ("block-64", Layout::Tenth(64), Suits::Both),
        ("block-128", Layout::Tenth(128), Suits::Both),
        ("window-16384", Layout::Window(16384), Suits::Gpu),
        ("window-163840", Layout::Window(163_840), Suits::Neither),
        ("random-65536", Layout::Random(65536), Suits::Gpu),
    ] {
        for (op, trains) in [("attention", false), ("attention-train", true)] {
            add(format!("{op}/{name}"), &[BF16], suits, Work::Attention(layout, trains));
        }
    }
    all
}
