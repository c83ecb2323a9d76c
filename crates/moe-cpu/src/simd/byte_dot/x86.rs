//! Dot products of bytes with AVX2, and with VNNI on 256 or 512 bits.

use std::arch::asm;
use std::arch::x86_64::*;

use super::ByteDot;
use crate::InstructionSet;
use crate::simd::{Avx2, Avx512};

/// Every x86 set but the portable one includes AVX2.
pub fn avx2_of(available: InstructionSet) -> Option<Avx2> {
    // SAFETY: the feature is checked.
    (available != InstructionSet::Portable && crate::simd::avx2::is_available())
        .then(|| unsafe { Avx2::assume() })
}

/// AVX2 multiplies unsigned bytes by signed ones into i16, which small codes leave room to add up in.
impl ByteDot for Avx2 {
    type Simd = Self;
    type Unpacking = Self;

    const HAS_SHORT_SUMS: bool = true;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn unpacking(self) -> Self {
        self
    }

    #[inline(always)]
    fn add_products(self, bits: u32, weights: __m256, tokens: __m256, partial: __m256) -> __m256 {
        let [weights, tokens, partial] = bytemuck::cast([weights, tokens, partial]);
        // SAFETY: `self` proves the features.
        bytemuck::cast(unsafe {
            if bits < 8 {
                _mm256_add_epi16(partial, _mm256_maddubs_epi16(weights, tokens))
            } else {
                // The weights' signs move to the tokens. Two products then still fit in an i16.
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(tokens, weights));
                _mm256_add_epi32(partial, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
            }
        })
    }

    #[inline(always)]
    fn in_order(self, vector: __m256) -> __m256 {
        #[inline]
        #[target_feature(enable = "avx2")]
        fn in_order(mut sum: __m256) -> __m256 {
            // SAFETY: it does nothing.
            unsafe { asm!("/* {} */", inout(ymm_reg) sum, options(nostack, preserves_flags)) };
            sum
        }
        // SAFETY: `self` proves the features.
        unsafe { in_order(vector) }
    }

    #[inline(always)]
    fn add_partial(self, bits: u32, partial: __m256, total: __m256) -> __m256 {
        let [partial, total] = bytemuck::cast([partial, total]);
        // SAFETY: `self` proves the features.
        bytemuck::cast(unsafe {
            let wide = if bits < 8 { _mm256_madd_epi16(partial, _mm256_set1_epi16(1)) } else { partial };
            _mm256_add_epi32(wide, total)
        })
    }

    #[inline(always)]
    fn to_floats(self, integers: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_cvtepi32_ps(_mm256_castps_si256(integers)) }
    }

    #[inline(always)]
    unsafe fn load_pieces(self, from: *const u8, pitch: usize) -> __m256 {
        // SAFETY: `self` proves the features, and the caller the memory.
        unsafe { _mm256_loadu2_m128(from.add(pitch).cast(), from.cast()) }
    }

    #[inline(always)]
    fn field(self, words: __m256, right: u32, mask: u32) -> __m256 {
        // SAFETY: `self` proves the features.
        bytemuck::cast(unsafe {
            _mm256_and_si256(
                _mm256_srlv_epi32(bytemuck::cast(words), _mm256_set1_epi32(right as i32)),
                _mm256_set1_epi32(mask as i32),
            )
        })
    }

    #[inline(always)]
    fn look_up(self, bytes: __m256, table: [u8; 16]) -> __m256 {
        crate::simd::Bits::look_up(self, bytes, bytemuck::cast(table))
    }

    #[inline(always)]
    fn transpose_fours(self, [a, b, c, d]: [__m256; 4]) -> [__m256; 4] {
        // SAFETY: `self` proves the features.
        unsafe {
            let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let (next_low, next_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            [
                _mm256_shuffle_ps::<0x44>(low, next_low),
                _mm256_shuffle_ps::<0xee>(low, next_low),
                _mm256_shuffle_ps::<0x44>(high, next_high),
                _mm256_shuffle_ps::<0xee>(high, next_high),
            ]
        }
    }

    #[inline(always)]
    unsafe fn load_transposed(self, from: *const f32, in_pairs: bool) -> __m256 {
        // SAFETY: `self` proves the features, and the caller the memory.
        unsafe {
            match in_pairs {
                true => _mm256_loadu2_m128(from, from),
                false => {
                    _mm256_permutevar8x32_ps(_mm256_loadu_ps(from), _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7))
                }
            }
        }
    }
}

