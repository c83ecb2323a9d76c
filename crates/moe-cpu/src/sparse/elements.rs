//! Ops that take each element on its own: arithmetic, and moving entries.

use std::ops::Range;

use moe_core::{Result, View};
use moe_sparse::contract::{ElementwiseRequest, MoveRequest, Movement, Operation};

use super::operands::{Lines, Stack};
use crate::matrix::{Matrix, MatrixMut, indices};
use crate::parallel::for_each_range;
use crate::simd::with_simd;
use crate::{Cpu, unsupported};

/// The elements taken at a time.
const CHUNK: usize = 1024;

pub(super) fn elementwise(cpu: &Cpu, request: ElementwiseRequest<'_, Cpu>) -> Result<()> {
    let ElementwiseRequest { out, x, operation, .. } = request;
    let other = match operation {
        Operation::Add(other) | Operation::Multiply(other) | Operation::Keep(other, _) => other,
        Operation::Scale(_) => x,
        _ => return Err(unsupported("elementwise", "this operation")),
    };
    // Chunks go along the last axis, so it should be the last that is longer than one.
    let axis = x.shape().iter().rposition(|&extent| extent > 1).unwrap_or(3);
    let stack = |view| View::transpose(view, axis, 3).map(Stack::from);
    let (out, x, other) = (Stack::from(out.transpose(axis, 3)?), stack(x)?, stack(other)?);
    let (rows, columns) = (x.nth(0).rows(), x.nth(0).columns());
    let chunks = columns.div_ceil(CHUNK);
    for_each_range(x.count() * rows * chunks, 4 * columns.min(CHUNK), |range| {
        let mut buffer = [0.0; CHUNK];
        with_simd!(cpu, |simd| for index in range {
            let (matrix, row, column) =
                (index / chunks / rows, index / chunks % rows, index % chunks * CHUNK);
            let (values, other) = (&mut buffer[..CHUNK.min(columns - column)], other.nth(matrix));
            x.nth(matrix).read(simd, row, column, values);
            match operation {
                Operation::Add(_) => other.merge(simd, row, column, values, |value, term| value + term),
                Operation::Scale(factor) => values.iter_mut().for_each(|value| *value *= factor),
                Operation::Keep(_, fill) => {
                    other.merge_raw(
                        row,
                        column,
                        values,
                        |value, flag: u8| if flag == 0 { fill } else { value },
                    );
                }
                Operation::Multiply(_) => {
                    other.merge(simd, row, column, values, |value, factor| value * factor)
                }
                _ => unreachable!("any other operation was refused above"),
            }
            // SAFETY: each chunk is in one range, and so has one thread.
            unsafe { out.nth(matrix).write(simd, row, column, values) };
        });
    });
    Ok(())
}

/// A matrix, and the row and column of a block's corner in it.
type Corner<M> = (M, usize, usize);

/// # Safety
/// No other thread may use the block of the output.
unsafe fn copy_block(cpu: &Cpu, block: usize, to: Corner<MatrixMut<'_>>, from: Corner<Matrix<'_>>) {
    let mut buffer = [0.0; 128];
    with_simd!(cpu, |simd| for row in 0..block {
        from.0.read(simd, from.1 + row, from.2, &mut buffer[..block]);
        // SAFETY: the caller's promise.
        unsafe { to.0.write(simd, to.1 + row, to.2, &buffer[..block]) };
    });
}

/// Calls `task(batch, head, rows of elements, entries)` once for each line of each batch.
fn for_each_line(
    lines: &Lines<'_>,
    batches: usize,
    line_bytes: usize,
    task: impl Fn(usize, usize, Range<usize>, Range<usize>) + Sync,
) {
    for_each_range(batches * lines.count(), line_bytes, |range| {
        for (batch, line) in range.map(|index| (index / lines.count(), index % lines.count())) {
            let row = line % lines.rows * lines.block;
            task(batch, line / lines.rows, row..row + lines.block, lines.entries(line));
        }
    });
}

pub(super) fn move_entries(cpu: &Cpu, request: MoveRequest<'_, Cpu>) -> Result<()> {
    let (out, x) = (Stack::from(request.out), Stack::from(request.x));
    match request.movement {
        Movement::Expand(index) => {
            let lines = Lines::new(index);
            for_each_line(
                &lines,
                out.counts[0],
                4 * lines.block * out.nth(0).columns(),
                |batch, head, rows, entries| {
                    let dense = out.at(batch, head);
                    // SAFETY: each line has one thread, and rows of its own.
                    unsafe {
                        rows.clone().for_each(|row| dense.clear_row(row));
                        for entry in entries {
                            let column = lines.columns[entry] as usize * lines.block;
                            copy_block(
                                cpu,
                                lines.block,
                                (dense, rows.start, column),
                                (x.at(batch, entry), 0, 0),
                            );
                        }
                    }
                },
            );
        }
        Movement::Sample(index) => {
            let lines = Lines::new(index);
            let line_bytes = 16 * lines.block.pow(2) * lines.columns.len().div_ceil(lines.count());
            for_each_line(&lines, out.counts[0], line_bytes, |batch, head, rows, entries| {
                for entry in entries {
                    let from = (x.at(batch, head), rows.start, lines.columns[entry] as usize * lines.block);
                    // SAFETY: each line has one thread, and entries of its own.
                    unsafe { copy_block(cpu, lines.block, (out.at(batch, entry), 0, 0), from) };
                }
            });
        }
        Movement::Reorder(sources) => {
            let (sources, block) = (indices(sources), x.nth(0).rows());
            for_each_range(out.count(), 16 * block * block, |range| {
                for (batch, entry) in range.map(|index| (index / sources.len(), index % sources.len())) {
                    let from = x.at(batch, sources[entry] as usize);
                    // SAFETY: each entry is in one range, and so has one thread.
                    unsafe { copy_block(cpu, block, (out.at(batch, entry), 0, 0), (from, 0, 0)) };
                }
            });
        }
        _ => return Err(unsupported("sparse", "this movement")),
    }
    Ok(())
}
