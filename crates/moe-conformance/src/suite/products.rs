//! Grouped products in f64, where a test spends most of its time.
//!
//! None is generic, so they are compiled here and once, and a test program need not be optimised.

use std::ops::Range;

use moe_core::Result;
use moe_cpu::reference;
use ndarray::{Array2, Array3, s};

type Groups<'a> = &'a [Range<usize>];

/// The reference's results.
pub fn grouped_matmul(x: &Array2<f64>, weights: &Array3<f64>, groups: Groups<'_>) -> Result<Array2<f64>> {
    reference::grouped_matmul(x.view(), weights.as_standard_layout().view(), groups)
}

/// The reference's results.
pub fn weight_gradient(gradient: &Array2<f64>, x: &Array2<f64>, groups: Groups<'_>) -> Result<Array3<f64>> {
    reference::weight_gradient(gradient.view(), x.view(), groups)
}

/// [`grouped_matmul`] for bounds, which take several and so need it faster than the reference's loops.
pub fn by_group(x: &Array2<f64>, weights: &Array3<f64>, groups: Groups<'_>) -> Result<Array2<f64>> {
    let mut out = Array2::zeros((x.nrows(), weights.dim().1));
    for (rows, matrix) in groups.iter().zip(weights.outer_iter()) {
        out.slice_mut(s![rows.clone(), ..]).assign(&x.slice(s![rows.clone(), ..]).dot(&matrix.t()));
    }
    Ok(out)
}

/// [`weight_gradient`] for bounds.
pub fn outer_by_group(gradient: &Array2<f64>, x: &Array2<f64>, groups: Groups<'_>) -> Result<Array3<f64>> {
    let mut out = Array3::zeros((groups.len(), gradient.ncols(), x.ncols()));
    for (mut matrix, rows) in out.outer_iter_mut().zip(groups) {
        matrix.assign(&gradient.slice(s![rows.clone(), ..]).t().dot(&x.slice(s![rows.clone(), ..])));
    }
    Ok(out)
}
