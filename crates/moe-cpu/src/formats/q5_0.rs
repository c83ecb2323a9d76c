//! GGUF's Q5_0: 32 weights, each `d * (code - 16)`.
//!
//! | Part | Bytes | Contents |
//! |---|---|---|
//! | codes | 0..4 | the fifth bit of each code, from the lowest bit up |
//! | | 4..20 | the low four bits: 16 weights in the low nibbles and then 16 in the high ones |
//! | scales | 0..2 | `d`, as f16 |

use moe_core::internal::Format;

use super::codes::{Codes, less};
use super::integers::f16_of_blocks;
use super::{Block, Blocks, Decoder, Integers, SUB_BLOCK, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Q5_0;

impl Decoder for Q5_0 {
    const FORMAT: Format = Format::Q5_0;
    const INTEGERS: Integers = Integers::within(-16, 15);
    const HAS_SPAN_FACTORS: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, _: usize) -> SubBlock<S, impl Codes> {
        // As a signed byte, `code - 16` has a high nibble of ones where the fifth bit is clear.
        static HIGH_NIBBLES: [[u8; 8]; 256] = high_nibbles([0xf0, 0]);
        SubBlock::scaled(simd, five_bits(block, &HIGH_NIBBLES), [block.splat_f16(simd, 0); 2])
    }

    #[inline(always)]
    unsafe fn span_factors<S: Simd>(simd: S, blocks: Blocks, group: usize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        [unsafe { f16_of_blocks(simd, blocks, 0, group) }, simd.splat(-0.0)]
    }
}

/// The codes of a block, whose fifth bits are looked up in a table of [`high_nibbles`].
#[inline(always)]
pub(super) fn five_bits(block: Block<'_>, table: &[[u8; 8]; 256]) -> impl Codes {
    let (fifth_bits, nibbles) = (block.codes_at::<4>(0), block.codes_at::<16>(4));
    let mut high = [[0; 8]; 4];
    for byte in 0..4 {
        high[byte] = table[usize::from(fifth_bits[byte])];
    }
    let (high, mut codes) = (high.as_flattened(), [0; SUB_BLOCK]);
    for column in 0..16 {
        codes[column] = (nibbles[column] & 15 | high[column]) as i8;
        codes[16 + column] = (nibbles[column] >> 4 | high[16 + column]) as i8;
    }
    FiveBits { codes, fifth_bits: u32::from_le_bytes(*fifth_bits), nibbles: *nibbles, lowest: table[0][0] }
}

/// Floats are made fastest from the first field, and integers from the others.
struct FiveBits {
    codes: [i8; SUB_BLOCK],
    fifth_bits: u32,
    nibbles: [u8; SUB_BLOCK / 2],
    /// What five bits of zero stand for.
    lowest: u8,
}

impl Codes for FiveBits {
    #[inline(always)]
    fn to_floats<S: Simd>(&self, simd: S, column: usize) -> S::Vector {
        self.codes.to_floats(simd, column)
    }

    #[inline(always)]
    fn to_integers<S: Simd>(&self, simd: S, zero: u8) -> ([u8; SUB_BLOCK], [f32; 2]) {
        let unsigned = simd.add_where(simd.widen_nibbles(&self.nibbles, false), self.fifth_bits, 16);
        (less(unsigned, zero.wrapping_sub(self.lowest)), [1.0; 2])
    }
}

/// For any eight fifth bits, a byte for each: the first of `values` if the bit is clear, or else the second.
pub(super) const fn high_nibbles(values: [u8; 2]) -> [[u8; 8]; 256] {
    let (mut table, mut entry) = ([[0; 8]; 256], 0);
    while entry < 256 * 8 {
        let (bits, place) = (entry / 8, entry % 8);
        table[bits][place] = values[bits >> place & 1];
        entry += 1;
    }
    table
}
