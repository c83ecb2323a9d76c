//! The router.

use std::cmp::Ordering;

use moe_core::contract::Score;
use moe_core::{Gate, GroupScore, Result};
use ndarray::{Array2, ArrayView1, ArrayView2};
use num_traits::Float;

use super::{constant, expect_shape};

/// Each token's experts and weights, both `[T, K]`. See [`moe_core::top_k`].
pub fn top_k<F: Float>(
    logits: ArrayView2<'_, F>,
    gate: Gate,
    bias: Option<ArrayView1<'_, F>>,
) -> Result<(Array2<i64>, Array2<F>)> {
    let (tokens, experts) = logits.dim();
    let rule = gate.rule(experts)?;
    expect_shape("top_k", "bias", bias.as_ref().map_or(&[experts], |bias| bias.shape()), &[experts])?;
    let (mut ids, mut weights) = (Array2::zeros((tokens, rule.top_k)), Array2::zeros((tokens, rule.top_k)));

    for (token, logits) in logits.rows().into_iter().enumerate() {
        let logits = logits.to_vec();
        let scores = if rule.score == Score::Softmax {
            softmax(&logits)
        } else {
            logits.iter().map(|&z| sigmoid(z)).collect()
        };
        let adds_scores = rule.groups.is_some_and(|groups| groups.score == GroupScore::BestTwo);
        // Scores rise with logits, but can round to a tie; so logits decide unless scores are added to.
        let keys: Vec<F> = match bias {
            Some(bias) => scores.iter().zip(bias).map(|(&score, &bias)| score + bias).collect(),
            None if adds_scores => scores.clone(),
            None => logits.clone(),
        };

        let mut chosen = best_first(&keys);
        if let Some(groups) = rule.groups {
            let size = experts / groups.count;
            let group_key = |members: &[F]| {
                let order = best_first(members);
                if adds_scores { members[order[0]] + members[order[1]] } else { members[order[0]] }
            };
            let kept = &best_first(&keys.chunks(size).map(group_key).collect::<Vec<_>>())[..groups.keep];
            chosen.retain(|expert| kept.contains(&(expert / size)));
        }
        chosen.truncate(rule.top_k);

        let pick = |values: &[F]| chosen.iter().map(|&expert| values[expert]).collect::<Vec<_>>();
        let mut picked = pick(&scores);
        if rule.renormalize && rule.score == Score::Softmax {
            picked = softmax(&pick(&logits));
        } else if rule.renormalize {
            let total = sum(&picked) + constant(1e-20);
            picked.iter_mut().for_each(|weight| *weight = *weight / total);
        }
        for (choice, (&expert, weight)) in chosen.iter().zip(picked).enumerate() {
            ids[[token, choice]] = expert as i64;
            weights[[token, choice]] = weight * constant(rule.scale.into());
        }
    }
    Ok((ids, weights))
}

/// The gradient of the logits, from that of the weights of `ids`. See [`moe_core::top_k_backward`].
pub fn top_k_backward<F: Float>(
    gradient: ArrayView2<'_, F>,
    logits: ArrayView2<'_, F>,
    ids: ArrayView2<'_, i64>,
    gate: Gate,
) -> Result<Array2<F>> {
    let (tokens, experts) = logits.dim();
    let rule = gate.rule(experts)?;
    expect_shape("top_k_backward", "gradient", gradient.shape(), &[tokens, rule.top_k])?;
    expect_shape("top_k_backward", "ids", ids.shape(), &[tokens, rule.top_k])?;
    let mut out = Array2::zeros(logits.dim());
    for token in 0..tokens {
        let known = |choice: usize| usize::try_from(ids[[token, choice]]).ok().filter(|&id| id < experts);
        let chosen: Vec<(usize, F)> =
            (0..rule.top_k).filter_map(|choice| Some((known(choice)?, gradient[[token, choice]]))).collect();
        // The experts that a weight depends on, and each chosen one's place among them.
        let spans_all = rule.score == Score::Softmax && !rule.renormalize;
        let members: Vec<usize> =
            if spans_all { (0..experts).collect() } else { chosen.iter().map(|&(id, _)| id).collect() };
        let own: Vec<F> = members.iter().map(|&expert| logits[[token, expert]]).collect();
        let mut scores = softmax(&own);
        if rule.score == Score::Sigmoid {
            scores = own.iter().map(|&z| sigmoid(z)).collect();
            let divisor = if rule.renormalize { sum(&scores) + constant(1e-20) } else { F::one() };
            scores.iter_mut().for_each(|score| *score = *score / divisor);
        }
        for (choice, &(id, gradient)) in chosen.iter().enumerate() {
            let place = if spans_all { id } else { choice };
            for (other, &expert) in members.iter().enumerate() {
                let is_own = if other == place { F::one() } else { F::zero() };
                let derivative = match rule.score {
                    Score::Softmax => scores[place] * (is_own - scores[other]),
                    _ if rule.renormalize => scores[place] * (is_own - scores[other]) * sigmoid(-own[other]),
                    _ if other == place => scores[place] * sigmoid(-own[other]),
                    // A plain sigmoid depends on no other logit, so not even NaN passes between them.
                    _ => continue,
                };
                out[[token, expert]] =
                    out[[token, expert]] + gradient * constant(rule.scale.into()) * derivative;
            }
        }
    }
    Ok(out)
}

/// The sort is stable, so the lower index wins a tie.
fn best_first<F: Float>(values: &[F]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..values.len()).collect();
    let nan_last =
        |a: F, b: F| -> Ordering { b.partial_cmp(&a).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan())) };
    order.sort_by(|&a, &b| nan_last(values[a], values[b]));
    order
}

pub(super) fn sum<F: Float>(values: &[F]) -> F {
    values.iter().fold(F::zero(), |total, &value| total + value)
}

pub(super) fn sigmoid<F: Float>(z: F) -> F {
    (F::one() + (-z).exp()).recip()
}

pub(super) fn softmax<F: Float>(logits: &[F]) -> Vec<F> {
    let largest = logits.iter().fold(F::neg_infinity(), |largest, &z| largest.max(z));
    let power = |&z: &F| match z {
        z if z == F::neg_infinity() => F::zero(),
        z if z == largest => F::one(),
        z => (z - largest).exp(),
    };
    let powers: Vec<F> = logits.iter().map(power).collect();
    let total = sum(&powers);
    powers.into_iter().map(|power| if total.is_zero() { power } else { power / total }).collect()
}
