//! From logits to scores.

use moe_core::Result;
use moe_core::contract::Score;

use crate::unsupported;

/// Returns the logarithm of the sum of exponentials. Infinite logits give no NaN: those at the maximum share it,
/// and -inf gives zero.
pub(crate) fn softmax(values: &mut [f32]) -> f32 {
    let largest = values.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    for value in values.iter_mut() {
        *value = match *value {
            f32::NEG_INFINITY => 0.0,
            value if value == largest => 1.0,
            value => (value - largest).exp(),
        };
    }
    let sum = long_sum(values.iter().copied());
    values.iter_mut().filter(|_| sum != 0.0).for_each(|value| *value /= sum);
    largest + sum.ln()
}

pub(crate) fn sigmoid(values: &mut [f32]) {
    values.iter_mut().for_each(|value| *value = 1.0 / (1.0 + (-*value).exp()));
}

/// What sigmoids are divided by to renormalise them.
pub(crate) fn sigmoid_divisor(sigmoids: &[f32]) -> f32 {
    long_sum(sigmoids.iter().copied()) + 1e-20
}

/// A long row would lose digits in an f32 running sum.
pub(crate) fn long_sum(values: impl Iterator<Item = f32>) -> f32 {
    values.map(f64::from).sum::<f64>() as f32
}

/// Whether `score` is the sigmoid, or else the softmax.
pub(crate) fn is_sigmoid(op: &'static str, score: Score) -> Result<bool> {
    match score {
        Score::Softmax | Score::Sigmoid => Ok(score == Score::Sigmoid),
        _ => Err(unsupported(op, "this score")),
    }
}
