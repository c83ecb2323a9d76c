//! Activations, and their gradients.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use moe_core::{Activation, Result};
use ndarray::{Array2, ArrayView2};
use num_traits::Float;

use super::top_k::sigmoid;
use super::{constant, expect_shape};
use crate::unsupported;

/// `activation` of each row. See [`moe_core::activate`].
pub fn activate<F: Float>(x: ArrayView2<'_, F>, activation: Activation) -> Result<Array2<F>> {
    Ok(evaluate_all(x, activation)?.mapv(|[value, ..]| value))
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
        gradient[index] * all[index][1 + column / all.ncols()]
    }))
}

fn evaluate_all<F: Float>(x: ArrayView2<'_, F>, activation: Activation) -> Result<Array2<[F; 3]>> {
    let width = x.ncols() / activation.operands();
    expect_shape("activate", "x", x.shape(), &[x.nrows(), activation.operands() * width])?;
    let mut all = Array2::from_elem((x.nrows(), width), [F::zero(); 3]);
    for ((row, column), result) in all.indexed_iter_mut() {
        let wide = |column| x[[row, column]].to_f64().unwrap_or(f64::NAN);
        let up = if activation.operands() == 2 { wide(width + column) } else { 1.0 };
        *result = evaluate(activation, wide(column), up)?.map(constant);
    }
    Ok(all)
}

/// The result, and its derivatives by `x` and by `up`.
fn evaluate(activation: Activation, x: f64, up: f64) -> Result<[f64; 3]> {
    // Most are x times a share from 0 to 1.
    let with_share =
        |x: f64, share: f64, slope: f64, up: f64| [x * share * up, (share + x * slope) * up, x * share];
    let with_sigmoid = |x: f64, inner: f64, slope: f64, up| {
        with_share(x, sigmoid(inner), sigmoid(inner) * sigmoid(-inner) * slope, up)
    };
    let positive = if x < 0.0 { 0.0 } else { x };
    Ok(match activation {
        Activation::SwiGlu => with_sigmoid(x, x, 1.0, up),
        Activation::GeGlu | Activation::Gelu => {
            with_share(x, 0.5 * libm::erfc(-x * FRAC_1_SQRT_2), (-0.5 * x * x).exp() / (2.0 * PI).sqrt(), up)
        }
        Activation::GeGluTanh | Activation::GeluTanh => {
            let twice = 2.0 * (2.0 / PI).sqrt();
            with_sigmoid(x, twice * (x + 0.044715 * x.powi(3)), twice * (1.0 + 3.0 * 0.044715 * x * x), up)
        }
        Activation::ClampedSwiGlu { limit, alpha } => {
            let (limit, alpha) = (f64::from(limit), f64::from(alpha));
            let clamp = |value: f64| if value > limit { limit } else { value };
            let [value, by_x, by_up] =
                with_sigmoid(clamp(x), alpha * clamp(x), alpha, -clamp(-clamp(up)) + 1.0);
            [value, if x > limit { 0.0 } else { by_x }, if up.abs() > limit { 0.0 } else { by_up }]
        }
        Activation::Relu => [positive, f64::from(x > 0.0), 0.0],
        Activation::ReluSquared => [positive * positive, 2.0 * positive, 0.0],
        _ => return Err(unsupported("activate", "this activation")),
    })
}
