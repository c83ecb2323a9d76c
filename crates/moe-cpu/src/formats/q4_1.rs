//! GGUF's Q4_1: 32 weights, each `d * code + m`.
//!
//! | Part | Bytes | Contents |
//! |---|---|---|
//! | codes | 0..16 | 16 weights in the low nibbles and then 16 in the high ones |
//! | scales | 0..4 | `d` and `m`, as f16 |

use moe_core::internal::Format;

use super::codes::{Codes, split_nibbles};
use super::integers::f16_of_blocks;
use super::{Block, Blocks, Decoder, Integers, SubBlock};
use crate::int8::across_rows::{AcrossRows, AcrossRowsKernel, BlockLanes, SubBlocks, widen_halves};
use crate::simd::Simd;
use crate::simd::byte_dot::ByteDot;

#[derive(Clone, Copy)]
pub(super) struct Q4_1;

impl Decoder for Q4_1 {
    const FORMAT: Format = Format::Q4_1;
    const INTEGERS: Integers = Integers::within(0, 15);
    const HAS_SPAN_FACTORS: bool = true;

    fn interleaved_gemv<B: ByteDot>() -> Option<AcrossRowsKernel<B>> {
        Some(AcrossRowsKernel::interleaved::<Self>())
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, _: usize) -> SubBlock<S, impl Codes> {
        split_nibbles(simd, block.codes_at(0), block.splat_f16(simd, 0), block.splat_f16(simd, 2))
    }

    #[inline(always)]
    unsafe fn span_factors<S: Simd>(simd: S, blocks: Blocks, group: usize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        unsafe { [f16_of_blocks(simd, blocks, 0, group), f16_of_blocks(simd, blocks, 2, group)] }
    }
}

impl AcrossRows for Q4_1 {
    #[inline(always)]
    unsafe fn for_each_sub_block<D: ByteDot>(dot: D, block: BlockLanes, mut visit: impl FnMut(SubBlocks<D>)) {
        // SAFETY: the caller's promise.
        let (codes, [word]) = unsafe { (block.nibbles(dot, 0), block.scale_words(dot)) };
        let [scales, offsets] = widen_halves(dot.simd(), word);
        visit(SubBlocks { codes, scales, offsets });
    }
}
