//! The softmax of each row's entries, and its gradient. A row is copied out as f32, and worked on there.

use std::ops::Range;

use moe_core::{Result, View, ViewMut};
use moe_sparse::contract::{SoftmaxBackwardRequest, SoftmaxRequest};

use super::operands::{Lines, Stack, along_rows, along_rows_mut};
use crate::Cpu;
use crate::floats::{exp, sum};
use crate::matrix::{Matrix, MatrixMut};
use crate::parallel::for_each_range;
use crate::simd::{MAX_LANES, Simd, with_simd};

/// Below this, `exp` stops falling, and the true value is too small for a normal f32.
const LOWEST_EXPONENT: f32 = -87.0;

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

    /// Fills `floats` with the row, and then with `padding` up to whole vectors.
    #[inline(always)]
    fn read(&self, simd: impl Simd, values: &Stack<Matrix<'_>>, floats: &mut Vec<f32>, padding: f32) {
        floats.resize(self.length().next_multiple_of(MAX_LANES), 0.0);
        let (own, rest) = floats.split_at_mut(self.length());
        rest.fill(padding);
        if self.block == 1 {
            return values.at(self.batch, 0).read(simd, 0, self.entries.start, own);
        }
        for (entry, piece) in self.entries.clone().zip(own.chunks_exact_mut(self.block)) {
            values.at(self.batch, entry).read(simd, self.offset, 0, piece);
        }
    }

    /// # Safety
    /// No other thread may use the row in `values`.
    #[inline(always)]
    unsafe fn write(&self, simd: impl Simd, values: &Stack<MatrixMut<'_>>, floats: &[f32]) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.block == 1 {
                return values.at(self.batch, 0).write(simd, 0, self.entries.start, &floats[..self.length()]);
            }
            for (entry, piece) in self.entries.clone().zip(floats.chunks_exact(self.block)) {
                values.at(self.batch, entry).write(simd, self.offset, 0, piece);
            }
        }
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
        let mut floats = Vec::new();
        with_simd!(cpu, |simd| for row in rows {
            row.read(simd, &x, &mut floats, f32::NEG_INFINITY);
            if causal {
                floats[row.visible(&lines)..].fill(f32::NEG_INFINITY);
            }
            normalize(simd, floats.as_chunks_mut().0, scale);
            // SAFETY: each row has one thread.
            unsafe { row.write(simd, &out, &floats) };
        });
    });
    Ok(())
}

#[inline(always)]
fn normalize(simd: impl Simd, row: &mut [[f32; MAX_LANES]], scale: f32) {
    // Starting from a finite value makes a row of -inf come out as zeros.
    let (mut largest, mut sums) = ([f32::MIN; MAX_LANES], [0.0; MAX_LANES]);
    let larger = |old: f32, value: f32| if value > old { value } else { old };
    for values in row.iter() {
        largest.iter_mut().zip(values).for_each(|(largest, &value)| *largest = larger(*largest, value));
    }
    let largest = largest.into_iter().fold(f32::MIN, larger);
    for values in row.iter_mut() {
        for (value, sum) in values.iter_mut().zip(&mut sums) {
            let exponent = (*value - largest) * scale;
            let power = exp(simd, exponent);
            *value = if exponent < LOWEST_EXPONENT { 0.0 } else { power };
            *sum += *value;
        }
    }
    let total = sum(&mut sums);
    let factor = if total == 0.0 { 0.0 } else { total.recip() };
    row.as_flattened_mut().iter_mut().for_each(|value| *value *= factor);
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
            row.read(simd, &gradient, &mut values, 0.0);
            row.read(simd, &probabilities, &mut shares, 0.0);
            let mut sums = [0.0; MAX_LANES];
            for (values, shares) in values.chunks_exact(MAX_LANES).zip(shares.chunks_exact(MAX_LANES)) {
                (0..MAX_LANES).for_each(|lane| sums[lane] += weigh(shares[lane], values[lane]));
            }
            let mean = sum(&mut sums);
            values
                .iter_mut()
                .zip(&shares)
                .for_each(|(value, &share)| *value = scale * weigh(share, *value - mean));
            // SAFETY: each row has one thread.
            unsafe { row.write(simd, &out, &values) };
        });
    });
    Ok(())
}
