//! Moving rows.

use moe_core::Result;
use ndarray::{Array2, ArrayView2};
use num_traits::Float;

use super::{Plan, expect_shape};

/// `out[r] = weights[p] * x[p / K]`, and zero for an unused row. See [`moe_core::gather_into`].
pub fn gather<F: Float>(
    x: ArrayView2<'_, F>,
    weights: Option<ArrayView2<'_, F>>,
    plan: &Plan,
) -> Result<Array2<F>> {
    expect_shape("gather", "x", x.shape(), &[plan.row_of_pair.nrows(), x.ncols()])?;
    let mut out = Array2::zeros((plan.pair_of_row.len(), x.ncols()));
    for (token, row, weight) in kept_pairs("gather", weights, plan)? {
        out.row_mut(row).zip_mut_with(&x.row(token), |out, &value| *out = weight * value);
    }
    Ok(out)
}

/// Each token's weighted sum of its rows. See [`moe_core::combine_into`].
pub fn combine<F: Float>(
    rows: ArrayView2<'_, F>,
    weights: Option<ArrayView2<'_, F>>,
    plan: &Plan,
) -> Result<Array2<F>> {
    expect_shape("combine", "rows", rows.shape(), &[plan.pair_of_row.len(), rows.ncols()])?;
    let mut out = Array2::zeros((plan.row_of_pair.nrows(), rows.ncols()));
    for (token, row, weight) in kept_pairs("combine", weights, plan)? {
        out.row_mut(token).zip_mut_with(&rows.row(row), |sum, &value| *sum = *sum + weight * value);
    }
    Ok(out)
}

/// Each pair's row times its token, and zero for a dropped pair. See [`moe_core::pair_dot_into`].
pub fn pair_dot<F: Float + 'static>(
    rows: ArrayView2<'_, F>,
    tokens: ArrayView2<'_, F>,
    plan: &Plan,
) -> Result<Array2<F>> {
    expect_shape("pair_dot", "rows", rows.shape(), &[plan.pair_of_row.len(), rows.ncols()])?;
    expect_shape("pair_dot", "tokens", tokens.shape(), &[plan.row_of_pair.nrows(), rows.ncols()])?;
    let dot = |(token, choice)| {
        plan.row_of_pair[[token, choice]].map_or(F::zero(), |row| rows.row(row).dot(&tokens.row(token)))
    };
    Ok(Array2::from_shape_fn(plan.row_of_pair.dim(), dot))
}

/// The token, the row and the weight of each pair that has a row.
fn kept_pairs<F: Float>(
    op: &'static str,
    weights: Option<ArrayView2<'_, F>>,
    plan: &Plan,
) -> Result<Vec<(usize, usize, F)>> {
    if let Some(weights) = weights {
        expect_shape(op, "weights", weights.shape(), plan.row_of_pair.shape())?;
    }
    let weight = |pair| weights.map_or(F::one(), |weights| weights[pair]);
    Ok(plan
        .row_of_pair
        .indexed_iter()
        .filter_map(|(pair, &row)| Some((pair.0, row?, weight(pair))))
        .collect())
}
