//! The router.

use std::cmp::Ordering;

use moe_core::contract::{GateRule, Score};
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
        let scores = scores_of(rule.score, &logits);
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

        let picked = weigh(rule, &logits, &Vec::from_iter(chosen.iter().copied().map(Some)));
        for (choice, (&expert, weight)) in chosen.iter().zip(picked).enumerate() {
            (ids[[token, choice]], weights[[token, choice]]) = (expert as i64, weight);
        }
    }
    Ok((ids, weights))
}

/// The weights of the caller's own choices. See [`moe_core::contract::WeighChoicesRequest`].
pub fn weigh_choices<F: Float>(
    logits: ArrayView2<'_, F>,
    ids: ArrayView2<'_, i64>,
    gate: Gate,
) -> Result<Array2<F>> {
    let (tokens, experts) = logits.dim();
    let rule = gate.rule(experts)?;
    expect_shape("weigh_choices", "ids", ids.shape(), &[tokens, rule.top_k])?;
    let known = |&id: &i64| usize::try_from(id).ok().filter(|&id| id < experts);
    let weights = Vec::from_iter((0..tokens).map(|token| {
        weigh(rule, &logits.row(token).to_vec(), &Vec::from_iter(ids.row(token).iter().map(known)))
    }));
    Ok(Array2::from_shape_fn(ids.dim(), |(token, choice)| weights[token][choice]))
}

/// One token's weights. A choice of no expert has the logit -inf, and so the score zero.
fn weigh<F: Float>(rule: GateRule, logits: &[F], chosen: &[Option<usize>]) -> Vec<F> {
    let pick =
        |values: &[F], absent: F| Vec::from_iter(chosen.iter().map(|id| id.map_or(absent, |id| values[id])));
    let mut picked = pick(&scores_of(rule.score, logits), F::zero());
    if rule.renormalize && rule.score == Score::Softmax {
        picked = softmax(&pick(logits, F::neg_infinity()));
    } else if rule.renormalize {
        let total = sum(&picked) + constant(1e-20);
        picked.iter_mut().for_each(|weight| *weight = *weight / total);
    }
    picked.into_iter().map(|weight| weight * constant(rule.scale.into())).collect()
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
        let mut scores = scores_of(rule.score, &own);
        if rule.score != Score::Softmax {
            let divisor = if rule.renormalize { sum(&scores) + constant(1e-20) } else { F::one() };
            scores.iter_mut().for_each(|score| *score = *score / divisor);
        }
        for (choice, &(id, gradient)) in chosen.iter().enumerate() {
            let place = if spans_all { id } else { choice };
            for (other, &expert) in members.iter().enumerate() {
                let is_own = if other == place { F::one() } else { F::zero() };
                let derivative = match rule.score {
                    Score::Softmax => scores[place] * (is_own - scores[other]),
                    _ if rule.renormalize => {
                        scores[place] * (is_own - scores[other]) * log_derivative(rule.score, own[other])
                    }
                    _ if other == place => scores[place] * log_derivative(rule.score, own[other]),
                    // A score that is not renormalised depends on no other logit, so not even NaN passes between them.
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

fn softplus<F: Float>(z: F) -> F {
    if z > F::zero() { z + (-z).exp().ln_1p() } else { z.exp().ln_1p() }
}

pub(super) fn scores_of<F: Float>(score: Score, logits: &[F]) -> Vec<F> {
    match score {
        Score::Softmax => softmax(logits),
        Score::Sigmoid => logits.iter().map(|&z| sigmoid(z)).collect(),
        Score::SqrtSoftplus => logits.iter().map(|&z| softplus(z).sqrt()).collect(),
        _ => unreachable!("the reference has every score of the core"),
    }
}

/// The derivative of the logarithm of a score, before any division by a sum.
pub(super) fn log_derivative<F: Float>(score: Score, z: F) -> F {
    match score {
        Score::Softmax => F::one(),
        Score::Sigmoid => sigmoid(-z),
        // This is the limit, which even f64 has reached, of a quotient that would underflow.
        Score::SqrtSoftplus if z < constant(-40.0) => constant(0.5),
        Score::SqrtSoftplus => sigmoid(z) / (softplus(z) + softplus(z)),
        _ => unreachable!("the reference has every score of the core"),
    }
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
