//! Matrix products, and the experts built from them.

use std::ops::Range;

use moe_core::{Activation, Result};
use ndarray::{Array2, Array3, ArrayView2, ArrayView3, s};
use num_traits::Float;

use super::top_k::sigmoid;
use super::{Plan, combine, expect_groups, expect_shape, gather};
use crate::unsupported;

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

/// `activation` of each row. See [`moe_core::activate`].
pub fn activate<F: Float>(x: ArrayView2<'_, F>, activation: Activation) -> Result<Array2<F>> {
    let Activation::SwiGlu = activation else { return Err(unsupported("activate", "this activation")) };
    let width = x.ncols() / 2;
    expect_shape("activate", "x", x.shape(), &[x.nrows(), 2 * width])?;
    Ok(Array2::from_shape_fn((x.nrows(), width), |(row, column)| {
        let (gate, up) = (x[[row, column]], x[[row, width + column]]);
        gate * sigmoid(gate) * up
    }))
}

/// One expert on every row of `x`, with `gate_up` of `[2I, H]` and `down` of `[H, I]`.
pub fn mlp<F: Float + 'static>(
    x: ArrayView2<'_, F>,
    gate_up: ArrayView2<'_, F>,
    down: ArrayView2<'_, F>,
    activation: Activation,
) -> Result<Array2<F>> {
    linear(activate(linear(x, gate_up)?.view(), activation)?.view(), down)
}

/// Each token's weighted sum of its experts' outputs. See [`moe_core::experts`].
pub fn experts<F: Float + 'static>(
    x: ArrayView2<'_, F>,
    gate_up: ArrayView3<'_, F>,
    down: ArrayView3<'_, F>,
    activation: Activation,
    weights: ArrayView2<'_, F>,
    plan: &Plan,
) -> Result<Array2<F>> {
    let projected = grouped_matmul(gather(x, None, plan)?.view(), gate_up, plan.groups())?;
    let results = grouped_matmul(activate(projected.view(), activation)?.view(), down, plan.groups())?;
    combine(results.view(), Some(weights), plan)
}
