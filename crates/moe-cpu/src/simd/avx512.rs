//! AVX-512: 32 registers of 16 lanes, with or without the BF16 dot product.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{E2M1, InstructionSet, MAX_LANES, Simd};
use crate::simd::floats::{LN_2_PARTS, LOWEST_EXPONENT};

#[derive(Clone, Copy)]
pub(crate) struct Avx512<const BF16: bool> {
    has_amx: bool,
}

pub(super) fn is_available() -> bool {
    super::avx2::is_available()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

impl<const BF16: bool> Avx512<BF16> {
    /// # Safety
    /// `set` must be available and include AVX-512, and with `BF16` that extension too.
    pub unsafe fn assume(set: InstructionSet) -> Self {
        Self { has_amx: set == InstructionSet::Amx }
    }
}

impl<const BF16: bool> Simd for Avx512<BF16> {
    type Vector = __m512;
    const LANES: usize = 16;
    const MR: usize = 8;
    const HAS_BF16_DOT: bool = BF16;

    #[inline(always)]
    fn has_amx(self) -> bool {
        BF16 && self.has_amx
    }

    type Base = Avx512<false>;

    #[inline(always)]
    fn base(self) -> Avx512<false> {
        Avx512 { has_amx: false }
    }

    #[inline(always)]
    fn with_features<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        fn enabled_with_bf16<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves the features.
        unsafe { if BF16 { enabled_with_bf16(body) } else { enabled(body) } }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> __m512 {
        // SAFETY: `self` proves the features, and the caller the memory.
        unsafe { _mm512_loadu_ps(from) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, vector: __m512) {
        // SAFETY: as in `load`.
        unsafe { _mm512_storeu_ps(to, vector) }
    }

    #[inline(always)]
    unsafe fn stream(self, to: *mut f32, vector: __m512) {
        // SAFETY: as in `load`.
        unsafe { _mm512_stream_ps(to, vector) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u16) -> __m512 {
        // SAFETY: as in `load`.
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16, vector: __m512) {
        // SAFETY: as in `load`.
        unsafe { _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector)) }
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u16) -> __m512 {
        // SAFETY: as in `load`.
        unsafe {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(
                from.cast(),
            ))))
        }
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u16, vector: __m512) {
        // SAFETY: as in `load`.
        unsafe {
            // The BF16 extension's own conversion flushes subnormals, and keeps a NaN's payload.
            const NAN_OR_SUBNORMAL: i32 = 0xa1;
            if BF16 && _mm512_fpclass_ps_mask::<NAN_OR_SUBNORMAL>(vector) == 0 {
                return to.cast::<__m256bh>().write_unaligned(_mm512_cvtneps_pbh(vector));
            }
            let bits = _mm512_castps_si512(vector);
            let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
            let rounded = _mm512_srli_epi32::<16>(_mm512_add_epi32(
                _mm512_add_epi32(bits, odd),
                _mm512_set1_epi32(0x7fff),
            ));
            let is_nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(vector, vector);
            _mm256_storeu_si256(
                to.cast(),
                _mm512_cvtepi32_epi16(_mm512_mask_set1_epi32(rounded, is_nan, 0x7fc0)),
            );
        }
    }

    #[inline(always)]
    unsafe fn load_signed(self, from: *const u8) -> __m512 {
        // SAFETY: as in `load`.
        unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn load_masked(self, from: *const u8, mask: u8) -> __m512 {
        // SAFETY: as in `load`.
        unsafe {
            let bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()));
            _mm512_cvtepi32_ps(_mm512_and_si512(bytes, _mm512_set1_epi32(mask.into())))
        }
    }

    #[inline(always)]
    unsafe fn load_nibbles(self, from: *const u8) -> __m512 {
        // SAFETY: as in `load`.
        unsafe {
            let bytes = _mm512_cvtepu8_epi64(_mm_loadl_epi64(from.cast()));
            let values = _mm512_setr_ps(0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.);
            _mm512_permutexvar_ps(_mm512_or_si512(bytes, _mm512_slli_epi64::<28>(bytes)), values)
        }
    }

    #[inline(always)]
    fn look_up_nibbles(self, bytes: &[u8; 16], table: &[u8; 16]) -> [i8; 32] {
        // SAFETY: this set includes AVX2.
        unsafe { super::Avx2::assume() }.look_up_nibbles(bytes, table)
    }

    #[inline(always)]
    unsafe fn load_e2m1(self, from: *const u8) -> __m512 {
        // SAFETY: as in `load`.
        unsafe {
            let bytes = _mm512_cvtepu8_epi64(_mm_loadl_epi64(from.cast()));
            _mm512_permutexvar_ps(
                _mm512_or_si512(bytes, _mm512_slli_epi64::<28>(bytes)),
                self.load(E2M1.as_ptr()),
            )
        }
    }

    #[inline(always)]
    fn splat_f16(self, bits: u16) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_cvtph_ps(_mm256_set1_epi16(bits as i16)) }
    }

    #[inline(always)]
    fn sum(self, vector: __m512) -> f32 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_reduce_add_ps(vector) }
    }

    #[inline(always)]
    fn sum_each(self, square: &mut [__m512; MAX_LANES]) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe {
            // Each round adds neighbouring lanes, so that two vectors fit in one.
            let even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let (odd, mut sums) = (_mm512_add_epi32(even, _mm512_set1_epi32(1)), *square);
            for count in [8, 4, 2, 1] {
                for index in 0..count {
                    let (a, b) = (sums[2 * index], sums[2 * index + 1]);
                    sums[index] =
                        _mm512_add_ps(_mm512_permutex2var_ps(a, even, b), _mm512_permutex2var_ps(a, odd, b));
                }
            }
            sums[0]
        }
    }

    #[inline(always)]
    fn maximum(self, new: __m512, old: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_max_ps(new, old) }
    }

    #[inline(always)]
    fn largest(self, vector: __m512) -> f32 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_reduce_max_ps(vector) }
    }

    /// `e^x = 2^n * e^r`, with `n` in sixteenths. Their powers are looked up, and leave `r` so small that a cubic will do.
    #[inline(always)]
    fn exp_nonpositive(self, x: __m512) -> __m512 {
        // Adding 1.5 * 2^19 rounds to sixteenths, and leaves those in the low bits.
        const SHIFTER: f32 = 786_432.0;
        const POWERS: [f32; 16] = {
            let (mut powers, mut power, mut index) = ([0.0; 16], 1.0, 0);
            while index < 16 {
                (powers[index], power, index) = (power as f32, power * 1.044_273_782_427_413_8f64, index + 1);
            }
            powers
        };
        let shifted = self.multiply_add(x, self.splat(std::f32::consts::LOG2_E), self.splat(SHIFTER));
        // SAFETY: `self` proves the features, and the table is a vector.
        unsafe {
            let n = _mm512_sub_ps(shifted, self.splat(SHIFTER));
            let r = _mm512_fnmadd_ps(n, self.splat(LN_2_PARTS[0]), x);
            let r = _mm512_fnmadd_ps(n, self.splat(LN_2_PARTS[1]), r);
            let power = _mm512_permutexvar_ps(_mm512_castps_si512(shifted), self.load(POWERS.as_ptr()));
            let series = self.multiply_add(r, self.splat(1.0 / 6.0), self.splat(0.5));
            let series = self.multiply_add(r, series, self.splat(1.0));
            let is_normal = _mm512_cmp_ps_mask::<_CMP_NLT_UQ>(x, self.splat(LOWEST_EXPONENT));
            _mm512_maskz_scalef_ps(is_normal, self.multiply_add(_mm512_mul_ps(power, r), series, power), n)
        }
    }

    #[inline(always)]
    fn add(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_add_ps(a, b) }
    }

    #[inline(always)]
    fn multiply_add(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
        // SAFETY: `self` proves the features.
        unsafe { _mm512_fmadd_ps(a, b, sum) }
    }

    #[inline(always)]
    fn dot_bf16(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
        assert!(BF16);
        // SAFETY: `self` proves the features, and both vector types are 64 plain bytes.
        unsafe { _mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b)) }
    }

    #[inline(always)]
    unsafe fn interleave_bf16(self, low: *const u16, high: *const u16) -> __m512 {
        // SAFETY: as in `load`.
        unsafe {
            let low = _mm512_cvtepu16_epi32(_mm256_loadu_si256(low.cast()));
            _mm512_or_ps(_mm512_castsi512_ps(low), self.load_bf16(high))
        }
    }

    #[inline(always)]
    fn pair_bf16(self, low: __m512, high: __m512) -> __m512 {
        assert!(BF16);
        // SAFETY: `self` proves the features, and both vector types are 64 plain bytes.
        unsafe {
            let halves = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(high, low));
            // Lane `i` takes the halves `i` and `16 + i`.
            let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            let sources = _mm512_add_epi32(
                _mm512_mullo_epi32(lanes, _mm512_set1_epi32(0x1_0001)),
                _mm512_set1_epi32(16 << 16),
            );
            _mm512_castsi512_ps(_mm512_permutexvar_epi16(sources, halves))
        }
    }

    #[inline(always)]
    fn transpose(self, square: &mut [__m512; MAX_LANES]) {
        // SAFETY: `self` proves the features.
        unsafe {
            // Four perfect shuffles rotate the bits of a position until row and column have changed places.
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            for _ in 0..4 {
                let before = *square;
                for line in 0..8 {
                    square[2 * line] = _mm512_permutex2var_ps(before[line], low, before[line + 8]);
                    square[2 * line + 1] = _mm512_permutex2var_ps(before[line], high, before[line + 8]);
                }
            }
        }
    }
}
