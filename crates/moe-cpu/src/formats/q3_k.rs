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
use super::{Block, Decoder, SUB_BLOCK, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Q3K;

impl Decoder for Q3K {
    const FORMAT: Format = Format::Q3K;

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
}
