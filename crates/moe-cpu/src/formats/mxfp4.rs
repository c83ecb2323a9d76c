//! MXFP4: 32 E2M1 codes, low nibble first, and a power of two as their scale.
//!
//! GGUF has 16 codes in the low nibbles and then 16 in the high ones, so its blocks have a decoder of their own.

use moe_core::internal::Format;

use super::codes::{Codes, E2m1Nibbles, LookedUp};
use super::{Block, Blocks, Decoder, Integers, SubBlock};
use crate::int8::across_rows::{AcrossRows, AcrossRowsKernel, BlockLanes, SubBlocks};
use crate::simd::byte_dot::ByteDot;
use crate::simd::{DOUBLED_E2M1, Simd};

#[derive(Clone, Copy)]
pub(super) struct Mxfp4;

impl Decoder for Mxfp4 {
    const FORMAT: Format = Format::Mxfp4;
    const INTEGERS: Integers = Integers::within(-12, 12);
    const HAS_SPAN_FACTORS: bool = true;
    const FUSES_SEVERAL_TOKENS: bool = true;
    #[cfg(target_arch = "x86_64")]
    const AVX512_BF16_GEMV: Option<super::TunedGemv> = Some(crate::gemv::avx512_bf16::try_compute::<Self>);
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    const AVX2_NEON_GEMV: Option<super::TunedGemv> = Some(crate::gemv::avx2_neon::try_compute::<Self>);

    fn interleaved_gemv<B: ByteDot>() -> Option<AcrossRowsKernel<B>> {
        Some(AcrossRowsKernel::interleaved::<Self>())
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, _: usize) -> SubBlock<S, impl Codes> {
        SubBlock::scaled(simd, E2m1Nibbles(block.codes_at(0)), [simd.splat(scale(block.scales[0])); 2])
    }

    #[inline(always)]
    unsafe fn span_factors<S: Simd>(simd: S, blocks: Blocks, group: usize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        halved_scales(simd, unsafe { blocks.span_scales(0) }, group)
    }
}

impl AcrossRows for Mxfp4 {
    const HAS_ADJACENT_NIBBLES: bool = true;

    #[inline(always)]
    unsafe fn for_each_sub_block<D: ByteDot>(dot: D, block: BlockLanes, mut visit: impl FnMut(SubBlocks<D>)) {
        // SAFETY: the caller's promise.
        let (nibbles, scales) =
            unsafe { (block.nibbles(dot, 0), dot.simd().load_e8m0(block.short_scales())) };
        let halved = dot.simd().multiply(scales, dot.simd().splat(0.5));
        visit(SubBlocks::looked_up::<Self>(dot, nibbles, bytemuck::cast(DOUBLED_E2M1), halved));
    }
}

#[derive(Clone, Copy)]
pub(super) struct GgufMxfp4;

impl Decoder for GgufMxfp4 {
    const FORMAT: Format = Format::Mxfp4;
    const INTEGERS: Integers = Integers::within(-12, 12);
    const HAS_SPAN_FACTORS: bool = true;
    const SPLITS_NIBBLES: bool = true;
    const FUSES_SEVERAL_TOKENS: bool = true;
    #[cfg(target_arch = "x86_64")]
    const AVX512_BF16_GEMV: Option<super::TunedGemv> = Some(crate::gemv::avx512_bf16::try_compute::<Self>);
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    const AVX2_NEON_GEMV: Option<super::TunedGemv> = Some(crate::gemv::avx2_neon::try_compute::<Self>);

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, _: usize) -> SubBlock<S, impl Codes> {
        let codes = LookedUp::new(simd, block.codes_at(0), bytemuck::cast_ref(&DOUBLED_E2M1));
        SubBlock::scaled(simd, codes, [simd.splat(0.5 * scale(block.scales[0])); 2])
    }

    #[inline(always)]
    unsafe fn span_factors<S: Simd>(simd: S, blocks: Blocks, group: usize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        halved_scales(simd, unsafe { blocks.span_scales(0) }, group)
    }
}

/// [`Decoder::span_factors`] for codes that are doubled.
#[inline(always)]
fn halved_scales<S: Simd>(simd: S, exponents: [u8; 8], group: usize) -> [S::Vector; 2] {
    // SAFETY: the exponents were cut to a vector.
    let scales = unsafe { simd.load_e8m0(exponents[group..][..S::LANES].as_ptr()) };
    [simd.multiply(scales, simd.splat(0.5)), simd.splat(-0.0)]
}

/// `2^(exponent - 127)`. The smallest is a subnormal f32.
#[inline(always)]
const fn scale(exponent: u8) -> f32 {
    let bits = (exponent as u32) << 23;
    f32::from_bits(if bits < 1 << 22 { 1 << 22 } else { bits })
}

#[cfg(target_arch = "x86_64")]
mod avx512_bf16 {
    use std::arch::x86_64::*;

    use super::{GgufMxfp4, Mxfp4};
    use crate::formats::Blocks;
    use crate::gemv::avx512_bf16::{
        Base, MAX_STEP, Products, SLOTS, Step, bf16, load_bytes, nibbles, table, vector,
    };
    use crate::simd::E2M1;

