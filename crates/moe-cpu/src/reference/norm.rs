//! The RMS norm, and its gradients.

use moe_core::Result;
use ndarray::{Array2, ArrayView1, ArrayView2};
use num_traits::Float;

use super::top_k::sum;
use super::{constant, expect_shape};

/// The norm of each row. See [`moe_core::contract::RmsNorm`].
pub fn rms_norm<F: Float>(
    x: ArrayView2<'_, F>,
    weight: ArrayView1<'_, F>,
    epsilon: f32,
) -> Result<Array2<F>> {
    expect_shape("rms_norm", "weight", weight.shape(), &[x.ncols()])?;
    let roots = roots(x, epsilon);
    Ok(Array2::from_shape_fn(x.dim(), |(row, column)| weight[column] * (x[[row, column]] / roots[row])))
}

/// The gradient of `x`, and each row's share of the gradient of `weight`.
pub fn rms_norm_backward<F: Float>(
    gradient: ArrayView2<'_, F>,
    x: ArrayView2<'_, F>,
    weight: ArrayView1<'_, F>,
    epsilon: f32,
) -> Result<[Array2<F>; 2]> {
    expect_shape("rms_norm_backward", "weight", weight.shape(), &[x.ncols()])?;
    expect_shape("rms_norm_backward", "gradient", gradient.shape(), x.shape())?;
    let roots = roots(x, epsilon);
    let terms = Array2::from_shape_fn(x.dim(), |index @ (row, _)| gradient[index] * (x[index] / roots[row]));
    let means = Vec::from_iter(terms.rows().into_iter().map(|terms| mean(terms, weight)));
    let grad_x = Array2::from_shape_fn(x.dim(), |index @ (row, column)| {
        (gradient[index] * weight[column] - x[index] / roots[row] * means[row]) / roots[row]
    });
    Ok([grad_x, terms])
}

/// What each row is divided by.
fn roots<F: Float>(x: ArrayView2<'_, F>, epsilon: f32) -> Vec<F> {
    x.rows().into_iter().map(|row| (mean(row, row) + constant(epsilon.into())).sqrt()).collect()
}

/// The mean of the products.
fn mean<F: Float>(left: ArrayView1<'_, F>, right: ArrayView1<'_, F>) -> F {
    sum(&Vec::from_iter(left.iter().zip(right).map(|(&left, &right)| left * right)))
        / constant(left.len() as f64)
}
