//! [`int8`](super::int8) in blocks of 32.

use moe_core::internal::Format;

use super::codes::Codes;
use super::int8::Int8;
use super::{Block, Decoder, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Int8G32;

impl Decoder for Int8G32 {
    const FORMAT: Format = Format::Int8G32;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes> {
        Int8::decode(simd, block, index)
    }
}
