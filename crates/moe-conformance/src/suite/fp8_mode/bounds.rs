//! What FP8 adds to the bounds: short accumulators, and values that may round to either of two codes.

use std::ops::Range;

use moe_core::DType;
use moe_core::contract::SCALE_BLOCK;
use moe_cpu::reference::Fp8Matrix;
use ndarray::{Array2, Array3, ArrayD, Axis, Zip, s};

use crate::suite::Outcome;
use crate::suite::bounded::Bounded;
use crate::suite::compare::F32_STEP;
use crate::suite::data::round;
use crate::suite::products::by_group;

/// What a sum of 128 products may lose, relative to the sum of their magnitudes.
const SUM_ERROR: f64 = 1.0 / (1 << 11) as f64;
/// What it may lose besides, at most and usually, relative to the L2 norm of the products. Each is cut off 13 bits below
/// the largest, so where a few products dominate, the many small ones lose more than their magnitudes suggest.
const CUT_ERRORS: [f64; 2] = [1.0 / (1 << 7) as f64, 1.0 / (1 << 10) as f64];
/// What an MXFP4 weight may lose, relative to the largest of its 128.
const MXFP4_ERROR: f64 = 1.0 / (1 << 15) as f64;
const LARGEST: f64 = 448.0;
const SMALLEST_SCALE: f64 = f32::MIN_POSITIVE as f64;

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

impl Bounded {
    /// These rows as FP8 activations. Where its error lets a value cross a rounding boundary, either code will do.
    pub fn quantized(&self) -> Self {
        let exact = Fp8Matrix::of_rows(self.values.view());
        let [jumps, drifts] = deviations(&self.values, &exact, &self.errors);
        let [usual_jumps, usual_drifts] = deviations(&self.values, &exact, &self.squares.sqrt());
        // The margin of the norm is for errors that may be several times their usual size. A jump has only one size.
        let squares = (usual_jumps / 3.0).pow2() + usual_drifts.pow2();
        Self { values: exact.values(), errors: jumps + drifts, squares }
    }
}

/// How far each quantised value can move if the `values` move by `errors`: by taking another code, and with its scale.
fn deviations(values: &Array2<f64>, exact: &Fp8Matrix, errors: &Array2<f64>) -> [Array2<f64>; 2] {
    // A device may multiply by a rounded reciprocal, and may flush subnormals.
    let sizes = values.abs();
    let errors = errors + &(&sizes * 4.0 * F32_STEP) + SMALLEST_SCALE;
    let (lows, highs) = (&sizes - &errors, sizes + errors);
    let [mut jumps, mut drifts] = [(); 2].map(|()| Array2::zeros(values.dim()));
    for (row, block) in ndarray::indices(exact.scales.dim()) {
        let own = s![row, block * SCALE_BLOCK..values.ncols().min((block + 1) * SCALE_BLOCK)];
        let [least, most] = [&lows, &highs]
            .map(|sizes| sizes.slice(own).fold(SMALLEST_SCALE, |scale, size| scale.max(size / LARGEST)));
        let scale = f64::from(exact.scales[[row, block]]);
        Zip::from(jumps.slice_mut(own))
            .and(drifts.slice_mut(own))
            .and(lows.slice(own))
            .and(highs.slice(own))
            .and(exact.codes.slice(own))
            .for_each(|jump, drift, &low, &high, code| {
                let code = f64::from(code.abs());
                let [lowest, highest] = [(low / most).min(low / least), high / least]
                    .map(|quotient| round(DType::F8E4M3, quotient.clamp(-LARGEST, LARGEST)));
                *jump = (highest - code).max(code - lowest) * most;
                *drift = code * (most - scale).max(scale - least);
            });
    }
    [jumps, drifts]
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
