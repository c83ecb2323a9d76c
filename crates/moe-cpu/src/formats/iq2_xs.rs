//! GGUF's IQ2_XS: 256 weights, each `d / 8 * (2 * factor + 1) * sign * value`. An entry of the codebook has eight values.
//!
//! | Part | Bytes | Contents |
//! |---|---|---|
//! | codes | 0..64 | 16 bits for each entry: an index of nine bits, and seven sign bits |
//! | | 64..72 | a factor of four bits for each 16 weights |
//! | scales | 0..2 | `d`, as f16 |

use moe_core::internal::Format;

use super::codebook::{Signed, codebook, odd_scale, odd_scales, with_parity};
use super::codes::Codes;
use super::{Block, Blocks, Decoder, Integers, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Iq2Xs;

impl Decoder for Iq2Xs {
    const FORMAT: Format = Format::Iq2Xs;
    const INTEGERS: Integers = Integers::within(-43, 43).by_sixteen();
    const HAS_SPAN_FACTORS: bool = true;
    const UNROLLS: bool = false;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes> {
        let (mut entries, mut signs) = ([[0; 8]; 4], [0; 4]);
        for entry in 0..4 {
            let code = u16::from_le_bytes(*block.codes_at(8 * index + 2 * entry));
            entries[entry] = codebook::<Self, 8, 512>()[usize::from(code & 511)];
            signs[entry] = with_parity(u32::from(code >> 9));
        }
        let (unit, factors) = (block.splat_f16(simd, 0), block.codes[64 + index]);
        let scales = [odd_scale(simd, unit, 0.125, factors), odd_scale(simd, unit, 0.125, factors >> 4)];
        SubBlock::scaled(simd, Signed::new(entries, signs), scales)
    }

    #[inline(always)]
    unsafe fn span_factors<S: Simd>(simd: S, blocks: Blocks, group: usize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        let block = unsafe { blocks.first::<Self>() };
        let factors = simd.widen_nibbles(&bytemuck::cast([*block.codes_at::<8>(64); 2]), true);
        odd_scales(simd, block.splat_f16(simd, 0), 0.125, &factors, group)
    }
}