/// AVX2 with the dot product of bytes, as processors without AVX-512 have it.
#[derive(Clone, Copy)]
pub struct AvxVnni(Avx2);

impl AvxVnni {
    pub fn of(set: InstructionSet) -> Option<Self> {
        avx2_of(set).filter(|_| is_x86_feature_detected!("avxvnni")).map(Self)
    }
}

impl ByteDot for AvxVnni {
    type Simd = Avx2;
    type Unpacking = Avx2;

    const TAKES_UNSIGNED: bool = true;

    #[inline(always)]
    fn simd(self) -> Avx2 {
        self.0
    }

    #[inline(always)]
    fn unpacking(self) -> Avx2 {
        self.0
    }

    #[inline(always)]
    fn add_products(self, _: u32, weights: __m256, tokens: __m256, partial: __m256) -> __m256 {
        /// The intrinsic could not be inlined into a kernel that has only the features of AVX2 itself.
        #[inline]
        #[target_feature(enable = "avx2")]
        unsafe fn dot(weights: __m256, tokens: __m256, mut sum: __m256) -> __m256 {
            // SAFETY: the caller's processor has the instruction, which touches only these registers.
            unsafe {
                asm!(
                    "{{vex}} vpdpbusd {sum}, {weights}, {tokens}",
                    sum = inout(ymm_reg) sum, weights = in(ymm_reg) weights, tokens = in(ymm_reg) tokens,
                    options(nostack, preserves_flags),
                );
            }
            sum
        }
        // SAFETY: `self` proves the features.
        unsafe { dot(weights, tokens, partial) }
    }

    #[inline(always)]
    fn add_partial(self, _: u32, partial: __m256, total: __m256) -> __m256 {
        // For codes of 8 bits, AVX2's partial sums are i32 too.
        self.0.add_partial(8, partial, total)
    }

    #[inline(always)]
    fn to_floats(self, integers: __m256) -> __m256 {
        ByteDot::to_floats(self.0, integers)
    }

    #[inline(always)]
    unsafe fn load_pieces(self, from: *const u8, pitch: usize) -> __m256 {
        // SAFETY: the caller's promise.
        unsafe { self.0.load_pieces(from, pitch) }
    }

    #[inline(always)]
    fn field(self, words: __m256, right: u32, mask: u32) -> __m256 {
        ByteDot::field(self.0, words, right, mask)
    }

    #[inline(always)]
    fn look_up(self, bytes: __m256, table: [u8; 16]) -> __m256 {
        ByteDot::look_up(self.0, bytes, table)
    }

    #[inline(always)]
    fn transpose_fours(self, vectors: [__m256; 4]) -> [__m256; 4] {
        self.0.transpose_fours(vectors)
    }

    #[inline(always)]
    unsafe fn load_transposed(self, from: *const f32, in_pairs: bool) -> __m256 {
        // SAFETY: the caller's promise.
        unsafe { self.0.load_transposed(from, in_pairs) }
    }
}

/// AVX-512 with its dot product of bytes.
#[derive(Clone, Copy)]
pub struct Vnni {
    wide: Avx512<false>,
    narrow: Avx2,
    has_amx: bool,
}

impl Vnni {
    pub fn of(set: InstructionSet) -> Option<Self> {
        let is_wide =
            matches!(set, InstructionSet::Avx512 | InstructionSet::Avx512Bf16 | InstructionSet::Amx);
        (is_wide && crate::simd::avx512::is_available() && is_x86_feature_detected!("avx512vnni"))
            // SAFETY: the features were checked, and AVX-512's include those of AVX2.
            .then(|| unsafe {
                Self {
                    wide: Avx512::assume(InstructionSet::Avx512),
                    narrow: Avx2::assume(),
                    has_amx: set == InstructionSet::Amx,
                }
            })
    }
}

impl ByteDot for Vnni {
    type Simd = Avx512<false>;
    type Unpacking = Avx2;

    const TAKES_UNSIGNED: bool = true;

