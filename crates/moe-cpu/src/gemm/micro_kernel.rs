//! The micro-kernel: `MR` lines times up to three vectors of a panel, accumulated in registers.
//!
//! A *panel* is packed, with its own lines along the lanes. Each word of the other operand is broadcast, so that one
//! is read where it lies.
//!
//! Both operands consist of 32-bit *words*: one f32, or with `BF16_DOT` two adjacent bf16.

use super::pack::{Lines, MAX_LINES};
use crate::matrix::Matrix;
use crate::memory::CACHE_LINE;
#[cfg(target_arch = "x86_64")]
use crate::simd::amx;
use crate::simd::{Simd, outlined, prefetch};

pub(crate) const MAX_MR: usize = 8;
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
    /// A vector for each line, up to a multiple of `LANES`, and each vector of the panel; and the distances to the next of those.
    pub accumulators: *mut f32,
    pub accumulator_strides: [usize; 2],
    /// Whether to add to `accumulators` rather than replace them.
    pub accumulate: bool,
}

/// A rectangle of memory that will be needed next, and is prefetched a little at a time during the arithmetic.
#[derive(Clone, Copy)]
pub(crate) struct Prefetcher {
    row: *const u8,
    pitch: usize,
    rows: usize,
    bytes: usize,
    offset: usize,
    /// How many times the caller goes over its lines while this is fetched. It slows the pace on AMX.
    pub passes: usize,
    /// Whether AMX takes the lines of a long row from several pages in turn. Each page then has a stream of the
    /// hardware's prefetcher too.
    pub interleaves_pages: bool,
}

impl Prefetcher {
    pub const NONE: Self = Self {
        row: std::ptr::null(),
        pitch: 0,
        rows: 0,
        bytes: 0,
        offset: 0,
        passes: 1,
        interleaves_pages: false,
    };

    /// As many of `rows` rows from `row` on as `matrix` has, and `columns` columns from `column` on.
    #[inline(always)]
    pub fn new(matrix: &Matrix<'_>, [row, rows]: [usize; 2], [column, columns]: [usize; 2]) -> Self {
        if row >= matrix.rows() || !matrix.has_contiguous_rows() {
            return Self::NONE;
        }
        let (start, rows) = (matrix.address(row, column, columns), rows.min(matrix.rows() - row));
        Self::of_rows(start, matrix.pitch(), rows, columns * matrix.dtype().size())
    }

    /// Rows of this many `bytes` that lie `pitch` bytes apart. They need not be valid.
    #[inline(always)]
    pub fn of_rows(start: *const u8, pitch: usize, rows: usize, bytes: usize) -> Self {
        // Rows without gaps are taken as one.
        let (rows, bytes) = if pitch == bytes { (rows.min(1), rows * bytes) } else { (rows, bytes) };
        let offset = start.addr() % CACHE_LINE;
        Self { row: start.wrapping_sub(offset), pitch, rows, bytes: offset + bytes, ..Self::NONE }
    }

    /// [`advance`](Self::advance), in the order that `interleaves_pages` asks for.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn advance_across_pages(&mut self, lines: usize) {
        const PAGE: usize = 4096;
        const PAGES: usize = 8;
        const WINDOW: usize = PAGES * PAGE;
        let is_in_whole_window = (self.offset + lines * CACHE_LINE) | (WINDOW - 1) < self.bytes;
        if !self.interleaves_pages || self.rows != 1 || !is_in_whole_window {
            return self.advance(lines);
        }
        for _ in 0..lines {
            let (window, line) = (self.offset / WINDOW * WINDOW, self.offset % WINDOW / CACHE_LINE);
            prefetch(self.row.wrapping_add(window + line % PAGES * PAGE + line / PAGES * CACHE_LINE));
            self.offset += CACHE_LINE;
        }
    }

    /// Prefetches the next `lines` cache lines, or as many as are left.
    #[inline(always)]
    pub fn advance(&mut self, lines: usize) {
        for _ in 0..if self.rows > 0 { lines } else { 0 } {
            prefetch(self.row.wrapping_add(self.offset));
            self.offset += CACHE_LINE;
            if self.offset >= self.bytes {
                (self.row, self.offset, self.rows) = (self.row.wrapping_add(self.pitch), 0, self.rows - 1);
                if self.rows == 0 {
                    return;
                }
            }
        }
    }
}

/// The most lines that [`multiply`] takes at a time.
#[inline(always)]
pub(crate) fn lines_per_call<S: Simd, const BF16_DOT: bool>(simd: S) -> usize {
    if BF16_DOT && simd.has_amx() { MAX_LINES } else { S::LANES }
}

