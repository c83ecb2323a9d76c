//! The softmax of each row's entries, and its gradient. A row is copied out as f32, and worked on there.

use std::ops::Range;

use moe_core::{Result, View, ViewMut};
use moe_sparse::contract::{SoftmaxBackwardRequest, SoftmaxRequest};

use super::operands::{Lines, Stack, along_rows, along_rows_mut};
use crate::Cpu;
use crate::matrix::{Matrix, MatrixMut};
use crate::memory::{CACHE_LINE, CacheLine};
use crate::parallel::for_each_range;
use crate::simd::floats::sum;
use crate::simd::{MAX_LANES, Simd, prefetch, with_simd};

/// A row is padded to whole groups, which are whole vectors of any set.
type Group = [f32; MAX_LANES];

/// One row of elements of a batch's values.
struct Row {
    batch: usize,
    entries: Range<usize>,
    block: usize,
    /// Its line's row of blocks within the head, and its own row within those.
    diagonal: usize,
    offset: usize,
}

impl Row {
    fn length(&self) -> usize {
        self.entries.len() * self.block
    }

    /// The row in `buffer`, and then `padding` up to whole groups.
    #[inline(always)]
    fn read<'b>(
        &self,
        simd: impl Simd,
        values: &Stack<Matrix<'_>>,
        buffer: &'b mut Vec<CacheLine>,
        padding: f32,
    ) -> &'b mut [Group] {
        buffer.resize(self.length().next_multiple_of(MAX_LANES) / 16, CacheLine([0.0; 16]));
        let floats = bytemuck::cast_slice_mut::<_, f32>(buffer);
        if let Some(last) = floats.last_chunk_mut::<MAX_LANES>() {
            last.fill(padding);
        }
        if self.block == 1 {
            values.at(self.batch, 0).read(simd, 0, self.entries.start, &mut floats[..self.length()]);
        } else {
            for (entry, piece) in self.entries.clone().zip(floats.chunks_exact_mut(self.block)) {
                let block = values.at(self.batch, entry);
                self.prefetch_next_line(&block, values.inner_stride());
                block.read(simd, self.offset, 0, piece);
            }
        }
        floats.as_chunks_mut().0
    }

    /// # Safety
    /// No other thread may use the row in `values`.
    #[inline(always)]
    unsafe fn write(&self, simd: impl Simd, values: &Stack<MatrixMut<'_>>, groups: &[Group]) {
        let floats = &groups.as_flattened()[..self.length()];
        // SAFETY: the caller's promise.
        unsafe {
            if self.block == 1 {
                return values.at(self.batch, 0).write(simd, 0, self.entries.start, floats);
            }
            for (entry, piece) in self.entries.clone().zip(floats.chunks_exact(self.block)) {
                let block = values.at(self.batch, entry);
                self.prefetch_next_line(block.as_matrix(), values.inner_stride());
                block.write(simd, self.offset, 0, piece);
            }
        }
    }

    /// Asks for the piece that lies a line of blocks further on. A row's pieces are too short for the hardware to follow.
    #[inline(always)]
    fn prefetch_next_line(&self, block: &Matrix<'_>, stride: usize) {
        let size = block.dtype().size();
        let piece =
            block.address(self.offset, 0, 0).wrapping_add(self.entries.len().wrapping_mul(stride * size));
        (0..(self.block * size).div_ceil(CACHE_LINE))
            .for_each(|line| prefetch(piece.wrapping_add(line * CACHE_LINE)));
    }

    /// How many of its elements have a column that is not past the row.
    fn visible(&self, lines: &Lines<'_>) -> usize {
        match lines.columns[self.entries.clone()].binary_search(&(self.diagonal as i32)) {
            Ok(before) => before * self.block + self.offset + 1,
            Err(before) => before * self.block,
        }
    }
}

/// Gives each row that has entries to one call of `task`, with others.
fn for_each_share(lines: &Lines<'_>, batches: usize, task: impl Fn(&mut dyn Iterator<Item = Row>) + Sync) {
    let Lines { block, rows, .. } = *lines;
    let line_bytes = 16 * block * block * lines.columns.len().div_ceil(lines.count());
    for_each_range(batches * lines.count(), line_bytes, |range| {
        let own = range
            .map(|index| (index / lines.count(), index % lines.count()))
            .filter(|&(_, line)| !lines.entries(line).is_empty());
        task(&mut own.flat_map(|(batch, line)| {
            let (entries, diagonal) = (lines.entries(line), line % rows);
            (0..block).map(move |offset| Row { batch, entries: entries.clone(), block, diagonal, offset })
        }));
    });
}

