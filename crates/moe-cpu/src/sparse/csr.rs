//! CSR's two products. Each entry reads a whole row of a dense operand, so all depends on where that row is found.
//!
//! A task therefore takes many rows of the pattern, and walks them together through one band of columns after
//! another. The dense rows of a band stay in L2. The order of each sum is that of its entries, whatever the bands.

use std::ops::Range;

use moe_core::Result;
use moe_sparse::contract::{SampledMatmulRequest, SparseMatmulRequest};

use super::dense_rows::{Rows, TASK_ROWS, VECTORS, add_vectors, band_ends, dot_rows, vectors_for};
use super::operands::{Lines, Stack, along_rows, along_rows_mut};
use super::panels::Panels;
use super::unpacked;
use crate::Cpu;
use crate::matrix::{Matrix, MatrixMut, indices};
use crate::memory::{CACHE_LINE, CacheLine};
use crate::parallel::{for_each_range, for_each_task};
use crate::simd::{MAX_LANES, Simd, with_simd};

/// Calls `task(matrix, run of lines, dense rows)` for each run of each matrix of `dense`. There are no rows if a copy
/// of them would be out of proportion: mostly unused, or mostly padding.
fn for_each_run(
    cpu: &Cpu,
    lines: &Lines<'_>,
    dense: Stack<Matrix<'_>>,
    task: impl Fn(usize, Range<usize>, Option<Rows<'_>>) + Sync,
) -> Result<()> {
    let (rows, columns) = (dense.nth(0).rows(), dense.nth(0).columns());
    let panels =
        Panels { matrices: dense.count(), parts: rows, part_length: columns.next_multiple_of(MAX_LANES) };
    let (runs, pitch) = (lines.runs(TASK_ROWS), panels.part_length);
    let run_all = |matrices: Range<usize>, packed: Option<&[f32]>| {
        let one = |index: usize| {
            let (own, run) = (index / runs.len(), runs[index % runs.len()].clone());
            let floats = packed.map(|all| &all[own * panels.length()..][..panels.length()]);
            let floats = floats.or_else(|| dense.nth(own).as_floats().filter(|_| pitch == columns));
            task(matrices.start + own, run, floats.map(|floats| Rows { floats, pitch }));
        };
        if runs.len() > 1 {
            for_each_task(matrices.len() * runs.len(), one);
        } else {
            for_each_range(matrices.len(), 4 * pitch * lines.columns.len(), |range| range.for_each(one));
        }
    };
    // Rows that straddle cache lines cost more to read, so they are used in place only if each is read a few times.
    let suits =
        |floats: &[f32]| floats.as_ptr().addr().is_multiple_of(CACHE_LINE) || lines.columns.len() < 8 * rows;
    let is_wasteful = lines.columns.len() < rows || 4 * columns < pitch;
    if is_wasteful || (pitch == columns && dense.nth(0).as_floats().is_some_and(suits)) {
        run_all(0..dense.count(), None);
        return Ok(());
    }
    let pack = |matrix, row, floats: &mut [f32]| {
        with_simd!(cpu, |simd| dense.nth(matrix).read(simd, row, 0, &mut floats[..columns]));
    };
    panels.for_each_round(pack, |matrices, floats| run_all(matrices, Some(floats)))
}

pub(super) fn sparse_matmul(cpu: &Cpu, request: SparseMatmulRequest<'_, Cpu>) -> Result<()> {
    let SparseMatmulRequest { out, index, values, sources, x, .. } = request;
    let (lines, out, values, sources) =
        (Lines::new(index), Stack::from(out), along_rows(values)?, sources.map(indices));
    let x = Stack::from(x);
    for_each_run(cpu, &lines, x, |matrix, run, rows| {
        let (values, first) = (values.nth(matrix), lines.entries(run.start).start);
        let mut factors = vec![0.0; lines.entries_of(&run).len()];
        with_simd!(cpu, |simd| {
            match sources {
                Some(sources) => {
                    for (factor, &source) in factors.iter_mut().zip(&sources[first..]) {
                        *factor = values.float(0, source as usize);
                    }
                }
                None => values.read(simd, 0, first, &mut factors),
            }
            // SAFETY: each run of each matrix has one thread.
            unsafe {
                match rows {
                    Some(rows) => multiply_run(simd, out.nth(matrix), &lines, run, &factors, rows),
                    None => {
                        unpacked::multiply_run(simd, out.nth(matrix), &lines, run, &factors, x.nth(matrix))
                    }
                }
            }
        });
    })
}

/// # Safety
/// No other thread may use the rows `run` of `out`.
#[inline(always)]
unsafe fn multiply_run<S: Simd>(
    simd: S,
    out: MatrixMut<'_>,
    lines: &Lines<'_>,
    run: Range<usize>,
    factors: &[f32],
    x: Rows<'_>,
) {
    let mut buffer = CacheLine::zeros(run.len() * x.pitch.min(VECTORS * S::LANES));
    let (first, all_accumulators) =
        (lines.entries(run.start).start, bytemuck::cast_slice_mut::<_, f32>(&mut buffer));
    lines.prefetch_columns(&run);
    let mut column = 0;
    while column < out.columns() {
        let vectors = vectors_for::<S>(out.columns() - column);
        let (width, mut remaining) =
            (vectors * S::LANES, run.clone().map(|line| lines.entries(line)).collect::<Vec<_>>());
        all_accumulators.fill(0.0);
        for end in band_ends(lines, &run, x, width) {
            for (entries, accumulators) in remaining.iter_mut().zip(all_accumulators.chunks_exact_mut(width))
            {
                let terms = (&lines.columns[entries.clone()], &factors[entries.start - first..], end);
                entries.start += add_vectors(simd, vectors, accumulators, terms, x, column);
            }
        }
        for (row, accumulators) in run.clone().zip(all_accumulators.chunks_exact(width)) {
            // SAFETY: the caller's promise.
            unsafe { out.write(simd, row, column, &accumulators[..width.min(out.columns() - column)]) };
        }
        column += width;
    }
}

pub(super) fn sampled_matmul(cpu: &Cpu, request: SampledMatmulRequest<'_, Cpu>) -> Result<()> {
    let SampledMatmulRequest { out, index, left, right, .. } = request;
    let (lines, out, left) = (Lines::new(index), along_rows_mut(out)?, Stack::from(left));
    let right = Stack::from(right);
    for_each_run(cpu, &lines, right, |matrix, run, rows| {
        let (out, left) = (out.nth(matrix), left.nth(matrix));
        // SAFETY: each run of each matrix has one thread.
        with_simd!(cpu, |simd| unsafe {
            match rows {
                Some(rows) => sample_run(simd, out, &lines, run, left, rows),
                None => unpacked::sample_run(simd, out, &lines, run, left, right.nth(matrix)),
            }
        });
    })
}

/// # Safety
/// No other thread may use the entries of `run` in `out`.
#[inline(always)]
unsafe fn sample_run<S: Simd>(
    simd: S,
    out: MatrixMut<'_>,
    lines: &Lines<'_>,
    run: Range<usize>,
    left: Matrix<'_>,
    right: Rows<'_>,
) {
    let (mut buffer, pitch) = (CacheLine::zeros(right.pitch), right.pitch);
    let own = bytemuck::cast_slice_mut::<_, f32>(&mut buffer);
    let mut remaining: Vec<_> = run.clone().map(|line| lines.entries(line)).collect();
    // Results wait here, because the rows' turns would scatter their stores over more streams than memory can follow.
    let all = lines.entries_of(&run);
    let mut results = vec![0.0; all.len()];
    lines.prefetch_columns(&run);
    for end in band_ends(lines, &run, right, pitch) {
        for (row, entries) in run.clone().zip(&mut remaining).filter(|(_, entries)| !Range::is_empty(entries))
        {
            left.read(simd, row, 0, &mut own[..left.columns()]);
            // Whole vectors of entries are taken, even if they reach into the next band.
            while entries.start < entries.end && lines.columns[entries.start] < end {
                let rows = &lines.columns[entries.start..entries.end.min(entries.start + S::LANES)];
                let dots = dot_rows(simd, own, rows, right);
                let results = &mut results[entries.start - all.start..];
                // A copy of constant length is one store.
                if rows.len() == S::LANES {
                    results[..S::LANES].copy_from_slice(&dots[..S::LANES]);
                } else {
                    results[..rows.len()].copy_from_slice(&dots[..rows.len()]);
                }
                entries.start += rows.len();
            }
        }
    }
    // SAFETY: the caller's promise.
    unsafe { out.write(simd, 0, all.start, &results) };
}
