//! NEON, with or without the BF16 dot product. A vector is two registers, so there are 16 of 8 lanes.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

use super::{Bits, E2M1, MAX_LANES, Simd};

#[derive(Clone, Copy)]
pub(crate) struct Neon<const BF16: bool>(());

pub(super) fn is_available() -> bool {
    is_aarch64_feature_detected!("neon")
}

impl<const BF16: bool> Neon<BF16> {
    /// # Safety
    /// [`is_available`] must hold, and with `BF16` the processor must have that extension too.
    pub unsafe fn assume() -> Self {
        Self(())
    }
}

type Vector = [float32x4_t; 2];

/// The standard library has no stable intrinsic for this instruction. It is not marked pure, or the compiler would
/// reorder the micro-kernel and spill its accumulators.
#[inline]
#[target_feature(enable = "neon,bf16")]
fn dot_bf16(a: float32x4_t, b: float32x4_t, mut sum: float32x4_t) -> float32x4_t {
    // SAFETY: the feature is enabled, and the instruction touches only these registers.
    unsafe {
        asm!(
            "bfdot {sum:v}.4s, {a:v}.8h, {b:v}.8h",
            sum = inout(vreg) sum, a = in(vreg) a, b = in(vreg) b,
            options(nostack, preserves_flags),
        );
    }
    sum
}

#[inline]
#[target_feature(enable = "neon")]
fn widen_f16(bits: uint16x4_t) -> float32x4_t {
    // SAFETY: both are 8 plain bytes. The intrinsic that casts them would ask for f16 arithmetic.
    vcvt_f32_f16(unsafe { transmute::<uint16x4_t, float16x4_t>(bits) })
}

#[inline]
#[target_feature(enable = "neon")]
fn widen_signed(values: int16x8_t) -> Vector {
    [vcvtq_f32_s32(vmovl_s16(vget_low_s16(values))), vcvtq_f32_s32(vmovl_high_s16(values))]
}

/// Ones in each byte whose bit is set.
#[inline]
#[target_feature(enable = "neon")]
fn byte_masks(bits: u16) -> uint8x16_t {
    let own = vreinterpretq_u8_u64(vdupq_n_u64(0x8040_2010_0804_0201));
    vtstq_u8(vcombine_u8(vdup_n_u8(bits as u8), vdup_n_u8((bits >> 8) as u8)), own)
}

/// Lane `i` gets `low[i]` in its low bits and `high[i]` in its high ones.
#[inline]
#[target_feature(enable = "neon")]
fn join(low: uint16x8_t, high: uint16x8_t) -> Vector {
    [vreinterpretq_f32_u16(vzip1q_u16(low, high)), vreinterpretq_f32_u16(vzip2q_u16(low, high))]
}

/// The BF16 extension's own conversion keeps a NaN's payload.
#[inline]
#[target_feature(enable = "neon")]
fn round_to_bf16(values: float32x4_t) -> uint16x4_t {
    let bits = vreinterpretq_u32_f32(values);
    let odd = vandq_u32(vshrq_n_u32::<16>(bits), vdupq_n_u32(1));
    let rounded = vaddhn_u32(vaddq_u32(bits, odd), vdupq_n_u32(0x7fff));
    vbsl_u16(vmovn_u32(vceqq_f32(values, values)), rounded, vdup_n_u16(0x7fc0))
}

#[inline]
#[target_feature(enable = "neon")]
pub(super) fn transpose_four([a, b, c, d]: [float32x4_t; 4]) -> [float32x4_t; 4] {
    let (low, high) = (vzip1q_f32(a, c), vzip2q_f32(a, c));
    let (next_low, next_high) = (vzip1q_f32(b, d), vzip2q_f32(b, d));
    [
        vzip1q_f32(low, next_low),
        vzip2q_f32(low, next_low),
        vzip1q_f32(high, next_high),
        vzip2q_f32(high, next_high),
    ]
}

impl<const BF16: bool> Simd for Neon<BF16> {
    type Vector = Vector;
    const LANES: usize = 8;
    const MR: usize = 4;
    const HAS_BF16_DOT: bool = BF16;

    type Base = Neon<false>;

    #[inline(always)]
    fn base(self) -> Neon<false> {
        // SAFETY: `self` proves NEON.
        unsafe { Neon::assume() }
    }

