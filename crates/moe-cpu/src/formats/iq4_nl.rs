//! GGUF's IQ4_NL: 32 weights, each `d * codebook[code]`.
//!
//! | Part | Bytes | Contents |
//! |---|---|---|
//! | codes | 0..16 | 16 weights in the low nibbles and then 16 in the high ones |
//! | scales | 0..2 | `d`, as f16 |

use moe_core::internal::Format;

use super::codebook::codebook;
use super::codes::{Codes, LookedUp};
use super::integers::f16_of_blocks;
use super::{Block, Blocks, Decoder, Integers, SubBlock};
use crate::int8::across_rows::{AcrossRows, AcrossRowsKernel, BlockLanes, SubBlocks};
use crate::simd::Simd;
use crate::simd::byte_dot::ByteDot;

#[derive(Clone, Copy)]
pub(super) struct Iq4Nl;

impl Decoder for Iq4Nl {
    const FORMAT: Format = Format::Iq4Nl;
    const INTEGERS: Integers = Integers::within(-127, 113);
    const HAS_SPAN_FACTORS: bool = true;

    fn interleaved_gemv<B: ByteDot>() -> Option<AcrossRowsKernel<B>> {
        Some(AcrossRowsKernel::interleaved::<Self>())
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, _: usize) -> SubBlock<S, impl Codes> {
        let codes = LookedUp::new(simd, block.codes_at(0), &codebook::<Self, 16, 1>()[0]);
        SubBlock::scaled(simd, codes, [block.splat_f16(simd, 0); 2])
    }

    #[inline(always)]
    unsafe fn span_factors<S: Simd>(simd: S, blocks: Blocks, group: usize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        [unsafe { f16_of_blocks(simd, blocks, 0, group) }, simd.splat(-0.0)]
    }
}

impl AcrossRows for Iq4Nl {
    #[inline(always)]
    unsafe fn for_each_sub_block<D: ByteDot>(dot: D, block: BlockLanes, mut visit: impl FnMut(SubBlocks<D>)) {
        // SAFETY: the caller's promise.
        let (nibbles, scales) = unsafe { (block.nibbles(dot, 0), dot.simd().load_f16(block.short_scales())) };
        visit(SubBlocks::looked_up::<Self>(dot, nibbles, codebook::<Self, 16, 1>()[0], scales));
    }
}
