//! The table of workloads.

use moe_core::DType::{self, BF16, F16, F32, I32};
use moe_core::{Packing, Result, RoutingSpec};
use moe_sparse::SparseBackend;

use super::matmul::Pass;
use super::permute::{Permutation, Step};
use super::sparse::{self, Sparsity};
use super::{LayerShape, Prepared, layer, matmul};
use crate::packed::packings;

const GRANITE: LayerShape = LayerShape::GRANITE;
const QWEN3: LayerShape = LayerShape::new([16384, 2048, 768, 128, 8]);
const LARGE_SHAPES: [(&str, LayerShape); 4] = [
    ("fine-7b", LayerShape::new([24576, 1536, 256, 128, 8])),
    ("olmoe", LayerShape::new([16384, 2048, 1024, 64, 8])),
    ("qwen3-30b", QWEN3),
    ("mixtral", LayerShape::new([8192, 4096, 14336, 8, 2])),
];
/// Shapes that nothing was tuned on, and one for counting threads.
const OTHER_SHAPES: [(&str, LayerShape); 4] = [
    ("gpt-oss", LayerShape::new([4096, 2880, 2880, 32, 4])),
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
const RECORDED_CHOICES: [(&str, &[u8]); 2] = [
    ("prose", include_bytes!("../../data/granite-layer12-prose.u8")),
    ("code", include_bytes!("../../data/granite-layer12-code.u8")),
];

#[derive(Clone, Copy, Debug)]
enum Work {
    Layer(LayerShape),
    Replayed(LayerShape, &'static [u8]),
    Train(LayerShape),
    Decode(LayerShape, Option<Packing>),
    /// With the inputs and outputs of one projection.
    Matmul(LayerShape, [usize; 2], Pass),
    Permute(Permutation, Step),
    Sparse(Sparsity, sparse::Step),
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
            Work::Layer(shape) => layer::forward(device, shape, dtype),
            Work::Replayed(shape, choices) => layer::replayed(device, shape, choices, dtype),
            Work::Train(shape) => layer::train(device, shape, dtype),
            Work::Decode(shape, packing) => layer::decode(device, shape, packing, dtype),
            Work::Matmul(shape, sizes, pass) => matmul::prepare(device, shape, sizes, pass, dtype),
            Work::Permute(permutation, step) => permutation.prepare(device, step, dtype),
            Work::Sparse(sparsity, step) => sparse::prepare(device, sparsity, step, dtype),
        }
    }
}

/// Every workload.
pub fn workloads() -> Vec<Workload> {
    let mut all = Vec::new();
    let mut add = |name: String, dtypes, suits, work| all.push(Workload { name, dtypes, suits, work });

    add("layer/granite".into(), &[BF16, F16, F32], Suits::Both, Work::Layer(GRANITE));
    for (text, choices) in RECORDED_CHOICES {
        add(format!("layer/granite-{text}"), &[BF16], Suits::Both, Work::Replayed(GRANITE, choices));
    }
    for (name, shape) in LARGE_SHAPES {
        add(format!("layer/{name}"), &[BF16, F16, F32], Suits::Gpu, Work::Layer(shape));
    }
    add("train/granite".into(), &[BF16, F32], Suits::Both, Work::Train(GRANITE));
    for (name, shape) in LARGE_SHAPES {
        add(format!("train/{name}"), &[BF16], Suits::Gpu, Work::Train(shape));
    }
    for (name, shape) in OTHER_SHAPES {
        add(format!("layer/{name}"), &[BF16], Suits::Gpu, Work::Layer(shape));
        add(format!("train/{name}"), &[BF16], Suits::Gpu, Work::Train(shape));
    }
    for (name, shape) in GROWING_SHAPES {
        add(format!("growth/{name}"), &[BF16], Suits::Neither, Work::Train(shape));
    }
    for (name, shape, suits, batches, packed_batch) in [
        ("granite", GRANITE, Suits::Cpu, &[1, 16][..], 1),
        ("qwen3-30b", QWEN3, Suits::Gpu, &[1, 16, 128], 16),
    ] {
        for tokens in (0..=9).map(|power| 1 << power) {
            for packing in [None].into_iter().chain(packings().map(Some)) {
                let suffix = packing.map(|packing| format!("/{packing}")).unwrap_or_default();
                let is_usual =
                    if packing.is_some() { tokens == packed_batch } else { batches.contains(&tokens) };
                add(
                    format!("decode/{name}-{tokens}{suffix}"),
                    &[BF16],
                    if is_usual { suits } else { Suits::Neither },
                    Work::Decode(LayerShape { tokens, ..shape }, packing),
                );
            }
        }
    }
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
        "attention/block-128".into(),
        &[BF16],
        Suits::Both,
        Work::Sparse(Sparsity::Blocks(128), sparse::Step::Attention),
    );
    all
}