fn input<'a>(lines: &Lines<'_>, values: View<'a, Cpu>) -> Result<Stack<Matrix<'a>>> {
    if lines.block == 1 { along_rows(values) } else { Ok(values.into()) }
}

fn output<'a>(lines: &Lines<'_>, values: ViewMut<'a, Cpu>) -> Result<Stack<MatrixMut<'a>>> {
    if lines.block == 1 { along_rows_mut(values) } else { Ok(values.into()) }
}

pub(super) fn forward(cpu: &Cpu, request: SoftmaxRequest<'_, Cpu>) -> Result<()> {
    let SoftmaxRequest { out, index, x, scale, causal, .. } = request;
    let lines = Lines::new(index);
    let (out, x) = (output(&lines, out)?, input(&lines, x)?);
    for_each_share(&lines, x.counts[0], |rows| {
        let mut buffer = Vec::new();
        with_simd!(cpu, |simd| for row in rows {
            let groups = row.read(simd, &x, &mut buffer, f32::NEG_INFINITY);
            if causal {
                groups.as_flattened_mut()[row.visible(&lines)..].fill(f32::NEG_INFINITY);
            }
            normalize(simd, groups.as_flattened_mut(), scale);
            // SAFETY: each row has one thread.
            unsafe { row.write(simd, &out, groups) };
        });
    });
    Ok(())
}

#[inline(always)]
fn normalize<S: Simd>(simd: S, row: &mut [f32], scale: f32) {
    // Starting from a finite value makes a row of -inf come out as zeros.
    let (mut largest, mut sums) = (simd.splat(f32::MIN), simd.splat(0.0));
    // SAFETY: each chunk is a vector.
    unsafe {
        for values in row.chunks_exact(S::LANES) {
            largest = simd.maximum(simd.load(values.as_ptr()), largest);
        }
        let (offset, scale) = (simd.splat(-simd.largest(largest)), simd.splat(scale));
        for values in row.chunks_exact_mut(S::LANES) {
            let powers =
                simd.exp_nonpositive(simd.multiply(simd.add(simd.load(values.as_ptr()), offset), scale));
            simd.store(values.as_mut_ptr(), powers);
            sums = simd.add(sums, powers);
        }
        let total = simd.sum(sums);
        let factor = simd.splat(if total == 0.0 { 0.0 } else { total.recip() });
        for values in row.chunks_exact_mut(S::LANES) {
            simd.store(values.as_mut_ptr(), simd.multiply(simd.load(values.as_ptr()), factor));
        }
    }
}

pub(super) fn backward(cpu: &Cpu, request: SoftmaxBackwardRequest<'_, Cpu>) -> Result<()> {
    let SoftmaxBackwardRequest { out, index, gradient, probabilities, scale, .. } = request;
    let lines = Lines::new(index);
    let (out, gradient, probabilities) =
        (output(&lines, out)?, input(&lines, gradient)?, input(&lines, probabilities)?);
    let weigh = |share: f32, value: f32| if share == 0.0 { 0.0 } else { share * value };
    for_each_share(&lines, gradient.counts[0], |rows| {
        let (mut values, mut shares) = (Vec::new(), Vec::new());
        with_simd!(cpu, |simd| for row in rows {
            let values = row.read(simd, &gradient, &mut values, 0.0);
            let (shares, mut sums) = (row.read(simd, &probabilities, &mut shares, 0.0), [0.0; MAX_LANES]);
            for (values, shares) in values.iter().zip(&*shares) {
                (0..MAX_LANES).for_each(|index| sums[index] += weigh(shares[index], values[index]));
            }
            let mean = sum(&mut sums);
            for (value, &share) in values.as_flattened_mut().iter_mut().zip(shares.as_flattened()) {
                *value = scale * weigh(share, *value - mean);
            }
            // SAFETY: each row has one thread.
            unsafe { row.write(simd, &out, values) };
        });
    });
    Ok(())
}
