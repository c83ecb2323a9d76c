//! A hand-tuned int8 kernel for 4-bit weights, with a row of them in each lane.
//!
//! Scales are decoded for all rows at once, and no sum across lanes is left. [Interleaved](crate::formats::interleaved)
//! weights are stored in that order. Others are transposed as they are loaded, before anything is unpacked.

use std::ops::Range;

use moe_core::contract::INT8_BLOCK;

use super::tokens::{SCALE, SUM, rounded_row};
use super::{QUAD, add_group};
use crate::formats::interleaved::PANEL;
use crate::formats::{Blocks, Decoder, QuantizedMatrix, SUB_BLOCK, block_bytes, block_length};
use crate::gemm::Product;
use crate::memory::CACHE_LINE;
use crate::simd::byte_dot::{ByteDot, Vector, terms};
use crate::simd::{MAX_LANES, Simd, outlined, prefetch};

/// The low nibble of each byte of a word.
pub(crate) const NIBBLES: u32 = 0x0f0f_0f0f;
/// The words of a sub-block's codes, once they are bytes.
const QUADS: usize = SUB_BLOCK / QUAD;
/// The words of a token's block that the kernel reads.
pub(super) const STAGED_WORDS: usize = SUM + 1;

/// A format whose sub-blocks have one scale each, and codes of 4 bits.
pub(crate) trait AcrossRows: Decoder {
    /// Whether each byte holds two adjacent weights. A sub-block's even ones then come first, and its odd ones after.
    const HAS_ADJACENT_NIBBLES: bool = false;

    /// Calls `visit` for each sub-block of `block`.
    ///
    /// # Safety
    /// The block must be readable, in this format.
    unsafe fn for_each_sub_block<D: ByteDot>(dot: D, block: BlockLanes, visit: impl FnMut(SubBlocks<D>));
}

/// One sub-block of each of `LANES` rows.
pub(crate) struct SubBlocks<D: ByteDot> {
    pub codes: [Vector<D>; QUADS],
    pub scales: Vector<D>,
    pub offsets: Vector<D>,
}

impl<D: ByteDot> SubBlocks<D> {
    /// Weights that are `scales` times the signed entries of `table`.
    #[inline(always)]
    pub fn looked_up<F: Decoder>(
        dot: D,
        mut codes: [Vector<D>; QUADS],
        mut table: [u8; 16],
        scales: Vector<D>,
    ) -> Self {
        let (simd, zero) = (dot.simd(), F::INTEGERS.zero(D::TAKES_UNSIGNED));
        for entry in &mut table {
            *entry = entry.wrapping_sub(zero as u8);
        }
        for codes in &mut codes {
            *codes = dot.look_up(*codes, table);
        }
        Self { codes, scales, offsets: simd.multiply(scales, simd.splat(zero as f32)) }
    }
}

/// One block of each of `LANES` rows. Its methods are safe if that block is readable and has the words they ask for.
#[derive(Clone, Copy)]
pub(crate) struct BlockLanes {
    first_row: Blocks,
    /// From one row's codes and scales to the next row's, unless they are interleaved.
    pitches: Option<[usize; 2]>,
}

impl BlockLanes {
    /// The `index`th 16 bytes of the codes.
    #[inline(always)]
    pub unsafe fn code_words<D: ByteDot>(self, dot: D, index: usize) -> [Vector<D>; QUAD] {
        // SAFETY: the caller's promise.
        unsafe {
            match self.pitches {
                Some([pitch, _]) => load_transposed(dot, self.first_row.codes.add(16 * index), pitch),
                None => load_interleaved(dot, self.first_row.codes.add(16 * index * PANEL)),
            }
        }
    }

    /// The low nibbles of those bytes, and then the high ones.
    #[inline(always)]
    pub unsafe fn nibbles<D: ByteDot>(self, dot: D, index: usize) -> [Vector<D>; QUADS] {
        // SAFETY: the caller's promise.
        let words = unsafe { self.code_words(dot, index) };
        let mut nibbles = [words[0]; QUADS];
        for (quad, nibbles) in nibbles.iter_mut().enumerate() {
            *nibbles = dot.field(words[quad % QUAD], (quad / QUAD * 4) as u32, NIBBLES);
        }
        nibbles
    }

