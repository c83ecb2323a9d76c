//! GGUF's Q3_K: 256 weights, each `d * (factor - 32) * (code - 4)`, with a factor for each 16.
//!
//! | Part | Bytes | Contents |
//! |---|---|---|
//! | codes | 0..32 | the third bits: each byte has one of every sub-block |
//! | | 32..96 | the low two bits: each 32 bytes hold four sub-blocks, from the lowest bits up |
//! | | 96..104 | the low four bits of the factors: eight in the low nibbles and then eight in the high ones |
//! | | 104..108 | their high two bits: each byte has those of every fourth factor |
//! | scales | 0..2 | `d`, as f16 |

use moe_core::internal::Format;

use super::codes::{Codes, scale_pair};
use super::integers::times_bytes;
use super::{Block, Blocks, Decoder, Integers, SUB_BLOCK, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Q3K;

impl Decoder for Q3K {
    const FORMAT: Format = Format::Q3K;
    const INTEGERS: Integers = Integers::within(-4, 3).by_sixteen();
    const HAS_SPAN_FACTORS: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes> {
        let (high, low) =
            (block.codes_at::<SUB_BLOCK>(0), block.codes_at::<SUB_BLOCK>(32 + index / 4 * SUB_BLOCK));
        let mut codes = [0; SUB_BLOCK];
        for column in 0..SUB_BLOCK {
            let borrow = if high[column] & 1 << index == 0 { 0xfc } else { 0 };
            codes[column] = (low[column] >> (index % 4 * 2) & 3 | borrow) as i8;
        }
        let nibbles = u16::from_le_bytes(*block.codes_at(96 + index % 4 * 2)) >> (index / 4 * 4) & 0x0f0f;
        let tops = u16::from_le_bytes(*block.codes_at(104 + index % 2 * 2)) >> (index / 2 * 2) & 0x0303;
        let [first, second] = (nibbles | tops << 4).to_le_bytes();
        let factors = [first.wrapping_sub(32), second.wrapping_sub(32)];
        SubBlock::scaled(simd, codes, scale_pair(simd, block.splat_f16(simd, 0), factors))
    }

    #[inline(always)]
    unsafe fn span_factors<S: Simd>(simd: S, blocks: Blocks, group: usize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        let block = unsafe { blocks.first::<Self>() };
        let nibbles = u128::from(u64::from_le_bytes(*block.codes_at(96)));
        let tops = u128::from(u32::from_le_bytes(*block.codes_at(104)));
        let low = (nibbles | nibbles >> 4 << 64) & u128::from_le_bytes([0x0f; 16]);
        let high =
            (tops | tops >> 2 << 32 | tops >> 4 << 64 | tops >> 6 << 96) & u128::from_le_bytes([3; 16]);
        let mut factors = (low | high << 4).to_le_bytes();
        factors.iter_mut().for_each(|factor| *factor = factor.wrapping_sub(32));
        [times_bytes(simd, block.splat_f16(simd, 0), &factors, group), simd.splat(-0.0)]
    }
}
