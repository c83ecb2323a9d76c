//! The list of kernels: for each, its source file, entry point and compile-time settings.

use std::ffi::CStr;

use moe_core::{DType, Result};

use crate::activation::Function;
use crate::arguments::{dtype_code, packing_code};
use crate::cache;
use crate::matmul::Variant;
use crate::matmul::hopper::{Exit, Tiling};
use crate::matmul::narrow::Narrow;
use crate::nvrtc::{Nvrtc, Target};
use crate::permute::Packets;
use crate::routing::ChoiceKind;
use crate::sparse::SparseKernel;

/// A file's name and text.
pub(crate) type Source = (&'static str, &'static str);

macro_rules! source {
    ($name:literal) => {
        source!("", $name)
    };
    ($folder:literal, $name:literal) => {
        ($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $folder, $name)))
    };
}
pub(crate) use source;

const HEADERS: &[Source] = &[
    source!("prelude.cuh"),
    source!("rows.cuh"),
    source!("groups.cuh"),
    source!("pair_lists.cuh"),
    source!("counting_sort.cuh"),
    source!("scores.cuh"),
    source!("activation.cuh"),
    source!("runs.cuh"),
    source!("matmul.cuh"),
    source!("epilogue.cuh"),
    source!("ampere.cuh"),
    source!("hopper.cuh"),
    source!("hopper_gather.cuh"),
    source!("hopper_strips.cuh"),
    source!("hopper_tiles.cuh"),
    source!("hopper_outbox.cuh"),
    source!("hopper_backward.cuh"),
    source!("sparse/", "sparse.cuh"),
    source!("sparse/", "teams.cuh"),
    source!("sparse/", "tile_product.cuh"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kernel {
    TopK { logits: DType, grouped: bool, team: usize },
    Route { grouped: bool },
    TopKBackward { team: usize },
    SumLossParts,
    FinishLosses,
    LossesBackward,
    CountPairs(ChoiceKind),
    PlacePairs(ChoiceKind),
    FindFirstPositions,
    ListPairs,
    CountDigits,
    PlaceKeys,
    Index(IndexKernel),
    Gather(Packets),
    Combine { packets: Packets, add: bool },
    PairDot(Packets),
    PairSums,
    Scales(Packets),
    Activate(Packets, Function),
    ActivateBackward(Packets, Function),
    BiasGradient(Packets),
    ZeroGaps,
    MatmulFma(Variant),
    MatmulNarrow(Narrow),
    MatmulMma { variant: Variant, element: DType },
    MatmulHopper { variant: Variant, element: DType, tiling: Tiling, exit: Exit },
    Sparse(SparseKernel),
    Hold,
    PeakF32,
    Peak16Bit,
}

/// The entry points of index.cu.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum IndexKernel {
    Fill,
    Histogram,
    Cumsum,
    RoundUp,
    Take,
    MakeGroups,
    LimitSequences,
    Replicate,
    ReplicateBackward,
}

impl IndexKernel {
    fn entry(self) -> &'static CStr {
        match self {
            Self::Fill => c"fill",
            Self::Histogram => c"histogram",
            Self::Cumsum => c"cumsum",
            Self::RoundUp => c"round_up",
            Self::Take => c"take",
            Self::MakeGroups => c"make_groups",
            Self::LimitSequences => c"limit_sequences",
            Self::Replicate => c"replicate",
            Self::ReplicateBackward => c"replicate_backward",
        }
    }
}