    #[inline(always)]
    fn with_features<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "neon")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "neon,bf16")]
        fn enabled_with_bf16<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` proves the features.
        unsafe { if BF16 { enabled_with_bf16(body) } else { enabled(body) } }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Vector {
        // SAFETY: `self` proves the features.
        [unsafe { vdupq_n_f32(value) }; 2]
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> Vector {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<Vector>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, vector: Vector) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<Vector>().write_unaligned(vector) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u16) -> Vector {
        // SAFETY: `self` proves the features, and the caller the memory.
        unsafe { [widen_f16(vld1_u16(from)), widen_f16(vld1_u16(from.add(4)))] }
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16, [low, high]: Vector) {
        // SAFETY: as in `load_f16`.
        unsafe { to.cast::<[float16x4_t; 2]>().write_unaligned([vcvt_f16_f32(low), vcvt_f16_f32(high)]) }
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u16) -> Vector {
        // SAFETY: as in `load_f16`.
        unsafe { join(vdupq_n_u16(0), vld1q_u16(from)) }
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u16, [low, high]: Vector) {
        // SAFETY: as in `load_f16`.
        unsafe { vst1q_u16(to, vcombine_u16(round_to_bf16(low), round_to_bf16(high))) }
    }

    #[inline(always)]
    unsafe fn load_signed(self, from: *const u8) -> Vector {
        // SAFETY: as in `load_f16`.
        unsafe { widen_signed(vmovl_s8(vld1_s8(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn load_masked(self, from: *const u8, mask: u8) -> Vector {
        // SAFETY: as in `load_f16`.
        unsafe { widen_signed(vreinterpretq_s16_u16(vmovl_u8(vand_u8(vld1_u8(from), vdup_n_u8(mask))))) }
    }

    #[inline(always)]
    unsafe fn load_nibbles(self, from: *const u8) -> Vector {
        // SAFETY: as in `load_f16`.
        unsafe {
            let both = vcreate_u8(from.cast::<u32>().read_unaligned().into());
            let codes = vzip1_u8(vand_u8(both, vdup_n_u8(15)), vshr_n_u8::<4>(both));
            widen_signed(vreinterpretq_s16_u16(vmovl_u8(codes)))
        }
    }

    #[inline(always)]
    fn look_up_nibbles(self, bytes: &[u8; 16], table: &[u8; 16]) -> [i8; 32] {
        // SAFETY: `self` proves the features, and each load and store has its 16 bytes.
        unsafe {
            let (bytes, table) = (vld1q_u8(bytes.as_ptr()), vld1q_u8(table.as_ptr()));
            let (low, high) = (vandq_u8(bytes, vdupq_n_u8(15)), vshrq_n_u8::<4>(bytes));
            let mut values = [0i8; 32];
            vst1q_u8(values.as_mut_ptr().cast(), vqtbl1q_u8(table, low));
            vst1q_u8(values[16..].as_mut_ptr().cast(), vqtbl1q_u8(table, high));
            values
        }
    }

    #[inline(always)]
    fn look_up_bytes(self, mut nibbles: [u8; 32], table: &[u8; 16]) -> [u8; 32] {
        for half in nibbles.as_chunks_mut::<16>().0 {
            // SAFETY: `self` proves the features, and each load and store has its 16 bytes.
            unsafe {
                vst1q_u8(half.as_mut_ptr(), vqtbl1q_u8(vld1q_u8(table.as_ptr()), vld1q_u8(half.as_ptr())))
            };
        }
        nibbles
    }

    #[inline(always)]
    fn add_where(self, mut bytes: [u8; 32], bits: u32, amount: u8) -> [u8; 32] {
        for (half, bits) in bytes.as_chunks_mut::<16>().0.iter_mut().zip([bits, bits >> 16]) {
            // SAFETY: `self` proves the features, and each load and store has its 16 bytes.
            unsafe {
                let amounts = vandq_u8(byte_masks(bits as u16), vdupq_n_u8(amount));
                vst1q_u8(half.as_mut_ptr(), vaddq_u8(vld1q_u8(half.as_ptr()), amounts));
            }
        }
        bytes
    }

    #[inline(always)]
    fn negate_where(self, mut bytes: [u8; 32], bits: u32) -> [u8; 32] {
        for (half, bits) in bytes.as_chunks_mut::<16>().0.iter_mut().zip([bits, bits >> 16]) {
            // SAFETY: as in `add_where`.
            unsafe {
                let masks = byte_masks(bits as u16);
                vst1q_u8(half.as_mut_ptr(), vsubq_u8(veorq_u8(vld1q_u8(half.as_ptr()), masks), masks));
            }
        }
        bytes
    }

    #[inline(always)]
    unsafe fn load_e2m1(self, from: *const u8) -> Vector {
        // Each value is exact in bf16, so it is looked up as two bytes.
        const BYTES: [[u8; 16]; 2] = {
            let (mut bytes, mut code) = ([[0; 16]; 2], 0);
            while code < 16 {
                [_, _, bytes[0][code], bytes[1][code]] = E2M1[code].to_le_bytes();
                code += 1;
            }
            bytes
        };
        // SAFETY: as in `load_f16`, and each table has 16 bytes.
        unsafe {
            let both = vcreate_u8(from.cast::<u32>().read_unaligned().into());
            let codes = vzip1_u8(vand_u8(both, vdup_n_u8(15)), vshr_n_u8::<4>(both));
            let codes = vcombine_u8(codes, codes);
            let (low, high) = (vld1q_u8(BYTES[0].as_ptr()), vld1q_u8(BYTES[1].as_ptr()));
            join(
                vdupq_n_u16(0),
                vreinterpretq_u16_u8(vzip1q_u8(vqtbl1q_u8(low, codes), vqtbl1q_u8(high, codes))),
            )
        }
    }

    #[inline(always)]
    fn splat_f16(self, bits: u16) -> Vector {
        // SAFETY: `self` proves the features.
        [unsafe { widen_f16(vdup_n_u16(bits)) }; 2]
    }

    #[inline(always)]
    fn sum(self, [low, high]: Vector) -> f32 {
        // SAFETY: `self` proves the features.
        unsafe { vaddvq_f32(vaddq_f32(low, high)) }
    }

    #[inline(always)]
    fn maximum(self, new: Vector, old: Vector) -> Vector {
        // SAFETY: `self` proves the features.
        unsafe {
            [
                vbslq_f32(vcgtq_f32(new[0], old[0]), new[0], old[0]),
                vbslq_f32(vcgtq_f32(new[1], old[1]), new[1], old[1]),
            ]
        }
    }

    #[inline(always)]
    fn multiply_add(self, a: Vector, b: Vector, sum: Vector) -> Vector {
        // SAFETY: `self` proves the features.
        unsafe { [vfmaq_f32(sum[0], a[0], b[0]), vfmaq_f32(sum[1], a[1], b[1])] }
    }

    #[inline(always)]
    fn dot_bf16(self, a: Vector, b: Vector, sum: Vector) -> Vector {
        assert!(BF16);
        // SAFETY: `self` proves the features.
        unsafe { [dot_bf16(a[0], b[0], sum[0]), dot_bf16(a[1], b[1], sum[1])] }
    }

    #[inline(always)]
    unsafe fn interleave_bf16(self, low: *const u16, high: *const u16) -> Vector {
        // SAFETY: as in `load_f16`.
        unsafe { join(vld1q_u16(low), vld1q_u16(high)) }
    }

    #[inline(always)]
    fn transpose(self, square: &mut [Vector; MAX_LANES]) {
        // Transpose each quarter, and swap the two off the diagonal.
        let before = *square;
        for (top, side) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            // SAFETY: `self` proves the features.
            let columns = unsafe { transpose_four(std::array::from_fn(|row| before[4 * top + row][side])) };
            for (column, register) in columns.into_iter().enumerate() {
                square[4 * side + column][top] = register;
            }
        }
    }
}

impl<const BF16: bool> Bits for Neon<BF16> {
    #[inline(always)]
    fn field(self, bits: Vector, left: i32, mask: u32) -> Vector {
        // SAFETY: `self` proves the features.
        bits.map(|half| unsafe {
            let moved = vshlq_u32(vreinterpretq_u32_f32(half), vdupq_n_s32(left));
            vreinterpretq_f32_u32(vandq_u32(moved, vdupq_n_u32(mask)))
        })
    }

    #[inline(always)]
    fn xor(self, a: Vector, b: Vector) -> Vector {
        // SAFETY: `self` proves the features.
        [0, 1].map(|half| unsafe {
            vreinterpretq_f32_u32(veorq_u32(vreinterpretq_u32_f32(a[half]), vreinterpretq_u32_f32(b[half])))
        })
    }

    #[inline(always)]
    fn look_up(self, bytes: Vector, table: [i8; 16]) -> Vector {
        // SAFETY: `self` proves the features, and the table fills a register.
        bytes.map(|half| unsafe {
            vreinterpretq_f32_s8(vqtbl1q_s8(vld1q_s8(table.as_ptr()), vreinterpretq_u8_f32(half)))
        })
    }

    #[inline(always)]
    fn to_floats(self, integers: Vector) -> Vector {
        // SAFETY: `self` proves the features.
        integers.map(|half| unsafe { vcvtq_f32_s32(vreinterpretq_s32_f32(half)) })
    }

    #[inline(always)]
    fn splat_halves(self, low: f32, high: f32) -> Vector {
        [self.splat(low)[0], self.splat(high)[0]]
    }
}
