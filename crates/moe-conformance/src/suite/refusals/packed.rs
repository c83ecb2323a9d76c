//! Bad quantised weights, and bad additions to a layer.

use moe_core::DType::{BF16, F8E4M3, F16, F32, U8};
use moe_core::*;

use super::{expect_refusal, refuses};
use crate::suite::compare::expect;
use crate::suite::{Outcome, Scenario};

pub fn all<B: Backend>() -> Vec<Scenario<B>> {
    vec![("packed", bad_packed), ("composite", bad_composite), ("layer_additions", bad_additions)]
}

fn bad_packed<B: Backend>(device: &B) -> Outcome {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape);
    let (codes, scales, fp8) =
        (zeros(U8, &[2, 64, 64])?, zeros(F16, &[2, 64, 2])?, zeros(F8E4M3, &[2, 200, 130])?);
    expect_refusal(Packed::new(Packing::Q4K, &codes, &scales), "`codes` has rows of 64 bytes")?;
    expect_refusal(Packed::new(Packing::Fp8, &codes, &scales), "`codes` is u8")?;
    expect_refusal(Packed::new(Packing::Mxfp4, &codes, &scales), "`scales` is f16")?;
    expect_refusal(
        Packed::new(Packing::Q8_0, &codes, &zeros(F16, &[2, 1, 2])?),
        "`scales` has shape [2, 1, 2]",
    )?;
    for shape in [[2, 1, 2], [2, 2, 1], [1, 2, 2]] {
        expect_refusal(Packed::new(Packing::Fp8, &fp8, &zeros(F32, &shape)?), "`scales` has shape")?;
    }
    expect_refusal(Packed::new(Packing::Q8_0, codes.view().transpose(1, 2)?, &scales), "not contiguous")?;
    let shifted = View::<B>::new(codes.view().memory(), Layout::strided(U8, &[1, 64, 64], &[0, 64, 1], 8)?)?;
    expect_refusal(
        Packed::new(Packing::Q8_0, shifted, scales.view().narrow(0, 0, 1)?),
        "`codes` starts at byte 8",
    )?;

    let (packed, groups) =
        (Packed::new(Packing::Q8_0, &codes, &scales)?, Groups::from_sizes(device, &[1, 2], 3)?);
    let x = zeros(F32, &[3, 32])?;
    refuses(device, &[3, 64], "`weights` has shape [2, 64, 64]", |out| {
        grouped_matmul_into(device, out, &x, packed, &groups, MatmulOptions::new())
    })?;
    expect_refusal(
        Experts::new(packed, packed.transpose(), Activation::Relu),
        "`down` is packed and transposed",
    )?;

    let owned =
        || OwnedWeights::packed(Packing::Q8_0, zeros(U8, codes.shape())?, zeros(F16, scales.shape())?);
    let layer = Layer::new(zeros(F32, &[2, 64])?, Gate::softmax(1), owned()?, owned()?, Activation::Relu)?;
    let x = zeros(F32, &[3, 64])?;
    let ((_, tape), mut scratch) = (layer.forward_taped(&x)?, layer.training_scratch(3, F32)?);
    refuses(device, &[2, 64, 64], "`gradients.down` is set", |out| {
        layer.backward_into(
            Gradients::new().parameter(Parameter::Down, out),
            &x,
            None,
            &x,
            &tape,
            &mut scratch,
        )
    })
}

fn bad_composite<B: Backend>(device: &B) -> Outcome {
    let zeros = |shape: &[usize]| Tensor::zeros(device, F32, shape);
    expect_refusal(
        OwnedWeights::gate_and_up(zeros(&[2, 3, 4])?, zeros(&[2, 5, 4])?),
        "`up` has shape [2, 5, 4]",
    )?;
    expect_refusal(OwnedWeights::gate_and_up(zeros(&[2, 3])?, zeros(&[2, 3])?), "`gate` has shape [2, 3]")?;
    let ordered = |order: &[usize]| OwnedWeights::from(zeros(&[2, 2, 2])?).with_column_order(order);
    expect_refusal(ordered(&[0, 1]), "`order` has 2 entries")?;
    expect_refusal(ordered(&[0, 1, 2, 0]), "`order` has 2 at column 0 of matrix 1")?;
    expect_refusal(ordered(&[1, 1, 0, 1]), "`order` has 1 at column 1 of matrix 0")?;

    let (weights, groups) = (ordered(&[1, 0, 0, 1])?, Groups::from_sizes(device, &[1, 2], 3)?);
    expect_refusal(
        Experts::new(&weights, &weights, Activation::Relu),
        "`down` has two halves or a column order",
    )?;
    let x = zeros(&[3, 2])?;
    refuses(device, &[3, 2], "`weights` have a column order", |out| {
        grouped_matmul_into(device, out, &x, &weights, &groups, MatmulOptions::new())
    })?;

    let bytes = Tensor::zeros(device, U8, &[2, 2, 34])?;
    expect_refusal(Blocks::new(Packing::Q4_0, &bytes), "`bytes` has rows of 34 bytes")?;
    expect_refusal(Blocks::new(Packing::Nvfp4, &bytes), "`packing` is nvfp4")?;
    let product = grouped_matmul(device, &zeros(&[3, 32])?, Blocks::new(Packing::Q8_0, &bytes)?, &groups);
    let refusal = product.err().map(|error| error.kind());
    expect(
        refusal == (!device.reads_blocks()).then_some(ErrorKind::Unsupported),
        "blocks are read or refused",
    )
}

fn bad_additions<B: Backend>(device: &B) -> Outcome {
    let zeros = |shape: &[usize]| Tensor::zeros(device, F32, shape);
    let layer = || {
        Layer::new(
            zeros(&[4, 8])?,
            Gate::softmax(2),
            zeros(&[4, 6, 8])?,
            zeros(&[4, 8, 6])?,
            Activation::Relu,
        )
    };
    expect_refusal(layer()?.with_selection_bias(zeros(&[3])?), "`bias` has shape [3]")?;
    expect_refusal(layer()?.with_selection_bias(Tensor::zeros(device, BF16, &[4])?), "`bias` is bf16")?;
    let shared = |gate_up: &[usize], down: &[usize], gate| {
        layer()?.with_shared_expert(zeros(gate_up)?, zeros(down)?, gate)
    };
    expect_refusal(shared(&[2, 99, 8], &[2, 8, 99], None), "`down` has shape [2, 8, 99]")?;
    expect_refusal(shared(&[1, 99, 9], &[1, 8, 99], None), "`gate_up` has shape [1, 99, 9]")?;
    expect_refusal(shared(&[1, 99, 8], &[1, 8, 99], Some(zeros(&[8])?)), "`gate` has shape [8]")?;

    // What is made for the plain layer lacks the shared expert's part.
    let (plain, layer, x) = (layer()?, shared(&[1, 99, 8], &[1, 8, 99], None)?, zeros(&[5, 8])?);
    let (mut workspace, mut scratch) = (plain.workspace(5, F32)?, plain.training_scratch(5, F32)?);
    refuses(device, &[5, 8], "`workspace` is for", |out| layer.forward_into(out, &x, &mut workspace))?;
    let (_, mut tape) = layer.forward_taped(&x)?;
    refuses(device, &[5, 8], "`scratch` has buffers", |out| {
        layer.forward_taped_into(out, &x, &mut tape, &mut scratch)
    })?;
    refuses(device, &[5, 8], "`scratch` has buffers", |out| {
        layer.backward_into(Gradients::new().input(out), &x, None, &x, &tape, &mut scratch)
    })
}
