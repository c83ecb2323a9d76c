//! A hand-tuned int8 kernel for a few tokens, with a row of weights in each lane.
//!
//! The rows' bytes are transposed as they are loaded, before anything is unpacked. That is the layout which a repack
//! would store, without a copy. Scales are then decoded for all rows at once, and no sum across lanes is left.

use std::ops::Range;

use super::tokens::{SCALE, SUM};
use super::{QUAD, add_group};
use crate::formats::{Blocks, Decoder, QuantizedMatrix, SUB_BLOCK, block_length};
use crate::memory::CACHE_LINE;
use crate::simd::byte_dot::{ByteDot, Vector, terms};
use crate::simd::{MAX_LANES, Simd, outlined, prefetch};

/// One sub-block of each of `LANES` rows.
pub(crate) struct SubBlocks<D: ByteDot> {
    pub codes: [Vector<D>; SUB_BLOCK / QUAD],
    pub scales: Vector<D>,
    pub offsets: Vector<D>,
}

/// A format whose sub-blocks have one scale each, and unsigned codes of 4 bits.
pub(crate) trait AcrossRows: Decoder {
    /// Calls `visit` for each sub-block of the first of `blocks`, and of those in the rows below. The codes and the
    /// scales of those lie `pitches` apart.
    ///
    /// # Safety
    /// That block of `LANES` rows must be readable.
    unsafe fn for_each_sub_block<D: ByteDot>(
        dot: D,
        blocks: Blocks,
        pitches: [usize; 2],
        visit: impl FnMut(SubBlocks<D>),
    );
}

/// An instance of [`multiply_across_rows`].
pub(crate) type AcrossRowsKernel<D> = fn(D, &QuantizedMatrix<'_>, Range<usize>, &[&[f32]], &mut [Vector<D>]);

/// Adds the products of `LANES` `rows` with each of the rounded `tokens` to its accumulator.
pub(crate) fn multiply_across_rows<D: ByteDot, F: AcrossRows>(
    dot: D,
    weights: &QuantizedMatrix<'_>,
    rows: Range<usize>,
    tokens: &[&[f32]],
    accumulators: &mut [Vector<D>],
) {
    const {
        assert!(
            F::INTEGERS.bits() == 4 && F::INTEGERS.group == SUB_BLOCK && terms::<D>(4) == SUB_BLOCK / QUAD
        )
    };
    let (simd, columns) = (dot.simd(), weights.columns());
    assert!(rows.len() == D::Simd::LANES && columns.is_multiple_of(const { block_length(F::FORMAT) }));
    assert!(tokens.iter().all(|token| token.len() == columns));
    let strip = weights.strip::<F>(rows, 0..columns);
    outlined!(simd, {
        let (lanes, length) = (D::Simd::LANES, const { block_length(F::FORMAT) });
        // Copies are known to outlast the stores, so they stay in registers.
        let (strip, tokens, accumulators) = (strip, tokens, &mut *accumulators);
        let (first, mut column) = (strip.blocks::<F>(0), 0);
        // The next rows are fetched in the order of their addresses, a share with each sub-block.
        let mut upcoming = strip.below(first, lanes);
        let shares = first.strides.map(|stride| stride * lanes / (length / SUB_BLOCK));
        if tokens.is_empty() || accumulators.is_empty() {
            return;
        }
        for block in 0..columns / length {
            // SAFETY: the strip has this block of each row, and each token has all the columns.
            unsafe {
                F::for_each_sub_block(
                    dot,
                    first.skip(block),
                    strip.pitches(),
                    #[inline(always)]
                    |SubBlocks { codes, scales, offsets }| {
                        prefetch(upcoming.scales);
                        for line in 0..D::Simd::LANES * SUB_BLOCK / 2 / CACHE_LINE {
                            prefetch(upcoming.codes.wrapping_add(line * CACHE_LINE));
                        }
                        (upcoming.codes, upcoming.scales) =
                            (upcoming.codes.wrapping_add(shares[0]), upcoming.scales.wrapping_add(shares[1]));
                        for (token, accumulator) in tokens.iter().zip(&mut *accumulators) {
                            let (words, zero) = (token.as_ptr().add(column), simd.splat(0.0));
                            // A dot product that also adds takes long, so it gets two chains.
                            let (mut sums, chains) = ([zero; 2], if D::HAS_SHORT_SUMS { 1 } else { 2 });
                            for (quad, &codes) in codes.iter().enumerate() {
                                sums[quad % chains] = dot.add_products(
                                    4,
                                    codes,
                                    simd.splat(*words.add(quad)),
                                    sums[quad % chains],
                                );
                            }
                            let (total, of_token) = (
                                dot.add_partial(4, sums[0], sums[1]),
                                [SCALE, SUM].map(|word| *words.add(word)),
                            );
                            *accumulator = add_group(
                                dot,
                                total,
                                [scales, simd.splat(of_token[0])],
                                [offsets, simd.splat(of_token[1])],
                                *accumulator,
                            );
                        }
                        column += SUB_BLOCK;
                    },
                );
            }
        }
    });
}

/// Four words of each of `LANES` rows, with a row in each lane.
///
/// # Safety
/// Those 16 bytes of each row must be readable.
#[inline(always)]
pub(crate) unsafe fn load_words<D: ByteDot>(dot: D, from: *const u8, pitch: usize) -> [Vector<D>; QUAD] {
    let mut vectors = [dot.simd().splat(0.0); QUAD];
    for (row, vector) in vectors.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *vector = unsafe { dot.load_pieces(from.add(row * pitch), QUAD * pitch) };
    }
    dot.transpose_fours(vectors)
}

/// The two f16 in each lane.
#[inline(always)]
pub(crate) fn widen_halves<S: Simd>(simd: S, words: S::Vector) -> [S::Vector; 2] {
    let [mut low, mut high] = [[0; MAX_LANES]; 2];
    for (lane, word) in simd.lanes(words).into_iter().enumerate() {
        (low[lane], high[lane]) = (word.to_bits() as u16, (word.to_bits() >> 16) as u16);
    }
    // SAFETY: each array holds a vector.
    unsafe { [simd.load_f16(low.as_ptr()), simd.load_f16(high.as_ptr())] }
}
