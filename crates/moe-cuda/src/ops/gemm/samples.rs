//! The GEMM kernels that the tests compile. Most settings take turns, since all their combinations would take an hour.

use moe_core::DType;
use moe_core::internal::Format;

use super::bias_gradient::BiasGradient;
use super::dequantize::Dequantize;
use super::expand::{Expand, ExpandToFp8};
use super::few_tokens::FewTokens;
use super::formats::{DECODER_HEADER, with_format};
use super::fp8::{Fp8Variant, ManyTokens, SWAPPED_ROWS, ScalesBy, Sm89, Swapped};
use super::gemv::Gemv;
use super::gemv_combine::GemvCombine;
use super::quantized::{self, ClearCounters, QuantizedGemm};
use super::quantized_sm80::{RepackedGemm, TILINGS};
use super::reorder_columns::ReorderColumns;
use super::repack::{Recipe, Repack, can_decode};
use super::simt::SimtGemm;
use super::sm80::Sm80Gemm;
use super::sm90::{Epilogue, EpilogueKind, Sm90Gemm, Tiling};
use super::unpack::{self, Unpack};
use super::{Form, Variant, ZeroGaps};
use crate::jit::nvrtc::Target;
use crate::jit::{DTypeCode, Kernel, Program};
use crate::ops::activation::ActivationKind;
use crate::ops::fp8::Order;
use crate::ops::permute::Packets;

pub(in crate::ops) fn programs(target: Target) -> Vec<Program> {
    let bias_gradients = Packets::all_alike().map(BiasGradient).map(Program::of).collect();
    let dequantizers = [Format::Fp8, Format::Iq2S]
        .map(|format| Dequantize { format, is_repacked: false })
        .map(Program::of)
        .to_vec();
    let decoders = Format::ALL.iter().copied().map(Decoders).map(Program::of).collect();
    let fixed = vec![Program::of(ZeroGaps), Program::of(ReorderColumns)];
    [
        fixed,
        bias_gradients,
        dequantizers,
        decoders,
        dense(target),
        formats(target),
        hopper_formats(target),
        repacked_without_wgmma(target),
        fp8(target),
    ]
    .concat()
}

/// Uses all that a format's decoders must have, in far less time than the kernels that use them take to compile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Decoders(Format);

impl Kernel for Decoders {
    type Parameters = (u64, u64);

    fn program(self) -> Program {
        let text = r#"#include "settings.cuh"
            constexpr int THREADS = 256;
            template <int COUNT> float last_weights(const char* row) {
                WeightFormat::Decoder<COUNT> weights;
                weights.load(row, row, threadIdx.x * COUNT);
                return weights[COUNT - 1] + weights.template pair<F16>(COUNT / 2 - 1)
                    + weights.template pair<ARCH >= 800 ? BF16 : F16>(COUNT / 2 - 1);
            }
            extern "C" __global__ void decoders(float* out, const char* row) {
                *out = last_weights<4>(row) + last_weights<8>(row) + last_weights<16>(row)
                    + last_weights<WeightFormat::TWIN_DISTANCE ? 32 : 16>(row);
            }"#;
        with_format(Program::new(("decoders.cu", text), c"decoders").headers(&[DECODER_HEADER]), self.0)
    }
}

/// The GEMM on `mma.sync`, whose loads and tiles take turns.
fn sm80(variant: Variant, element: DType, turn: usize) -> Sm80Gemm {
    let (tile_weights, stages, has_whole_chunks) =
        [(256, 2, true), (128, 3, false), (128, 4, true)][turn % 3];
    Sm80Gemm { variant, element, tile_weights, stages, has_whole_chunks, stores_sectors: turn % 4 < 3 }
}

