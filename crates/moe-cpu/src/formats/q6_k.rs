//! GGUF's Q6_K: 256 weights, each `d * factor * (code - 32)`, with a factor for each 16.
//!
//! | Part | Bytes | Contents |
//! |---|---|---|
//! | codes | 0..128 | the low four bits: each 64 bytes hold two sub-blocks in their low nibbles and then two more |
//! | | 128..192 | the high two bits: each 32 bytes hold four sub-blocks, from the lowest bits up |
//! | | 192..208 | 16 signed factors |
//! | scales | 0..2 | `d`, as f16 |

use moe_core::internal::Format;

use super::codes::{Codes, scale_pair};
use super::integers::times_bytes;
use super::{Block, Blocks, Decoder, Integers, SUB_BLOCK, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Q6K;

impl Decoder for Q6K {
    const FORMAT: Format = Format::Q6K;
    const INTEGERS: Integers = Integers::within(-32, 31).by_sixteen();
    const HAS_SPAN_FACTORS: bool = true;
    const FUSES_SEVERAL_TOKENS: bool = true;
    #[cfg(target_arch = "x86_64")]
    const AVX512_BF16_GEMV: Option<super::TunedGemv> = Some(crate::gemv::avx512_bf16::try_compute::<Self>);
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    const AVX2_NEON_GEMV: Option<super::TunedGemv> = Some(crate::gemv::avx2_neon::try_compute::<Self>);

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes> {
        let low = block.codes_at::<SUB_BLOCK>(index / 4 * 64 + index % 2 * SUB_BLOCK);
        let high = block.codes_at::<SUB_BLOCK>(128 + index / 4 * SUB_BLOCK);
        let mut codes = [0; SUB_BLOCK];
        for column in 0..SUB_BLOCK {
            let code = low[column] >> (index / 2 % 2 * 4) & 15 | (high[column] >> (index % 4 * 2) & 3) << 4;
            codes[column] = code.wrapping_sub(32) as i8;
        }
        SubBlock::scaled(
            simd,
            codes,
            scale_pair(simd, block.splat_f16(simd, 0), *block.codes_at(192 + 2 * index)),
        )
    }

    #[inline(always)]
    unsafe fn span_factors<S: Simd>(simd: S, blocks: Blocks, group: usize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        let block = unsafe { blocks.first::<Self>() };
        [times_bytes(simd, block.splat_f16(simd, 0), block.codes_at::<16>(192), group), simd.splat(-0.0)]
    }
}

#[cfg(target_arch = "x86_64")]
mod avx512_bf16 {
    use std::arch::x86_64::*;

    use super::Q6K;
    use crate::formats::Blocks;
    use crate::gemv::avx512_bf16::{
        BY_BYTES, Base, MAX_STEP, Products, Step, bf16, load_bytes, select, vector,
    };
    use crate::simd::Simd;

    impl Step for Q6K {
        const STEP: usize = 256;
        const ORDER: [u8; MAX_STEP] = BY_BYTES;

        #[inline(always)]
        unsafe fn add_step(simd: Base, blocks: Blocks, _: usize, products: &mut impl Products) {
            let (below, above) =
                (vector!(u16, |code| bf16(code as f32 - 32.0)), vector!(u16, |code| bf16(code as f32)));
            // SAFETY: the caller's promise, and a `Base` proves the set.
            unsafe {
                let unit = simd.splat_f16(blocks.scales.cast::<u16>().read_unaligned());
                let scales = _mm512_mul_ps(simd.load_signed(blocks.codes.add(192)), unit);
                for quarter in 0..4 {
                    let low = load_bytes(blocks.codes, quarter / 2 * 64, 128);
                    let high = _mm256_loadu_si256(blocks.codes.add(128 + quarter / 2 * 32).cast());
                    // Rotated, each byte's two high bits lie above its four low ones.
                    let (low, turns) = match quarter % 2 {
                        0 => (low, vector!(u32, |lane| 4 - lane / 8 * 2)),
                        _ => (_mm512_srli_epi16::<4>(low), vector!(u32, |lane| 32 - lane / 8 * 2)),
                    };
                    let even = select(
                        _mm512_set1_epi8(15),
                        low,
                        _mm512_rolv_epi32(_mm512_broadcast_i64x4(high), turns),
                    );
                    let terms = [
                        (2 * quarter, _mm512_permutex2var_epi16(below, even, above)),
                        (
                            2 * quarter + 1,
                            _mm512_permutex2var_epi16(below, _mm512_srli_epi16::<8>(even), above),
                        ),
                    ];
                    let own = _mm512_add_epi32(
                        vector!(u32, |lane| lane / 4),
                        _mm512_set1_epi32(4 * quarter as i32),
                    );
                    products.add(terms, _mm512_permutexvar_ps(own, scales));
                }
            }
        }
    }
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod avx2_neon {
    use super::Q6K;
    use crate::formats::{Blocks, SUB_BLOCK};
    use crate::gemv::avx2_neon::{Products, Scales, Step};
    use crate::simd::Bits;

    /// A code's six bits go to the top of its byte, where flipping the highest subtracts 32.
    impl Step for Q6K {
        const STEP: usize = 8 * SUB_BLOCK;
        const UNIT: f32 = 4.0;

        #[inline(always)]
        unsafe fn add_step<S: Bits>(simd: S, blocks: Blocks, products: &mut impl Products<S, Self>) {
            // SAFETY: the caller's promise.
            unsafe {
                let unit = simd.splat_f16(blocks.scales.cast::<u16>().read_unaligned());
                let (first, last) =
                    (simd.load_signed(blocks.codes.add(192)), simd.load_signed(blocks.codes.add(200)));
                let scales = Scales::new(simd, simd.multiply(first, unit), simd.multiply(last, unit));
                for couple in 0..4 {
                    let high = simd.load(blocks.codes.add(128 + couple / 2 * SUB_BLOCK).cast());
                    let high = simd.xor(high, simd.splat(f32::from_bits(0xaaaa_aaaa)));
                    let (mut vectors, mut own) = ([high; 2], [high; 2]);
                    for side in 0..2 {
                        let (low, vector) = (
                            simd.load(blocks.codes.add((couple / 2 * 2 + side) * SUB_BLOCK).cast()),
                            2 * couple + side,
                        );
                        vectors[side] = simd.xor(
                            simd.field(low, if couple % 2 == 0 { 2 } else { -2 }, 0x3c3c_3c3c),
                            simd.field(high, 6 - 2 * (vector % 4) as i32, 0xc0c0_c0c0),
                        );
                        own[side] = simd.splat_halves(scales.get(2 * vector), scales.get(2 * vector + 1));
                    }
                    products.add(simd, couple, vectors, 0xff, own);
                }
            }
        }
    }
}
