//! GGUF's Q4_0: 32 weights, each `d * (code - 8)`.
//!
//! | Part | Bytes | Contents |
//! |---|---|---|
//! | codes | 0..16 | 16 weights in the low nibbles and then 16 in the high ones |
//! | scales | 0..2 | `d`, as f16 |

use moe_core::internal::Format;

use super::codes::{Codes, split_nibbles};
use super::integers::f16_of_blocks;
use super::{Block, Blocks, Decoder, Integers, SubBlock};
use crate::int8::across_rows::{AcrossRows, AcrossRowsKernel, BlockLanes, SubBlocks};
use crate::simd::Simd;
use crate::simd::byte_dot::ByteDot;

#[derive(Clone, Copy)]
pub(super) struct Q4_0;

impl Decoder for Q4_0 {
    const FORMAT: Format = Format::Q4_0;
    const INTEGERS: Integers = Integers::within(0, 15);
    const HAS_SPAN_FACTORS: bool = true;

    fn interleaved_gemv<B: ByteDot>() -> Option<AcrossRowsKernel<B>> {
        Some(AcrossRowsKernel::interleaved::<Self>())
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, _: usize) -> SubBlock<S, impl Codes> {
        let scale = block.splat_f16(simd, 0);
        split_nibbles(simd, block.codes_at(0), scale, simd.multiply(scale, simd.splat(-8.0)))
    }

    #[inline(always)]
    unsafe fn span_factors<S: Simd>(simd: S, blocks: Blocks, group: usize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        let scales = unsafe { f16_of_blocks(simd, blocks, 0, group) };
        [scales, simd.multiply(scales, simd.splat(-8.0))]
    }
}

impl AcrossRows for Q4_0 {
    #[inline(always)]
    unsafe fn for_each_sub_block<D: ByteDot>(dot: D, block: BlockLanes, mut visit: impl FnMut(SubBlocks<D>)) {
        // SAFETY: the caller's promise.
        let (codes, scales) = unsafe { (block.nibbles(dot, 0), dot.simd().load_f16(block.short_scales())) };
        visit(SubBlocks { codes, scales, offsets: dot.simd().multiply(scales, dot.simd().splat(-8.0)) });
    }
}
