//! The router losses.

use moe_core::contract::*;
use moe_core::*;
use moe_cpu::reference;
use ndarray::{Array1, Array2, ArrayView1, Axis, arr1, arr2};

use super::host::*;

/// One choice by `score`, which is not renormalised.
fn plain_gate(score: Score) -> Result<Gate> {
    let mut rule = Gate::softmax(1).rule(1)?;
    rule.score = score;
    Ok(rule.into())
}

/// The derivative of the logarithm of each score of a token, before any division by a sum.
fn log_derivatives(logits: ArrayView1<'_, f64>, score: Score) -> Result<Array1<f64>> {
    if score == Score::Softmax {
        return Ok(Array1::ones(logits.len()));
    }
    // Any other score depends on its own logit alone, so each can pass for a token with one expert.
    let (alone, gate) = (logits.insert_axis(Axis(1)), plain_gate(score)?);
    let (ids, scores) = reference::top_k(alone, gate, None)?;
    let reciprocals = scores.mapv(|score| score.max(f64::MIN_POSITIVE).recip());
    Ok(reference::top_k_backward(reciprocals.view(), alone, ids.view(), gate)?.remove_axis(Axis(1)))
}

/// The reference's losses, and the number of tokens in them.
fn losses_of<B: Host>(
    tokens: &ScoredTokens<'_, B>,
    ids: &Array2<i64>,
) -> Result<(reference::RouterLosses<f64>, i64)> {
    let mask = match tokens.mask {
        Some(mask) => integers(mask).into_iter().map(|byte| byte != 0).collect(),
        None => Array1::from_elem(ids.nrows(), true),
    };
    let losses = reference::router_losses(
        floats(tokens.logits).mapv(f64::from).view(),
        ids.view(),
        mask.view(),
        plain_gate(tokens.score)?,
    )?;
    Ok((losses, mask.mapv(i64::from).sum()))
}

pub fn losses<B: Host>(request: &mut LossesRequest<'_, B>) -> Result<()> {
    let (own, tokens) = losses_of(&request.tokens, &integer_matrix(request.ids))?;
    let experts = own.counts.len();
    let mut counts: Array1<_> = own.counts.iter().map(|&count| count as i64).chain([tokens]).collect();
    let mut sums: Array1<_> = own.probability_sums.into_iter().chain([own.z_loss * tokens as f64]).collect();
    let mut out = request.sums.view_mut().reshape(&[1, experts + 1])?;
    if request.add {
        counts += &Array1::from(integers(request.counts.view()));
        sums += &floats(out.view()).row(0).mapv(f64::from);
    }
    let total = counts[experts].max(1) as f64;
    let balance: f64 = (0..experts).map(|expert| counts[expert] as f64 * sums[expert] / total / total).sum();
    store(
        &mut request.losses.view_mut().reshape(&[1, 2])?,
        &arr2(&[[balance * experts as f64, sums[experts] / total]]).mapv(|loss| loss as f32),
    )?;
    store_integers(&mut request.counts, counts)?;
    store(&mut out, &sums.mapv(|sum| sum as f32).insert_axis(Axis(0)))
}

pub fn losses_backward<B: Host>(request: &mut LossesBackwardRequest<'_, B>) -> Result<()> {
    let (counts, [balance, z]) = (integers(request.counts), request.factors.map(f64::from));
    let (logits, mut out) = (floats(request.tokens.logits).mapv(f64::from), floats(request.out.view()));
    let mask = request.tokens.mask.map_or(vec![1; logits.nrows()], integers);
    let (experts, total) = (logits.ncols(), counts[logits.ncols()] as f64);
    let factors =
        Array1::from_shape_fn(experts, |expert| (experts as i64 * counts[expert]) as f64 / total / total);
    let alone = |token: usize, gate| {
        let row = logits.row(token).insert_axis(Axis(0));
        reference::router_losses(row, Array2::zeros((1, 0)).view(), arr1(&[true]).view(), gate)
    };
    out.fill(0.0);
    for token in (0..logits.nrows()).filter(|&token| mask[token] != 0 && total > 0.0) {
        let own = alone(token, plain_gate(request.tokens.score)?)?;
        let derivatives = log_derivatives(logits.row(token), request.tokens.score)?;
        let grad_balance =
            (&factors - factors.dot(&own.probability_sums)) * own.probability_sums * derivatives;
        out.row_mut(token).assign(
            &(grad_balance * balance + &own.z_gradient.row(0) * (z / total)).mapv(|value| value as f32),
        );
    }
    store(&mut request.out, &out)
}
