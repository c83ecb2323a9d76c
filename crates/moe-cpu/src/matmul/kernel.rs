//! The micro-kernel: a strip of lines times up to three vectors of a panel, summed in registers.
//!
//! A *panel* is packed, with its own lines along the lanes. Each word of the other operand is broadcast, so that one
//! is read where it lies.
//!
//! Both operands are runs of 32-bit *words*: one f32, or with `PAIRS` two adjacent bf16.

use super::words::Lines;
use crate::matrix::Matrix;
use crate::memory::CACHE_LINE;
use crate::simd::{Simd, apart, prefetch};

pub(crate) const MAX_STRIP: usize = 8;
pub(crate) const MAX_VECTORS: usize = 3;
const WORDS_PER_LINE: usize = 16;

#[derive(Clone, Copy)]
pub(crate) struct Operands {
    /// The words of each line: at most `BLOCK_WORDS`.
    pub words: usize,
    /// For each of `vectors`, `[words][LANES]`, and the distance to the next.
    pub panel: *const f32,
    pub panel_stride: usize,
    pub vectors: usize,
    /// A vector for each of `LANES` lines and each vector of the panel, and the distances to the next of those.
    pub sums: *mut f32,
    pub sums_strides: [usize; 2],
    /// Whether to add to `sums` rather than replace them.
    pub accumulate: bool,
}

/// A rectangle of memory that will be needed next, and is asked for bit by bit during the arithmetic.
#[derive(Clone, Copy)]
pub(crate) struct Lookahead {
    row: *const u8,
    pitch: usize,
    rows: usize,
    bytes: usize,
    offset: usize,
}

impl Lookahead {
    pub const NONE: Self = Self { row: std::ptr::null(), pitch: 0, rows: 0, bytes: 0, offset: 0 };

    /// As many of `rows` rows from `row` on as `matrix` has, and `columns` columns from `column` on.
    #[inline(always)]
    pub fn new(matrix: &Matrix<'_>, [row, rows]: [usize; 2], [column, columns]: [usize; 2]) -> Self {
        if row >= matrix.rows || !matrix.has_contiguous_rows() {
            return Self::NONE;
        }
        let (start, rows) = (matrix.run(row, column, columns), rows.min(matrix.rows - row));
        let offset = start.addr() % CACHE_LINE;
        let bytes = offset + columns * matrix.dtype.size();
        Self { row: start.wrapping_sub(offset), pitch: matrix.pitch(), rows, bytes, offset: 0 }
    }

    /// Asks for the next `lines` cache lines.
    #[inline(always)]
    pub fn advance(&mut self, lines: usize) {
        for _ in 0..if self.rows > 0 { lines } else { 0 } {
            prefetch(self.row.wrapping_add(self.offset));
            self.offset += CACHE_LINE;
            if self.offset >= self.bytes {
                (self.row, self.offset) = (self.row.wrapping_add(self.pitch), 0);
                self.rows = self.rows.saturating_sub(1);
            }
        }
    }
}

/// Multiplies the first `count` of `lines`, and perhaps more of them, by the panel.
///
/// # Safety
/// The operands must be valid as their fields describe, and `PAIRS` needs `S::HAS_PAIRS`.
#[inline(always)]
pub(crate) unsafe fn multiply<S: Simd, const PAIRS: bool>(
    simd: S,
    (lines, count): (&Lines, usize),
    operands: Operands,
    lookahead: &mut Lookahead,
) {
    #[cfg(target_arch = "x86_64")]
    if PAIRS && simd.has_matrix_unit() {
        // SAFETY: the caller's promise.
        return unsafe { super::matrix_unit::multiply(simd, lines, &operands, lookahead) };
    }
    for line in (0..count).step_by(S::STRIP) {
        let strip = (std::array::from_fn(|offset| lines.starts[line + offset]), lines.step);
        let mut rest =
            Operands { sums: operands.sums.wrapping_add(line * operands.sums_strides[0]), ..operands };
        while rest.vectors > 0 {
            // One vector alone cannot hide the instruction's latency, so four go as two and two.
            let taken = if rest.vectors == 4 { 2 } else { rest.vectors.min(MAX_VECTORS) };
            // SAFETY: the caller's promise covers these `taken` vectors, and a strip divides the lanes.
            unsafe {
                match taken {
                    1 => multiply_block::<S, PAIRS, 1>(simd, &strip, &rest, lookahead),
                    2 => multiply_block::<S, PAIRS, 2>(simd, &strip, &rest, lookahead),
                    _ => multiply_block::<S, PAIRS, 3>(simd, &strip, &rest, lookahead),
                }
            }
            rest.panel = rest.panel.wrapping_add(taken * rest.panel_stride);
            rest.sums = rest.sums.wrapping_add(taken * rest.sums_strides[1]);
            rest.vectors -= taken;
        }
    }
}

#[inline(never)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
unsafe fn multiply_block<S: Simd, const PAIRS: bool, const VECTORS: usize>(
    simd: S,
    strip: &([*const f32; MAX_STRIP], usize),
    operands: &Operands,
    lookahead: &mut Lookahead,
) {
    apart!(simd, {
        let (lines, step) = *strip;
        let Operands { words, panel, panel_stride, sums, sums_strides, accumulate, .. } = *operands;
        let slot =
            |line: usize, vector: usize| sums.wrapping_add(line * sums_strides[0] + vector * sums_strides[1]);
        let (mut totals, mut upcoming) = ([[simd.splat(0.0); VECTORS]; MAX_STRIP], *lookahead);
        // SAFETY: every access is to a line below `STRIP`, a vector below `VECTORS` and a word below `words`.
        unsafe {
            for line in 0..if accumulate { S::STRIP } else { 0 } {
                for vector in 0..VECTORS {
                    totals[line][vector] = simd.load(slot(line, vector));
                }
            }
            for first in (0..words).step_by(WORDS_PER_LINE) {
                upcoming.advance(S::STRIP);
                for word in first..words.min(first + WORDS_PER_LINE) {
                    let mut inputs = [simd.splat(0.0); VECTORS];
                    for vector in 0..VECTORS {
                        inputs[vector] = simd.load(panel.add(vector * panel_stride + word * S::LANES));
                    }
                    for line in 0..S::STRIP {
                        let factor = simd.splat(lines[line].add(word * step).read_unaligned());
                        for vector in 0..VECTORS {
                            let (input, total) = (inputs[vector], totals[line][vector]);
                            totals[line][vector] = if PAIRS {
                                simd.dot_pairs(input, factor, total)
                            } else {
                                simd.multiply_add_in_order(input, factor, total)
                            };
                        }
                    }
                }
            }
            for line in 0..S::STRIP {
                for vector in 0..VECTORS {
                    simd.store(slot(line, vector), totals[line][vector]);
                }
            }
        }
        *lookahead = upcoming;
    });
}