impl Kernel {
    /// The file, and the entry point.
    fn source(&self) -> (Source, &'static CStr) {
        match self {
            Self::TopK { .. } => (source!("top_k.cu"), c"top_k"),
            Self::Route { .. } => (source!("top_k.cu"), c"route"),
            Self::TopKBackward { .. } => (source!("top_k_backward.cu"), c"top_k_backward"),
            Self::SumLossParts => (source!("losses.cu"), c"sum_loss_parts"),
            Self::FinishLosses => (source!("losses.cu"), c"finish_losses"),
            Self::LossesBackward => (source!("losses.cu"), c"losses_backward"),
            Self::CountPairs(_) => (source!("plan.cu"), c"count_pairs"),
            Self::PlacePairs(_) => (source!("plan.cu"), c"place_pairs"),
            Self::FindFirstPositions => (source!("plan.cu"), c"find_first_positions"),
            Self::ListPairs => (source!("plan.cu"), c"list_pairs"),
            Self::CountDigits => (source!("sort.cu"), c"count_digits"),
            Self::PlaceKeys => (source!("sort.cu"), c"place_keys"),
            Self::Index(kernel) => (source!("index.cu"), kernel.entry()),
            Self::Gather(_) => (source!("gather.cu"), c"gather"),
            Self::Combine { .. } => (source!("combine.cu"), c"combine"),
            Self::PairDot(_) => (source!("pair_dot.cu"), c"pair_dot"),
            Self::PairSums => (source!("pair_sums.cu"), c"pair_sums"),
            Self::Scales(_) => (source!("scales.cu"), c"scales"),
            Self::Activate(..) => (source!("activate.cu"), c"activate"),
            Self::ActivateBackward(..) => (source!("activate.cu"), c"activate_backward"),
            Self::BiasGradient(_) => (source!("bias_gradient.cu"), c"bias_gradient"),
            Self::ZeroGaps => (source!("zero_gaps.cu"), c"zero_gaps"),
            Self::MatmulFma(_) => (source!("matmul_fma.cu"), c"matmul_fma"),
            Self::MatmulNarrow(_) => (source!("matmul_narrow.cu"), c"matmul_narrow"),
            Self::MatmulMma { .. } => (source!("matmul_mma.cu"), c"matmul_mma"),
            Self::MatmulHopper { .. } => (source!("matmul_hopper.cu"), c"matmul_hopper"),
            Self::Sparse(kernel) => kernel.source(),
            Self::Hold => (source!("measure.cu"), c"hold"),
            Self::PeakF32 => (source!("measure.cu"), c"peak_f32"),
            Self::Peak16Bit => (source!("measure.cu"), c"peak_16_bit"),
        }
    }

