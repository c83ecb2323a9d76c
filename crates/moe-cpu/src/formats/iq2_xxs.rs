//! GGUF's IQ2_XXS: 256 weights, each `d / 8 * (2 * factor + 1) * sign * value`. An entry of the codebook has eight values.
//!
//! | Part | Bytes | Contents |
//! |---|---|---|
//! | codes | 0..64 | for each sub-block, the indices of four entries and then a word of signs and a factor, as in IQ3_XXS |
//! | scales | 0..2 | `d`, as f16 |

use moe_core::internal::Format;

use super::codebook::{Signed, codebook, odd_scale, signs_and_factor};
use super::codes::Codes;
use super::{Block, Decoder, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Iq2Xxs;

impl Decoder for Iq2Xxs {
    const FORMAT: Format = Format::Iq2Xxs;
    const UNROLLS: bool = false;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes> {
        let mut entries = [[0; 8]; 4];
        for (entry, &code) in entries.iter_mut().zip(block.codes_at::<4>(8 * index)) {
            *entry = codebook::<Self, 8, 256>()[usize::from(code)];
        }
        let (signs, factor) = signs_and_factor(*block.codes_at(8 * index + 4));
        let scale = odd_scale(simd, block.splat_f16(simd, 0), 0.125, factor);
        SubBlock::scaled(simd, Signed::new(entries, signs), [scale; 2])
    }
}
