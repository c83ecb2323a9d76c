//! Comparing results with the f64 reference, element by element.

use moe_core::DType;
use ndarray::{Array, ArrayD, ArrayViewD, Dimension};

use super::Outcome;

/// The most that one f32 operation can lose. Tensor cores truncate, so it is a whole ulp.
pub const F32_STEP: f64 = f32::EPSILON as f64;
/// What an exponential and a division can lose together.
pub const FUNCTION_ERROR: f64 = 32.0 * F32_STEP;

/// The most that an f32 sum of `terms` products loses, relative to the sum of their magnitudes.
pub fn sum_error(terms: usize) -> f64 {
    (terms + 2) as f64 * F32_STEP
}

/// The most that rounding a value of this `magnitude` to `dtype` loses: half an ulp, or half the smallest subnormal.
pub fn rounding_error(dtype: DType, magnitude: f64) -> f64 {
    let (mantissa, lowest) = match dtype {
        DType::F16 => (10, -24),
        DType::F8E4M3 => (3, -9),
        DType::F8E5M2 => (2, -16),
        // Hardware may flush these two types' subnormals.
        DType::BF16 => (7, -120),
        _ => (23, -120),
    };
    (magnitude / f64::from(2 << mantissa)).max(f64::from(lowest - 1).exp2())
}

/// Each result must be the rounding to `dtype` of a value within `slack` of the expected one.
pub fn expect_close<D: Dimension>(
    name: &str,
    dtype: DType,
    results: &ArrayD<f64>,
    expected: &Array<f64, D>,
    slack: &Array<f64, D>,
) -> Outcome {
    compare_within(name, dtype, results, expected.view().into_dyn(), slack.view().into_dyn())
}

fn compare_within(
    name: &str,
    dtype: DType,
    results: &ArrayD<f64>,
    expected: ArrayViewD<'_, f64>,
    slack: ArrayViewD<'_, f64>,
) -> Outcome {
    let largest = match dtype {
        DType::F8E4M3 => 448.0,
        DType::F8E5M2 => 57344.0,
        _ => f64::INFINITY,
    };
    let mut slack = slack.iter();
    compare(name, results, expected, &mut |result, expected| {
        let (expected, slack) =
            (expected.clamp(-largest, largest), slack.next().copied().unwrap_or(f64::NAN));
        // A NaN result fails both tests, unless NaN is expected.
        is_same(result, expected)
            || (result - expected).abs() <= slack + rounding_error(dtype, expected.abs() + slack)
    })
}

/// For what is not a matter of numbers.
pub fn expect(holds: bool, claim: &str) -> Outcome {
    if holds { Ok(()) } else { Err(format!("it does not hold that {claim}").into()) }
}

/// For indices and copies.
pub fn expect_equal<D: Dimension>(name: &str, results: &ArrayD<f64>, expected: &Array<f64, D>) -> Outcome {
    compare(name, results, expected.view().into_dyn(), &mut is_same)
}

fn is_same(result: f64, expected: f64) -> bool {
    result == expected || (result.is_nan() && expected.is_nan())
}

fn compare(
    name: &str,
    results: &ArrayD<f64>,
    expected: ArrayViewD<'_, f64>,
    accept: &mut dyn FnMut(f64, f64) -> bool,
) -> Outcome {
    if results.shape() != expected.shape() {
        return Err(
            format!("`{name}` has shape {:?}, expected {:?}", results.shape(), expected.shape()).into()
        );
    }
    let mut wrong = results
        .iter()
        .zip(expected)
        .enumerate()
        .filter(|&(_, (&result, &expected))| !accept(result, expected));
    let Some((position, (result, expected))) = wrong.next() else { return Ok(()) };
    let index = ndarray::indices(results.shape()).into_iter().nth(position).unwrap_or_default();
    let (index, others, total) = (index.slice(), wrong.count(), results.len());
    Err(format!("`{name}`{index:?} is {result}, expected {expected}; {others} more of {total} are wrong")
        .into())
}
