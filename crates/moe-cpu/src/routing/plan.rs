//! A stable counting sort of pairs by expert. One thread does it: it moves 12 bytes a pair, next to a whole row.

use moe_core::Result;
use moe_core::contract::{Choices, PlanRequest};

use crate::matrix::{Matrix, indices_mut};
use crate::{Cpu, unsupported};

pub(super) fn plan(request: PlanRequest<'_, Cpu>) -> Result<()> {
    let PlanRequest { row_of_pair, pair_of_row, starts, lengths, counts, scratch, choices, rule, .. } =
        request;
    let [row_of_pair, pair_of_row, starts, lengths, counts, placed] =
        [row_of_pair, pair_of_row, starts, lengths, counts, scratch].map(indices_mut);

    // Until they are placed, pairs hold their experts.
    match choices {
        Choices::Ids(ids) => {
            let experts = 0..rule.experts as i64;
            read_experts(
                Matrix::new(ids),
                row_of_pair,
                |_, id| if experts.contains(&id) { id as i32 } else { -1 },
            );
        }
        Choices::Mask(mask) => {
            read_experts(
                Matrix::new(mask),
                row_of_pair,
                |expert, set| if set != 0 { expert as i32 } else { -1 },
            );
        }
        _ => return Err(unsupported("routing", "this kind of choices")),
    }
    counts.fill(0);
    row_of_pair.iter().filter(|&&expert| expert >= 0).for_each(|&expert| counts[expert as usize] += 1);

    let (mut next_row, mut room) = (0, rule.max_pairs.unwrap_or(usize::MAX));
    for (expert, &count) in counts.iter().enumerate() {
        let length = (count as usize).min(rule.capacity.unwrap_or(room));
        (starts[expert], lengths[expert]) = (next_row as i32, length as i32);
        next_row += rule.capacity.unwrap_or(length.next_multiple_of(rule.multiple));
        room -= length;
    }

    placed.fill(0);
    pair_of_row.fill(-1);
    for (pair, slot) in row_of_pair.iter_mut().enumerate() {
        let Ok(expert) = usize::try_from(*slot) else { continue };
        *slot = -1;
        if placed[expert] < lengths[expert] {
            *slot = starts[expert] + placed[expert];
            pair_of_row[*slot as usize] = pair as i32;
            placed[expert] += 1;
        }
    }
    Ok(())
}

/// `experts[pair] = expert_of(column, entry)`.
fn read_experts(choices: Matrix<'_>, experts: &mut [i32], expert_of: impl Fn(usize, i64) -> i32) {
    let mut entries = [0; 64];
    for (token, experts) in experts.chunks_mut(choices.columns.max(1)).enumerate() {
        for (run, first) in experts.chunks_mut(entries.len()).zip((0..).step_by(entries.len())) {
            choices.read_integers(token, first, &mut entries[..run.len()]);
            for (offset, expert) in run.iter_mut().enumerate() {
                *expert = expert_of(first + offset, entries[offset]);
            }
        }
    }
}