/// Keeps AMX configured while the result lives, if [`multiply`] uses it. Otherwise each call would configure it again.
#[inline(always)]
pub(crate) fn hold_amx<S: Simd>(simd: S, bf16_dot: bool) -> impl Sized {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: `simd` proves AMX. Callers keep the result in a variable, so it outlives those of their kernels.
    return (bf16_dot && simd.has_amx()).then(|| unsafe { amx::Amx::configure(amx::SIDE) });
    #[cfg(not(target_arch = "x86_64"))]
    (simd, bf16_dot)
}

/// Multiplies the first `count` of `lines`, and perhaps more of them, by the panel. See [`lines_per_call`].
///
/// # Safety
/// The operands must be valid as their fields describe, and `BF16_DOT` needs `S::HAS_BF16_DOT`.
#[inline(always)]
pub(crate) unsafe fn multiply<S: Simd, const BF16_DOT: bool>(
    simd: S,
    (lines, count): (&Lines, usize),
    operands: Operands,
    prefetcher: &mut Prefetcher,
) {
    #[cfg(target_arch = "x86_64")]
    if BF16_DOT && simd.has_amx() {
        // SAFETY: the caller's promise.
        return unsafe { super::amx::multiply(simd, (lines, count), &operands, prefetcher) };
    }
    for line in (0..count).step_by(S::MR) {
        let micro_panel = (std::array::from_fn(|offset| lines.starts[line + offset]), lines.step);
        let mut rest = Operands {
            accumulators: operands.accumulators.wrapping_add(line * operands.accumulator_strides[0]),
            ..operands
        };
        while rest.vectors > 0 {
            // One vector alone cannot hide the instruction's latency, so four go as two and two.
            let taken = if rest.vectors == 4 { 2 } else { rest.vectors.min(MAX_VECTORS) };
            // SAFETY: the caller's promise covers these `taken` vectors, and `MR` divides the lanes.
            unsafe {
                match taken {
                    1 => micro_kernel::<S, BF16_DOT, 1>(simd, &micro_panel, &rest, prefetcher),
                    2 => micro_kernel::<S, BF16_DOT, 2>(simd, &micro_panel, &rest, prefetcher),
                    _ => micro_kernel::<S, BF16_DOT, 3>(simd, &micro_panel, &rest, prefetcher),
                }
            }
            rest.panel = rest.panel.wrapping_add(taken * rest.panel_stride);
            rest.accumulators = rest.accumulators.wrapping_add(taken * rest.accumulator_strides[1]);
            rest.vectors -= taken;
        }
    }
}

#[inline(never)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the accumulators in registers")]
unsafe fn micro_kernel<S: Simd, const BF16_DOT: bool, const VECTORS: usize>(
    simd: S,
    micro_panel: &([*const f32; MAX_MR], usize),
    operands: &Operands,
    prefetcher: &mut Prefetcher,
) {
    outlined!(simd, {
        let (lines, step) = *micro_panel;
        let Operands { words, panel, panel_stride, accumulators, accumulator_strides, accumulate, .. } =
            *operands;
        let slot = |line: usize, vector: usize| {
            accumulators.wrapping_add(line * accumulator_strides[0] + vector * accumulator_strides[1])
        };
        let (mut registers, mut upcoming) = ([[simd.splat(0.0); VECTORS]; MAX_MR], *prefetcher);
        // SAFETY: every access is to a line below `MR`, a vector below `VECTORS` and a word below `words`.
        unsafe {
            for line in 0..if accumulate { S::MR } else { 0 } {
                for vector in 0..VECTORS {
                    registers[line][vector] = simd.load(slot(line, vector));
                }
            }
            for first in (0..words).step_by(WORDS_PER_LINE) {
                upcoming.advance(S::MR);
                for word in first..words.min(first + WORDS_PER_LINE) {
                    let mut inputs = [simd.splat(0.0); VECTORS];
                    for vector in 0..VECTORS {
                        inputs[vector] = simd.load(panel.add(vector * panel_stride + word * S::LANES));
                    }
                    for line in 0..S::MR {
                        let factor = simd.splat(lines[line].add(word * step).read_unaligned());
                        for vector in 0..VECTORS {
                            let (input, register) = (inputs[vector], registers[line][vector]);
                            registers[line][vector] = if BF16_DOT {
                                simd.dot_bf16(input, factor, register)
                            } else {
                                simd.multiply_add_in_order(input, factor, register)
                            };
                        }
                    }
                }
            }
            for line in 0..S::MR {
                for vector in 0..VECTORS {
                    simd.store(slot(line, vector), registers[line][vector]);
                }
            }
        }
        *prefetcher = upcoming;
    });
}
