//! [`int4`](super::int4) in blocks of 32.

use moe_core::internal::Format;

use super::codes::Codes;
use super::int4::Int4;
use super::{Block, Decoder, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Int4G32;

impl Decoder for Int4G32 {
    const FORMAT: Format = Format::Int4G32;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes> {
        Int4::decode(simd, block, index)
    }
}
