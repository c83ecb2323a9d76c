//! The micro-kernel: a strip of weight rows times up to three vectors of tokens, summed in registers.
//!
//! Tokens lie along the lanes, and each weight is broadcast. Weights are therefore read where they are, once,
//! in the checkpoint's layout; only the much smaller tokens are packed.
//!
//! Both operands are runs of 32-bit *words*: one f32, or with `PAIRS` two adjacent bf16.

use crate::simd::{Simd, prefetch};

pub(crate) const MAX_STRIP: usize = 8;
pub(crate) const MAX_VECTORS: usize = 3;
const WORDS_PER_LINE: usize = 16;

#[derive(Clone, Copy)]
pub(crate) struct Operands {
    /// `STRIP` rows of `words` words, at any alignment.
    pub weights: [*const f32; MAX_STRIP],
    /// Bytes from these rows to those of the next strip, which is fetched meanwhile.
    pub lookahead: isize,
    pub words: usize,
    /// For each vector of tokens, `[words][LANES]`, and the distance to the next.
    pub tokens: *const f32,
    pub tokens_stride: usize,
    /// For each vector of tokens, `[STRIP][LANES]`, and the distance to the next.
    pub sums: *mut f32,
    pub sums_stride: usize,
    /// Whether to add to `sums` rather than replace them.
    pub accumulate: bool,
}

/// Multiplies `vectors` vectors of tokens.
///
/// # Safety
/// The operands must be valid as their fields describe, and `PAIRS` needs `S::HAS_PAIRS`.
#[inline(always)]
pub(crate) unsafe fn multiply<S: Simd, const PAIRS: bool>(
    simd: S,
    mut operands: Operands,
    mut vectors: usize,
) {
    while vectors > 0 {
        // One vector alone cannot hide the instruction's latency, so four go as two and two.
        let taken = if vectors == 4 { 2 } else { vectors.min(MAX_VECTORS) };
        // SAFETY: the caller's promise covers these `taken` vectors.
        unsafe {
            match taken {
                1 => multiply_block::<S, PAIRS, 1>(simd, &operands),
                2 => multiply_block::<S, PAIRS, 2>(simd, &operands),
                _ => multiply_block::<S, PAIRS, 3>(simd, &operands),
            }
        }
        operands.tokens = operands.tokens.wrapping_add(taken * operands.tokens_stride);
        operands.sums = operands.sums.wrapping_add(taken * operands.sums_stride);
        vectors -= taken;
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
unsafe fn multiply_block<S: Simd, const PAIRS: bool, const VECTORS: usize>(simd: S, operands: &Operands) {
    // A function of its own has all the registers to itself.
    simd.run(
        #[inline(always)]
        || {
            let Operands { weights, lookahead, words, tokens, tokens_stride, sums, sums_stride, accumulate } =
                *operands;
            let slot = |row: usize, vector: usize| sums.wrapping_add(vector * sums_stride + row * S::LANES);
            let mut totals = [[simd.splat(0.0); VECTORS]; MAX_STRIP];
            // SAFETY: every access is to a row below `STRIP`, a vector below `VECTORS` and a word below `words`.
            unsafe {
                for row in 0..if accumulate { S::STRIP } else { 0 } {
                    for vector in 0..VECTORS {
                        totals[row][vector] = simd.load(slot(row, vector));
                    }
                }
                for line in (0..words).step_by(WORDS_PER_LINE) {
                    for row in 0..S::STRIP {
                        prefetch(weights[row].wrapping_add(line).wrapping_byte_offset(lookahead).cast());
                    }
                    for word in line..words.min(line + WORDS_PER_LINE) {
                        let mut inputs = [simd.splat(0.0); VECTORS];
                        for vector in 0..VECTORS {
                            inputs[vector] = simd.load(tokens.add(vector * tokens_stride + word * S::LANES));
                        }
                        for row in 0..S::STRIP {
                            let weight = simd.splat(weights[row].add(word).read_unaligned());
                            for vector in 0..VECTORS {
                                let (input, total) = (inputs[vector], totals[row][vector]);
                                totals[row][vector] = if PAIRS {
                                    simd.dot_pairs(input, weight, total)
                                } else {
                                    simd.multiply_add(input, weight, total)
                                };
                            }
                        }
                    }
                }
                for row in 0..S::STRIP {
                    for vector in 0..VECTORS {
                        simd.store(slot(row, vector), totals[row][vector]);
                    }
                }
            }
        },
    );
}