    impl Step for Mxfp4 {
        const ORDER: [u8; MAX_STEP] = table!(u8; MAX_STEP, |slot| slot % SLOTS * 4 + slot / SLOTS);

        #[inline(always)]
        unsafe fn add_step(_: Base, blocks: Blocks, count: usize, products: &mut impl Products) {
            // SAFETY: the caller's promise, and a `Base` proves the set.
            unsafe {
                let mut exponents = [127; 4];
                blocks.scales.copy_to_nonoverlapping(exponents.as_mut_ptr(), count / 32);
                add(load_bytes(blocks.codes, 0, count / 2), exponents, products);
            }
        }
    }

    impl Step for GgufMxfp4 {
        const ORDER: [u8; MAX_STEP] = table!(u8; MAX_STEP, |slot| {
            let (byte, nibble) = (slot % SLOTS * 2 + slot / 64 % 2, slot / SLOTS % 2);
            byte / 16 * 32 + nibble * 16 + byte % 16
        });

        #[inline(always)]
        unsafe fn add_step(_: Base, blocks: Blocks, count: usize, products: &mut impl Products) {
            // SAFETY: the caller's promise, and a `Base` proves the set.
            unsafe {
                let (codes, exponents) = blocks.gather::<__m128i, u8, 4>(count / 32);
                add(bytemuck::cast(codes), exponents, products);
            }
        }
    }

    /// Adds four blocks.
    ///
    /// # Safety
    /// The set must be there, and any tokens of `products` must have a staged step.
    #[inline(always)]
    unsafe fn add(codes: __m512i, exponents: [u8; 4], products: &mut impl Products) {
        // SAFETY: the caller's promise.
        unsafe {
            let [a, b, c, d] = nibbles(codes, [vector!(u16, |code| bf16(E2M1[code % 16])); 2]);
            let all = _mm512_set1_epi32(i32::from_le_bytes(exponents));
            let own = _mm512_shuffle_epi8(all, vector!(u32, |lane| 0x8080_8000 | (lane / 4)));
            let scales = _mm512_max_epi32(_mm512_slli_epi32::<23>(own), _mm512_set1_epi32(1 << 22));
            products.add([(0, a), (1, b), (2, c), (3, d)], _mm512_castsi512_ps(scales));
        }
    }
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod avx2_neon {
    use super::{DOUBLED_E2M1, GgufMxfp4, Mxfp4, scale};
    use crate::formats::{Blocks, SUB_BLOCK};
    use crate::gemv::avx2_neon::{LOW_NIBBLES, Products, Step};
    use crate::simd::Bits;

    /// Two blocks: their low nibbles are one vector, and their high ones the next.
    impl Step for Mxfp4 {
        const STEP: usize = 2 * SUB_BLOCK;
        const UNIT: f32 = 2.0;

        #[inline(always)]
        fn column(vector: usize, byte: usize) -> usize {
            2 * byte + vector
        }

        #[inline(always)]
        unsafe fn add_step<S: Bits>(simd: S, blocks: Blocks, products: &mut impl Products<S, Self>) {
            // SAFETY: the caller's promise. This decoder's blocks lie in planes.
            unsafe {
                add(simd, simd.load(blocks.codes.cast()), blocks.scales.cast::<[u8; 2]>().read(), products)
            }
        }
    }

    impl Step for GgufMxfp4 {
        const STEP: usize = Mxfp4::STEP;
        const UNIT: f32 = Mxfp4::UNIT;

        #[inline(always)]
        fn column(vector: usize, byte: usize) -> usize {
            byte / 16 * SUB_BLOCK + vector * 16 + byte % 16
        }

        #[inline(always)]
        unsafe fn add_step<S: Bits>(simd: S, blocks: Blocks, products: &mut impl Products<S, Self>) {
            // SAFETY: the caller's promise, and the codes of two blocks are a vector.
            unsafe {
                let (codes, exponents) = blocks.gather::<[f32; 4], u8, 2>(2);
                add(simd, simd.load(codes.as_ptr().cast()), exponents, products);
            }
        }
    }

    /// Adds two blocks.
    ///
    /// # Safety
    /// Any tokens of `products` must have a staged step.
    #[inline(always)]
    unsafe fn add<S: Bits, D: Step>(
        simd: S,
        codes: S::Vector,
        [first, second]: [u8; 2],
        products: &mut impl Products<S, D>,
    ) {
        static POWERS: [f32; 256] = {
            let (mut powers, mut exponent) = ([0.0; 256], 0);
            while exponent < 256 {
                (powers[exponent], exponent) = (scale(exponent as u8), exponent + 1);
            }
            powers
        };
        let low = simd.look_up(simd.field(codes, 0, LOW_NIBBLES), DOUBLED_E2M1);
        let high = simd.look_up(simd.field(codes, -4, LOW_NIBBLES), DOUBLED_E2M1);
        let scales = simd.splat_halves(POWERS[usize::from(first)], POWERS[usize::from(second)]);
        // SAFETY: the caller's promise.
        unsafe { products.add(simd, 0, [low, high], 0xff, [scales; 2]) };
    }
}
