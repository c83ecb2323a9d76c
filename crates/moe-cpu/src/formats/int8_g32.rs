//! [`int8`](super::int8) in blocks of 32.

use moe_core::internal::Format;

use super::codes::Codes;
use super::int4::factors_of_words;
use super::int8::Int8;
use super::{Block, Blocks, Decoder, Integers, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Int8G32;

impl Decoder for Int8G32 {
    const FORMAT: Format = Format::Int8G32;
    const INTEGERS: Integers = Integers::within(0, 255);
    const HAS_SPAN_FACTORS: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes> {
        Int8::decode(simd, block, index)
    }

    #[inline(always)]
    unsafe fn span_factors<S: Simd>(simd: S, blocks: Blocks, group: usize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        factors_of_words(simd, unsafe { blocks.span_scales(0) }, group)
    }
}
