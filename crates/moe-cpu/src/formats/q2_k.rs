//! GGUF's Q2_K: 256 weights, each `d * factor * code - dmin * minimum`, with a factor and a minimum for each 16.
//!
//! | Part | Bytes | Contents |
//! |---|---|---|
//! | codes | 0..16 | a factor in each low nibble, and a minimum in each high one |
//! | | 16..80 | each 32 bytes hold four sub-blocks, from the lowest bits up |
//! | scales | 0..4 | `d` and `dmin`, as f16 |

use moe_core::internal::Format;

use super::codes::{Codes, MaskedBytes, scale_pair};
use super::integers::times_bytes;
use super::{Block, Blocks, Decoder, Integers, SUB_BLOCK, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Q2K;

impl Decoder for Q2K {
    const FORMAT: Format = Format::Q2K;
    const INTEGERS: Integers = Integers::within(0, 3).by_sixteen();
    const HAS_SPAN_FACTORS: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes> {
        let (shift, &[first, second]) = (index % 4 * 2, block.codes_at(2 * index));
        let unit = simd.multiply(block.splat_f16(simd, 0), simd.splat(1.0 / f32::from(1u8 << shift)));
        let offset_unit = simd.multiply(block.splat_f16(simd, 2), simd.splat(-1.0));
        SubBlock {
            codes: MaskedBytes { bytes: block.codes_at(16 + index / 4 * SUB_BLOCK), mask: 3 << shift },
            scales: scale_pair(simd, unit, [first & 15, second & 15]),
            offsets: scale_pair(simd, offset_unit, [first >> 4, second >> 4]),
        }
    }

    #[inline(always)]
    unsafe fn span_factors<S: Simd>(simd: S, blocks: Blocks, group: usize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        let block = unsafe { blocks.first::<Self>() };
        let (mut factors, mut minimums) = (*block.codes_at::<16>(0), *block.codes_at::<16>(0));
        factors.iter_mut().for_each(|byte| *byte &= 15);
        minimums.iter_mut().for_each(|byte| *byte >>= 4);
        let offset_unit = simd.multiply(block.splat_f16(simd, 2), simd.splat(-1.0));
        [
            times_bytes(simd, block.splat_f16(simd, 0), &factors, group),
            times_bytes(simd, offset_unit, &minimums, group),
        ]
    }
}
