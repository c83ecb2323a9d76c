//! GGUF's Q5_1: 32 weights, each `d * code + m`. The codes lie as in Q5_0, and the scales are `d` and `m`, as f16.

use moe_core::internal::Format;

use super::codes::Codes;
use super::integers::f16_of_blocks;
use super::q5_0::{five_bits, high_nibbles};
use super::{Block, Blocks, Decoder, Integers, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Q5_1;

impl Decoder for Q5_1 {
    const FORMAT: Format = Format::Q5_1;
    const INTEGERS: Integers = Integers::within(0, 31);
    const HAS_SPAN_FACTORS: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, _: usize) -> SubBlock<S, impl Codes> {
        static HIGH_NIBBLES: [[u8; 8]; 256] = high_nibbles([0, 16]);
        SubBlock {
            codes: five_bits(block, &HIGH_NIBBLES),
            scales: [block.splat_f16(simd, 0); 2],
            offsets: [block.splat_f16(simd, 2); 2],
        }
    }

    #[inline(always)]
    unsafe fn span_factors<S: Simd>(simd: S, blocks: Blocks, group: usize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        unsafe { [f16_of_blocks(simd, blocks, 0, group), f16_of_blocks(simd, blocks, 2, group)] }
    }
}
