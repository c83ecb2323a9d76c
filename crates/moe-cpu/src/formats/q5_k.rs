//! GGUF's Q5_K: Q4_K with a fifth bit in each code.
//!
//! | Part | Bytes | Contents |
//! |---|---|---|
//! | scales | 0..16 | as in Q4_K |
//! | codes | 0..32 | the fifth bits: each byte has one of every sub-block |
//! | | 32..160 | the low four bits, as in Q4_K |

use moe_core::internal::Format;

use super::codes::Codes;
use super::q4_k::{factors_with_minimums, with_minimum};
use super::{Block, Blocks, Decoder, Integers, SUB_BLOCK, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Q5K;

impl Decoder for Q5K {
    const FORMAT: Format = Format::Q5K;
    const INTEGERS: Integers = Integers::within(-31, 0);
    const HAS_SPAN_FACTORS: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes> {
        let (high, low) =
            (block.codes_at::<SUB_BLOCK>(0), block.codes_at::<SUB_BLOCK>(32 + index / 2 * SUB_BLOCK));
        // The codes are negated, since the compiler would widen unsigned bytes first and then join the bits of each
        // vector apart.
        let mut codes = [0; SUB_BLOCK];
        for column in 0..SUB_BLOCK {
            let fifth = if high[column] & 1 << index == 0 { 0 } else { -16 };
            codes[column] = fifth - (low[column] >> (index % 2 * 4) & 15) as i8;
        }
        with_minimum(simd, block, index, codes, -1.0)
    }

    #[inline(always)]
    unsafe fn span_factors<S: Simd>(simd: S, blocks: Blocks, group: usize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        factors_with_minimums(simd, unsafe { blocks.first::<Self>() }, group, -1.0)
    }
}
