//! GGUF's IQ4_XS: eight sub-blocks of 32 weights, each `d * (factor - 32) * codebook[code]`.
//!
//! | Part | Bytes | Contents |
//! |---|---|---|
//! | scales | 0..2 | `d`, as f16 |
//! | | 2..4 | the high two bits of each factor |
//! | | 4..8 | their low four bits |
//! | codes | 0..128 | for each sub-block, 16 weights in the low nibbles and then 16 in the high ones |

use moe_core::internal::Format;

use super::codebook::codebook;
use super::codes::{Codes, splat_i8};
use super::{Block, Decoder, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Iq4Xs;

impl Decoder for Iq4Xs {
    const FORMAT: Format = Format::Iq4Xs;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes> {
        let codes = simd.look_up_nibbles(block.codes_at(16 * index), &codebook::<Self, 16, 1>()[0]);
        let high = u16::from_le_bytes(block.scales_at(2)) >> (2 * index) & 3;
        let low = u32::from_le_bytes(block.scales_at(4)) >> (4 * index) & 15;
        let factor = splat_i8(simd, (high << 4) as i8 + low as i8 - 32);
        SubBlock::scaled(simd, codes, [simd.multiply(block.splat_f16(simd, 0), factor); 2])
    }
}
