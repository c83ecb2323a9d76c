//! Repacked copies of a dense operand, made for a few of its matrices at a time.

use std::ops::Range;
use std::sync::Mutex;

use moe_core::Result;
use rayon::prelude::*;

use crate::memory::{CACHE_LINE, zeroed};
use crate::parallel::for_each_task;

/// Small matrices are packed together up to this many floats: enough to feed all threads, and to stay in a cache.
const ROUND_FLOATS: usize = 1 << 19;
/// Fewer floats than this are not worth another thread.
const TASK_FLOATS: usize = 1 << 13;

/// With this many matrices for each thread, whole ones balance well enough.
const MATRICES_PER_THREAD: usize = 4;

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
        let (mut buffer, skipped) = self.allocate(count)?;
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

    /// Whether [`for_each_matrix`](Self::for_each_matrix) keeps all threads busy, and its copies are small.
    pub fn suit_one_thread_each(&self) -> bool {
        self.matrices >= MATRICES_PER_THREAD * rayon::current_num_threads()
            && (1..=ROUND_FLOATS).contains(&self.length())
    }

    /// [`for_each_round`](Self::for_each_round), where one thread packs a matrix and calls `compute(matrix, floats)`.
    /// The copy then never leaves that core's cache.
    pub fn for_each_matrix(
        &self,
        pack: impl Fn(usize, usize, &mut [f32]) + Sync,
        compute: impl Fn(usize, &[f32]) + Sync,
    ) -> Result<()> {
        let threads = rayon::current_num_threads();
        let (mut buffer, skipped) = self.allocate(threads)?;
        let (copies, matrices) =
            (Mutex::new(buffer[skipped..].chunks_exact_mut(self.length())), Mutex::new(0..self.matrices));
        for_each_task(threads, |_| {
            let floats = next_of(&copies).expect("each thread has a copy");
            while let Some(matrix) = next_of(&matrices) {
                floats
                    .chunks_exact_mut(self.part_length)
                    .enumerate()
                    .for_each(|(index, part)| pack(matrix, index, part));
                compute(matrix, floats);
            }
        });
        Ok(())
    }

    /// Room for this many copies, and where in it the first cache line starts.
    fn allocate(&self, copies: usize) -> Result<(Vec<f32>, usize)> {
        let buffer = zeroed::<f32>((copies * self.length()).saturating_add(CACHE_LINE))?;
        let skipped = buffer.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
        Ok((buffer, skipped))
    }
}

fn next_of<I: Iterator>(shared: &Mutex<I>) -> Option<I::Item> {
    shared.lock().expect("nothing panics while it is locked").next()
}
