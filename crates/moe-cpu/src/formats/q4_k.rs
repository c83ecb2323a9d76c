//! GGUF's Q4_K: eight sub-blocks of 32 weights, each `d * factor * code - dmin * minimum`.
//!
//! | Part | Bytes | Contents |
//! |---|---|---|
//! | scales | 0..4 | `d` and `dmin`, as f16 |
//! | | 4..16 | eight factors and eight minimums of 6 bits: see [`factors_and_minimums`] |
//! | codes | 0..128 | each 32 bytes hold one sub-block in their low nibbles and the next in their high ones |

use moe_core::internal::Format;

use super::codes::{Codes, MaskedBytes, splat_i8};
use super::integers::times_bytes;
use super::{Block, Blocks, Decoder, Integers, SUB_BLOCK, SubBlock};
use crate::int8::across_rows::{AcrossRows, AcrossRowsKernel, BlockLanes, NIBBLES, SubBlocks, widen_halves};
use crate::simd::Simd;
use crate::simd::byte_dot::ByteDot;

#[derive(Clone, Copy)]
pub(super) struct Q4K;

impl Decoder for Q4K {
    const FORMAT: Format = Format::Q4K;
    const INTEGERS: Integers = Integers::within(0, 15);
    const HAS_SPAN_FACTORS: bool = true;
    const FUSES_SEVERAL_TOKENS: bool = true;
    #[cfg(target_arch = "x86_64")]
    const AVX512_BF16_GEMV: Option<super::TunedGemv> = Some(crate::gemv::avx512_bf16::try_compute::<Self>);
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    const AVX2_NEON_GEMV: Option<super::TunedGemv> = Some(crate::gemv::avx2_neon::try_compute::<Self>);

    fn tuned_int8_gemv<B: ByteDot>() -> Option<AcrossRowsKernel<B>> {
        // It is tuned for the vectors of x86.
        (cfg!(target_arch = "x86_64") && B::Simd::LANES > 4).then(AcrossRowsKernel::in_place::<Self>)
    }

    fn interleaved_gemv<B: ByteDot>() -> Option<AcrossRowsKernel<B>> {
        Some(AcrossRowsKernel::interleaved::<Self>())
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: Block<'_>, index: usize) -> SubBlock<S, impl Codes> {
        let (mask, place) = if index.is_multiple_of(2) { (0x0f, 1.0) } else { (0xf0, 16.0) };
        with_minimum(
            simd,
            block,
            index,
            MaskedBytes { bytes: block.codes_at(index / 2 * SUB_BLOCK), mask },
            place,
        )
    }

    #[inline(always)]
    unsafe fn span_factors<S: Simd>(simd: S, blocks: Blocks, group: usize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        factors_with_minimums(simd, unsafe { blocks.first::<Self>() }, group, 1.0)
    }
}

impl AcrossRows for Q4K {
    #[inline(always)]
    unsafe fn for_each_sub_block<D: ByteDot>(dot: D, block: BlockLanes, mut visit: impl FnMut(SubBlocks<D>)) {
        // SAFETY: the caller's promise.
        let (simd, [units, factors, minimums, nibbles]) = (dot.simd(), unsafe { block.scale_words(dot) });
        let [unit, offset_unit] = widen_halves(simd, units);
        let offset_unit = simd.multiply(offset_unit, simd.splat(-1.0));
        // As in `factors_and_minimums`. The two parts of a field share no bit, so adding joins them.
        let mut fields = [[factors, minimums]; 2];
        for (kind, word) in [factors, minimums].into_iter().enumerate() {
            let (low, high) = (dot.field(nibbles, 4 * kind as u32, NIBBLES), dot.field(word, 2, 0x3030_3030));
            fields[1][kind] = dot.add_partial(8, low, high);
        }
        for couple in 0..4 {
            // SAFETY: the caller's promise.
            let words = unsafe { [block.code_words(dot, 2 * couple), block.code_words(dot, 2 * couple + 1)] };
            let [factors, minimums] = fields[couple / 2];
            // Written out, so that the shifts of the codes are constants.
            macro_rules! nibbles {
                ($($nibble:literal)*) => {$(
                    let (mut codes, right) = ([unit; 8], 8 * (couple as u32 % 2 * 2 + $nibble));
                    for (codes, &word) in codes.iter_mut().zip(words.as_flattened()) {
                        *codes = dot.field(word, 4 * $nibble, NIBBLES);
                    }
                    let scales = simd.multiply(unit, dot.to_floats(dot.field(factors, right, 63)));
                    let offsets = simd.multiply(offset_unit, dot.to_floats(dot.field(minimums, right, 63)));
                    visit(SubBlocks { codes, scales, offsets });
                )*};
            }
            nibbles!(0 1);
        }
    }
}

/// Sub-block `index`, from `codes` that are `place` times too large.
#[inline(always)]
pub(super) fn with_minimum<S: Simd, C>(
    simd: S,
    block: Block<'_>,
    index: usize,
    codes: C,
    place: f32,
) -> SubBlock<S, C> {
    let [factors, minimums] = factors_and_minimums(block);
    let unit = simd.multiply(block.splat_f16(simd, 0), simd.splat(place.recip()));
    let offset_unit = simd.multiply(block.splat_f16(simd, 2), simd.splat(-1.0));
    SubBlock {
        codes,
        scales: [simd.multiply(unit, splat_i8(simd, factors[index] as i8)); 2],
        offsets: [simd.multiply(offset_unit, splat_i8(simd, minimums[index] as i8)); 2],
    }
}

