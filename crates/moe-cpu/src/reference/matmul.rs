//! Matrix products, and their gradients.

use std::ops::Range;

use moe_core::Result;
use ndarray::{Array2, Array3, ArrayView2, ArrayView3, s};
use num_traits::Float;

use super::{expect_groups, expect_shape};

/// `out[r] = weight * x[r]`, with `weight` of `[outputs, inputs]`.
pub fn linear<F: Float + 'static>(x: ArrayView2<'_, F>, weight: ArrayView2<'_, F>) -> Result<Array2<F>> {
    expect_shape("linear", "weight", weight.shape(), &[weight.nrows(), x.ncols()])?;
    Ok(Array2::from_shape_fn((x.nrows(), weight.nrows()), |(row, output)| {
        x.row(row).dot(&weight.row(output))
    }))
}

/// `out[r] = weights[g] * x[r]` for each row of each group, and zero elsewhere. See [`moe_core::grouped_matmul`].
pub fn grouped_matmul<F: Float + 'static>(
    x: ArrayView2<'_, F>,
    weights: ArrayView3<'_, F>,
    groups: &[Range<usize>],
) -> Result<Array2<F>> {
    let outputs = weights.dim().1;
    expect_shape("grouped_matmul", "weights", weights.shape(), &[groups.len(), outputs, x.ncols()])?;
    expect_groups("grouped_matmul", groups, x.nrows())?;
    let mut out = Array2::zeros((x.nrows(), outputs));
    for (rows, weight) in groups.iter().zip(weights.outer_iter()) {
        out.slice_mut(s![rows.clone(), ..]).assign(&linear(x.slice(s![rows.clone(), ..]), weight)?);
    }
    Ok(out)
}

/// `out[g] = transpose(gradient[rows of g]) * x[rows of g]`. See [`moe_core::weight_gradient_into`].
pub fn weight_gradient<F: Float + 'static>(
    gradient: ArrayView2<'_, F>,
    x: ArrayView2<'_, F>,
    groups: &[Range<usize>],
) -> Result<Array3<F>> {
    expect_shape("weight_gradient", "gradient", gradient.shape(), &[x.nrows(), gradient.ncols()])?;
    expect_groups("weight_gradient", groups, x.nrows())?;
    let mut out = Array3::zeros((groups.len(), gradient.ncols(), x.ncols()));
    for (mut matrix, rows) in out.outer_iter_mut().zip(groups) {
        for row in rows.clone() {
            for (mut sums, &factor) in matrix.rows_mut().into_iter().zip(gradient.row(row)) {
                sums.scaled_add(factor, &x.row(row));
            }
        }
    }
    Ok(out)
}

/// The sum of each group's rows. See [`moe_core::bias_gradient_into`].
pub fn bias_gradient<F: Float>(gradient: ArrayView2<'_, F>, groups: &[Range<usize>]) -> Result<Array2<F>> {
    expect_groups("bias_gradient", groups, gradient.nrows())?;
    Ok(Array2::from_shape_fn((groups.len(), gradient.ncols()), |(group, column)| {
        gradient.slice(s![groups[group].clone(), column]).sum()
    }))
}
