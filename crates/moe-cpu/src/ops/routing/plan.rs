//! A stable counting sort of pairs by expert. One thread does it: it moves a few bytes a pair, next to a whole row.

use moe_core::Result;
use moe_core::contract::{Choices, PlanOutputs, PlanRequest};

use crate::matrix::{Matrix, indices_mut};
use crate::{Cpu, unsupported};

/// The pairs that have an expert, each with it, in the order to keep.
struct Queue<'a> {
    entries: &'a mut [[i32; 2]],
    length: usize,
}

impl Queue<'_> {
    /// Has no branch, because which entries of a mask are set cannot be predicted.
    #[inline(always)]
    fn offer(&mut self, pair: usize, expert: i64, is_kept: bool) {
        self.entries[self.length] = [pair as i32, expert as i32];
        self.length += usize::from(is_kept);
    }

    /// `choose(column, entry)` gives a pair's expert, and whether it has one.
    fn read_choices(&mut self, choices: Matrix<'_>, choose: impl Fn(usize, i64) -> (i64, bool)) {
        let mut buffer = [0; 128];
        for token in 0..choices.rows() {
            for first in (0..choices.columns()).step_by(buffer.len()) {
                let chunk = &mut buffer[..(choices.columns() - first).min(128)];
                choices.read_integers(token, first, chunk);
                for (&entry, column) in chunk.iter().zip(first..) {
                    let (expert, is_kept) = choose(column, entry);
                    self.offer(token * choices.columns() + column, expert, is_kept);
                }
            }
        }
    }

    /// Skips a position whose pair is out of range or was listed before. It overwrites `listed`.
    fn read_sorted(&mut self, indices: Matrix<'_>, bins: Matrix<'_>, listed: &mut [i32]) {
        listed.fill(0);
        let mut bin = 0;
        for position in 0..indices.columns() {
            while bin < bins.columns() && bins.integer(0, bin) <= position as i64 {
                bin += 1;
            }
            let pair = usize::try_from(indices.integer(0, position)).unwrap_or(usize::MAX);
            let is_first = listed.get_mut(pair).is_some_and(|slot| std::mem::replace(slot, 1) == 0);
            self.offer(pair, bin as i64, is_first && bin < bins.columns());
        }
    }
}

pub(super) fn scratch_length(pairs: usize, experts: usize) -> usize {
    experts + 2 * pairs
}

pub(super) fn plan(request: PlanRequest<'_, Cpu>) -> Result<()> {
    let PlanRequest { out, choices, rule, .. } = request;
    let PlanOutputs { row_of_pair, pair_of_row, starts, lengths, counts, scratch, .. } = out;
    let [row_of_pair, pair_of_row, starts, lengths, counts, scratch] =
        [row_of_pair, pair_of_row, starts, lengths, counts, scratch].map(indices_mut);
    let (placed, entries) = scratch.split_at_mut(rule.experts);
    let mut queue = Queue { entries: entries.as_chunks_mut().0, length: 0 };
    match choices {
        Choices::Ids(ids) => {
            queue.read_choices(Matrix::new(ids), |_, id| (id, (id as u64) < rule.experts as u64))
        }
        Choices::Mask(mask) => queue.read_choices(Matrix::new(mask), |expert, set| (expert as i64, set != 0)),
        Choices::Sorted { indices, bins } => {
            queue.read_sorted(Matrix::new(indices), Matrix::new(bins), row_of_pair)
        }
        _ => return Err(unsupported("routing", "this kind of choices")),
    }
    let entries = &queue.entries[..queue.length];
    counts.fill(0);
    entries.iter().for_each(|&[_, expert]| counts[expert as usize] += 1);

    let (mut next_row, mut room) = (0, rule.max_pairs.unwrap_or(usize::MAX));
    for (expert, &count) in counts.iter().enumerate() {
        let length = (count as usize).min(rule.capacity.unwrap_or(room));
        (starts[expert], lengths[expert]) = (next_row as i32, length as i32);
        next_row += rule.capacity.unwrap_or(length.next_multiple_of(rule.multiple));
        room -= length;
    }

    placed.fill(0);
    pair_of_row.fill(-1);
    row_of_pair.fill(-1);
    for &[pair, expert] in entries {
        let expert = expert as usize;
        if placed[expert] < lengths[expert] {
            let row = starts[expert] + placed[expert];
            (row_of_pair[pair as usize], pair_of_row[row as usize]) = (row, pair);
            placed[expert] += 1;
        }
    }
    Ok(())
}
