//! 4-bit integers in blocks of 128, each `(code - zero point) * scale`.
//!
//! | Part | Bytes | Contents |
//! |---|---|---|
//! | codes | 0..64 | in order, the low nibble first |
//! | scales | 0..4 | the zero point, and then the high three bytes of the scale, an f32 |

use moe_core::internal::Format;

use super::codes::{Codes, Nibbles};
use super::{Block, Decoder, Integers, SUB_BLOCK, SubBlock};
use crate::int8::across_rows::{AcrossRows, AcrossRowsKernel, BlockLanes, SubBlocks};
use crate::simd::Simd;
use crate::simd::byte_dot::{ByteDot, Vector};

#[derive(Clone, Copy)]
pub(super) struct Int4;

impl Decoder for Int4 {
    const FORMAT: Format = Format::Int4;
    const INTEGERS: Integers = Integers::within(0, 15);

    fn interleaved_gemv<B: ByteDot>() -> Option<AcrossRowsKernel<B>> {
        Some(AcrossRowsKernel::interleaved::<Self>())
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes> {
        with_zero_point(simd, block, Nibbles(block.codes_at(index * SUB_BLOCK / 2)))
    }
}

impl AcrossRows for Int4 {
    const HAS_ADJACENT_NIBBLES: bool = true;

    #[inline(always)]
    unsafe fn for_each_sub_block<D: ByteDot>(dot: D, block: BlockLanes, mut visit: impl FnMut(SubBlocks<D>)) {
        // SAFETY: the caller's promise.
        let [scales, offsets] = factors_of_lanes(dot, unsafe { block.scale_words(dot) });
        for index in 0..4 {
            // SAFETY: as above.
            visit(SubBlocks { codes: unsafe { block.nibbles(dot, index) }, scales, offsets });
        }
    }
}

/// `codes` with the scale and the zero point of `block`.
#[inline(always)]
pub(super) fn with_zero_point<S: Simd, C>(simd: S, block: Block<'_>, codes: C) -> SubBlock<S, C> {
    let word = u32::from_le_bytes(block.scales_at(0));
    let scale = simd.splat(f32::from_bits(word & !0xff));
    // The scale has 16 significant bits and the zero point 8, so their product is exact.
    let offset = simd.multiply(scale, splat_negated(simd, word as u8));
    SubBlock { codes, scales: [scale; 2], offsets: [offset; 2] }
}

/// [`Decoder::span_factors`] from the word of scales of each sub-block.
#[inline(always)]
pub(super) fn factors_of_words<S: Simd>(simd: S, words: [u32; 8], group: usize) -> [S::Vector; 2] {
    let [mut scales, mut negated] = [[0.0; 8]; 2];
    for (index, word) in words.map(u32::from_le).into_iter().enumerate() {
        (scales[index], negated[index]) = (f32::from_bits(word & !0xff), -(word as i32 & 0xff) as f32);
    }
    // SAFETY: both were cut to a vector.
    let (scales, negated) = unsafe {
        (simd.load(scales[group..][..S::LANES].as_ptr()), simd.load(negated[group..][..S::LANES].as_ptr()))
    };
    [scales, simd.multiply(scales, negated)]
}

/// The scales and the offsets of a word in each lane.
#[inline(always)]
pub(super) fn factors_of_lanes<D: ByteDot>(dot: D, [words]: [Vector<D>; 1]) -> [Vector<D>; 2] {
    let (simd, scales) = (dot.simd(), dot.field(words, 0, !0xff));
    [scales, simd.multiply(simd.multiply(scales, simd.splat(-1.0)), dot.to_floats(dot.field(words, 0, 0xff)))]
}

/// `-value` in every lane. A broadcast from a table is cheaper than a conversion.
#[inline(always)]
fn splat_negated<S: Simd>(simd: S, value: u8) -> S::Vector {
    static VALUES: [f32; 256] = {
        let (mut values, mut value) = ([0.0; 256], 0);
        while value < 256 {
            values[value] = -(value as f32);
            value += 1;
        }
        values
    };
    simd.splat(VALUES[usize::from(value)])
}
