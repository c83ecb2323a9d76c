//! NVFP4: 16 E2M1 codes, low nibble first, and an E4M3 scale, which is multiplied by a factor of the whole row.
//!
//! The decoder takes two of these blocks as one: see [`block_length`](super::block::block_length).

use moe_core::internal::Format;

use super::codes::{Codes, E2m1Nibbles};
use super::{Block, Blocks, Decoder, Integers, SubBlock};
use crate::simd::Simd;
use crate::simd::floats::E4M3;

#[derive(Clone, Copy)]
pub(super) struct Nvfp4;

impl Decoder for Nvfp4 {
    const FORMAT: Format = Format::Nvfp4;
    const INTEGERS: Integers = Integers::within(-12, 12).by_sixteen();
    const HAS_SPAN_FACTORS: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, _: usize) -> SubBlock<S, impl Codes> {
        static SCALES: [f32; 256] = {
            let (mut scales, mut bits) = ([0.0; 256], 0);
            while bits < 256 {
                scales[bits] = E4M3.decode(bits as u8);
                bits += 1;
            }
            scales
        };
        let (factor, [first, second]) = (simd.splat(block.row_factor), block.scales_at(0));
        let scales = [
            simd.multiply(factor, simd.splat(SCALES[usize::from(first)])),
            simd.multiply(factor, simd.splat(SCALES[usize::from(second)])),
        ];
        SubBlock::scaled(simd, E2m1Nibbles(block.codes_at(0)), scales)
    }

    #[inline(always)]
    unsafe fn span_factors<S: Simd>(simd: S, blocks: Blocks, group: usize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        let bytes = unsafe { blocks.span_scales::<[u8; 2]>(0) };
        let halves = simd.widen_e4m3(&bytemuck::cast([bytes; 2]));
        // SAFETY: the values were cut to a vector.
        let scales = unsafe { simd.load_f16(halves[group..][..S::LANES].as_ptr()) };
        // Those are 256 times too small, and the codes are doubled.
        [
            simd.multiply(simd.multiply(scales, simd.splat(128.0)), simd.splat(blocks.row_factor)),
            simd.splat(-0.0),
        ]
    }
}
