//! Gradients and losses.

use moe_core::DType::{F32, I32, U8};
use moe_core::{
    Activation, Backend, Gate, Groups, Layer, MatmulOptions, RouterLosses, Tensor, activate,
    activate_backward,
};

use super::{expect, matrix};
use crate::suite::data::ACTIVATIONS;
use crate::suite::placed::upload;
use crate::suite::{Outcome, Scenario};

pub fn all<B: Backend>() -> Vec<Scenario<B>> {
    vec![
        ("gradients_of_tail_rows", gradients_of_tail_rows),
        ("tanh_gelu_overflow", tanh_gelu_overflow),
        ("activations_stay_finite", activations_stay_finite),
        ("kinks", kinks),
        ("padding_in_the_loss", padding_in_the_loss),
        ("perfect_balance", perfect_balance),
        ("a_layer_by_hand", a_layer_by_hand),
    ]
}

fn gradients_of_tail_rows<B: Backend>(device: &B) -> Outcome {
    let (x, ones) = (matrix(device, F32, 4, &[1.0, 2.0, 3.0, 4.0])?, matrix(device, F32, 4, &[1.0; 4])?);
    let (weights, groups) =
        (upload(device, F32, &[10.0, 100.0], &[2, 1, 1])?, Groups::from_sizes(device, &[1, 1], 4)?);
    let grad_x = moe_core::grouped_matmul(device, &ones, weights.view().transpose(1, 2)?, &groups)?;
    expect(device, &grad_x, &[10.0, 100.0, 0.0, 0.0])?;
    let mut grad_weights = upload(device, F32, &[f64::NAN; 2], &[2, 1, 1])?;
    moe_core::weight_gradient_into(device, &mut grad_weights, &ones, &x, &groups, MatmulOptions::new())?;
    expect(device, &grad_weights, &[1.0, 2.0])
}

fn tanh_gelu_overflow<B: Backend>(device: &B) -> Outcome {
    let (x, ones) = (matrix(device, F32, 1, &[-14.0, 21.0, 100.0])?, matrix(device, F32, 1, &[1.0; 3])?);
    expect(device, &activate(device, &x, Activation::GeluTanh)?, &[0.0, 21.0, 100.0])?;
    expect(device, &activate_backward(device, &ones, &x, Activation::GeluTanh)?, &[0.0, 1.0, 1.0])
}

fn activations_stay_finite<B: Backend>(device: &B) -> Outcome {
    // The cube of the outer two overflows f32.
    let gates = [-1e18, -100.0, -14.0, 21.0, 100.0, 1e18];
    for activation in ACTIVATIONS {
        let x = matrix(device, F32, 1, &[gates, [1.0; 6]][..activation.operands()].concat())?;
        let gradient = activate_backward(device, &matrix(device, F32, 1, &[1.0; 6])?, &x, activation)?;
        let all = [activate(device, &x, activation)?.to_vec::<f32>()?, gradient.to_vec()?];
        if !all.iter().flatten().all(|value| value.is_finite()) {
            return Err(format!("{activation:?} of {gates:?} and its gradient are {all:?}").into());
        }
    }
    Ok(())
}

fn kinks<B: Backend>(device: &B) -> Outcome {
    let ones = matrix(device, F32, 1, &[1.0; 2])?;
    let x = matrix(device, F32, 1, &[0.0, 3.0])?;
    expect(device, &activate_backward(device, &ones, &x, Activation::Relu)?, &[0.0, 1.0])?;
    expect(device, &activate_backward(device, &ones, &x, Activation::ReluSquared)?, &[0.0, 6.0])?;
    // With this alpha the sigmoid is a half. The first gate and up are at the limit, and the second past it.
    let (clamped, x) = (
        Activation::ClampedSwiGlu { limit: 7.0, alpha: 0.0 },
        matrix(device, F32, 1, &[7.0, 8.0, 7.0, -8.0])?,
    );
    expect(device, &activate(device, &x, clamped)?, &[28.0, -21.0])?;
    expect(device, &activate_backward(device, &ones, &x, clamped)?, &[4.0, 0.0, 3.5, 0.0])
}

fn padding_in_the_loss<B: Backend>(device: &B) -> Outcome {
    let logits = matrix(device, F32, 4, &[0.9, 0.1, 0.9, 0.1, 0.1, 0.9, 0.1, 0.9].map(f64::ln))?;
    let (ids, mask) =
        (matrix(device, I32, 4, &[0.0, 0.0, 1.0, 1.0])?, upload(device, U8, &[1.0, 1.0, 0.0, 0.0], &[4])?);
    let mut losses = RouterLosses::new(device, 2, Gate::softmax(1))?;
    losses.measure(&logits, &ids, Some(mask.view()))?;
    expect(device, losses.balance_loss(), &[1.8])
}

fn perfect_balance<B: Backend>(device: &B) -> Outcome {
    let mut losses = RouterLosses::new(device, 4, Gate::softmax(2))?;
    losses.measure(
        &matrix(device, F32, 2, &[1000.0; 8])?,
        &matrix(device, I32, 2, &[0.0, 1.0, 2.0, 3.0])?,
        None,
    )?;
    expect(device, losses.balance_loss(), &[2.0])?;
    expect(device, losses.z_loss(), &[(1000.0 + 4f64.ln()).powi(2)])
}

/// Two experts tie for one token, `x = 2`. They give `5 * relu(3x) = 30` and `7 * relu(x) = 14`.
fn a_layer_by_hand<B: Backend>(device: &B) -> Outcome {
    let (up, down) =
        (upload(device, F32, &[3.0, 1.0], &[2, 1, 1])?, upload(device, F32, &[5.0, 7.0], &[2, 1, 1])?);
    let layer =
        Layer::new(Tensor::zeros(device, F32, &[2, 1])?, Gate::softmax(2), up, down, Activation::Relu)?;
    let (x, one) = (upload(device, F32, &[2.0], &[1, 1, 1])?, upload(device, F32, &[1.0], &[1, 1, 1])?);
    let (y, tape) = layer.forward_taped(&x)?;
    expect(device, &y, &[22.0])?;
    let gradients = layer.backward(&one, &x, &tape)?;
    expect(device, &gradients.input, &[11.0])?;
    let [(_, router), (_, up), (_, down)] = &gradients.parameters[..] else {
        return Err("expected three gradients".into());
    };
    expect(device, router, &[8.0, -8.0])?;
    expect(device, up, &[5.0, 7.0])?;
    expect(device, down, &[3.0, 1.0])
}
