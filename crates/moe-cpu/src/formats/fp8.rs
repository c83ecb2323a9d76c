//! Block-scaled FP8: 128 E4M3 codes and an f32 scale.

use moe_core::internal::Format;

use super::codes::Codes;
use super::{Block, Decoder, Integers, SUB_BLOCK, SubBlock};
use crate::simd::Simd;

#[derive(Clone, Copy)]
pub(super) struct Fp8;

impl Decoder for Fp8 {
    const FORMAT: Format = Format::Fp8;
    // Never used: its codes are no integers.
    const INTEGERS: Integers = Integers::within(0, 0);
    const FUSES_SEVERAL_TOKENS: bool = true;
    #[cfg(target_arch = "x86_64")]
    const AVX512_BF16_GEMV: Option<super::TunedGemv> = Some(crate::gemv::avx512_bf16::try_compute::<Self>);

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes> {
        let codes = Halves(simd.widen_e4m3(block.codes_at(index * SUB_BLOCK)));
        let scale = 256.0 * f32::from_le_bytes(block.scales_at(0));
        SubBlock::scaled(simd, codes, [simd.splat(scale); 2])
    }
}

/// The bits of f16 values that are 256 times smaller than the codes.
struct Halves([u16; SUB_BLOCK]);

impl Codes for Halves {
    #[inline(always)]
    fn to_floats<S: Simd>(&self, simd: S, column: usize) -> S::Vector {
        // SAFETY: the values were cut to a vector.
        unsafe { simd.load_f16(self.0[column..][..S::LANES].as_ptr()) }
    }

    fn to_integers<S: Simd>(&self, _: S, _: u8) -> ([u8; SUB_BLOCK], [f32; 2]) {
        unreachable!("the core refuses int8 activations with FP8 weights")
    }
}

#[cfg(target_arch = "x86_64")]
mod avx512_bf16 {
    use std::arch::x86_64::*;

    use super::Fp8;
    use crate::formats::Blocks;
    use crate::gemv::avx512_bf16::{
        BY_BYTES, Base, MAX_STEP, Products, Step, bf16, load_bytes, select, table,
    };

    impl Step for Fp8 {
        const ORDER: [u8; MAX_STEP] = BY_BYTES;

        #[inline(always)]
        unsafe fn add_step(_: Base, blocks: Blocks, count: usize, products: &mut impl Products) {
            const MAGNITUDES: [u16; 128] = table!(u16; 128, |code| match code {
                0..8 => bf16(code as f32 / 512.0),
                0x7f => bf16(f32::NAN),
                _ => ((code as u16) << 4) + ((127 - 7) << 7),
            });
            let tables: [__m512i; 4] = bytemuck::cast(MAGNITUDES);
            // SAFETY: the caller's promise, and a `Base` proves the set.
            unsafe {
                let mut terms = [(0, _mm512_setzero_si512()); 4];
                for (vector, term) in terms.iter_mut().enumerate() {
                    let codes = load_bytes(blocks.codes, vector / 2 * 64, count);
                    let (low, high) = match vector % 2 {
                        0 => (codes, _mm512_slli_epi16::<8>(codes)),
                        _ => (_mm512_srli_epi16::<8>(codes), codes),
                    };
                    let magnitudes = _mm512_mask_blend_epi16(
                        _mm512_test_epi16_mask(low, _mm512_set1_epi16(0x40)),
                        _mm512_permutex2var_epi16(tables[0], low, tables[1]),
                        _mm512_permutex2var_epi16(tables[2], low, tables[3]),
                    );
                    *term = (vector, select(_mm512_set1_epi16(0x7fff), magnitudes, high));
                }
                products.add(terms, _mm512_set1_ps(blocks.scales.cast::<f32>().read_unaligned()));
            }
        }
    }
}
