//! GGUF's IQ4_XS: eight sub-blocks of 32 weights, each `d * (factor - 32) * codebook[code]`.
//!
//! | Part | Bytes | Contents |
//! |---|---|---|
//! | scales | 0..2 | `d`, as f16 |
//! | | 2..4 | the high two bits of each factor |
//! | | 4..8 | their low four bits |
//! | codes | 0..128 | for each sub-block, 16 weights in the low nibbles and then 16 in the high ones |

use moe_core::internal::Format;

use super::codebook::codebook;
use super::codes::{Codes, LookedUp, splat_i8};
use super::{Block, Blocks, Decoder, Integers, SubBlock};
use crate::int8::across_rows::{AcrossRows, AcrossRowsKernel, BlockLanes, SubBlocks, widen_halves};
use crate::simd::Simd;
use crate::simd::byte_dot::ByteDot;

#[derive(Clone, Copy)]
pub(super) struct Iq4Xs;

impl Decoder for Iq4Xs {
    const FORMAT: Format = Format::Iq4Xs;
    const INTEGERS: Integers = Integers::within(-127, 113);
    const HAS_SPAN_FACTORS: bool = true;

    fn interleaved_gemv<B: ByteDot>() -> Option<AcrossRowsKernel<B>> {
        Some(AcrossRowsKernel::interleaved::<Self>())
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes> {
        let codes = LookedUp::new(simd, block.codes_at(16 * index), &codebook::<Self, 16, 1>()[0]);
        let high = u16::from_le_bytes(block.scales_at(2)) >> (2 * index) & 3;
        let low = u32::from_le_bytes(block.scales_at(4)) >> (4 * index) & 15;
        let factor = splat_i8(simd, (high << 4) as i8 + low as i8 - 32);
        SubBlock::scaled(simd, codes, [simd.multiply(block.splat_f16(simd, 0), factor); 2])
    }

    #[inline(always)]
    unsafe fn span_factors<S: Simd>(simd: S, blocks: Blocks, group: usize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        let block = unsafe { blocks.first::<Self>() };
        let (high, low) = (u16::from_le_bytes(block.scales_at(2)), u32::from_le_bytes(block.scales_at(4)));
        let factors = (spread(high.into(), 2) << 4 | spread(low.into(), 4)).to_le_bytes();
        // SAFETY: the factors were cut to a vector.
        let (unit, factors) =
            (block.splat_f16(simd, 0), unsafe { simd.load_signed(factors[group..][..S::LANES].as_ptr()) });
        [simd.multiply(unit, simd.add(factors, simd.splat(-32.0))), simd.splat(-0.0)]
    }
}

impl AcrossRows for Iq4Xs {
    #[inline(always)]
    unsafe fn for_each_sub_block<D: ByteDot>(dot: D, block: BlockLanes, mut visit: impl FnMut(SubBlocks<D>)) {
        // SAFETY: the caller's promise.
        let (simd, [first, low]) = (dot.simd(), unsafe { block.scale_words(dot) });
        let [unit, _] = widen_halves(simd, first);
        for index in 0..8 {
            // The two parts of a factor share no bit, so adding joins them.
            let factors =
                dot.add_partial(8, dot.field(low, 4 * index, 15), dot.field(first, 12 + 2 * index, 0x30));
            let scales = simd.multiply(unit, simd.add(dot.to_floats(factors), simd.splat(-32.0)));
            // SAFETY: as above.
            let nibbles = unsafe { block.nibbles(dot, index as usize) };
            visit(SubBlocks::looked_up::<Self>(dot, nibbles, codebook::<Self, 16, 1>()[0], scales));
        }
    }
}

/// Eight `fields` of this `width`, each in a byte of its own.
#[inline(always)]
fn spread(fields: u64, width: u32) -> u64 {
    let fours = (fields | fields << (32 - 4 * width)) & (((1 << (4 * width)) - 1) * 0x0000_0001_0000_0001);
    let twos = (fours | fours << (16 - 2 * width)) & (((1 << (2 * width)) - 1) * 0x0001_0001_0001_0001);
    (twos | twos << (8 - width)) & (((1 << width) - 1) * 0x0101_0101_0101_0101)
}
