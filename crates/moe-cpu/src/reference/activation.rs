//! Activations, and their gradients.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use moe_core::internal::{ActivationParts, Nonlinearity};
use moe_core::{Activation, Result};
use ndarray::{Array2, ArrayView2};
use num_traits::Float;

use super::top_k::sigmoid;
use super::{constant, expect_shape};

/// `activation` of each row. See [`moe_core::activate`].
pub fn activate<F: Float>(x: ArrayView2<'_, F>, activation: Activation) -> Result<Array2<F>> {
    Ok(evaluate_all(x, activation)?.mapv(|evaluated| constant(evaluated.value)))
}

/// The gradient of `x`. See [`moe_core::activate_backward`].
pub fn activate_backward<F: Float>(
    gradient: ArrayView2<'_, F>,
    x: ArrayView2<'_, F>,
    activation: Activation,
) -> Result<Array2<F>> {
    let all = evaluate_all(x, activation)?;
    expect_shape("activate_backward", "gradient", gradient.shape(), all.shape())?;
    Ok(Array2::from_shape_fn(x.dim(), |(row, column)| {
        let index = [row, column % all.ncols()];
        all[index].derivatives[column / all.ncols()]
            .map_or(F::zero(), |derivative| gradient[index] * constant(derivative))
    }))
}

#[derive(Clone, Copy)]
struct Evaluated {
    value: f64,
    /// By the gate value and by the up value. As in PyTorch, there is none where a clamp or a ReLU stops the gradient,
    /// which then becomes zero even if it was NaN or infinite.
    derivatives: [Option<f64>; 2],
}

fn evaluate_all<F: Float>(x: ArrayView2<'_, F>, activation: Activation) -> Result<Array2<Evaluated>> {
    let width = x.ncols() / activation.operands();
    expect_shape("activate", "x", x.shape(), &[x.nrows(), activation.operands() * width])?;
    Ok(Array2::from_shape_fn((x.nrows(), width), |(row, column)| {
        let wide = |column| x[[row, column]].to_f64().unwrap_or(f64::NAN);
        let up = if activation.operands() == 2 { wide(width + column) } else { 1.0 };
        evaluate(ActivationParts::of(activation), wide(column), up)
    }))
}

fn evaluate(parts: ActivationParts, x: f64, up: f64) -> Evaluated {
    // Most are x times a share from 0 to 1.
    let with_share = |x: f64, share: f64, derivative: f64, up: f64| Evaluated {
        value: x * share * up,
        derivatives: [Some((share + x * derivative) * up), Some(x * share)],
    };
    let with_sigmoid = |x: f64, inner: f64, derivative: f64, up| {
        with_share(x, sigmoid(inner), sigmoid(inner) * sigmoid(-inner) * derivative, up)
    };
    let positive = if x < 0.0 { 0.0 } else { x };
    let rectified = |value: f64, derivative: f64| Evaluated {
        value: value * up,
        derivatives: [(positive != 0.0).then_some(derivative * up), Some(value)],
    };
    let (limit, alpha) = (f64::from(parts.limit), f64::from(parts.alpha));
    let clamp = |value: f64| if value > limit { limit } else { value };
    let clamped_up = -clamp(-clamp(up));
    let stopped = |gate_passes: bool, Evaluated { value, derivatives: [by_gate, by_up] }| Evaluated {
        value,
        derivatives: [by_gate.filter(|_| gate_passes), by_up.filter(|_| up.abs() <= limit)],
    };
    match parts.nonlinearity {
        Nonlinearity::Silu => with_sigmoid(x, x, 1.0, up),
        Nonlinearity::Gelu => {
            with_share(x, 0.5 * libm::erfc(-x * FRAC_1_SQRT_2), (-0.5 * x * x).exp() / (2.0 * PI).sqrt(), up)
        }
        Nonlinearity::GeluTanh => {
            let twice = 2.0 * (2.0 / PI).sqrt();
            with_sigmoid(x, twice * (x + 0.044715 * x.powi(3)), twice * (1.0 + 3.0 * 0.044715 * x * x), up)
        }
        Nonlinearity::ClampedSilu => {
            stopped(x <= limit, with_sigmoid(clamp(x), alpha * clamp(x), alpha, clamped_up + 1.0))
        }
        Nonlinearity::PreClampedSilu => {
            stopped(x <= limit, with_sigmoid(clamp(x), clamp(x), 1.0, clamped_up))
        }
        Nonlinearity::PostClampedSilu if x * sigmoid(x) > limit => {
            stopped(false, Evaluated { value: limit * clamped_up, derivatives: [None, Some(limit)] })
        }
        Nonlinearity::PostClampedSilu => stopped(true, with_sigmoid(x, x, 1.0, clamped_up)),
        Nonlinearity::SoftCappedSilu => {
            let cap = |value: f64, cap: f64| (cap * (value / cap).tanh(), (value / cap).cosh().powi(-2));
            let ((gate, by_gate), (up, by_up)) = (cap(x, alpha), cap(up, limit));
            Evaluated {
                value: gate * sigmoid(x) * up,
                derivatives: [
                    Some((by_gate + gate * sigmoid(-x)) * sigmoid(x) * up),
                    Some(gate * sigmoid(x) * by_up),
                ],
            }
        }
        Nonlinearity::Relu => rectified(positive, 1.0),
        Nonlinearity::ReluSquared => rectified(positive * positive, 2.0 * positive),
    }
}
