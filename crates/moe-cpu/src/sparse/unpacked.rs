//! CSR's two products on a dense operand as it is stored, for narrow rows and for patterns that name few of them.

use std::ops::Range;

use super::operands::Lines;
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::Simd;
use crate::simd::floats::sum;

/// The columns taken at a time.
const CHUNK: usize = 64;

/// `factors` are the values of the entries of `run`.
///
/// # Safety
/// No other thread may use the rows `run` of `out`.
#[inline(always)]
pub(super) unsafe fn multiply_run(
    simd: impl Simd,
    out: MatrixMut<'_>,
    lines: &Lines<'_>,
    run: Range<usize>,
    factors: &[f32],
    x: Matrix<'_>,
) {
    let (first, mut buffer) = (lines.entries_of(&run).start, [0.0; CHUNK]);
    for row in run {
        for column in (0..x.columns()).step_by(CHUNK) {
            let accumulators = &mut buffer[..CHUNK.min(x.columns() - column)];
            accumulators.fill(0.0);
            for entry in lines.entries(row) {
                let factor = factors[entry - first];
                x.merge(simd, lines.columns[entry] as usize, column, accumulators, |sum, value| {
                    simd.multiply_add_one(factor, value, sum)
                });
            }
            // SAFETY: the caller's promise.
            unsafe { out.write(simd, row, column, accumulators) };
        }
    }
}

/// # Safety
/// No other thread may use the entries of `run` in `out`.
#[inline(always)]
pub(super) unsafe fn sample_run(
    simd: impl Simd,
    out: MatrixMut<'_>,
    lines: &Lines<'_>,
    run: Range<usize>,
    left: Matrix<'_>,
    right: Matrix<'_>,
) {
    let mut buffer = [0.0; CHUNK];
    for row in run {
        for entry in lines.entries(row) {
            let mut dot = 0.0;
            for column in (0..left.columns()).step_by(CHUNK) {
                let products = &mut buffer[..CHUNK.min(left.columns() - column)];
                left.read(simd, row, column, products);
                right
                    .merge(simd, lines.columns[entry] as usize, column, products, |left, right| left * right);
                dot += if products.len() == CHUNK { sum(&mut buffer) } else { products.iter().sum() };
            }
            // SAFETY: the caller's promise.
            unsafe { out.write(simd, 0, entry, &[dot]) };
        }
    }
}