/// Each form with and without the gather, and each activation.
fn dense(target: Target) -> Vec<Program> {
    let (forms, identity) =
        ([Form::Plain, Form::TransposedWeights, Form::WeightGradient], ActivationKind::default());
    let plain = forms.into_iter().flat_map(|form| [false, true].map(|gathered| (form, gathered, identity)));
    let activated =
        ActivationKind::all().enumerate().map(|(turn, activation)| (forms[turn % 2], true, activation));
    let mut programs = Vec::new();
    for (turn, (form, gathered, activation)) in plain.chain(activated).enumerate() {
        let variant =
            Variant { form, gathered, extras: turn % 3 == 1, format: None, is_repacked: false, activation };
        let element = [DType::BF16, DType::F16][turn / 2 % 2];
        programs.push(Program::of(SimtGemm(variant)));
        programs.extend((target.features >= 80).then(|| Program::of(sm80(variant, element, turn))));
        if !target.has_wgmma() {
            continue;
        }
        let kinds = [EpilogueKind::Staged, EpilogueKind::Direct, EpilogueKind::StagedTransposed];
        let kinds = &kinds[..2 + usize::from(form == Form::WeightGradient)];
        for (tiling, &kind) in Tiling::all(variant).zip(kinds.iter().cycle().skip(turn)) {
            programs.push(Program::of(Sm90Gemm {
                variant,
                element,
                tiling,
                epilogue: Epilogue::storing(kind),
                rank_slices: if form != Form::WeightGradient && turn % 3 == 0 { 1 + turn % 4 } else { 0 },
            }));
        }
        if activation != identity {
            let variant = Variant { extras: false, activation: identity, ..variant };
            let (tiling, epilogue) =
                (Tiling::all(variant).cycle().nth(turn).unwrap(), Epilogue::back_through(activation));
            programs.push(Program::of(Sm90Gemm {
                variant,
                element,
                tiling,
                epilogue,
                rank_slices: usize::from(turn % 4 == 0),
            }));
        }
    }
    programs
}

/// The GEMV on each dtype. The formats take turns at the two GEMVs and the two tiled kernels.
fn formats(target: Target) -> Vec<Program> {
    let dense = [DType::F32, DType::F16, DType::BF16].map(|dtype| (dtype, None));
    let quantized = Format::ALL.iter().map(|&format| (DType::BF16, Some(format)));
    let mut programs = Vec::new();
    for (turn, (element, format)) in dense.into_iter().chain(quantized).enumerate() {
        let activation =
            [ActivationKind::split(moe_core::Activation::SwiGlu).0, ActivationKind::default()][turn / 4 % 2];
        let variant = Variant {
            form: Form::Plain,
            gathered: turn % 5 < 2,
            extras: turn % 3 == 0,
            format,
            is_repacked: false,
            activation,
        };
        let gemv = |on_tensor_cores| {
            let warps = (1 + usize::from(on_tensor_cores)) << (turn % 5 % 4);
            Program::of(Gemv { variant, dtypes: [element; 2], on_tensor_cores, warps })
        };
        let has_tensor_cores = target.features >= 80 && element != DType::F32;
        if has_tensor_cores && (format.is_none() || turn % 4 == 1) {
            let variant = Variant { gathered: false, activation: ActivationKind::default(), ..variant };
            programs.push(Program::of(GemvCombine {
                variant,
                dtype: element,
                resident_blocks: 1 + turn / 4 % 2,
            }));
        }
        if format.is_none() {
            programs.push(gemv(false));
            programs.extend(has_tensor_cores.then(|| gemv(true)));
            continue;
        }
        let tiled = Variant { form: [Form::TransposedWeights, Form::Plain][turn / 8 % 2], ..variant };
        programs.push(match turn % 4 {
            0 | 1 => gemv(has_tensor_cores && turn % 4 == 0),
            2 if has_tensor_cores => Program::of(sm80(tiled, element, turn / 4)),
            _ => Program::of(SimtGemm(tiled)),
        });
    }
    programs
}

