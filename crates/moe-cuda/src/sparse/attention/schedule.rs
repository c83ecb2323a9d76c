//! The order of a pass's lines, and the cutting of long ones, so that the card stays full to the end.

use crate::jit::cuda_struct;

/// With more items than this for each worker, keeping a head in L2 matters more than a level end.
const FEW_ROUNDS: f64 = 4.0;

cuda_struct! {
    /// schedule.cuh explains the fields.
    pub(super) struct AttentionSchedule {
        order: u64,
        counter: u64,
        lines: u32,
        leading_lines: u32,
        long_lines: u32,
        parts: u32,
        copies: u32,
        copies_together: u32,
    }
}

/// The lines of a pass. Lengths are in entries.
#[derive(Clone, Copy)]
pub(super) struct Lines<'a> {
    pub falling_lengths: &'a [usize],
    pub total_length: usize,
    /// How many are over twice the mean length.
    pub leading: usize,
    /// Of each line.
    pub copies: usize,
    pub block: usize,
}

/// How the lines become items of work.
#[derive(Clone, Copy)]
pub(super) struct Schedule {
    lines: usize,
    leading: usize,
    long_lines: usize,
    parts: usize,
    copies: usize,
    has_many_items: bool,
}

impl Schedule {
    /// For a card that works on `workers` items at once.
    pub fn new(lines: Lines<'_>, workers: f64) -> Self {
        let Lines { falling_lengths: lengths, total_length, leading, copies, block } = lines;
        let share = total_length as f64 * copies as f64 / workers;
        let mean = total_length as f64 / lengths.len() as f64;
        // A line is long if it could finish well after the rest. Below `shortest`, merging costs more than it saves.
        let shortest = if block == 1 { 256 } else { 2048 / block };
        let limit = ((share / 2.0).max((2.0 * mean).min(1.25 * share)) as usize).max(shortest);
        let long_lines = lengths.partition_point(|&length| length > limit);
        // The second term bounds the partial results by the size of the card.
        let most_parts = |long_copies: usize| ((FEW_ROUNDS * workers) as usize / long_copies).max(2);
        let parts = match long_lines {
            0 => 1,
            _ => lengths[0].div_ceil(limit).min(most_parts(long_lines * copies)),
        };
        let own = Self { lines: lengths.len(), leading, long_lines, parts, copies, has_many_items: false };
        Self { has_many_items: own.items() as f64 > FEW_ROUNDS * workers, ..own }
    }

    /// The copies of the lines that are cut.
    pub fn long_copies(&self) -> usize {
        self.long_lines * self.copies
    }

    /// Each of these leaves a partial result.
    pub fn long_items(&self) -> usize {
        self.long_copies() * self.parts
    }

    pub fn items(&self) -> usize {
        self.long_items() + (self.lines - self.long_lines) * self.copies
    }

    /// Whether the lines go head by head. That order has only the leading lines in front, where the long ones must be.
    pub fn is_by_head(&self) -> bool {
        self.has_many_items && self.long_lines <= self.leading
    }

    /// The items must be fewer than 2^31.
    pub fn argument(&self, order: u64, counter: u64) -> AttentionSchedule {
        AttentionSchedule {
            order,
            counter,
            lines: self.lines as u32,
            leading_lines: self.leading.max(self.long_lines) as u32,
            long_lines: self.long_lines as u32,
            parts: self.parts as u32,
            copies: self.copies as u32,
            copies_together: if self.has_many_items { 1 } else { self.copies as u32 },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schedule(falling_lengths: &[usize], copies: usize) -> Schedule {
        let total_length = falling_lengths.iter().sum();
        Schedule::new(Lines { falling_lengths, total_length, leading: 0, copies, block: 128 }, 132.0)
    }

    #[test]
    fn only_lines_that_would_finish_late_are_cut() {
        assert_eq!(schedule(&[25; 512], 8).long_items(), 0);
        let mut window = [10; 128];
        window[0] = 128;
        let cut = schedule(&window, 8);
        assert_eq!((cut.long_copies(), cut.parts, cut.items()), (8, 4, 8 * (127 + 4)));
    }

    #[test]
    fn partial_results_do_not_grow_with_the_entries() {
        for length in [1 << 10, 1 << 20] {
            assert!((64..=4 * 132).contains(&schedule(&[length], 1).long_items()));
        }
    }
}
