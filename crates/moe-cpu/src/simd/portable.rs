//! Vectors as arrays, which the compiler maps to whatever every processor of the target has.

use std::array::from_fn;

use moe_core::f16;

use super::{E2M1, MAX_LANES, Simd};
use crate::simd::floats::{decode_bf16, encode_bf16};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

impl Simd for Portable {
    type Vector = [f32; 4];
    const LANES: usize = 4;
    const MR: usize = 4;

    type Base = Self;

    #[inline(always)]
    fn base(self) -> Self {
        self
    }

    #[inline(never)]
    fn with_features<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> [f32; 4] {
        [value; 4]
    }

    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> [f32; 4] {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<[f32; 4]>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, vector: [f32; 4]) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<[f32; 4]>().write_unaligned(vector) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u16) -> [f32; 4] {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<[f16; 4]>().read_unaligned() }.map(f16::to_f32)
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16, vector: [f32; 4]) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<[f16; 4]>().write_unaligned(vector.map(f16::from_f32)) }
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u16) -> [f32; 4] {
        // One read of all four would be taken apart in scalar registers, while these become a vector load.
        // SAFETY: the caller's promise.
        from_fn(|lane| decode_bf16(unsafe { from.add(lane).read_unaligned() }))
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u16, vector: [f32; 4]) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<[u16; 4]>().write_unaligned(vector.map(encode_bf16)) }
    }

    #[inline(always)]
    unsafe fn load_signed(self, from: *const u8) -> [f32; 4] {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<[i8; 4]>().read() }.map(f32::from)
    }

    #[inline(always)]
    unsafe fn load_masked(self, from: *const u8, mask: u8) -> [f32; 4] {
        // SAFETY: the caller's promise.
        unsafe { from.cast::<[u8; 4]>().read() }.map(|byte| f32::from(byte & mask))
    }

    #[inline(always)]
    unsafe fn load_e2m1(self, from: *const u8) -> [f32; 4] {
        // SAFETY: the caller's promise.
        let codes = usize::from(u16::from_le_bytes(unsafe { from.cast::<[u8; 2]>().read() }));
        from_fn(|lane| E2M1[codes >> (4 * lane) & 15])
    }

    #[inline(always)]
    fn splat_f16(self, bits: u16) -> [f32; 4] {
        [f16::from_bits(bits).to_f32_const(); 4]
    }

    #[inline(always)]
    fn sum(self, [a, b, c, d]: [f32; 4]) -> f32 {
        (a + c) + (b + d)
    }

    #[inline(always)]
    fn maximum(self, new: [f32; 4], old: [f32; 4]) -> [f32; 4] {
        from_fn(|lane| if new[lane] > old[lane] { new[lane] } else { old[lane] })
    }

    #[inline(always)]
    fn multiply_add(self, a: [f32; 4], b: [f32; 4], sum: [f32; 4]) -> [f32; 4] {
        from_fn(|lane| self.multiply_add_one(a[lane], b[lane], sum[lane]))
    }

    #[inline(always)]
    fn multiply_add_one(self, a: f32, b: f32, sum: f32) -> f32 {
        // Without the instruction, `mul_add` is a slow library call.
        if cfg!(any(target_arch = "aarch64", target_feature = "fma")) {
            a.mul_add(b, sum)
        } else {
            a * b + sum
        }
    }

    #[inline(always)]
    fn transpose(self, square: &mut [[f32; 4]; MAX_LANES]) {
        let columns: [[f32; 4]; 4] = from_fn(|column| from_fn(|row| square[row][column]));
        square[..4].copy_from_slice(&columns);
    }
}
