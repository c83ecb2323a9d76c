//! Every kernel must compile for every card.

use rayon::prelude::*;

use super::*;
use crate::activation::Curve;
use crate::arguments::PACKINGS;
use crate::matmul::Form;

const OTHER_CARDS: [u32; 5] = [75, 80, 89, 100, 120];

/// Every activation.
const FUNCTIONS: [(Curve, bool); 8] = [
    (Curve::Silu, true),
    (Curve::ClampedSilu, true),
    (Curve::Gelu, true),
    (Curve::GeluTanh, true),
    (Curve::Gelu, false),
    (Curve::GeluTanh, false),
    (Curve::Relu, false),
    (Curve::ReluSquared, false),
];

/// Each form with and without the gather, and each activation. The other settings take turns, since all their
/// combinations would take an hour.
fn matmuls(target: Target) -> Vec<Kernel> {
    let forms = [Form::Plain, Form::TransposedWeights, Form::WeightGradient];
    let plain = forms
        .into_iter()
        .flat_map(|form| [false, true].map(|gathered| (form, gathered, Function::default())));
    let activated = FUNCTIONS
        .into_iter()
        .zip([0, 1, 0, 1, 1, 0, 0, 1])
        .map(|((curve, gated), form)| (forms[form], true, Function { curve, gated }));
    let mut kernels = Vec::new();
    for (turn, (form, gathered, function)) in plain.chain(activated).enumerate() {
        let (variant, element) = (
            Variant { form, gathered, extras: turn % 3 == 1, packing: None, function },
            [DType::BF16, DType::F16][turn / 2 % 2],
        );
        kernels.push(Kernel::MatmulFma(variant));
        kernels.extend((target.features >= 80).then_some(Kernel::MatmulMma { variant, element }));
        let exits = &[Exit::Strips, Exit::Direct, Exit::TransposedStrips]
            [..2 + usize::from(form == Form::WeightGradient)];
        for (tiling, &exit) in
            Tiling::all(variant).zip(exits.iter().cycle().skip(turn)).filter(|_| target.has_wgmma())
        {
            kernels.push(Kernel::MatmulHopper { variant, element, tiling, exit });
        }
        if function != Function::default() && target.has_wgmma() {
            let variant = Variant { extras: false, function: Function::default(), ..variant };
            let tiling = Tiling::all(variant).cycle().nth(turn).unwrap();
            kernels.push(Kernel::MatmulHopper {
                variant,
                element,
                tiling,
                exit: Exit::ThroughActivation(function),
            });
        }
    }
    kernels
}

/// The narrow kernel on each format, and the general ones on each packing.
fn decoders(target: Target) -> Vec<Kernel> {
    let formats = [DType::F32, DType::F16, DType::BF16].map(|dtype| (dtype, None));
    let formats = formats.into_iter().chain(PACKINGS.map(|packing| (DType::BF16, Some(packing))));
    let mut kernels = Vec::new();
    for (turn, (element, packing)) in formats.enumerate() {
        let function = [Function { curve: Curve::Silu, gated: true }, Function::default()][turn % 2];
        let variant =
            Variant { form: Form::Plain, gathered: turn % 2 == 0, extras: turn % 3 == 0, packing, function };
        let narrow = |on_tensor_cores| {
            Kernel::MatmulNarrow(Narrow {
                variant,
                dtypes: [element; 2],
                on_tensor_cores,
                warps: (1 + usize::from(on_tensor_cores)) << (turn % 4),
            })
        };
        let has_tensor_cores = target.features >= 80 && element != DType::F32;
        kernels.push(narrow(false));
        kernels.extend(has_tensor_cores.then(|| narrow(true)));
        if packing.is_some() {
            let variant = Variant { form: [Form::Plain, Form::TransposedWeights][turn % 2], ..variant };
            kernels.push(Kernel::MatmulFma(variant));
            kernels.extend(has_tensor_cores.then_some(Kernel::MatmulMma { variant, element }));
        }
    }
    kernels
}

/// A kernel for each file and setting that the back end can ask for on `target`.
fn kernels(target: Target) -> Vec<Kernel> {
    use Kernel::*;
    let mut kernels = vec![FinishLosses, PlaceKeys, Index(IndexKernel::Fill), ZeroGaps, PairSums, PeakF32];
    kernels.extend([ChoiceKind::Ids, ChoiceKind::Mask, ChoiceKind::Sorted].map(PlacePairs));
    for (logits, team) in [(DType::F32, 8), (DType::F16, 16), (DType::BF16, 32)] {
        kernels.extend([
            TopK { logits, grouped: false, team },
            TopK { logits, grouped: true, team: 32 },
            TopKBackward { team },
        ]);
    }
    for packets in Packets::all() {
        kernels.push(Gather(packets));
        kernels.extend(
            [Combine { packets, add: packets.width % 8 == 0 }, PairDot(packets)]
                .into_iter()
                .filter(|_| !packets.copy),
        );
        let is_alike = packets.dtypes.is_none_or(|[input, output]| input == output && input.size() > 1);
        if is_alike && !packets.copy {
            kernels.extend([Scales(packets), BiasGradient(packets)]);
            kernels.extend(FUNCTIONS.map(|(curve, gated)| Activate(packets, Function { curve, gated })));
        }
    }
    kernels.extend(matmuls(target));
    kernels.extend(decoders(target));
    kernels.extend(SparseKernel::all(target.features >= 80).into_iter().map(Sparse));
    kernels
}

#[test]
#[ignore = "needs NVRTC 12.9 or later"]
fn every_kernel_compiles() {
    // Errors in the source show without the optimiser's slow passes, in a third of the time.
    let quickly = ["--Ofast-compile=mid"];
    compile(&[90], 1, &quickly);
    // The other cards have no kernel that Hopper lacks, so a sample shows that NVRTC builds those for them.
    compile(&OTHER_CARDS, 7, &quickly);
}

#[test]
#[ignore = "needs NVRTC 12.8 or later, and minutes"]
fn every_kernel_optimises() {
    compile(&[90], 1, &[]);
    compile(&OTHER_CARDS, 1, &[]);
}

/// Every `step`-th kernel of these cards, with these `extra` options.
fn compile(cards: &[u32], step: usize, extra: &[&str]) {
    let nvrtc = Nvrtc::find(None).unwrap();
    for &card in cards {
        let target = nvrtc.target(card, card).unwrap();
        assert!(target.machine_code, "NVRTC {} does not know sm_{card}", nvrtc.version());
        kernels(target).par_iter().step_by(step).for_each(|kernel| {
            let mut options = kernel.options(target);
            options.extend(extra.iter().map(ToString::to_string));
            let image = nvrtc
                .compile(kernel.source().0, HEADERS, &options, target)
                .unwrap_or_else(|error| panic!("{error}"));
            let entry = kernel.entry().to_bytes_with_nul();
            assert!(
                image.windows(entry.len()).any(|bytes| bytes == entry),
                "{kernel:?} lacks its entry point"
            );
        });
    }
}
