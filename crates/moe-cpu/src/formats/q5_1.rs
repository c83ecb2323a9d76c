//! GGUF's Q5_1: 32 weights, each `d * code + m`. The codes lie as in Q5_0, and the scales are `d` and `m`, as f16.

use moe_core::internal::Format;

use super::codes::Codes;
use super::q5_0::{five_bits, high_nibbles};
use super::{Block, Decoder, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Q5_1;

impl Decoder for Q5_1 {
    const FORMAT: Format = Format::Q5_1;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, _: usize) -> SubBlock<S, impl Codes> {
        static HIGH_NIBBLES: [[u8; 8]; 256] = high_nibbles([0, 16]);
        SubBlock {
            codes: five_bits(block, &HIGH_NIBBLES),
            scales: [block.splat_f16(simd, 0); 2],
            offsets: [block.splat_f16(simd, 2); 2],
        }
    }
}
