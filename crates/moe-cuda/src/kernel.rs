//! The list of kernels: for each, its source file, entry point and compile-time settings.

use std::ffi::CStr;

use moe_core::{DType, Result};

use crate::arguments::dtype_code;
use crate::cache;
use crate::hopper::Tiling;
use crate::matmul::Form;
use crate::nvrtc::{Nvrtc, Target};
use crate::permute::Packets;
use crate::routing::ChoiceKind;

macro_rules! file {
    ($name:literal) => {
        ($name, include_str!(concat!("../kernels/", $name)))
    };
}

const HEADERS: &[(&str, &str)] = &[
    file!("prelude.cuh"),
    file!("rows.cuh"),
    file!("groups.cuh"),
    file!("pair_lists.cuh"),
    file!("counting_sort.cuh"),
    file!("matmul.cuh"),
    file!("ampere.cuh"),
    file!("hopper.cuh"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kernel {
    TopK { logits: DType, grouped: bool },
    CountPairs(ChoiceKind),
    PlacePairs(ChoiceKind),
    FindFirstPositions,
    ListPairs,
    CountDigits,
    PlaceKeys,
    Index(IndexKernel),
    Gather(Packets),
    Combine(Packets),
    PairDot(Packets),
    Scales(Packets),
    Activate,
    ZeroGaps,
    MatmulFma { form: Form, extras: bool },
    MatmulMma { form: Form, extras: bool, element: DType },
    MatmulHopper { form: Form, extras: bool, element: DType, tiling: Tiling, staged: bool },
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
            Self::Replicate => c"replicate",
            Self::ReplicateBackward => c"replicate_backward",
        }
    }
}

impl Kernel {
    /// The file's name and text, and the entry point.
    fn source(&self) -> ((&'static str, &'static str), &'static CStr) {
        match self {
            Self::TopK { .. } => (file!("top_k.cu"), c"top_k"),
            Self::CountPairs(_) => (file!("plan.cu"), c"count_pairs"),
            Self::PlacePairs(_) => (file!("plan.cu"), c"place_pairs"),
            Self::FindFirstPositions => (file!("plan.cu"), c"find_first_positions"),
            Self::ListPairs => (file!("plan.cu"), c"list_pairs"),
            Self::CountDigits => (file!("sort.cu"), c"count_digits"),
            Self::PlaceKeys => (file!("sort.cu"), c"place_keys"),
            Self::Index(kernel) => (file!("index.cu"), kernel.entry()),
            Self::Gather(_) => (file!("gather.cu"), c"gather"),
            Self::Combine(_) => (file!("combine.cu"), c"combine"),
            Self::PairDot(_) => (file!("pair_dot.cu"), c"pair_dot"),
            Self::Scales(_) => (file!("scales.cu"), c"scales"),
            Self::Activate => (file!("activate.cu"), c"activate"),
            Self::ZeroGaps => (file!("zero_gaps.cu"), c"zero_gaps"),
            Self::MatmulFma { .. } => (file!("matmul_fma.cu"), c"matmul_fma"),
            Self::MatmulMma { .. } => (file!("matmul_mma.cu"), c"matmul_mma"),
            Self::MatmulHopper { .. } => (file!("matmul_hopper.cu"), c"matmul_hopper"),
            Self::Hold => (file!("measure.cu"), c"hold"),
            Self::PeakF32 => (file!("measure.cu"), c"peak_f32"),
            Self::Peak16Bit => (file!("measure.cu"), c"peak_16_bit"),
        }
    }