    #[inline(always)]
    fn simd(self) -> Avx512<false> {
        self.wide
    }

    #[inline(always)]
    fn unpacking(self) -> Avx2 {
        self.narrow
    }

    #[inline(always)]
    fn has_amx(self) -> bool {
        self.has_amx
    }

    #[inline(always)]
    fn add_products(self, _: u32, weights: __m512, tokens: __m512, partial: __m512) -> __m512 {
        /// The intrinsic could not be inlined into a kernel that has only the features of AVX-512 itself.
        #[inline]
        #[target_feature(enable = "avx512f")]
        unsafe fn dot(weights: __m512, tokens: __m512, mut sum: __m512) -> __m512 {
            // SAFETY: the caller's processor has the instruction, which touches only these registers.
            unsafe {
                asm!(
                    "vpdpbusd {sum}, {weights}, {tokens}",
                    sum = inout(zmm_reg) sum, weights = in(zmm_reg) weights, tokens = in(zmm_reg) tokens,
                    options(nostack, preserves_flags),
                );
            }
            sum
        }
        // SAFETY: `self` proves the features.
        unsafe { dot(weights, tokens, partial) }
    }

    #[inline(always)]
    fn in_order(self, vector: __m512) -> __m512 {
        #[inline]
        #[target_feature(enable = "avx512f")]
        fn in_order(mut sum: __m512) -> __m512 {
            // SAFETY: it does nothing.
            unsafe { asm!("/* {} */", inout(zmm_reg) sum, options(nostack, preserves_flags)) };
            sum
        }
        // SAFETY: `self` proves the features.
        unsafe { in_order(vector) }
    }

    #[inline(always)]
    fn add_partial(self, _: u32, partial: __m512, total: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe {
            _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(partial), _mm512_castps_si512(total)))
        }
    }

    #[inline(always)]
    fn to_floats(self, integers: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_cvtepi32_ps(_mm512_castps_si512(integers)) }
    }

    #[inline(always)]
    unsafe fn load_pieces(self, from: *const u8, pitch: usize) -> __m512 {
        // SAFETY: `self` proves the features, and the caller the memory.
        unsafe {
            let (low, high) =
                (self.narrow.load_pieces(from, pitch), self.narrow.load_pieces(from.add(2 * pitch), pitch));
            _mm512_insertf32x8::<1>(_mm512_castps256_ps512(low), high)
        }
    }

    #[inline(always)]
    fn field(self, words: __m512, right: u32, mask: u32) -> __m512 {
        // SAFETY: `self` proves the features.
        bytemuck::cast(unsafe {
            _mm512_and_si512(
                _mm512_srlv_epi32(bytemuck::cast(words), _mm512_set1_epi32(right as i32)),
                _mm512_set1_epi32(mask as i32),
            )
        })
    }

    #[inline(always)]
    fn look_up(self, bytes: __m512, table: [u8; 16]) -> __m512 {
        // SAFETY: `self` proves the features.
        bytemuck::cast(unsafe { _mm512_shuffle_epi8(bytemuck::cast([table; 4]), bytemuck::cast(bytes)) })
    }

    #[inline(always)]
    fn transpose_fours(self, [a, b, c, d]: [__m512; 4]) -> [__m512; 4] {
        // SAFETY: `self` proves the features.
        unsafe {
            let (low, high) = (_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let (next_low, next_high) = (_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            [
                _mm512_shuffle_ps::<0x44>(low, next_low),
                _mm512_shuffle_ps::<0xee>(low, next_low),
                _mm512_shuffle_ps::<0x44>(high, next_high),
                _mm512_shuffle_ps::<0xee>(high, next_high),
            ]
        }
    }

    #[inline(always)]
    unsafe fn load_transposed(self, from: *const f32, in_pairs: bool) -> __m512 {
        // SAFETY: `self` proves the features, and the caller the memory.
        unsafe {
            let places = match in_pairs {
                true => _mm512_setr_epi32(0, 2, 4, 6, 0, 2, 4, 6, 1, 3, 5, 7, 1, 3, 5, 7),
                false => _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15),
            };
            _mm512_permutexvar_ps(places, _mm512_loadu_ps(from))
        }
    }
}
