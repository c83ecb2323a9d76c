//! Dot products of bytes with NEON's extension for them.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::ByteDot;
use crate::InstructionSet;
use crate::simd::{Bits, Neon};

type Vector = [float32x4_t; 2];

/// NEON with its dot product of bytes.
#[derive(Clone, Copy)]
pub struct NeonDot(Neon<false>);

impl NeonDot {
    pub fn of(set: InstructionSet) -> Option<Self> {
        (set != InstructionSet::Portable
            && crate::simd::neon::is_available()
            && is_aarch64_feature_detected!("dotprod"))
        // SAFETY: the feature was checked.
        .then(|| Self(unsafe { Neon::assume() }))
    }
}

impl ByteDot for NeonDot {
    type Simd = Neon<false>;
    type Unpacking = Neon<false>;

    #[inline(always)]
    fn simd(self) -> Neon<false> {
        self.0
    }

    #[inline(always)]
    fn unpacking(self) -> Neon<false> {
        self.0
    }

    #[inline(always)]
    fn add_products(self, _: u32, weights: Vector, tokens: Vector, mut partial: Vector) -> Vector {
        for half in 0..2 {
            // SAFETY: `self` proves the instruction, which touches only these registers. It has no stable intrinsic.
            unsafe {
                asm!(
                    ".arch_extension dotprod",
                    "sdot {sum:v}.4s, {weights:v}.16b, {tokens:v}.16b",
                    sum = inout(vreg) partial[half], weights = in(vreg) weights[half], tokens = in(vreg) tokens[half],
                    options(nostack, preserves_flags),
                );
            }
        }
        partial
    }

    #[inline(always)]
    fn add_partial(self, _: u32, partial: Vector, total: Vector) -> Vector {
        // SAFETY: `self` proves the features.
        [0, 1].map(|half| unsafe {
            vreinterpretq_f32_s32(vaddq_s32(
                vreinterpretq_s32_f32(partial[half]),
                vreinterpretq_s32_f32(total[half]),
            ))
        })
    }

    #[inline(always)]
    fn to_floats(self, integers: Vector) -> Vector {
        self.0.to_floats(integers)
    }

    #[inline(always)]
    fn field(self, words: Vector, right: u32, mask: u32) -> Vector {
        self.0.field(words, -(right as i32), mask)
    }

    #[inline(always)]
    fn look_up(self, bytes: Vector, table: [u8; 16]) -> Vector {
        self.0.look_up(bytes, bytemuck::cast(table))
    }

    #[inline(always)]
    fn transpose_fours(self, vectors: [Vector; 4]) -> [Vector; 4] {
        // SAFETY: `self` proves the features.
        let [low, high] = [0, 1]
            .map(|half| unsafe { crate::simd::neon::transpose_four(vectors.map(|vector| vector[half])) });
        [0, 1, 2, 3].map(|index| [low[index], high[index]])
    }

    #[inline(always)]
    unsafe fn load_transposed(self, from: *const f32, in_pairs: bool) -> Vector {
        // SAFETY: `self` proves the features, and the caller the memory.
        unsafe {
            if in_pairs {
                return [vld1q_f32(from); 2];
            }
            let float32x4x2_t(even, odd) = vld2q_f32(from);
            [even, odd]
        }
    }
}
