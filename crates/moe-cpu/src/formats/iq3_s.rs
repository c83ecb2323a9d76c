//! GGUF's IQ3_S: 256 weights, each `d * (2 * factor + 1) * sign * value`. An entry of the codebook has four values.
//!
//! | Part | Bytes | Contents |
//! |---|---|---|
//! | codes | 0..64 | the low byte of each entry's index |
//! | | 64..72 | their ninth bits |
//! | | 72..104 | a sign bit for each weight |
//! | | 104..108 | a factor of four bits for each sub-block |
//! | scales | 0..2 | `d`, as f16 |

use moe_core::internal::Format;

use super::codebook::{Signed, codebook, odd_scale, odd_scales};
use super::codes::Codes;
use super::{Block, Blocks, Decoder, Integers, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Iq3S;

impl Decoder for Iq3S {
    const FORMAT: Format = Format::Iq3S;
    const INTEGERS: Integers = Integers::within(-15, 15);
    const HAS_SPAN_FACTORS: bool = true;
    const UNROLLS: bool = false;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes> {
        let (low, high) = (block.codes_at::<8>(8 * index), usize::from(block.codes[64 + index]));
        let mut entries = [[0; 4]; 8];
        for entry in 0..8 {
            entries[entry] = codebook::<Self, 4, 512>()[usize::from(low[entry]) | high << (8 - entry) & 256];
        }
        let scale =
            odd_scale(simd, block.splat_f16(simd, 0), 1.0, block.codes[104 + index / 2] >> (index % 2 * 4));
        SubBlock::scaled(simd, Signed::new(entries, *block.codes_at(72 + 4 * index)), [scale; 2])
    }

    #[inline(always)]
    unsafe fn span_factors<S: Simd>(simd: S, blocks: Blocks, group: usize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        let block = unsafe { blocks.first::<Self>() };
        let factors = simd.widen_nibbles(&bytemuck::cast([*block.codes_at::<4>(104); 4]), true);
        odd_scales(simd, block.splat_f16(simd, 0), 1.0, &factors, group)
    }
}
