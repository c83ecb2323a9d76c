//! The planner.

use std::collections::HashSet;
use std::ops::Range;

use moe_core::{Result, RoutingSpec};
use ndarray::{Array2, ArrayView2};

use super::expect_shape;

/// A [`Routing`](moe_core::Routing) on the host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub(super) row_of_pair: Array2<Option<usize>>,
    pub(super) pair_of_row: Vec<Option<usize>>,
    groups: Vec<Range<usize>>,
    counts: Vec<usize>,
}

impl Plan {
    /// `[T, K]`: each pair's row, unless it was dropped.
    pub fn row_of_pair(&self) -> ArrayView2<'_, Option<usize>> {
        self.row_of_pair.view()
    }

    /// Each row's pair, unless it is unused.
    pub fn pair_of_row(&self) -> &[Option<usize>] {
        &self.pair_of_row
    }

    /// Each expert's rows.
    pub fn groups(&self) -> &[Range<usize>] {
        &self.groups
    }

    /// The pairs that chose each expert, before any was dropped.
    pub fn counts(&self) -> &[usize] {
        &self.counts
    }
}

/// Sorts the pairs of `ids`, `[T, K]`, by expert. See [`moe_core::Routing`].
///
/// For a mask, give `[T, E]` with each column's own number where the mask is set, and -1 elsewhere.
pub fn plan(ids: ArrayView2<'_, i64>, spec: RoutingSpec) -> Result<Plan> {
    place(ids.iter().copied().enumerate(), ids.dim(), spec)
}

/// See [`moe_core::Routing::from_indices`].
pub fn plan_from_indices(indices: &[i64], bins: &[i64], top_k: usize, spec: RoutingSpec) -> Result<Plan> {
    let tokens = indices.len() / top_k.max(1);
    expect_shape("routing", "indices", &[indices.len()], &[tokens * top_k])?;
    let mut listed = HashSet::new();
    let firsts = indices
        .iter()
        .zip(0..)
        .filter(|&(&pair, _)| (0..indices.len() as i64).contains(&pair) && listed.insert(pair));
    let bin = |position| bins.iter().position(|&end| position < end).map_or(-1, |bin| bin as i64);
    place(firsts.map(|(&pair, position)| (pair as usize, bin(position))), (tokens, top_k), spec)
}

/// Gives rows to `choices`, each a pair and its id, in their order.
fn place(
    choices: impl Iterator<Item = (usize, i64)>,
    (tokens, top_k): (usize, usize),
    spec: RoutingSpec,
) -> Result<Plan> {
    let rule = spec.rule(tokens * top_k)?;
    let mut queues = vec![Vec::new(); rule.experts];
    for (pair, id) in choices {
        if let Some(queue) = usize::try_from(id).ok().and_then(|expert| queues.get_mut(expert)) {
            queue.push(pair);
        }
    }

    let limit = (tokens * top_k).min(rule.max_pairs.unwrap_or(usize::MAX));
    let (mut pair_of_row, mut groups, mut kept) = (Vec::new(), Vec::new(), 0);
    for queue in &queues {
        let (start, length) =
            (pair_of_row.len(), queue.len().min(rule.capacity.unwrap_or(limit - kept.min(limit))));
        pair_of_row.extend(queue[..length].iter().copied().map(Some));
        pair_of_row.resize(start + rule.capacity.unwrap_or(length.next_multiple_of(rule.multiple)), None);
        groups.push(start..start + length);
        kept += length;
    }
    if rule.capacity.is_none() {
        let worst_padding = rule.experts.min(limit) * (rule.multiple - 1);
        pair_of_row.resize((limit + worst_padding) / rule.multiple * rule.multiple, None);
    }

    let mut row_of_pair = Array2::from_elem((tokens, top_k), None);
    for (row, pair) in pair_of_row.iter().enumerate() {
        if let Some(pair) = pair {
            row_of_pair[[pair / top_k, pair % top_k]] = Some(row);
        }
    }
    Ok(Plan { row_of_pair, pair_of_row, groups, counts: queues.iter().map(Vec::len).collect() })
}
