//! Tensors whose leading axes cannot be merged into one, such as `x[:, 1:]`, give what their copies give.

use moe_core::{
    Activation, Backend, DType, Gate, Layer, Tensor, View, convert, exclusive_cumsum, histogram,
    inclusive_cumsum, round_up,
};
use ndarray::Array3;

use super::compare::expect_equal;
use super::placed::{download, upload};
use super::{Outcome, Scenario};
use crate::random::Random;

pub fn all<B: Backend>() -> Vec<Scenario<B>> {
    vec![("layer", layer), ("counting", counting)]
}

fn expect_same<B: Backend>(device: &B, name: &str, [result, expected]: [&Tensor<B>; 2]) -> Outcome {
    expect_equal(name, &download(device, result)?, &download(device, expected)?)
}

fn layer<B: Backend>(device: &B) -> Outcome {
    let mut random = Random::new(3);
    let mut tensor =
        |shape: &[usize]| upload(device, DType::F32, &random.array(DType::F32, shape, 1.0), shape);
    let (router, gate_up, down) = (tensor(&[4, 8])?, tensor(&[4, 12, 8])?, tensor(&[4, 8, 6])?);
    let layer =
        Layer::new(router, Gate::softmax(2), gate_up, down, Activation::SwiGlu)?.with_sequence_capacity(2);
    let (x, gradient) = (tensor(&[3, 5, 8])?, tensor(&[4, 3, 8])?);
    let (x, gradient) = (x.view().narrow(1, 1, 4)?, gradient.view().transpose(0, 1)?);
    let (x_copy, gradient_copy) = (convert(device, x, DType::F32)?, convert(device, gradient, DType::F32)?);

    expect_same(device, "y", [&layer.forward(x)?, &layer.forward(&x_copy)?])?;
    let ((y, tape), (expected_y, expected_tape)) = (layer.forward_taped(x)?, layer.forward_taped(&x_copy)?);
    expect_same(device, "y with a tape", [&y, &expected_y])?;
    let all = layer.backward(gradient, x, &tape)?;
    let expected = layer.backward(&gradient_copy, &x_copy, &expected_tape)?;
    expect_same(device, "gradient Input", [&all.input, &expected.input])?;
    all.parameters.iter().zip(&expected.parameters).try_for_each(|((parameter, result), (_, expected))| {
        expect_same(device, &format!("gradient {parameter:?}"), [result, expected])
    })
}

fn counting<B: Backend>(device: &B) -> Outcome {
    type Op<B> = fn(&B, View<'_, B>) -> moe_core::Result<Tensor<B>>;
    let ops: [(&str, Op<B>); 4] = [
        ("histogram", |device, x| histogram(device, x, 9)),
        ("inclusive_cumsum", |device, x| inclusive_cumsum(device, x)),
        ("exclusive_cumsum", |device, x| exclusive_cumsum(device, x)),
        ("round_up", |device, x| round_up(device, x, 4)),
    ];
    let mut random = Random::new(3);
    let values = Array3::from_shape_simple_fn((3, 5, 7), || random.below(9) as f64);
    let whole = upload(device, DType::I32, &values, values.shape())?;
    let x = whole.view().narrow(1, 1, 4)?;
    let copy = convert(device, x, DType::I32)?;
    ops.into_iter()
        .try_for_each(|(name, op)| expect_same(device, name, [&op(device, x)?, &op(device, copy.view())?]))
}