    /// The scales, as `N` words. Unless they are interleaved, those must be four.
    #[inline(always)]
    pub unsafe fn scale_words<D: ByteDot, const N: usize>(self, dot: D) -> [Vector<D>; N] {
        // SAFETY: the caller's promise.
        unsafe {
            let Some([_, pitch]) = self.pitches else { return load_interleaved(dot, self.first_row.scales) };
            assert!(N == QUAD);
            *load_transposed(dot, self.first_row.scales, pitch).first_chunk().expect("just checked")
        }
    }

    /// Interleaved scales that are shorter than a word. Each row has one `T`.
    #[inline(always)]
    pub fn short_scales<T>(self) -> *const T {
        assert!(self.pitches.is_none());
        self.first_row.scales.cast()
    }
}

/// Four words of each of `LANES` rows, with a row in each lane.
///
/// # Safety
/// Those 16 bytes of each row must be readable.
#[inline(always)]
unsafe fn load_transposed<D: ByteDot>(dot: D, from: *const u8, pitch: usize) -> [Vector<D>; QUAD] {
    let mut vectors = [dot.simd().splat(0.0); QUAD];
    for (row, vector) in vectors.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *vector = unsafe { dot.load_pieces(from.add(row * pitch), QUAD * pitch) };
    }
    dot.transpose_fours(vectors)
}

/// The same for `N` words of interleaved rows. Safety as there.
#[inline(always)]
unsafe fn load_interleaved<D: ByteDot, const N: usize>(dot: D, from: *const u8) -> [Vector<D>; N] {
    let mut vectors = [dot.simd().splat(0.0); N];
    for (word, vector) in vectors.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *vector = unsafe { dot.simd().load(from.cast::<f32>().add(word * PANEL)) };
    }
    vectors
}

/// The kernel for one format and layout.
#[derive(Clone, Copy)]
pub(crate) struct AcrossRowsKernel<D: ByteDot> {
    pub(super) multiply: Multiply<D>,
    /// See [`AcrossRows::HAS_ADJACENT_NIBBLES`].
    pub(super) takes_even_first: bool,
}

