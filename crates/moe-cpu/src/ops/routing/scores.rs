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

/// A score that depends on its own logit alone: any but the softmax.
#[derive(Clone, Copy)]
pub(crate) enum Pointwise {
    Sigmoid,
    SqrtSoftplus,
}

impl Pointwise {
    /// `None` is the softmax.
    pub fn of(op: &'static str, score: Score) -> Result<Option<Self>> {
        match score {
            Score::Softmax => Ok(None),
            Score::Sigmoid => Ok(Some(Self::Sigmoid)),
            Score::SqrtSoftplus => Ok(Some(Self::SqrtSoftplus)),
            _ => Err(unsupported(op, "this score")),
        }
    }

    /// Turns logits into scores.
    pub fn apply(self, values: &mut [f32]) {
        match self {
            Self::Sigmoid => values.iter_mut().for_each(|value| *value = 1.0 / (1.0 + (-*value).exp())),
            Self::SqrtSoftplus => values
                .iter_mut()
                .for_each(|value| *value = (value.max(0.0) + (-value.abs()).exp().ln_1p()).sqrt()),
        }
    }

    /// The derivative of the logarithm of `score` by its logit.
    pub fn log_derivative(self, score: f32) -> f32 {
        let softplus = score * score;
        match self {
            Self::Sigmoid => 1.0 - score,
            // The quotient below has reached its limit, and would end as 0 / 0.
            Self::SqrtSoftplus if softplus < 1e-8 => 0.5,
            // The numerator is the sigmoid of the logit.
            Self::SqrtSoftplus => -(-softplus).exp_m1() / (2.0 * softplus),
        }
    }
}

/// What pointwise scores are divided by to renormalise them.
pub(crate) fn divisor_of(scores: &[f32]) -> f32 {
    long_sum(scores.iter().copied()) + 1e-20
}

/// Turns the chosen logits into weights, but for the scale. A softmax that is not renormalised is given its scores.
pub(crate) fn weigh(pointwise: Option<Pointwise>, renormalize: bool, chosen: &mut [f32]) {
    if let Some(pointwise) = pointwise {
        pointwise.apply(chosen);
        let divisor = if renormalize { divisor_of(chosen) } else { 1.0 };
        chosen.iter_mut().for_each(|weight| *weight /= divisor);
    } else if renormalize {
        softmax(chosen);
    }
}

/// A long row would lose digits in an f32 running sum.
pub(crate) fn long_sum(values: impl Iterator<Item = f32>) -> f32 {
    values.map(f64::from).sum::<f64>() as f32
}
