//! The router, the planner and the ops on integers.

use moe_core::DType::{F32, I32};
use moe_core::{Backend, Gate, GroupScore, Groups, Routing, RoutingSpec, Tensor};

use super::{INFINITY, NAN, expect, matrix};
use crate::suite::placed::upload;
use crate::suite::{Outcome, Scenario};

pub fn all<B: Backend>() -> Vec<Scenario<B>> {
    vec![
        ("non_finite_logits", non_finite_logits),
        ("ties", ties),
        ("strided_logits", strided_logits),
        ("group_mask", group_mask),
        ("bias_is_not_in_the_weights", bias_is_not_in_the_weights),
        ("the_id_minus_one", the_id_minus_one),
        ("row_cap", row_cap),
        ("megablocks_by_hand", megablocks_by_hand),
        ("sorted_chunks", sorted_chunks),
        ("extreme_integers", extreme_integers),
        ("a_sum_of_ones", a_sum_of_ones),
    ]
}

fn non_finite_logits<B: Backend>(device: &B) -> Outcome {
    let rows = [
        [NAN; 4],
        [-INFINITY, -INFINITY, 5.0, -INFINITY],
        [NAN, 1.0, 2.0, NAN],
        [-INFINITY; 4],
        [0.0, INFINITY, 3.0, 3.0],
    ];
    let top = moe_core::top_k(
        device,
        &matrix(device, F32, 5, rows.as_flattened())?,
        Gate::softmax(2).renormalize(),
    )?;
    expect(device, &top.experts, &[0.0, 1.0, 2.0, 0.0, 2.0, 1.0, 0.0, 1.0, 1.0, 2.0])?;
    expect(device, &top.weights, &[NAN, NAN, 1.0, 0.0, 0.731_058_6, 0.268_941_4, 0.0, 0.0, 1.0, 0.0])
}

fn ties<B: Backend>(device: &B) -> Outcome {
    let choose = |logits: &[f64], gate| {
        Outcome::Ok(moe_core::top_k(device, &matrix(device, F32, 1, logits)?, gate)?.experts)
    };
    expect(device, &choose(&[0.0; 384], Gate::softmax(3))?, &[0.0, 1.0, 2.0])?;
    expect(
        device,
        &choose(&[0.0; 384], Gate::sigmoid(3).groups(192, 2, GroupScore::BestTwo))?,
        &[0.0, 1.0, 2.0],
    )?;
    expect(device, &choose(&[-0.0, 0.0], Gate::softmax(1))?, &[0.0])?;
    // Both sigmoids round to one, but the logits do not tie.
    expect(device, &choose(&[30.0, 40.0], Gate::sigmoid(1))?, &[1.0])?;
    expect(device, &choose(&(0..100).map(f64::from).collect::<Vec<_>>(), Gate::softmax(1))?, &[99.0])
}

fn strided_logits<B: Backend>(device: &B) -> Outcome {
    let logits = matrix(device, F32, 2, &[1.0, 2.0, 99.0, 4.0, 3.0, 99.0])?;
    expect(
        device,
        &moe_core::top_k(device, logits.view().narrow(1, 0, 2)?, Gate::softmax(1))?.experts,
        &[1.0, 0.0],
    )
}

fn group_mask<B: Backend>(device: &B) -> Outcome {
    let bias = upload(device, F32, &[-1.0, -1.1, -2.0, -2.0], &[4])?;
    let gate = Gate::sigmoid(2).groups(2, 1, GroupScore::BestTwo).with_selection_bias(&bias);
    expect(device, &moe_core::top_k(device, &matrix(device, F32, 1, &[0.0; 4])?, gate)?.experts, &[0.0, 1.0])
}

fn bias_is_not_in_the_weights<B: Backend>(device: &B) -> Outcome {
    let bias = upload(device, F32, &[0.0, 1.0, 2.0], &[3])?;
    let top = moe_core::top_k(
        device,
        &matrix(device, F32, 1, &[0.0; 3])?,
        Gate::sigmoid(2).renormalize().with_selection_bias(&bias),
    )?;
    expect(device, &top.experts, &[2.0, 1.0])?;
    expect(device, &top.weights, &[0.5, 0.5])
}

fn the_id_minus_one<B: Backend>(device: &B) -> Outcome {
    let routing = Routing::new(device, &matrix(device, I32, 3, &[1.0, -1.0, 0.0])?, RoutingSpec::new(2))?;
    expect(device, routing.counts(), &[1.0, 1.0])?;
    let rows = moe_core::gather(device, &matrix(device, F32, 3, &[10.0, 20.0, 30.0])?, &routing)?;
    expect(device, &moe_core::scatter(device, &rows, &routing)?, &[10.0, 0.0, 30.0])
}