/// Each format in the Hopper GEMM, repacked if it can be. Repacked ones take turns at the other kernels that read them.
fn hopper_formats(target: Target) -> Vec<Program> {
    if !target.has_wgmma() {
        return Vec::new();
    }
    let mut programs = vec![Program::of(ClearCounters)];
    let activations = Vec::from_iter(ActivationKind::all().chain([ActivationKind::default()]));
    for (turn, &format) in Format::ALL.iter().enumerate() {
        let (recipe, activation) = (Recipe::of(format), activations[turn % activations.len()]);
        let (element, is_repacked) = (if turn % 5 == 4 { DType::F16 } else { DType::BF16 }, recipe.is_some());
        let variant = Variant {
            form: Form::Plain,
            gathered: turn % 3 > 0,
            extras: false,
            format: Some(format),
            is_repacked,
            activation,
        };
        // The short tiles compile soonest, so they have most turns.
        let tilings = Vec::from_iter(quantized::Tiling::all(variant));
        let (_, tiling) = tilings.get(turn % 11).unwrap_or(&tilings[0]);
        let (fused, depth) = (is_repacked && turn % 2 == 1, tiling.depth(variant, [1 + turn % 3; 2]));
        let dtypes = [if turn % 4 == 2 { DType::F32 } else { element }, element];
        programs.push(Program::of(QuantizedGemm {
            variant,
            dtypes,
            tiling: *tiling,
            depth,
            saves: turn % 7 == 3,
            fused,
            has_low_rank: !fused && turn % 4 == 0,
        }));
        programs.extend((turn % 6 == 1).then(|| Program::of(decoding(variant, element, turn / 6))));
        if !is_repacked {
            programs.push(Program::of(Expand { variant, element }));
            continue;
        }
        let plain = Variant { activation: ActivationKind::default(), ..variant };
        programs.push(Program::of(Repack(format)));
        programs.push(match turn % 9 {
            0 => Program::of(sm80(Variant { form: Form::TransposedWeights, ..plain }, element, turn / 9)),
            1 => Program::of(Gemv { variant: plain, dtypes: [element; 2], on_tensor_cores: true, warps: 2 }),
            2 => Program::of(FewTokens { variant, element, combines: false, warps: 8 }),
            3 => Program::of(FewTokens { variant: plain, element, combines: true, warps: 24 }),
            _ => Program::of(Dequantize { format, is_repacked }),
        });
    }
    programs
}

/// Each format that the card repacks. The formats take turns at the tiles, and at the other kernels that read them.
fn repacked_without_wgmma(target: Target) -> Vec<Program> {
    let is_repacked = |&format: &Format| Recipe::of(format).is_some() && can_decode(target, format);
    let formats = Format::ALL.iter().copied().filter(is_repacked).filter(|_| !target.has_wgmma());
    let swiglu = ActivationKind::split(moe_core::Activation::SwiGlu).0;
    let mut programs = Vec::new();
    for (turn, format) in formats.enumerate() {
        let (element, gathered) = (if turn % 5 == 4 { DType::F16 } else { DType::BF16 }, turn % 3 > 0);
        let plain = Variant {
            form: Form::Plain,
            gathered,
            extras: false,
            format: Some(format),
            is_repacked: true,
            activation: <_>::default(),
        };
        let variant = if gathered { Variant { activation: swiglu, ..plain } } else { plain };
        let (tiling, saves) = (TILINGS[turn % TILINGS.len()].1, turn % 6 == 1);
        programs.push(Program::of(RepackedGemm {
            variant,
            dtypes: [element; 2],
            saves,
            has_low_rank: turn % 3 == 1,
            tiling,
            shared_bytes: 99 << 10,
        }));
        programs.extend(match turn % 6 {
            1 => Some(Program::of(FewTokens { variant, element, combines: false, warps: 8 })),
            4 => Some(Program::of(sm80(Variant { form: Form::TransposedWeights, ..plain }, element, 0))),
            _ => None,
        });
    }
    programs
}

