//! MXFP4: 32 E2M1 codes, low nibble first, and a power of two as their scale.

use moe_core::internal::Format;

use super::codes::{Codes, E2m1Nibbles};
use super::{Block, Decoder, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Mxfp4;

impl Decoder for Mxfp4 {
    const FORMAT: Format = Format::Mxfp4;
    const FUSES_SEVERAL_TOKENS: bool = true;
    #[cfg(target_arch = "x86_64")]
    const AVX512_BF16_GEMV: Option<super::TunedGemv> = Some(crate::gemv::avx512_bf16::try_compute::<Self>);
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    const AVX2_NEON_GEMV: Option<super::TunedGemv> = Some(crate::gemv::avx2_neon::try_compute::<Self>);

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, _: usize) -> SubBlock<S, impl Codes> {
        SubBlock::scaled(simd, E2m1Nibbles(block.codes_at(0)), [simd.splat(scale(block.scales[0])); 2])
    }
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

    use super::Mxfp4;
    use crate::formats::Blocks;
    use crate::gemv::avx512_bf16::{
        Accumulators, MAX_STEP, SLOTS, Step, bf16, load_bytes, nibbles, table, vector,
    };
    use crate::simd::E2M1;

    impl Step for Mxfp4 {
        const ORDER: [u8; MAX_STEP] = table!(u8; MAX_STEP, |slot| slot % SLOTS * 4 + slot / SLOTS);

        #[inline(always)]
        unsafe fn add_step<const TOKENS: usize>(
            blocks: Blocks,
            count: usize,
            accumulators: &mut Accumulators<TOKENS>,
        ) {
            // SAFETY: the caller's promise, and `accumulators` proves the set.
            unsafe {
                let values = vector!(u16, |code| bf16(E2M1[code % 16]));
                let [a, b, c, d] = nibbles(load_bytes(blocks.codes, 0, count / 2), [values; 2]);
                let mut exponents = [127; 4];
                blocks.scales.copy_to_nonoverlapping(exponents.as_mut_ptr(), count / 32);
                let all = _mm512_set1_epi32(i32::from_le_bytes(exponents));
                let own = _mm512_shuffle_epi8(all, vector!(u32, |lane| 0x8080_8000 | (lane / 4)));
                let scales = _mm512_max_epi32(_mm512_slli_epi32::<23>(own), _mm512_set1_epi32(1 << 22));
                accumulators.add([(0, a), (1, b), (2, c), (3, d)], _mm512_castsi512_ps(scales));
            }
        }
    }
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod avx2_neon {
    use super::{Mxfp4, scale};
    use crate::formats::{Blocks, SUB_BLOCK};
    use crate::gemv::avx2_neon::{Accumulators, LOW_NIBBLES, Step};
    use crate::simd::{Bits, E2M1};

    /// Two blocks: their low nibbles are one vector, and their high ones the next.
    impl Step for Mxfp4 {
        const STEP: usize = 2 * SUB_BLOCK;
        const UNIT: f32 = 2.0;

        #[inline(always)]
        fn column(vector: usize, byte: usize) -> usize {
            2 * byte + vector
        }

        #[inline(always)]
        unsafe fn add_step<S: Bits, const TOKENS: usize>(
            simd: S,
            blocks: Blocks,
            accumulators: &mut Accumulators<S, Self, TOKENS>,
        ) {
            static POWERS: [f32; 256] = {
                let (mut powers, mut exponent) = ([0.0; 256], 0);
                while exponent < 256 {
                    (powers[exponent], exponent) = (scale(exponent as u8), exponent + 1);
                }
                powers
            };
            let values = E2M1.map(|value| (Self::UNIT * value) as i8);
            // SAFETY: the caller's promise.
            unsafe {
                let (bytes, [first, second]) =
                    (simd.load(blocks.codes.cast()), blocks.scales.cast::<[u8; 2]>().read());
                let low = simd.look_up(simd.field(bytes, 0, LOW_NIBBLES), values);
                let high = simd.look_up(simd.field(bytes, -4, LOW_NIBBLES), values);
                let scales = simd.splat_halves(POWERS[usize::from(first)], POWERS[usize::from(second)]);
                accumulators.add(simd, 0, [low, high], 0xff, [scales; 2]);
            }
        }
    }
}
