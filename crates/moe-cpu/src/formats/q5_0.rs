//! GGUF's Q5_0: 32 weights, each `d * (code - 16)`.
//!
//! | Part | Bytes | Contents |
//! |---|---|---|
//! | codes | 0..4 | the fifth bit of each code, from the lowest bit up |
//! | | 4..20 | the low four bits: 16 weights in the low nibbles and then 16 in the high ones |
//! | scales | 0..2 | `d`, as f16 |

use moe_core::internal::Format;

use super::codes::Codes;
use super::{Block, Decoder, SUB_BLOCK, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Q5_0;

impl Decoder for Q5_0 {
    const FORMAT: Format = Format::Q5_0;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, _: usize) -> SubBlock<S, impl Codes> {
        let (fifth_bits, nibbles) = (block.codes_at::<4>(0), block.codes_at::<16>(4));
        let mut high = [[0; 8]; 4];
        for byte in 0..4 {
            high[byte] = HIGH_NIBBLES[usize::from(fifth_bits[byte])];
        }
        let (high, mut codes) = (high.as_flattened(), [0; SUB_BLOCK]);
        for column in 0..16 {
            codes[column] = (nibbles[column] & 15 | high[column]) as i8;
            codes[16 + column] = (nibbles[column] >> 4 | high[16 + column]) as i8;
        }
        SubBlock::scaled(simd, codes, [block.splat_f16(simd, 0); 2])
    }
}

/// For eight fifth bits, the high nibbles of `code - 16` as signed bytes: all ones where the bit is clear.
static HIGH_NIBBLES: [[u8; 8]; 256] = {
    let (mut table, mut entry) = ([[0; 8]; 256], 0);
    while entry < 256 * 8 {
        let (bits, place) = (entry / 8, entry % 8);
        table[bits][place] = if bits >> place & 1 == 0 { 0xf0 } else { 0 };
        entry += 1;
    }
    table
};
