//! The router's losses.

use moe_core::contract::Score;
use moe_core::{Gate, Result};
use ndarray::{Array1, Array2, ArrayView1, ArrayView2};
use num_traits::Float;

use super::top_k::{log_derivative, scores_of, softmax, sum};
use super::{constant, expect_shape};

/// See [`moe_core::RouterLosses`]. To pool layers, join their tokens.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RouterLosses<F> {
    /// The balance loss.
    pub balance_loss: F,
    /// The z-loss.
    pub z_loss: F,
    /// The times that each expert was chosen.
    pub counts: Array1<usize>,
    /// The sum of each expert's probabilities.
    pub probability_sums: Array1<F>,
    /// The gradient of the balance loss for the logits.
    pub balance_gradient: Array2<F>,
    /// That of the z-loss.
    pub z_gradient: Array2<F>,
}

/// The losses of the tokens whose `mask` is true.
pub fn router_losses<F: Float>(
    logits: ArrayView2<'_, F>,
    ids: ArrayView2<'_, i64>,
    mask: ArrayView1<'_, bool>,
    gate: Gate,
) -> Result<RouterLosses<F>> {
    let (tokens, experts) = logits.dim();
    let score = gate.rule(experts)?.score;
    expect_shape("router_losses", "ids", ids.shape(), &[tokens, ids.ncols()])?;
    expect_shape("router_losses", "mask", mask.shape(), &[tokens])?;
    let counted: Vec<usize> = (0..tokens).filter(|&token| mask[token]).collect();
    let total = constant::<F>(counted.len().max(1) as f64);
    let mut losses = RouterLosses {
        balance_loss: F::zero(),
        z_loss: F::zero(),
        counts: Array1::zeros(experts),
        probability_sums: Array1::zeros(experts),
        balance_gradient: Array2::zeros(logits.dim()),
        z_gradient: Array2::zeros(logits.dim()),
    };
    for &id in
        counted.iter().flat_map(|&token| ids.row(token)).filter(|&&id| (0..experts as i64).contains(&id))
    {
        losses.counts[id as usize] += 1;
    }
    // The balance loss is the sum of every probability times this.
    let factors = losses.counts.mapv(|count| constant::<F>((experts * count) as f64) / total / total);

    for token in counted {
        let row = logits.row(token).to_vec();
        let (shares, scores) = (softmax(&row), scores_of(score, &row));
        let largest = row.iter().fold(F::neg_infinity(), |largest, &z| largest.max(z));
        let log_sum = largest
            - shares.iter().fold(F::zero(), |best, &share| if share <= best { best } else { share }).ln();
        let log_sum = if largest.is_finite() || row.iter().any(|z| z.is_nan()) { log_sum } else { largest };
        let divisor = if score == Score::Softmax { F::one() } else { sum(&scores) + constant(1e-20) };
        let probabilities = Vec::from_iter(scores.iter().map(|&score| score / divisor));
        let own_loss = sum(&probabilities
            .iter()
            .zip(&factors)
            .map(|(&share, &factor)| share * factor)
            .collect::<Vec<_>>());
        losses.balance_loss = losses.balance_loss + own_loss;
        losses.z_loss = losses.z_loss + log_sum * log_sum / total;
        for (expert, &probability) in probabilities.iter().enumerate() {
            let derivative = probability * log_derivative(score, row[expert]);
            losses.probability_sums[expert] = losses.probability_sums[expert] + probability;
            losses.balance_gradient[[token, expert]] = derivative * (factors[expert] - own_loss);
            if !shares[expert].is_zero() {
                losses.z_gradient[[token, expert]] = (log_sum + log_sum) * shares[expert] / total;
            }
        }
    }
    Ok(losses)
}
