//! What FP8 adds to the bounds: short accumulators.

use std::ops::Range;

use moe_core::contract::SCALE_BLOCK;
use ndarray::{Array2, Array3, ArrayD, Axis};

use crate::suite::Outcome;
use crate::suite::bounded::Bounded;
use crate::suite::products::by_group;

/// What a sum of 128 products may lose, relative to the sum of their magnitudes.
const SUM_ERROR: f64 = 1.0 / (1 << 11) as f64;
/// What it may lose besides, at most and usually, relative to the L2 norm of the products. Each is cut off 13 bits below
/// the largest, so where a few products dominate, the many small ones lose more than their magnitudes suggest.
const CUT_ERRORS: [f64; 2] = [1.0 / (1 << 7) as f64, 1.0 / (1 << 10) as f64];
/// What an MXFP4 weight may lose, relative to the largest of its 128.
const MXFP4_ERROR: f64 = 1.0 / (1 << 15) as f64;

/// What the FP8 products of the experts read, as the device quantised it. Each stage is checked from the device's own.
pub struct Rounded {
    pub x: Array2<f64>,
    /// That of the result, once it is drawn.
    pub gradient: Array2<f64>,
    /// Of each projection.
    pub is_mxfp4: [bool; 2],
    pub has_copy: [bool; 2],
}

/// The grouped matmul of `rows`, which stand for FP8 codes and scales, with the values of quantised `weights`.
pub fn scaled_products(
    rows: &Bounded,
    weights: &Array3<f64>,
    is_mxfp4: bool,
    groups: &[Range<usize>],
) -> Outcome<Bounded> {
    let (inputs, sizes) = (rows.values.ncols(), weights.abs());
    let mut lost = Array3::zeros(weights.dim());
    if is_mxfp4 {
        for (mut lost, block) in
            lost.axis_chunks_iter_mut(Axis(2), SCALE_BLOCK).zip(sizes.axis_chunks_iter(Axis(2), SCALE_BLOCK))
        {
            let largest = block.fold_axis(Axis(2), 0.0, |largest: &f64, &size| largest.max(size));
            lost.assign(&(largest * MXFP4_ERROR).insert_axis(Axis(2)));
        }
    }
    // The bound on the short sums also covers the few roundings to f32 that the scales bring.
    let truncated = by_group(&rows.magnitudes(), &sizes, groups)? * SUM_ERROR;
    let norms = by_group(&rows.magnitudes().pow2(), &sizes.pow2(), groups)?.sqrt();
    let mut sums = rows.times(&Bounded::within(weights.clone(), lost), inputs, |rows, weights| {
        by_group(rows, weights, groups)
    })?;
    sums.squares += &(truncated.pow2() / inputs.div_ceil(SCALE_BLOCK).max(1) as f64);
    sums.squares += &(&norms * CUT_ERRORS[1]).pow2();
    sums.errors += &(truncated + norms * CUT_ERRORS[0]);
    Ok(sums)
}

/// The L2 norm of the error, relative to that of `expected`, must lie in `allowed`.
pub fn expect_relative_error(
    name: &str,
    results: &ArrayD<f64>,
    expected: &Array2<f64>,
    allowed: Range<f64>,
) -> Outcome {
    let error = ((results - expected).pow2().sum() / expected.pow2().sum().max(f64::MIN_POSITIVE)).sqrt();
    if allowed.contains(&error) {
        return Ok(());
    }
    Err(format!("`{name}` has a relative L2 error of {error:.1e}, outside {allowed:?}").into())
}

/// Holds a result from many quantised values to the reference's, more tightly than the bounds can.
///
/// Those let every value near a boundary take the other code, but few do. One stage that is left unquantised is 2.6% away.
pub fn expect_near(name: &str, results: &ArrayD<f64>, expected: &Array2<f64>) -> Outcome {
    expect_relative_error(name, results, expected, 0.0..0.02)
}
