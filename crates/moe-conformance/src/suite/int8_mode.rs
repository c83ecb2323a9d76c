//! Int8 activations. The name of each of their tests contains `int8_mode`.

use std::ops::Range;

use moe_core::ActivationFormat::{Float, Int8};
use moe_core::DType::{BF16, F32};
use moe_core::{
    Activation, Backend, ErrorKind, Experts, Gate, Layer, OwnedWeights, Packing, RoutingSpec, Tensor,
};
use moe_cpu::reference;
use ndarray::{Array2, Array3, Axis};

use super::bounded::Bounded;
use super::compare::expect;
use super::fp8_mode::expect_relative_error;
use super::operands::Operands;
use super::placed::{download, upload};
use super::products::by_group;
use super::quantized::Quantization;
use super::refusals::expect_refusal;
use super::{Outcome, Scenario, Suite, Test, cases};
use crate::random::Random;

const HIDDEN: usize = 96;
const WIDTH: usize = 64;
/// What a weight may lose, relative to the largest of its row, if codes and offsets are multiplied apart.
const OFFSET_ERROR: f64 = 1.0 / (1 << 20) as f64;

pub fn add_all<B: Backend>(suite: &mut Suite, device: &B) {
    if let Err(lack) = device.check_int8() {
        suite.add(device, "int8_mode_layers", "unsupported", unsupported);
        let (name, ignored) = (format!("{}::int8_mode::device", suite.name), Some(lack.to_string()));
        return suite.tests.push(Test { name, ignored, run: Box::new(|_| Err(lack.into())) });
    }
    suite.add_case(device, cases::Int8Experts::check);
    let scenarios: Vec<Scenario<B>> = vec![
        ("weighted_inputs", weighted_inputs),
        ("shared_expert_follows_if_it_can", shared_expert_follows_if_it_can),
        ("nan_and_infinity_stay_in_their_token", nan_and_infinity_stay_in_their_token),
        ("unsuitable_weights_are_refused", unsuitable_weights_are_refused),
    ];
    suite.add_scenarios(device, "int8_mode_layers", scenarios);
}

/// The grouped matmul of `rows`, which stand for int8 codes and scales, with the values of quantised `weights`.
pub fn int8_products(rows: &Bounded, weights: &Array3<f64>, groups: &[Range<usize>]) -> Outcome<Bounded> {
    let largest = weights.fold_axis(Axis(2), 0.0, |largest: &f64, weight| largest.max(weight.abs()));
    let lost = Array3::from_elem(weights.dim(), OFFSET_ERROR) * largest.insert_axis(Axis(2));
    rows.times(&Bounded::within(weights.clone(), lost), rows.values.ncols(), |rows, weights| {
        by_group(rows, weights, groups)
    })
}

/// One expert in Q8_0, whose sigmoid router gives every token a weight of one half.
fn layer_of<B: Backend>(device: &B, tokens: usize) -> Outcome<(Layer<B>, Operands)> {
    let sizes = [tokens, HIDDEN, WIDTH, 1];
    let mut operands = Operands::draw(&mut Random::new(3), sizes, [F32; 2], Activation::SwiGlu, false);
    let [gate_up, down] = Quantization::plain(Packing::Q8_0).apply(device, &mut operands, 0)?;
    let router = Tensor::zeros(device, F32, &[1, HIDDEN])?;
    Ok((Layer::new(router, Gate::sigmoid(1), gate_up, down, Activation::SwiGlu)?, operands))
}

fn stack<B: Backend>(device: &B, packing: Packing, shape: [usize; 3]) -> Outcome<OwnedWeights<B>> {
    Ok(Quantization::plain(packing).draw(device, packing, shape, false, 0)?.0)
}

fn unsupported<B: Backend>(device: &B) -> Outcome {
    let refusal = layer_of(device, 0)?.0.with_activation_format(Int8).err();
    expect(
        refusal.is_some_and(|error| error.kind() == ErrorKind::Unsupported),
        "int8 activations are unsupported",
    )
}