fn row_cap<B: Backend>(device: &B) -> Outcome {
    let routing = Routing::new(
        device,
        &matrix(device, I32, 4, &[1.0, 0.0, 1.0, 0.0])?,
        RoutingSpec::new(2).max_pairs(3),
    )?;
    let rows = moe_core::gather(device, &matrix(device, F32, 4, &[1.0, 2.0, 3.0, 4.0])?, &routing)?;
    expect(device, &rows, &[2.0, 4.0, 1.0])?;
    expect(device, &moe_core::scatter(device, &rows, &routing)?, &[1.0, 2.0, 0.0, 4.0])
}

fn megablocks_by_hand<B: Backend>(device: &B) -> Outcome {
    let ids = upload(device, I32, &[2.0, 0.0, 0.0, 2.0, 2.0, 0.0], &[6])?;
    let (sorted, counts) = (moe_core::sort(device, &ids, Some(2))?, moe_core::histogram(device, &ids, 3)?);
    expect(device, &sorted.positions, &[1.0, 2.0, 5.0, 0.0, 3.0, 4.0])?;
    expect(device, &moe_core::exclusive_cumsum(device, &counts)?, &[0.0, 3.0, 3.0])?;
    expect(device, &moe_core::round_up(device, &counts, 2)?, &[4.0, 0.0, 4.0])?;
    let (bins, x) =
        (moe_core::inclusive_cumsum(device, &counts)?, matrix(device, F32, 3, &[10.0, 20.0, 30.0])?);
    let layouts: [(_, &[f64]); 2] = [
        (RoutingSpec::new(3).pad_to(2), &[10.0, 20.0, 30.0, 0.0, 10.0, 20.0, 30.0, 0.0]),
        (RoutingSpec::new(3).capacity_factor(1.25, 6)?, &[10.0, 20.0, 0.0, 0.0, 10.0, 20.0]),
    ];
    for (spec, expected) in layouts {
        let routing = Routing::from_indices(device, &sorted.positions, &bins, 2, spec)?;
        expect(device, &moe_core::gather(device, &x, &routing)?, expected)?;
    }
    Ok(())
}

fn sorted_chunks<B: Backend>(device: &B) -> Outcome {
    let (sizes, order) = (
        upload(device, I32, &[1.0, 0.0, 2.0, 2.0], &[4])?,
        upload(device, I32, &[2.0, 3.0, 1.0, 0.0], &[4])?,
    );
    let (routing, x) = (Routing::from_chunks(device, &sizes, &order, 5)?, [1.0, 2.0, 3.0, 4.0, 5.0]);
    let rows = moe_core::gather(device, &matrix(device, F32, 5, &x)?, &routing)?;
    expect(device, &rows, &[2.0, 3.0, 4.0, 5.0, 1.0])?;
    expect(device, &moe_core::scatter(device, &rows, &routing)?, &x)
}

/// The cases' f64 values cannot hold these.
fn extreme_integers<B: Backend>(device: &B) -> Outcome {
    let x = Tensor::from_slice(device, &[i64::MAX, 1, i64::MIN, -1, i64::MAX - 1], &[5])?;
    let results = [
        (moe_core::sort(device, &x, None)?.keys, [i64::MIN, -1, 1, i64::MAX - 1, i64::MAX]),
        (moe_core::sort(device, &x, Some(63))?.keys, [i64::MIN, 1, i64::MAX - 1, i64::MAX, -1]),
        (moe_core::inclusive_cumsum(device, &x)?, [i64::MAX, i64::MIN, 0, -1, i64::MAX - 2]),
        (moe_core::round_up(device, &x, 2)?, [i64::MIN, 2, i64::MIN, 0, i64::MAX - 1]),
    ];
    for (result, expected) in results {
        if result.to_vec::<i64>()? != expected {
            return Err(format!("got {:?}, expected {expected:?}", result.to_vec::<i64>()?).into());
        }
    }
    expect(device, &moe_core::histogram(device, &x, 2)?, &[0.0, 1.0])?;
    expect(
        device,
        Groups::from_device_sizes(device, x.view().narrow(0, 1, 4)?, 7)?.lengths(),
        &[1.0, 0.0, 0.0, 6.0],
    )
}

/// A hundred is no multiple of any subgroup's width.
fn a_sum_of_ones<B: Backend>(device: &B) -> Outcome {
    let sums = moe_core::inclusive_cumsum(device, &matrix(device, I32, 1, &[1.0; 100])?)?;
    expect(device, &sums, &(1..=100).map(f64::from).collect::<Vec<_>>())
}
