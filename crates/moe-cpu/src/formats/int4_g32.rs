//! [`int4`](super::int4) in blocks of 32.

use moe_core::internal::Format;

use super::codes::Codes;
use super::int4::{Int4, factors_of_lanes, factors_of_words};
use super::{Block, Blocks, Decoder, Integers, SubBlock};
use crate::int8::across_rows::{AcrossRows, AcrossRowsKernel, BlockLanes, SubBlocks};
use crate::simd::Simd;
use crate::simd::byte_dot::ByteDot;

#[derive(Clone, Copy)]
pub(super) struct Int4G32;

impl Decoder for Int4G32 {
    const FORMAT: Format = Format::Int4G32;
    const INTEGERS: Integers = Integers::within(0, 15);
    const HAS_SPAN_FACTORS: bool = true;

    fn interleaved_gemv<B: ByteDot>() -> Option<AcrossRowsKernel<B>> {
        Some(AcrossRowsKernel::interleaved::<Self>())
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes> {
        Int4::decode(simd, block, index)
    }

    #[inline(always)]
    unsafe fn span_factors<S: Simd>(simd: S, blocks: Blocks, group: usize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        factors_of_words(simd, unsafe { blocks.span_scales(0) }, group)
    }
}

impl AcrossRows for Int4G32 {
    const HAS_ADJACENT_NIBBLES: bool = true;

    #[inline(always)]
    unsafe fn for_each_sub_block<D: ByteDot>(dot: D, block: BlockLanes, mut visit: impl FnMut(SubBlocks<D>)) {
        // SAFETY: the caller's promise.
        let (codes, [scales, offsets]) =
            unsafe { (block.nibbles(dot, 0), factors_of_lanes(dot, block.scale_words(dot))) };
        visit(SubBlocks { codes, scales, offsets });
    }
}
