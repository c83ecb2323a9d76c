//! Unsigned 8-bit integers in blocks of 128, each `(code - zero point) * scale`. The scales are those of [`int4`](super::int4).

use moe_core::internal::Format;

use super::codes::{Codes, MaskedBytes};
use super::int4::with_zero_point;
use super::{Block, Decoder, Integers, SUB_BLOCK, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Int8;

impl Decoder for Int8 {
    const FORMAT: Format = Format::Int8;
    const INTEGERS: Integers = Integers::within(0, 255);

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes> {
        with_zero_point(simd, block, MaskedBytes { bytes: block.codes_at(index * SUB_BLOCK), mask: 0xff })
    }
}