    pub fn entry(&self) -> &'static CStr {
        self.source().1
    }

    fn defines(&self) -> Vec<(&'static str, usize)> {
        let code = |dtype| dtype_code(Some(dtype)) as usize;
        let of_packets = |packets: Packets| {
            vec![
                ("IN", dtype_code(packets.dtypes.map(|[input, _]| input)) as usize),
                ("OUT", dtype_code(packets.dtypes.map(|[_, output]| output)) as usize),
                ("WIDTH", packets.width),
                ("DEPTH", self.packets_per_lane()),
                ("COPY", packets.copy.into()),
            ]
        };
        let of_function =
            |function: Function| vec![("CURVE", function.curve as usize), ("GATED", function.gated.into())];
        let of_variant = |Variant { form, gathered, extras, packing, function }| {
            [
                vec![
                    ("FORM", form as usize),
                    ("GATHERED", gathered.into()),
                    ("EXTRAS", extras.into()),
                    ("PACKING", packing.and_then(packing_code).unwrap_or(0)),
                ],
                of_function(function),
            ]
            .concat()
        };
        match *self {
            Self::CountPairs(kind) | Self::PlacePairs(kind) => vec![("CHOICES", kind as usize)],
            Self::ListPairs => vec![("CHOICES", ChoiceKind::Mask as usize)],
            Self::FindFirstPositions => vec![("CHOICES", ChoiceKind::Sorted as usize)],
            Self::Gather(packets)
            | Self::PairDot(packets)
            | Self::Scales(packets)
            | Self::BiasGradient(packets) => of_packets(packets),
            Self::Combine { packets, add } => [of_packets(packets), vec![("ADD", add.into())]].concat(),
            Self::Activate(packets, function) | Self::ActivateBackward(packets, function) => {
                [of_packets(packets), of_function(function)].concat()
            }
            Self::TopK { logits, grouped, team } => {
                vec![("LOGITS", code(logits)), ("GROUPED", grouped.into()), ("TEAM", team)]
            }
            Self::TopKBackward { team } => vec![("TEAM", team)],
            Self::Route { grouped } => Self::TopK { logits: DType::F32, grouped, team: 32 }.defines(),
            Self::MatmulNarrow(Narrow { variant, dtypes: [x, weights], on_tensor_cores, warps }) => {
                let format = variant.packing.and_then(packing_code).unwrap_or(code(weights));
                let own = vec![
                    ("X_DTYPE", code(x)),
                    ("WEIGHTS_FORMAT", format),
                    ("ON_TENSOR_CORES", on_tensor_cores.into()),
                    ("WARPS", warps),
                ];
                [of_variant(variant), own].concat()
            }
            Self::MatmulFma(variant) => of_variant(variant),
            Self::MatmulMma { variant, element } => {
                [of_variant(variant), vec![("ELEMENT", code(element))]].concat()
            }
            Self::MatmulHopper { variant, element, tiling, exit } => {
                let (exit, back) = exit.code();
                let own = vec![
                    ("ELEMENT", code(element)),
                    ("TILE_WEIGHTS", tiling.weights),
                    ("CLUSTER", tiling.cluster),
                    ("STAGES", tiling.stages()),
                    ("EXIT", exit),
                    ("BACK_CURVE", back.curve as usize),
                    ("BACK_GATED", back.gated.into()),
                ];
                [of_variant(variant), own].concat()
            }
            Self::Sparse(kernel) => kernel.defines(),
            _ => Vec::new(),
        }
    }

    /// For the kernels of rows.cuh. Those that sum rows keep several in flight, so they take less of each.
    pub fn packets_per_lane(&self) -> usize {
        if let Self::Combine { .. } = self { 2 } else { 4 }
    }

    /// Threads in a block, as the source expects.
    pub fn threads(&self) -> usize {
        match self {
            Self::CountPairs(_) | Self::PlacePairs(_) | Self::FindFirstPositions => 1024,
            Self::CountDigits | Self::PlaceKeys => 1024,
            Self::Route { .. } => 512,
            Self::MatmulHopper { exit: Exit::ThroughActivation(_), .. } => 512,
            Self::MatmulHopper { .. } => 384,
            Self::MatmulNarrow(narrow) => 32 * narrow.warps,
            Self::Sparse(kernel) => kernel.threads(),
            Self::Hold => 1,
            _ => 256,
        }
    }

    /// Blocks in a cluster.
    pub fn cluster(&self) -> usize {
        if let Self::MatmulHopper { tiling, .. } = self { tiling.cluster } else { 1 }
    }

    pub fn dynamic_shared_bytes(&self) -> usize {
        match self {
            Self::MatmulMma { .. } => 96 << 10,
            Self::MatmulHopper { tiling, .. } => tiling.shared_bytes(),
            _ => 0,
        }
    }

    fn options(&self, target: Target) -> Vec<String> {
        let defines = self.defines().into_iter().map(|(name, value)| format!("-D{name}={value}"));
        target.options().into_iter().chain(defines).collect()
    }

    /// The code to load, from the disk cache if it is there.
    pub fn image(&self, nvrtc: &Nvrtc, target: Target) -> Result<Vec<u8>> {
        let (file, options, version) = (self.source().0, self.options(target), nvrtc.version());
        let texts = HEADERS.iter().chain([&file]).map(|(_, text)| *text);
        let inputs = texts.chain(options.iter().chain([&version]).map(String::as_str));
        cache::get_or_compile(cache::folder().as_deref(), inputs, || {
            nvrtc.compile(file, HEADERS, &options, target)
        })
    }
}

#[cfg(test)]
mod tests;
