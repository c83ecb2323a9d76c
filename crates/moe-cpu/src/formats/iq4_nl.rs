//! GGUF's IQ4_NL: 32 weights, each `d * codebook[code]`.
//!
//! | Part | Bytes | Contents |
//! |---|---|---|
//! | codes | 0..16 | 16 weights in the low nibbles and then 16 in the high ones |
//! | scales | 0..2 | `d`, as f16 |

use moe_core::internal::Format;

use super::codebook::codebook;
use super::codes::Codes;
use super::{Block, Decoder, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Iq4Nl;

impl Decoder for Iq4Nl {
    const FORMAT: Format = Format::Iq4Nl;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, _: usize) -> SubBlock<S, impl Codes> {
        let codes = simd.look_up_nibbles(block.codes_at(0), &codebook::<Self, 16, 1>()[0]);
        SubBlock::scaled(simd, codes, [block.splat_f16(simd, 0); 2])
    }
}
