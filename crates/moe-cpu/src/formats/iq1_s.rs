//! GGUF's IQ1_S: 256 weights, each `d * (2 * factor + 1) * (value ± 1/8)`. An entry of the codebook has eight values.
//!
//! | Part | Bytes | Contents |
//! |---|---|---|
//! | codes | 0..32 | the low byte of each entry's index |
//! | | 32..48 | 16 bits for each sub-block: three high bits of each index, a factor of three bits, and the sign of the eighth |
//! | scales | 0..2 | `d`, as f16 |

use moe_core::internal::Format;

use super::codebook::{EIGHTHS, codebook, odd_scale};
use super::codes::Codes;
use super::{Block, Decoder, Integers, SUB_BLOCK, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Iq1S;

impl Decoder for Iq1S {
    const FORMAT: Format = Format::Iq1S;
    const INTEGERS: Integers = Integers::within(-1, 1);
    const UNROLLS: bool = false;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes> {
        let low = block.codes_at::<4>(4 * index);
        let (word, mut entries) =
            (usize::from(u16::from_le_bytes(*block.codes_at(32 + 2 * index))), [[0; 8]; 4]);
        for entry in 0..4 {
            entries[entry] =
                codebook::<Self, 8, 2048>()[usize::from(low[entry]) | (word >> (3 * entry) & 7) << 8];
        }
        let scale = odd_scale(simd, block.splat_f16(simd, 0), 1.0, (word >> 12 & 7) as u8);
        SubBlock {
            codes: bytemuck::cast::<_, [i8; SUB_BLOCK]>(entries),
            scales: [scale; 2],
            offsets: [simd.multiply(scale, simd.splat(EIGHTHS[word >> 15])); 2],
        }
    }
}
