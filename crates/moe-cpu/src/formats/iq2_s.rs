//! GGUF's IQ2_S: 256 weights, each `d / 8 * (2 * factor + 1) * sign * value`. An entry of the codebook has eight values.
//!
//! | Part | Bytes | Contents |
//! |---|---|---|
//! | codes | 0..32 | the low byte of each entry's index |
//! | | 32..64 | a sign bit for each weight |
//! | | 64..72 | the high two bits of each index |
//! | | 72..80 | a factor of four bits for each 16 weights |
//! | scales | 0..2 | `d`, as f16 |

use moe_core::internal::Format;

use super::codebook::{Signed, codebook, odd_scale, odd_scales};
use super::codes::Codes;
use super::{Block, Blocks, Decoder, Integers, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Iq2S;

impl Decoder for Iq2S {
    const FORMAT: Format = Format::Iq2S;
    const INTEGERS: Integers = Integers::within(-43, 43).by_sixteen();
    const HAS_SPAN_FACTORS: bool = true;
    const UNROLLS: bool = false;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes> {
        let (low, high) = (block.codes_at::<4>(4 * index), usize::from(block.codes[64 + index]));
        let mut entries = [[0; 8]; 4];
        for entry in 0..4 {
            entries[entry] =
                codebook::<Self, 8, 1024>()[usize::from(low[entry]) | high << (8 - 2 * entry) & 0x300];
        }
        let (unit, factors) = (block.splat_f16(simd, 0), block.codes[72 + index]);
        let scales = [odd_scale(simd, unit, 0.125, factors), odd_scale(simd, unit, 0.125, factors >> 4)];
        SubBlock::scaled(simd, Signed::new(entries, *block.codes_at(32 + 4 * index)), scales)
    }

    #[inline(always)]
    unsafe fn span_factors<S: Simd>(simd: S, blocks: Blocks, group: usize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        let block = unsafe { blocks.first::<Self>() };
        let factors = simd.widen_nibbles(&bytemuck::cast([*block.codes_at::<8>(72); 2]), true);
        odd_scales(simd, block.splat_f16(simd, 0), 0.125, &factors, group)
    }
}