    pub fn entry(&self) -> &'static CStr {
        self.source().1
    }

    fn defines(&self) -> Vec<(&'static str, usize)> {
        let code = |dtype| dtype_code(Some(dtype)) as usize;
        match *self {
            Self::CountPairs(kind) | Self::PlacePairs(kind) => vec![("CHOICES", kind as usize)],
            Self::ListPairs => vec![("CHOICES", ChoiceKind::Mask as usize)],
            Self::FindFirstPositions => vec![("CHOICES", ChoiceKind::Sorted as usize)],
            Self::Gather(packets)
            | Self::Combine(packets)
            | Self::PairDot(packets)
            | Self::Scales(packets) => vec![
                ("IN", dtype_code(packets.dtypes.map(|[input, _]| input)) as usize),
                ("OUT", dtype_code(packets.dtypes.map(|[_, output]| output)) as usize),
                ("WIDTH", packets.width),
                ("DEPTH", self.packets_per_lane()),
                ("COPY", packets.copy.into()),
            ],
            Self::TopK { logits, grouped } => vec![("LOGITS", code(logits)), ("GROUPED", grouped.into())],
            Self::MatmulFma { form, extras } => vec![("FORM", form as usize), ("EXTRAS", extras.into())],
            Self::MatmulMma { form, extras, element } => {
                vec![("FORM", form as usize), ("EXTRAS", extras.into()), ("ELEMENT", code(element))]
            }
            Self::MatmulHopper { form, extras, element, tiling, staged } => vec![
                ("FORM", form as usize),
                ("EXTRAS", extras.into()),
                ("ELEMENT", code(element)),
                ("TILE_WEIGHTS", tiling.weights),
                ("CLUSTER", tiling.cluster),
                ("STAGES", tiling.stages()),
                ("STAGED", staged.into()),
            ],
            _ => Vec::new(),
        }
    }

    /// For the kernels of rows.cuh. Those that sum rows keep several in flight, so they take less of each.
    pub fn packets_per_lane(&self) -> usize {
        if let Self::Combine(_) = self { 2 } else { 4 }
    }

    /// Threads in a block, as the source expects.
    pub fn threads(&self) -> usize {
        match self {
            Self::CountPairs(_) | Self::PlacePairs(_) | Self::FindFirstPositions => 1024,
            Self::CountDigits | Self::PlaceKeys => 1024,
            Self::MatmulHopper { .. } => 384,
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
mod tests {
    use rayon::prelude::*;

    use super::*;

    /// A kernel for each file and setting that the back end can ask for on `target`.
    fn kernels(target: Target) -> Vec<Kernel> {
        use Kernel::*;
        let mut kernels = vec![PlaceKeys, Index(IndexKernel::Fill), Activate, ZeroGaps, PeakF32];
        kernels.extend([ChoiceKind::Ids, ChoiceKind::Mask, ChoiceKind::Sorted].map(PlacePairs));
        for grouped in [false, true] {
            kernels.extend([DType::F32, DType::F16, DType::BF16].map(|logits| TopK { logits, grouped }));
        }
        for packets in Packets::all() {
            kernels.push(Gather(packets));
            kernels.extend([Combine(packets), PairDot(packets)].into_iter().filter(|_| !packets.copy));
            let takes_scales =
                packets.dtypes.is_none_or(|[input, output]| input == output && input.size() > 1);
            kernels.extend((takes_scales && !packets.copy).then_some(Scales(packets)));
        }
        let forms = [Form::Plain, Form::GatheredSwiGlu, Form::TransposedWeights, Form::WeightGradient];
        for (form, extras) in
            forms.into_iter().flat_map(|form| [(form, false), (form, form != Form::GatheredSwiGlu)])
        {
            kernels.push(MatmulFma { form, extras });
            for element in [DType::F16, DType::BF16] {
                kernels.extend((target.features >= 80).then_some(MatmulMma { form, extras, element }));
                for tiling in Tiling::all(form).filter(|_| target.has_wgmma()) {
                    kernels.extend([false, !extras].map(|staged| MatmulHopper {
                        form,
                        extras,
                        element,
                        tiling,
                        staged,
                    }));
                }
            }
        }
        kernels.dedup();
        kernels
    }

    #[test]
    #[ignore = "needs NVRTC 12.8 or later"]
    fn every_kernel_compiles_for_every_card() {
        let nvrtc = Nvrtc::find(None).unwrap();
        for card in [90, 75, 80, 89, 100, 120] {
            let target = nvrtc.target(card, card).unwrap();
            assert!(target.machine_code, "NVRTC {} does not know sm_{card}", nvrtc.version());
            kernels(target).par_iter().for_each(|kernel| {
                let image = kernel.image(&nvrtc, target).unwrap_or_else(|error| panic!("{error}"));
                let entry = kernel.entry().to_bytes_with_nul();
                assert!(
                    image.windows(entry.len()).any(|bytes| bytes == entry),
                    "{kernel:?} lacks its entry point"
                );
            });
        }
    }
}