fn weighted_inputs<B: Backend>(device: &B) -> Outcome {
    for tokens in [2, 40] {
        let (layer, operands) = layer_of(device, tokens)?;
        let layer = layer.weighing_inputs().with_activation_format(Int8)?;
        let y = download(device, &layer.forward(&upload(device, F32, &operands.x, operands.x.shape())?)?)?;
        let plan = reference::plan(Array2::zeros((tokens, 1)).view(), RoutingSpec::new(1))?;
        let (rows, ones) = (&operands.x * 0.5, Array2::ones((tokens, 1)));
        let expected = |format| {
            operands.reference().with_activation_format(format).forward(rows.view(), ones.view(), &plan)
        };
        expect_relative_error("y", &y, &expected(Int8)?, 0.0..1e-3)?;
        expect_relative_error("y beside float activations", &y, &expected(Float)?, 4e-3..2e-2)?;
    }
    Ok(())
}

fn shared_expert_follows_if_it_can<B: Backend>(device: &B) -> Outcome {
    let shapes = [[1, 2 * WIDTH, HIDDEN], [1, HIDDEN, WIDTH]];
    for (packing, expected) in [(Some(Packing::Mxfp4), Int8), (Some(Packing::Fp8), Float), (None, Float)] {
        let with_shared = |layer: Layer<B>| -> Outcome<Layer<B>> {
            let [gate_up, down] = shapes.map(|shape| match packing {
                Some(packing) => stack(device, packing, shape),
                None => Ok(Tensor::zeros(device, BF16, &shape)?.into()),
            });
            Ok(layer.with_shared_expert(gate_up?, down?, None)?)
        };
        let before = with_shared(layer_of(device, 0)?.0)?.with_activation_format(Int8)?;
        let after = with_shared(layer_of(device, 0)?.0.with_activation_format(Int8)?)?;
        for layer in [before, after] {
            let format = layer.shared_expert().map(|shared| shared.activation_format());
            expect(format == Some(expected), "a shared expert follows only if its weights suit int8")?;
        }
    }
    Ok(())
}

fn nan_and_infinity_stay_in_their_token<B: Backend>(device: &B) -> Outcome {
    for tokens in [4, 20] {
        let (layer, Operands { mut x, .. }) = layer_of(device, tokens)?;
        let layer = layer.with_activation_format(Int8)?;
        let ids = Tensor::zeros(device, moe_core::DType::I32, &[tokens, 1])?;
        let routing = moe_core::Routing::new(device, &ids, RoutingSpec::new(1))?;
        let weights = upload(device, F32, &Array2::ones((tokens, 1)), &[tokens, 1])?;
        let run = |x: &Array2<f64>| {
            let x = upload(device, F32, x, x.shape())?;
            download(device, &moe_core::experts(device, &x, &layer.experts(), &weights, &routing)?)
        };
        let clean = run(&x)?;
        (x[[1, 40]], x[[2, 95]]) = (f64::NAN, f64::NEG_INFINITY);
        for (token, (row, clean)) in run(&x)?.outer_iter().zip(clean.outer_iter()).enumerate() {
            match token {
                1 | 2 => {
                    expect(row.iter().all(|value| value.is_nan()), "each output of such a token is NaN")?
                }
                _ => expect(row == clean, "the other tokens keep their results")?,
            }
        }
    }
    Ok(())
}

fn unsuitable_weights_are_refused<B: Backend>(device: &B) -> Outcome {
    let square = |packing| stack(device, packing, [1, 32, 32]);
    let (good, fp8, dense) =
        (square(Packing::Q8_0)?, square(Packing::Fp8)?, Tensor::zeros(device, BF16, &[1, 32, 32])?.into());
    let ordered = square(Packing::Q8_0)?.with_column_order(&Vec::from_iter(0..32))?;
    for (gate_up, down, words) in [
        (&good, &fp8, "`down` is fp8, but int8 activations need weights in an integer or 4-bit format"),
        (&dense, &good, "`gate_up` is bf16, but int8"),
        (&ordered, &good, "`gate_up` has a column order"),
    ] {
        expect_refusal(Experts::new(gate_up, down, Activation::Relu)?.with_activation_format(Int8), words)?;
    }
    let layer =
        Layer::new(Tensor::zeros(device, F32, &[1, 32])?, Gate::softmax(1), good, dense, Activation::Relu)?;
    expect_refusal(layer.with_activation_format(Int8), "`down` is bf16, but int8")
}
