//! GGUF's IQ3_XXS: 256 weights, each `d / 4 * (2 * factor + 1) * sign * value`. An entry of the codebook has four values.
//!
//! | Part | Bytes | Contents |
//! |---|---|---|
//! | codes | 0..64 | the index of each entry |
//! | | 64..96 | a word for each sub-block: seven sign bits for each eight weights, and a factor of four bits |
//! | scales | 0..2 | `d`, as f16 |

use moe_core::internal::Format;

use super::codebook::{Signed, codebook, odd_scale, odd_scales, signs_and_factor};
use super::codes::Codes;
use super::{Block, Blocks, Decoder, Integers, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Iq3Xxs;

impl Decoder for Iq3Xxs {
    const FORMAT: Format = Format::Iq3Xxs;
    const INTEGERS: Integers = Integers::within(-62, 62);
    const HAS_SPAN_FACTORS: bool = true;
    const UNROLLS: bool = false;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes> {
        let mut entries = [[0; 4]; 8];
        for (entry, &code) in entries.iter_mut().zip(block.codes_at::<8>(8 * index)) {
            *entry = codebook::<Self, 4, 256>()[usize::from(code)];
        }
        let (signs, factor) = signs_and_factor(*block.codes_at(64 + 4 * index));
        let scale = odd_scale(simd, block.splat_f16(simd, 0), 0.25, factor);
        SubBlock::scaled(simd, Signed::new(entries, signs), [scale; 2])
    }

    #[inline(always)]
    unsafe fn span_factors<S: Simd>(simd: S, blocks: Blocks, group: usize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        let block = unsafe { blocks.first::<Self>() };
        let factors: [u8; 8] = std::array::from_fn(|index| block.codes[64 + 4 * index + 3] >> 4);
        odd_scales(simd, block.splat_f16(simd, 0), 0.25, &factors, group)
    }
}
