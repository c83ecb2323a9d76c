//! Weights and arguments that FP8 activations refuse.

use moe_core::ActivationFormat::Fp8;
use moe_core::DType::{BF16, F8E4M3, F8E5M2, F16, F32, I32, U8};
use moe_core::*;

use crate::suite::compare::expect;
use crate::suite::placed::{Placed, Placement};
use crate::suite::refusals::{expect_refusal, refuses};
use crate::suite::{Outcome, Scenario};

pub fn all<B: Backend>() -> Vec<Scenario<B>> {
    vec![
        ("experts", bad_experts),
        ("scaled_matmul", bad_scaled_matmul),
        ("quantize_weights", bad_quantize_weights),
    ]
}

/// Zeros, with a scale for each row.
fn fp8<B: Backend>(device: &B, shape @ [experts, outputs, _]: [usize; 3]) -> Result<OwnedWeights<B>> {
    let (codes, scales) =
        (Tensor::zeros(device, F8E4M3, &shape)?, Tensor::zeros(device, F32, &[experts, outputs, 1])?);
    OwnedWeights::packed(Packing::Fp8, codes, scales)
}

fn q8_0<B: Backend>(device: &B) -> Result<OwnedWeights<B>> {
    OwnedWeights::packed(
        Packing::Q8_0,
        Tensor::zeros(device, U8, &[2, 32, 32])?,
        Tensor::zeros(device, F16, &[2, 32, 1])?,
    )
}

fn packed<B: Backend>(weights: &OwnedWeights<B>) -> Packed<'_, B> {
    let Weights::Packed(packed) = weights.into() else { unreachable!("these were made packed") };
    packed
}

/// A device without FP8 must say so before it writes anything.
pub fn unsupported<B: Backend>(device: &B) -> Outcome {
    let (weights, zeros) =
        (|| fp8(device, [2, 32, 32]), |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape));
    let (square, x, mut out) =
        (weights()?, zeros(F32, &[3, 32])?, Placed::output(device, F32, &[3, 32], Placement::Packed)?);
    let experts = Experts::new(&square, &square, Activation::Relu)?.with_activation_format(Fp8)?;
    let routing = Routing::new(device, &zeros(I32, &[3, 1])?, RoutingSpec::new(2))?;
    let (mut scratch, rows) = (
        Scratch::for_experts(device, &experts, 3, F32)?,
        quantize(device, &x, F8E4M3, Granularity::RowBlocks)?,
    );
    let layer =
        Layer::new(zeros(F32, &[2, 32])?, Gate::softmax(1), weights()?, weights()?, Activation::Relu)?;
    let outcomes = [
        experts_into(device, out.view_mut(), &x, &experts, &zeros(F32, &[3, 1])?, &routing, &mut scratch),
        scaled_matmul_into(device, out.view_mut(), &rows, &square, routing.groups(), MatmulOptions::new()),
        layer.with_activation_format(Fp8).map(drop),
    ];
    let is_unsupported =
        |outcome: &Result<()>| outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported);
    expect(
        outcomes.iter().all(is_unsupported) && out.is_untouched()?,
        "FP8 activations are unsupported, and write nothing",
    )
}

fn bad_experts<B: Backend>(device: &B) -> Outcome {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape);
    let (square, other, dense) =
        (fp8(device, [2, 32, 32])?, q8_0(device)?, OwnedWeights::from(zeros(BF16, &[2, 32, 32])?));
    let ordered =
        fp8(device, [2, 32, 32])?.with_column_order(&Vec::from_iter((0..64).map(|index| index % 32)))?;
    let of = |gate_up, down| Experts::new(gate_up, down, Activation::Relu);
    for (gate_up, down, words) in [
        (&square, &other, "`down` is q8_0, but FP8 activations need weights in fp8 or mxfp4"),
        (&dense, &square, "`gate_up` is bf16, so FP8 activations need a copy of it"),
        (&ordered, &square, "`gate_up` has a column order"),
    ] {
        expect_refusal(of(gate_up, down)?.with_activation_format(Fp8), words)?;
    }
    let layer = Layer::new(
        zeros(F32, &[2, 32])?,
        Gate::softmax(1),
        q8_0(device)?,
        fp8(device, [2, 32, 32])?,
        Activation::Relu,
    )?;
    expect_refusal(layer.repacked()?.with_activation_format(Fp8), "`gate_up` is q8_0")?;

    let (short, good) = (fp8(device, [2, 32, 16])?, packed(&square));
    for (projection, copy, transposed, words) in [
        (Parameter::Router, good, good, "`projection` is Router"),
        (Parameter::Down, good, good, "`down` is fp8, but only dense weights"),
        (Parameter::GateUp, packed(&other), good, "`copy` is q8_0"),
        (Parameter::GateUp, good, good.transpose(), "`transposed` is transposed"),
        (Parameter::GateUp, good, packed(&short), "`transposed` has shape [2, 32, 16]"),
    ] {
        expect_refusal(of(&dense, &square)?.with_fp8_copy(projection, copy, transposed), words)?;
    }

    // There are more tokens than rows, so scratch for the rows is too small.
    let (experts, x) = (of(&square, &square)?.with_activation_format(Fp8)?, zeros(F32, &[300, 32])?);
    let routing = Routing::new(device, &zeros(I32, &[300, 1])?, RoutingSpec::new(2).capacity(1))?;
    let mut scratch = Scratch::for_experts(device, &experts, routing.rows(), F32)?;
    refuses(device, x.shape(), "`scratch`", |out| {
        experts_into(device, out, &x, &experts, &zeros(F32, &[300, 1])?, &routing, &mut scratch)
    })
}