/// The widest tile of the Hopper GEMM whose producer decodes: transposed on even turns, and then mostly with an adapter.
fn decoding(variant: Variant, element: DType, turn: usize) -> Sm90Gemm {
    let transposed = Variant { form: Form::TransposedWeights, activation: <_>::default(), ..variant };
    let variant = if turn.is_multiple_of(2) { transposed } else { variant };
    let (tiling, epilogue) = (Tiling::all(variant).last().unwrap(), Epilogue::storing(EpilogueKind::Staged));
    Sm90Gemm { variant, element, tiling, epilogue, rank_slices: (turn + 1) % 2 * (turn % 3) }
}

/// Each kernel for FP8 activations, as a first projection and as a plain product.
fn fp8(target: Target) -> Vec<Program> {
    let swiglu = ActivationKind::split(moe_core::Activation::SwiGlu).0;
    let activations =
        [swiglu, ActivationKind::default(), ActivationKind::split(moe_core::Activation::Gelu).0, swiglu];
    let mut programs = Vec::new();
    for (turn, (activation, (_, rows))) in activations.into_iter().zip(SWAPPED_ROWS).enumerate() {
        let variant = |format| Fp8Variant {
            variant: Variant {
                form: Form::Plain,
                gathered: turn != 1,
                extras: turn % 2 == 1,
                format: Some(format),
                is_repacked: false,
                activation,
            },
            saves: turn >= 2,
            orders: [if format == Format::Mxfp4 && turn == 3 { Order::Interleaved } else { Order::Plain }; 2],
        };
        let format = unpack::FORMATS[turn % 2];
        programs.extend((target.features >= 89 && turn < 2).then(|| Program::of(Sm89(variant(format)))));
        if target.has_wgmma() {
            let (element, scales_by, cluster) = (
                DTypeCode::of(DType::BF16),
                [ScalesBy::Block, ScalesBy::WholeRow, ScalesBy::StepOfRow][turn % 3],
                1 + turn % 2,
            );
            programs.push(Program::of(ManyTokens {
                variant: variant(Format::Fp8),
                element,
                scales_by,
                cluster,
            }));
            programs.push(Program::of(Swapped { variant: variant(format), rows }));
            programs.extend((turn < 2).then(|| Program::of(Unpack(format))));
            programs.extend((turn == 1).then(|| Program::of(ExpandToFp8(variant(format).variant))));
        }
    }
    programs
}

/// The Hopper GEMM at every format, tile and depth, since ptxas may run out of registers in any one of them.
pub(crate) fn quantized_tiles() -> Vec<Program> {
    let (mut kernels, mut decoders) = (Vec::new(), Vec::new());
    for &format in Format::ALL {
        let (recipe, activation) =
            (Recipe::of(format), ActivationKind::split(moe_core::Activation::SwiGlu).0);
        let is_repacked = recipe.is_some();
        let variant = Variant {
            form: Form::Plain,
            gathered: true,
            extras: false,
            format: Some(format),
            is_repacked,
            activation,
        };
        decoders.push(Program::of(decoding(variant, DType::BF16, 2)));
        let (_, tiling) = quantized::Tiling::all(variant).last().unwrap();
        let (dtypes, depth) = ([DType::BF16; 2], tiling.depth(variant, [4; 2]));
        kernels.push(QuantizedGemm {
            variant,
            dtypes,
            tiling,
            depth,
            saves: true,
            fused: false,
            has_low_rank: true,
        });
        for (_, tiling) in quantized::Tiling::all(variant) {
            // Rows of whole blocks of 256 never have an odd number of steps.
            for steps in [1, 2, 3].map(|blocks| blocks * format.block().div_ceil(64)) {
                let (dtypes, depth) = ([DType::BF16; 2], tiling.depth(variant, [steps; 2]));
                let kernel = QuantizedGemm {
                    variant,
                    dtypes,
                    tiling,
                    depth,
                    saves: false,
                    fused: is_repacked,
                    has_low_rank: false,
                };
                kernels.extend((!kernels.contains(&kernel)).then_some(kernel));
            }
        }
    }
    kernels.into_iter().map(Program::of).chain(decoders).collect()
}
