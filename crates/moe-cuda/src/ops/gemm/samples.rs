//! The GEMM kernels that the tests compile. Most settings take turns, since all their combinations would take an hour.

use moe_core::DType;
use moe_core::internal::Format;

use super::bias_gradient::BiasGradient;
use super::gemv::Gemv;
use super::sm90::{Epilogue, EpilogueKind, Sm90Gemm, Tiling};
use super::tiled::TiledGemm;
use super::{Form, Variant, ZeroGaps};
use crate::jit::Program;
use crate::jit::nvrtc::Target;
use crate::ops::activation::ActivationKind;
use crate::ops::permute::Packets;

pub(in crate::ops) fn programs(target: Target) -> Vec<Program> {
    let bias_gradients = Packets::all_alike().map(BiasGradient).map(Program::of).collect();
    [vec![Program::of(ZeroGaps)], bias_gradients, dense(target), formats(target)].concat()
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
        let variant = Variant { form, gathered, extras: turn % 3 == 1, format: None, activation };
        let element = [DType::BF16, DType::F16][turn / 2 % 2];
        programs.push(Program::of(TiledGemm::Simt(variant)));
        programs.extend((target.features >= 80).then(|| Program::of(TiledGemm::Sm80(variant, element))));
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
            }));
        }
        if activation != identity {
            let variant = Variant { extras: false, activation: identity, ..variant };
            let (tiling, epilogue) =
                (Tiling::all(variant).cycle().nth(turn).unwrap(), Epilogue::back_through(activation));
            programs.push(Program::of(Sm90Gemm { variant, element, tiling, epilogue }));
        }
    }
    programs
}

/// The GEMV on each dtype and format, and the tiled kernels on each format.
fn formats(target: Target) -> Vec<Program> {
    let dense = [DType::F32, DType::F16, DType::BF16].map(|dtype| (dtype, None));
    let quantized = Format::ALL.iter().map(|&format| (DType::BF16, Some(format)));
    let mut programs = Vec::new();
    for (turn, (element, format)) in dense.into_iter().chain(quantized).enumerate() {
        let activation =
            [ActivationKind::split(moe_core::Activation::SwiGlu).0, ActivationKind::default()][turn % 2];
        let variant =
            Variant { form: Form::Plain, gathered: turn % 2 == 0, extras: turn % 3 == 0, format, activation };
        let gemv = |on_tensor_cores| {
            let warps = (1 + usize::from(on_tensor_cores)) << (turn % 4);
            Program::of(Gemv { variant, dtypes: [element; 2], on_tensor_cores, warps })
        };
        let has_tensor_cores = target.features >= 80 && element != DType::F32;
        programs.push(gemv(false));
        programs.extend(has_tensor_cores.then(|| gemv(true)));
        if format.is_some() {
            let variant = Variant { form: [Form::Plain, Form::TransposedWeights][turn % 2], ..variant };
            programs.push(Program::of(TiledGemm::Simt(variant)));
            programs.extend(has_tensor_cores.then(|| Program::of(TiledGemm::Sm80(variant, element))));
        }
    }
    programs
}