fn bad_scaled_matmul<B: Backend>(device: &B) -> Outcome {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape);
    let (codes, scales, groups) =
        (zeros(F8E4M3, &[3, 32])?, zeros(F32, &[3, 1])?, Groups::from_sizes(device, &[1, 2], 3)?);
    let (square, other, dense) = (fp8(device, [2, 32, 32])?, q8_0(device)?, zeros(BF16, &[2, 32, 32])?);
    let (e5m2, short, wide) =
        (zeros(F8E5M2, &[3, 32])?, fp8(device, [2, 32, 16])?, fp8(device, [2, 33, 32])?);
    let (x, good, plain) = (codes.view().scaled_by(&scales), Weights::from(&square), MatmulOptions::new());
    for (x, weights, options, words) in [
        (codes.view().into(), good, plain, "`x` has no scales"),
        (e5m2.view().scaled_by(&scales), good, plain, "`x` is f8e5m2"),
        (codes.view().scaled_by(scales.view().narrow(0, 0, 2)?), good, plain, "`x.scales` has shape [2, 1]"),
        (x, (&dense).into(), plain, "`weights` is bf16"),
        (x, (&other).into(), plain, "`weights` is q8_0"),
        (x, good.transpose()?, plain, "`weights` is transposed"),
        (x, (&short).into(), plain, "`weights` has shape [2, 32, 16]"),
        (x, (&wide).into(), plain, "`out` has shape [3, 32]"),
        (x, good, plain.group_offset(1), "from `group_offset` 1"),
        (x, good, plain.bias(&scales), "`bias` has shape [3, 1]"),
    ] {
        refuses(device, &[3, 32], words, |out| {
            scaled_matmul_into(device, out, x, weights, &groups, options)
        })?;
    }
    expect_refusal(scaled_matmul(device, x, good, &groups, F8E4M3), "`dtype` is f8e4m3")
}

fn bad_quantize_weights<B: Backend>(device: &B) -> Outcome {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape);
    expect_refusal(quantize_weights(device, &zeros(F32, &[4, 130])?), "`weights` has shape [4, 130]")?;
    expect_refusal(quantize_weights(device, &zeros(I32, &[1, 4, 130])?), "`weights` is i32")?;
    let weights = zeros(BF16, &[1, 4, 130])?;
    for (dtype, shape, is_turned, words) in [
        (F8E5M2, [1, 130, 4], false, "`transposed.codes` is f8e5m2"),
        (F8E4M3, [1, 4, 130], false, "`transposed.codes` has shape [1, 4, 130]"),
        (F8E4M3, [1, 4, 130], true, "which is not contiguous"),
    ] {
        refuses(device, &[1, 1, 2], words, |scales| {
            let (mut codes, mut bad, mut turned) =
                (zeros(F8E4M3, weights.shape())?, zeros(dtype, &shape)?, zeros(F32, &[1, 2, 1])?);
            let bad = if is_turned { bad.view_mut().transpose(1, 2)? } else { bad.view_mut() };
            quantize_weights_into(
                device,
                [codes.view_mut(), scales],
                Some([bad, turned.view_mut()]),
                &weights,
            )
        })?;
    }
    refuses(device, &[1, 4, 2], "`out.scales` has shape [1, 4, 2]", |scales| {
        quantize_weights_into(device, [zeros(F8E4M3, weights.shape())?.view_mut(), scales], None, &weights)
    })
}
