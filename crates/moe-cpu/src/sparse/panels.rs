//! Repacked copies of a dense operand, made for a few of its matrices at a time.

use std::ops::Range;

use moe_core::Result;
use rayon::prelude::*;

use crate::memory::{CACHE_LINE, zeroed};

/// Small matrices are packed together up to this many floats: enough to feed all threads, and to stay in a cache.
const ROUND_FLOATS: usize = 1 << 19;
/// Fewer floats than this are not worth another thread.
const TASK_FLOATS: usize = 1 << 13;

/// Each matrix's copy is `parts` parts of `part_length` floats.
#[derive(Clone, Copy)]
pub(super) struct Panels {
    pub matrices: usize,
    pub parts: usize,
    pub part_length: usize,
}

impl Panels {
    /// The floats of one matrix's copy.
    pub fn length(&self) -> usize {
        self.parts.saturating_mul(self.part_length)
    }

    /// For each round of matrices, calls `pack(matrix, part, floats)` on all their parts, and then
    /// `compute(matrices, floats)`. Floats that `pack` never writes are zero. It can fail only before the first call.
    pub fn for_each_round(
        &self,
        pack: impl Fn(usize, usize, &mut [f32]) + Sync,
        mut compute: impl FnMut(Range<usize>, &[f32]),
    ) -> Result<()> {
        let count = (ROUND_FLOATS / self.length().max(1)).clamp(1, self.matrices);
        let mut buffer = zeroed::<f32>((count * self.length()).saturating_add(CACHE_LINE))?;
        let skipped = buffer.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
        let part_length = self.part_length.max(1);
        for first in (0..self.matrices).step_by(count) {
            let matrices = first..self.matrices.min(first + count);
            let floats = &mut buffer[skipped..][..matrices.len() * self.length()];
            let parts =
                floats.par_chunks_exact_mut(part_length).with_min_len(TASK_FLOATS.div_ceil(part_length));
            parts
                .enumerate()
                .for_each(|(index, part)| pack(first + index / self.parts, index % self.parts, part));
            compute(matrices, floats);
        }
        Ok(())
    }
}
