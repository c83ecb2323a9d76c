//! Comparing results with the f64 reference.

use moe_core::DType;
use moe_core::internal::ElementType;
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
    let (mantissa, lowest) = match ElementType::of(dtype) {
        ElementType::F16 => (10, -24),
        ElementType::F8E4M3 => (3, -9),
        ElementType::F8E5M2 => (2, -16),
        // Hardware may flush these two types' subnormals.
        ElementType::BF16 => (7, -120),
        ElementType::F32 => (23, -120),
        ElementType::U8 | ElementType::I16 | ElementType::I32 | ElementType::I64 => return 0.0,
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
        // An infinite tolerance would pass any result, so there only the expected one does.
        let tolerance = slack + rounding_error(dtype, expected.abs() + slack);
        is_same(result, expected) || (tolerance.is_finite() && (result - expected).abs() <= tolerance)
    })
}

/// How many times the root of the summed squares of its roundings' bounds a result may be off by. A rounding's
/// standard deviation is under half its bound, so even a single element stays within this by eight of them.
const NORM_MARGIN: f64 = 4.0;

/// The L2 norm of the error must be that of independent roundings, whose squared bounds add up to `squares`.
///
/// Elements that are not finite are left to [`expect_close`].
pub fn expect_close_in_norm(
    name: &str,
    results: &ArrayD<f64>,
    expected: &ArrayD<f64>,
    squares: &ArrayD<f64>,
) -> Outcome {
    let (mut error, mut bound, mut norm) = (0.0, 0.0, 0.0);
    for ((result, expected), square) in results.iter().zip(expected).zip(squares) {
        if expected.is_finite() && square.is_finite() {
            (error, bound, norm) =
                (error + (result - expected).powi(2), bound + square, norm + expected.powi(2));
        }
    }
    let [error, bound, norm] = [f64::sqrt(error), NORM_MARGIN * f64::sqrt(bound), f64::sqrt(norm)];
    if error <= bound {
        return Ok(());
    }
    Err(format!("`{name}` has a relative L2 error of {:.1e}, above {:.1e}", error / norm, bound / norm)
        .into())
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

#[test]
fn an_infinite_tolerance_passes_nothing_else() {
    let check = |result: f64, expected: f64, slack: f64| {
        let [expected, slack] = [expected, slack].map(|value| ndarray::arr1(&[value]));
        expect_close("out", DType::F32, &ndarray::arr1(&[result]).into_dyn(), &expected, &slack).is_ok()
    };
    assert!(check(f64::INFINITY, f64::INFINITY, f64::INFINITY));
    assert!(!check(1.0, f64::INFINITY, 0.0));
    assert!(!check(1.0, 2.0, f64::INFINITY));
}
