//! One sparse matrix, as the `[row, column]` of each stored element and a value for each.
//!
//! Blocks are lists of their elements, and several heads are one matrix with theirs along its diagonal.

use std::collections::HashMap;

use moe_core::{Error, ErrorKind, Result};
use ndarray::{Array1, Array2, ArrayView1, ArrayView2};
use num_traits::Float;

pub use super::attention::{attention, attention_backward};
use super::expect_shape;

/// `a * b` at `places`.
pub fn masked_matmul<F: Float + 'static>(
    a: ArrayView2<'_, F>,
    b: ArrayView2<'_, F>,
    places: &[[usize; 2]],
) -> Result<Array1<F>> {
    expect_shape("masked_matmul", "b", b.shape(), &[a.ncols(), b.ncols()])?;
    expect_places("masked_matmul", places, [a.nrows(), b.ncols()])?;
    Ok(places.iter().map(|&[row, column]| a.row(row).dot(&b.column(column))).collect())
}

/// The matrix of `rows` rows with `values` at `places`, times `x`.
pub fn matmul<F: Float + 'static>(
    values: ArrayView1<'_, F>,
    places: &[[usize; 2]],
    rows: usize,
    x: ArrayView2<'_, F>,
) -> Result<Array2<F>> {
    expect_shape("sparse_matmul", "values", values.shape(), &[places.len()])?;
    expect_places("sparse_matmul", places, [rows, x.nrows()])?;
    let mut out = Array2::zeros((rows, x.ncols()));
    for (&[row, column], &value) in places.iter().zip(values) {
        out.row_mut(row).scaled_add(value, &x.row(column));
    }
    Ok(out)
}

/// The softmax of each row's `values`. A row that is all -inf gives zeros.
pub fn softmax<F: Float>(values: ArrayView1<'_, F>, places: &[[usize; 2]]) -> Result<Array1<F>> {
    expect_shape("softmax", "values", values.shape(), &[places.len()])?;
    let largest = fold_rows(values, places, F::min_value(), F::max);
    let powers = (&values - &largest).mapv(F::exp);
    let sums = fold_rows(powers.view(), places, F::zero(), F::add);
    Ok(powers / sums.mapv(|sum| if sum.is_zero() { F::one() } else { sum }))
}

/// `p * (g - sum(p * g))` over each row. Where `p` is zero, `g` is not used and the result is zero.
pub fn softmax_backward<F: Float>(
    gradient: ArrayView1<'_, F>,
    probabilities: ArrayView1<'_, F>,
    places: &[[usize; 2]],
) -> Result<Array1<F>> {
    expect_shape("softmax_backward", "gradient", gradient.shape(), &[places.len()])?;
    expect_shape("softmax_backward", "probabilities", probabilities.shape(), &[places.len()])?;
    let weigh = |values: ArrayView1<'_, F>| -> Array1<F> {
        probabilities
            .iter()
            .zip(values)
            .map(|(&share, &value)| if share.is_zero() { share } else { share * value })
            .collect()
    };
    let means = fold_rows(weigh(gradient).view(), places, F::zero(), F::add);
    Ok(weigh((&gradient - &means).view()))
}

/// For each element, the fold of its whole row.
fn fold_rows<F: Float>(
    values: ArrayView1<'_, F>,
    places: &[[usize; 2]],
    start: F,
    merge: fn(F, F) -> F,
) -> Array1<F> {
    let mut totals = HashMap::new();
    for (&[row, _], &value) in places.iter().zip(values) {
        let total = totals.entry(row).or_insert(start);
        *total = merge(*total, value);
    }
    places.iter().map(|[row, _]| totals[row]).collect()
}

fn expect_places(op: &'static str, places: &[[usize; 2]], shape: [usize; 2]) -> Result<()> {
    places.iter().find(|[row, column]| *row >= shape[0] || *column >= shape[1]).map_or(Ok(()), |place| {
        Err(Error::new(ErrorKind::InvalidArgument, op, format!("`places` has {place:?}, outside {shape:?}")))
    })
}