/// [`Decoder::span_factors`] for codes that are `sign` times their value.
#[inline(always)]
pub(super) fn factors_with_minimums<S: Simd>(
    simd: S,
    block: Block<'_>,
    group: usize,
    sign: f32,
) -> [S::Vector; 2] {
    let [factors, minimums] = factors_and_minimums(block);
    let unit = simd.multiply(block.splat_f16(simd, 0), simd.splat(sign));
    let offset_unit = simd.splat_f16(u16::from_le_bytes(block.scales_at(2)) ^ 0x8000);
    [times_bytes(simd, unit, &factors, group), times_bytes(simd, offset_unit, &minimums, group)]
}

/// The 6-bit fields, from three words. The first word has four factors in the low bits of its bytes, and the second
/// four minimums. The other four of each kind have their top two bits above those, and a nibble in the third word.
#[inline(always)]
fn factors_and_minimums(block: Block<'_>) -> [[u8; 8]; 2] {
    #[inline(always)]
    fn join(word: u32, nibbles: u32) -> [u8; 8] {
        let last = nibbles & 0x0f0f_0f0f | word >> 2 & 0x3030_3030;
        (u64::from(last) << 32 | u64::from(word & 0x3f3f_3f3f)).to_le_bytes()
    }
    let word = |offset| u32::from_le_bytes(block.scales_at(offset));
    [join(word(4), word(12)), join(word(8), word(12) >> 4)]
}

#[cfg(target_arch = "x86_64")]
mod avx512_bf16 {
    use std::arch::x86_64::*;

    use super::Q4K;
    use crate::formats::Blocks;
    use crate::gemv::avx512_bf16::{
        Base, MAX_STEP, Products, SLOTS, Step, bf16, load_bytes, nibbles, select, table, vector,
    };

    /// The minimums are multiplied by sums of the inputs.
    impl Step for Q4K {
        const STEP: usize = 256;
        const ORDER: [u8; MAX_STEP] = table!(u8; MAX_STEP, |slot| {
            let (byte, nibble) = (slot / 128 * 64 + slot % SLOTS * 2 + slot / 64 % 2, slot / SLOTS % 2);
            byte / 32 * 64 + nibble * 32 + byte % 32
        });
        const HAS_INPUT_SUMS: bool = true;

        #[inline(always)]
        unsafe fn add_step(_: Base, blocks: Blocks, _: usize, products: &mut impl Products) {
            // SAFETY: the caller's promise, and a `Base` proves the set.
            unsafe {
                // Lanes get the eight factors and then the eight minimums. Each starts from the byte with its low bits
                // and that with its high ones, which differ only for the last four of each kind.
                let header = _mm512_broadcast_i32x4(_mm_loadu_si128(blocks.scales.cast()));
                let sources = vector!(u32, |lane| {
                    let high = 4 + lane / 8 * 4 + lane % 4;
                    0x8080_0000 | high << 8 | if lane % 8 < 4 { high } else { 12 + lane % 4 }
                });
                let bytes = _mm512_shuffle_epi8(header, sources);
                let fields = select(
                    vector!(u32, |lane| if lane % 8 < 4 { 63 } else { 15 }),
                    _mm512_srlv_epi32(bytes, vector!(u32, |lane| if lane < 12 { 0 } else { 4 })),
                    _mm512_srli_epi32::<10>(bytes),
                );
                let units = vector!(u16, |lane| if lane < 8 { 0x0100 } else { 0x0302 });
                let units =
                    _mm256_shuffle_epi8(_mm512_castsi512_si256(header), _mm512_castsi512_si256(units));
                let scales = _mm512_mul_ps(_mm512_cvtepi32_ps(fields), _mm512_cvtph_ps(units));

                let values = vector!(u16, |code| bf16((code % 16) as f32));
                for part in 0..2 {
                    let (codes, first) =
                        (nibbles(load_bytes(blocks.codes, 64 * part, 128), [values; 2]), 4 * part);
                    for nibble in 0..2 {
                        let own = vector!(u32, |lane| lane / 8 * 2);
                        let own = _mm512_add_epi32(own, _mm512_set1_epi32((first + nibble) as i32));
                        let terms =
                            [(first + nibble, codes[nibble]), (first + nibble + 2, codes[nibble + 2])];
                        products.add(terms, _mm512_permutexvar_ps(own, scales));
                    }
                }
                products.subtract::<Self>(scales);
            }
        }
    }
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod avx2_neon {
    use super::{Q4K, factors_and_minimums};
    use crate::formats::{Blocks, SUB_BLOCK};
    use crate::gemv::avx2_neon::{Products, Scales, Step};
    use crate::simd::Bits;

    /// The minimums are multiplied by sums of the inputs.
    impl Step for Q4K {
        const STEP: usize = 8 * SUB_BLOCK;
        const IS_SIGNED: bool = false;
        const HAS_INPUT_SUMS: bool = true;

        #[inline(always)]
        unsafe fn add_step<S: Bits>(simd: S, blocks: Blocks, products: &mut impl Products<S, Self>) {
            // SAFETY: the caller's promise.
            unsafe {
                let block = blocks.first::<Self>();
                let [factors, minimums] = factors_and_minimums(block);
                let factors = simd.multiply(simd.load_signed(factors.as_ptr()), block.splat_f16(simd, 0));
                let minimums = simd.multiply(simd.load_signed(minimums.as_ptr()), block.splat_f16(simd, 2));
                let scales = Scales::new(simd, factors, factors);
                for couple in 0..4 {
                    let low = simd.load(blocks.codes.add(couple * SUB_BLOCK).cast());
                    let own = [simd.splat(scales.get(2 * couple)), simd.splat(scales.get(2 * couple + 1))];
                    products.add(simd, couple, [low, simd.field(low, -4, u32::MAX)], 15, own);
                }
                products.subtract(simd, minimums);
            }
        }
    }
}
