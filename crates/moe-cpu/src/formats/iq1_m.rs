//! GGUF's IQ1_M: 256 weights, each `d * (2 * factor + 1) * (value ± 1/8)`. An entry of the codebook has eight values.
//!
//! | Part | Bytes | Contents |
//! |---|---|---|
//! | codes | 0..32 | the low byte of each entry's index |
//! | | 32..48 | a nibble for each entry: three high bits of its index, and the sign of its eighth |
//! | scales | 0..8 | 16 bits for each 64 weights: four factors of three bits, and four bits of `d`, an f16 |

use moe_core::internal::Format;

use super::codebook::{EIGHTHS, codebook, odd_scale};
use super::codes::{Codes, less};
use super::{Block, Decoder, Integers, SUB_BLOCK, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Iq1M;

impl Decoder for Iq1M {
    const FORMAT: Format = Format::Iq1M;
    const INTEGERS: Integers = Integers::within(-9, 9).by_sixteen();
    const UNROLLS: bool = false;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes> {
        let low = block.codes_at::<4>(4 * index);
        let nibbles = usize::from(u16::from_le_bytes(*block.codes_at(32 + 2 * index)));
        let (mut entries, mut eighths) = ([[0; 8]; 4], [[0.0; 8]; 4]);
        for entry in 0..4 {
            entries[entry] =
                codebook::<Self, 8, 2048>()[usize::from(low[entry]) | (nibbles >> (4 * entry) & 7) << 8];
            eighths[entry] = [EIGHTHS[nibbles >> (4 * entry + 3) & 1]; 8];
        }
        let lowered = (0..4)
            .fold(0, |bits, entry| bits | ((nibbles >> (4 * entry + 3) & 1) as u32 * 0xff) << (8 * entry));
        let words = u64::from_le_bytes(block.scales_at(0));
        let unit = simd.splat_f16(
            (words >> 12 & 0xf | words >> 24 & 0xf0 | words >> 36 & 0xf00 | words >> 48 & 0xf000) as u16,
        );
        let factors = (words >> (index / 2 * 16 + index % 2 * 6)) as u8;
        let scales = [odd_scale(simd, unit, 1.0, factors & 7), odd_scale(simd, unit, 1.0, factors >> 3 & 7)];
        SubBlock::scaled(simd, Shifted { values: bytemuck::cast(entries), eighths, lowered }, scales)
    }
}

/// Values of the codebook, and what is added to each.
struct Shifted {
    values: [i8; SUB_BLOCK],
    eighths: [[f32; 8]; 4],
    /// A bit for each value whose eighth is negative.
    lowered: u32,
}

impl Codes for Shifted {
    #[inline(always)]
    fn to_floats<S: Simd>(&self, simd: S, column: usize) -> S::Vector {
        // SAFETY: the eighths were cut to a vector.
        let eighths = unsafe { simd.load(self.eighths.as_flattened()[column..][..S::LANES].as_ptr()) };
        simd.add(self.values.to_floats(simd, column), eighths)
    }

    #[inline(always)]
    fn to_integers<S: Simd>(&self, simd: S, zero: u8) -> ([u8; SUB_BLOCK], [f32; 2]) {
        // In eighths. Each value is multiplied by 8 where it lies in its word.
        let words =
            bytemuck::cast::<_, [u64; 4]>(self.values).map(|word| (word << 3) & 0xf8f8_f8f8_f8f8_f8f8);
        (
            less(
                simd.add_where(bytemuck::cast(words), self.lowered, 2u8.wrapping_neg()),
                zero.wrapping_sub(1),
            ),
            [0.125; 2],
        )
    }
}
