//! GGUF's Q8_0: 32 signed bytes and an f16 scale.

use moe_core::internal::Format;

use super::codes::Codes;
use super::integers::f16_of_blocks;
use super::{Block, Blocks, Decoder, Integers, SUB_BLOCK, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Q8_0;

impl Decoder for Q8_0 {
    const FORMAT: Format = Format::Q8_0;
    const INTEGERS: Integers = Integers::within(-128, 127);
    const HAS_SPAN_FACTORS: bool = true;
    const FUSES_SEVERAL_TOKENS: bool = true;
    #[cfg(target_arch = "x86_64")]
    const AVX512_BF16_GEMV: Option<super::TunedGemv> = Some(crate::gemv::avx512_bf16::try_compute::<Self>);
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    const AVX2_NEON_GEMV: Option<super::TunedGemv> = Some(crate::gemv::avx2_neon::try_compute::<Self>);

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, _: usize) -> SubBlock<S, impl Codes> {
        let codes: &[i8; SUB_BLOCK] = bytemuck::cast_ref(block.codes_at::<SUB_BLOCK>(0));
        SubBlock::scaled(simd, codes, [block.splat_f16(simd, 0); 2])
    }

    #[inline(always)]
    unsafe fn span_factors<S: Simd>(simd: S, blocks: Blocks, group: usize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        [unsafe { f16_of_blocks(simd, blocks, 0, group) }, simd.splat(-0.0)]
    }
}

#[cfg(target_arch = "x86_64")]
mod avx512_bf16 {
    use std::arch::x86_64::*;

    use super::Q8_0;
    use crate::formats::Blocks;
    use crate::gemv::avx512_bf16::{
        BY_BYTES, Base, MAX_STEP, Products, Step, bf16, load_bytes, nibbles, vector,
    };

    /// A code is the sum of its two nibbles.
    impl Step for Q8_0 {
        const ORDER: [u8; MAX_STEP] = BY_BYTES;

        #[inline(always)]
        unsafe fn add_step(_: Base, blocks: Blocks, count: usize, products: &mut impl Products) {
            let tables = [
                vector!(u16, |code| bf16((code % 16) as f32)),
                vector!(u16, |code| bf16((code << 4) as i8 as f32)),
            ];
            // SAFETY: the caller's promise, and a `Base` proves the set.
            unsafe {
                let (mut halves, mut codes) = ([0; 8], [_mm512_setzero_si512(); 2]);
                if blocks.strides[0] == 32 {
                    blocks.scales.copy_to_nonoverlapping(halves.as_mut_ptr(), count / 32 * 2);
                    for (part, codes) in codes.iter_mut().enumerate() {
                        *codes = load_bytes(blocks.codes, 64 * part, count);
                    }
                } else {
                    let gathered = blocks.gather::<__m256i, u16, 4>(count / 32);
                    (codes, halves) = (bytemuck::cast(gathered.0), bytemuck::cast(gathered.1));
                }
                let scales =
                    _mm512_castps128_ps512(_mm_cvtph_ps(_mm_cvtsi64_si128(i64::from_le_bytes(halves))));
                for (part, codes) in codes.into_iter().enumerate() {
                    let ([a, b, c, d], even) = (nibbles(codes, tables), 2 * part);
                    let own = _mm512_add_epi32(vector!(u32, |lane| lane / 8), _mm512_set1_epi32(even as i32));
                    products.add(
                        [(even, a), (even, b), (even + 1, c), (even + 1, d)],
                        _mm512_permutexvar_ps(own, scales),
                    );
                }
            }
        }
    }
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod avx2_neon {
    use super::Q8_0;
    use crate::formats::{Blocks, SUB_BLOCK};
    use crate::gemv::avx2_neon::{Products, Step};
    use crate::simd::Bits;

    impl Step for Q8_0 {
        const STEP: usize = 2 * SUB_BLOCK;

        #[inline(always)]
        unsafe fn add_step<S: Bits>(simd: S, blocks: Blocks, products: &mut impl Products<S, Self>) {
            // SAFETY: the caller's promise.
            unsafe {
                let (first, second) = (blocks.first::<Self>(), blocks.skip(1).first::<Self>());
                let vectors =
                    [simd.load(first.codes.as_ptr().cast()), simd.load(second.codes.as_ptr().cast())];
                products.add(simd, 0, vectors, 0xff, [first.splat_f16(simd, 0), second.splat_f16(simd, 0)]);
            }
        }
    }
}