/// An instance of [`multiply`].
type Multiply<D> = fn(D, &QuantizedMatrix<'_>, Range<usize>, &[f32], &mut [Vector<D>]);

impl<D: ByteDot> AcrossRowsKernel<D> {
    pub fn in_place<F: AcrossRows>() -> Self {
        Self { multiply: multiply::<D, F, false>, takes_even_first: F::HAS_ADJACENT_NIBBLES }
    }

    pub fn interleaved<F: AcrossRows>() -> Self {
        Self { multiply: multiply::<D, F, true>, takes_even_first: F::HAS_ADJACENT_NIBBLES }
    }
}

/// Puts these `rows` of the tokens in the order that [`multiply`] reads: each block has all of them in turn.
pub(super) fn stage<S: Simd>(
    simd: S,
    product: &Product<'_>,
    rows: Range<usize>,
    even_first: bool,
    staged: &mut [f32],
) {
    let (count, staged) = (rows.len(), staged.as_chunks_mut::<STAGED_WORDS>().0);
    outlined!(
        simd,
        for (token, row) in rows.clone().enumerate() {
            for (index, block) in rounded_row(&product.x, row).as_chunks::<INT8_BLOCK>().0.iter().enumerate()
            {
                let to = &mut staged[index * count + token];
                to.copy_from_slice(&block[..STAGED_WORDS]);
                if even_first {
                    let (pairs, mut codes) =
                        (bytemuck::cast_slice::<_, u16>(&block[..QUADS]), [[0; SUB_BLOCK / 2]; 2]);
                    for (column, pair) in pairs.iter().enumerate() {
                        [codes[0][column], codes[1][column]] = pair.to_ne_bytes();
                    }
                    bytemuck::cast_slice_mut(&mut to[..QUADS]).copy_from_slice(codes.as_flattened());
                }
            }
        }
    );
}

/// Adds the products of `LANES` `rows` with each of the `staged` tokens to its accumulator.
fn multiply<D: ByteDot, F: AcrossRows, const INTERLEAVED: bool>(
    dot: D,
    weights: &QuantizedMatrix<'_>,
    rows: Range<usize>,
    staged: &[f32],
    accumulators: &mut [Vector<D>],
) {
    const { assert!(F::INTEGERS.group == SUB_BLOCK) };
    let (simd, columns) = (dot.simd(), weights.columns());
    assert!(rows.len() == D::Simd::LANES && columns.is_multiple_of(const { block_length(F::FORMAT) }));
    assert!(columns / SUB_BLOCK * accumulators.len() * STAGED_WORDS <= staged.len());
    let pitches = weights.pitches();
    let first = match INTERLEAVED {
        true => weights.interleaved_blocks::<F>(rows.clone()),
        false => weights.strip::<F>(rows.clone(), 0..columns).blocks::<F>(0),
    };
    // The next rows are fetched in the order of their addresses, a share with each sub-block.
    let upcoming =
        weights.blocks(rows.start).below(pitches, if INTERLEAVED { PANEL } else { D::Simd::LANES });
    outlined!(simd, {
        let (lanes, length) = (D::Simd::LANES, const { block_length(F::FORMAT) });
        // Copies are known to outlast the stores, so they stay in registers.
        let (mut block, mut upcoming, mut tokens, accumulators) = (
            BlockLanes { first_row: first, pitches: (!INTERLEAVED).then_some(pitches) },
            upcoming,
            staged.as_ptr(),
            &mut *accumulators,
        );
        let strides = if INTERLEAVED { const { block_bytes(F::FORMAT) } } else { first.strides };
        upcoming.strides = strides.map(|stride| stride * lanes / (length / SUB_BLOCK));
        block.first_row.strides = strides.map(|stride| if INTERLEAVED { stride * PANEL } else { stride });
        if accumulators.is_empty() {
            return;
        }
        for _ in 0..columns / length {
            // SAFETY: each row has this block, and each token is staged for all the columns.
            unsafe {
                F::for_each_sub_block(
                    dot,
                    block,
                    #[inline(always)]
                    |sub_blocks| {
                        prefetch(upcoming.scales);
                        for line in 0..D::Simd::LANES * SUB_BLOCK / 2 / CACHE_LINE {
                            prefetch(upcoming.codes.wrapping_add(line * CACHE_LINE));
                        }
                        upcoming = upcoming.skip(1);
                        for accumulator in &mut *accumulators {
                            *accumulator = add_token::<D, F>(dot, &sub_blocks, tokens, *accumulator);
                            tokens = tokens.add(STAGED_WORDS);
                        }
                    },
                );
            }
            block.first_row = block.first_row.skip(1);
        }
    });
}

/// `accumulator` plus the products of `sub_blocks` with one staged block of a `token`.
///
/// # Safety
/// That block must be readable.
#[inline(always)]
unsafe fn add_token<D: ByteDot, F: Decoder>(
    dot: D,
    SubBlocks { codes, scales, offsets }: &SubBlocks<D>,
    token: *const f32,
    accumulator: Vector<D>,
) -> Vector<D> {
    let (simd, bits) = (dot.simd(), const { F::INTEGERS.bits() });
    // Short sums hold only so many terms. A dot product that also adds takes long, so it gets two chains.
    let chains = const { if D::HAS_SHORT_SUMS { QUADS / terms::<D>(F::INTEGERS.bits()) } else { 2 } };
    let mut sums = [simd.splat(0.0); 2];
    // SAFETY: the caller's promise.
    unsafe {
        for (quad, &codes) in codes.iter().enumerate() {
            sums[quad % chains] =
                dot.add_products(bits, codes, simd.splat(*token.add(quad)), sums[quad % chains]);
        }
        let total = match D::HAS_SHORT_SUMS {
            true => dot.add_partial(bits, sums[0], dot.add_partial(bits, sums[1], simd.splat(0.0))),
            false => dot.add_partial(bits, sums[0], sums[1]),
        };
        let (token_scale, token_sum) = (simd.splat(*token.add(SCALE)), simd.splat(*token.add(SUM)));
        add_group(dot, total, [*scales, token_scale], [*offsets, token_sum], accumulator)
    }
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
