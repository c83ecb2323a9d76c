//! AVX2: 16 registers of 8 lanes.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Bits, E2M1, MAX_LANES, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

pub(super) fn is_available() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

impl Avx2 {
    /// # Safety
    /// [`is_available`] must hold.
    pub unsafe fn assume() -> Self {
        Self(())
    }

    /// Ones in each byte whose bit is set.
    #[inline(always)]
    fn byte_masks(self, bits: u32) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe {
            let sources = bytemuck::cast([[0u8; 8], [1; 8], [2; 8], [3; 8]]);
            let own = bytemuck::cast([[1u8, 2, 4, 8, 16, 32, 64, 128]; 4]);
            _mm256_cmpeq_epi8(
                _mm256_and_si256(_mm256_shuffle_epi8(_mm256_set1_epi32(bits as i32), sources), own),
                own,
            )
        }
    }
}

impl Simd for Avx2 {
    type Vector = __m256;
    const LANES: usize = 8;
    const MR: usize = 4;

    type Base = Self;

    #[inline(always)]
    fn base(self) -> Self {
        self
    }

    #[inline(always)]
    fn with_features<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_set1_ps(value) }
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> __m256 {
        // SAFETY: `self` proves the features, and the caller the memory.
        unsafe { _mm256_loadu_ps(from) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, vector: __m256) {
        // SAFETY: as in `load`.
        unsafe { _mm256_storeu_ps(to, vector) }
    }

    #[inline(always)]
    unsafe fn stream(self, to: *mut f32, vector: __m256) {
        // SAFETY: as in `load`.
        unsafe { _mm256_stream_ps(to, vector) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u16) -> __m256 {
        // SAFETY: as in `load`.
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16, vector: __m256) {
        // SAFETY: as in `load`.
        unsafe { _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector)) }
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u16) -> __m256 {
        // SAFETY: as in `load`.
        unsafe {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))))
        }
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u16, vector: __m256) {
        // SAFETY: as in `load`.
        unsafe {
            let bits = _mm256_castps_si256(vector);
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let rounded = _mm256_srli_epi32::<16>(_mm256_add_epi32(
                _mm256_add_epi32(bits, odd),
                _mm256_set1_epi32(0x7fff),
            ));
            let is_nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(vector, vector));
            let codes = _mm256_blendv_epi8(rounded, _mm256_set1_epi32(0x7fc0), is_nan);
            _mm_storeu_si128(
                to.cast(),
                _mm_packus_epi32(_mm256_castsi256_si128(codes), _mm256_extracti128_si256::<1>(codes)),
            );
        }
    }

    #[inline(always)]
    unsafe fn load_signed(self, from: *const u8) -> __m256 {
        // SAFETY: as in `load`.
        unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn load_masked(self, from: *const u8, mask: u8) -> __m256 {
        // SAFETY: as in `load`.
        unsafe {
            let bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()));
            _mm256_cvtepi32_ps(_mm256_and_si256(bytes, _mm256_set1_epi32(mask.into())))
        }
    }

    #[inline(always)]
    unsafe fn load_e8m0(self, from: *const u8) -> __m256 {
        // SAFETY: as in `load`.
        unsafe {
            let bits = _mm256_slli_epi32::<23>(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast())));
            _mm256_castsi256_ps(_mm256_max_epu32(bits, _mm256_set1_epi32(1 << 22)))
        }
    }

    #[inline(always)]
    unsafe fn load_nibbles(self, from: *const u8) -> __m256 {
        // SAFETY: as in `load`.
        unsafe {
            let all = _mm256_set1_epi32(from.cast::<i32>().read_unaligned());
            let codes = _mm256_srlv_epi32(all, _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
            _mm256_cvtepi32_ps(_mm256_and_si256(codes, _mm256_set1_epi32(15)))
        }
    }

    #[inline(always)]
    fn look_up_nibbles(self, bytes: &[u8; 16], table: &[u8; 16]) -> [i8; 32] {
        let (bytes, table) = (bytemuck::cast(*bytes), bytemuck::cast(*table));
        // SAFETY: `self` proves the features.
        unsafe {
            let mask = _mm_set1_epi8(15);
            let (low, high) = (_mm_and_si128(bytes, mask), _mm_and_si128(_mm_srli_epi16::<4>(bytes), mask));
            bytemuck::cast([_mm_shuffle_epi8(table, low), _mm_shuffle_epi8(table, high)])
        }
    }

    #[inline(always)]
    fn widen_nibbles(self, bytes: &[u8; 16], interleaved: bool) -> [u8; 32] {
        // SAFETY: `self` proves the features.
        bytemuck::cast(unsafe {
            let bytes = _mm_loadu_si128(bytes.as_ptr().cast());
            let moved = if interleaved {
                let words = _mm256_cvtepu8_epi16(bytes);
                _mm256_or_si256(words, _mm256_slli_epi16::<4>(words))
            } else {
                _mm256_srlv_epi64(_mm256_broadcastsi128_si256(bytes), _mm256_setr_epi64x(0, 0, 4, 4))
            };
            _mm256_and_si256(moved, _mm256_set1_epi8(15))
        })
    }

    #[inline(always)]
    fn look_up_bytes(self, nibbles: [u8; 32], table: &[u8; 16]) -> [u8; 32] {
        // SAFETY: `self` proves the features.
        bytemuck::cast(unsafe { _mm256_shuffle_epi8(bytemuck::cast([*table; 2]), bytemuck::cast(nibbles)) })
    }

    #[inline(always)]
    fn add_where(self, bytes: [u8; 32], bits: u32, amount: u8) -> [u8; 32] {
        // SAFETY: `self` proves the features.
        bytemuck::cast(unsafe {
            _mm256_add_epi8(
                bytemuck::cast(bytes),
                _mm256_and_si256(self.byte_masks(bits), _mm256_set1_epi8(amount as i8)),
            )
        })
    }

    #[inline(always)]
    fn negate_where(self, bytes: [u8; 32], bits: u32) -> [u8; 32] {
        let masks = self.byte_masks(bits);
        // SAFETY: `self` proves the features.
        bytemuck::cast(unsafe { _mm256_sub_epi8(_mm256_xor_si256(bytemuck::cast(bytes), masks), masks) })
    }

    #[inline(always)]
    unsafe fn load_e2m1(self, from: *const u8) -> __m256 {
        // SAFETY: as in `load`.
        unsafe {
            let all = _mm256_set1_epi32(from.cast::<i32>().read_unaligned());
            let codes = _mm256_srlv_epi32(all, _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
            let signs = _mm256_and_ps(_mm256_castsi256_ps(_mm256_slli_epi32::<28>(codes)), self.splat(-0.0));
            _mm256_or_ps(_mm256_permutevar8x32_ps(self.load(E2M1.as_ptr()), codes), signs)
        }
    }

    /// The same steps. The compiler would take them in half-width registers, since the results are used in halves.
    #[inline(always)]
    fn widen_e4m3(self, codes: &[u8; 32]) -> [u16; 32] {
        #[inline]
        #[target_feature(enable = "avx2")]
        fn widen(codes: __m128i) -> __m256i {
            let moved = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(codes));
            let top =
                _mm256_and_si256(_mm256_add_epi16(moved, _mm256_set1_epi16(0x80)), _mm256_set1_epi16(0x4000));
            let mut halves = _mm256_xor_si256(moved, top);
            // SAFETY: it does nothing.
            unsafe {
                asm!("/* {} */", inout(ymm_reg) halves, options(pure, nomem, nostack, preserves_flags))
            };
            halves
        }
        let [low, high] = bytemuck::cast(*codes);
        // SAFETY: `self` proves the features.
        bytemuck::cast(unsafe { [widen(low), widen(high)] })
    }

    #[inline(always)]
    fn splat_f16(self, bits: u16) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_cvtph_ps(_mm_set1_epi16(bits as i16)) }
    }

    #[inline(always)]
    fn sum(self, vector: __m256) -> f32 {
        // SAFETY: `self` proves the features.
        unsafe {
            let four = _mm_add_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps::<1>(vector));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn maximum(self, new: __m256, old: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_max_ps(new, old) }
    }

    #[inline(always)]
    fn multiply_add(self, a: __m256, b: __m256, sum: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_fmadd_ps(a, b, sum) }
    }

    /// Left alone, the compiler loads a factor early and spills an accumulator for it, which more than halves a
    /// matmul's rate.
    #[inline(always)]
    fn multiply_add_in_order(self, a: __m256, b: __m256, sum: __m256) -> __m256 {
        #[inline]
        #[target_feature(enable = "avx2,fma")]
        fn enabled(a: __m256, b: __m256, mut sum: __m256) -> __m256 {
            // SAFETY: the feature is enabled, and the instruction touches only these registers.
            unsafe {
                asm!(
                    "vfmadd231ps {sum}, {a}, {b}",
                    sum = inout(ymm_reg) sum, a = in(ymm_reg) a, b = in(ymm_reg) b,
                    options(nostack, preserves_flags),
                );
            }
            sum
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled(a, b, sum) }
    }

    #[inline(always)]
    fn transpose(self, square: &mut [__m256; MAX_LANES]) {
        // SAFETY: `self` proves the features.
        unsafe {
            // Transpose the 4 x 4 squares within each 128 bits, and then swap the squares.
            let mut inner = *square;
            for base in [0, 4] {
                let [a, b, c, d] = [square[base], square[base + 1], square[base + 2], square[base + 3]];
                let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                let (next_low, next_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                inner[base] = _mm256_shuffle_ps::<0x44>(low, next_low);
                inner[base + 1] = _mm256_shuffle_ps::<0xee>(low, next_low);
                inner[base + 2] = _mm256_shuffle_ps::<0x44>(high, next_high);
                inner[base + 3] = _mm256_shuffle_ps::<0xee>(high, next_high);
            }
            for line in 0..4 {
                square[line] = _mm256_permute2f128_ps::<0x20>(inner[line], inner[line + 4]);
                square[line + 4] = _mm256_permute2f128_ps::<0x31>(inner[line], inner[line + 4]);
            }
        }
    }
}

impl Bits for Avx2 {
    #[inline(always)]
    fn field(self, bits: __m256, left: i32, mask: u32) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe {
            let (bits, places) = (_mm256_castps_si256(bits), _mm256_set1_epi32(left.abs()));
            let moved =
                if left < 0 { _mm256_srlv_epi32(bits, places) } else { _mm256_sllv_epi32(bits, places) };
            _mm256_castsi256_ps(_mm256_and_si256(moved, _mm256_set1_epi32(mask as i32)))
        }
    }

    #[inline(always)]
    fn xor(self, a: __m256, b: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_xor_ps(a, b) }
    }

    #[inline(always)]
    fn look_up(self, bytes: __m256, table: [i8; 16]) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { bytemuck::cast(_mm256_shuffle_epi8(bytemuck::cast([table; 2]), bytemuck::cast(bytes))) }
    }

    #[inline(always)]
    fn to_floats(self, integers: __m256) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_cvtepi32_ps(_mm256_castps_si256(integers)) }
    }

    #[inline(always)]
    fn splat_halves(self, low: f32, high: f32) -> __m256 {
        // SAFETY: `self` proves the features.
        unsafe { _mm256_blend_ps::<0xf0>(self.splat(low), self.splat(high)) }
    }
}
