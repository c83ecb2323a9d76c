//! The transposed GEMV for the formats that have a [`Step`] on AVX-512 BF16.
//!
//! The two codes in a lane belong to different outputs, so the dot product is of no use. Each is widened to f32, and so
//! the tokens may have any dtype. A vector of codes has two of accumulators, for its even slots and for its odd ones.

use std::arch::x86_64::*;
use std::marker::PhantomData;

use super::compute_with;
use super::kernel::{Kernel, Multiples};
use crate::formats::{Blocks, SUB_BLOCK};
use crate::gemv::Task;
use crate::gemv::avx512_bf16::{Base, Products, SLOTS, Step};
use crate::simd::Simd;

/// # Safety
/// No other thread may use the tile's part of the output.
pub(in crate::gemv) unsafe fn compute<D: Step>(simd: Base, task: &Task<'_>, buffer: &mut [f32]) {
    // SAFETY: the caller's promise.
    unsafe { compute_with(simd, Some(&Avx512Bf16Kernel::<D>(PhantomData)), task, buffer) };
}

struct Avx512Bf16Kernel<D>(PhantomData<D>);

impl<D: Step> Kernel<Base> for Avx512Bf16Kernel<D> {
    type Decoder = D;
    const STEP: usize = D::STEP;
    const VECTORS: usize = D::STEP / Base::LANES + D::HAS_INPUT_SUMS as usize;
    const MAX_TOKENS: usize = 4;

    #[inline(always)]
    unsafe fn add_step<const TOKENS: usize>(
        simd: Base,
        blocks: Blocks,
        multiples: &mut Multiples<Base, TOKENS>,
    ) {
        // SAFETY: the caller's promise. `Multiples` reads no staged token.
        unsafe { D::add_step(simd, blocks, D::STEP, multiples) };
    }

    #[inline(always)]
    fn finish(accumulators: &[f32], results: &mut [f32]) {
        let (vectors, minimums) = accumulators.split_at(D::STEP);
        for (slot, column) in D::ORDER[..D::STEP].iter().map(|&column| usize::from(column)).enumerate() {
            let minimum = if D::HAS_INPUT_SUMS { minimums[8 + column / SUB_BLOCK] } else { 0.0 };
            results[column] =
                vectors[slot / SLOTS * SLOTS + slot % 2 * Base::LANES + slot % SLOTS / 2] - minimum;
        }
    }
}

impl<const TOKENS: usize> Products for Multiples<Base, TOKENS> {
    #[inline(always)]
    unsafe fn add<const TERMS: usize>(&mut self, terms: [(usize, __m512i); TERMS], scales: __m512) {
        let factors = self.scaled_inputs(scales);
        for (vector, codes) in terms {
            // SAFETY: `self` holds a `Base`, which proves the set.
            let (even, odd) = unsafe {
                (_mm512_slli_epi32::<16>(codes), _mm512_and_si512(codes, _mm512_set1_epi32(!0xffff)))
            };
            self.add_to(2 * vector, bytemuck::cast(even), factors);
            self.add_to(2 * vector + 1, bytemuck::cast(odd), factors);
        }
    }

    #[inline(always)]
    unsafe fn subtract<D: Step>(&mut self, minimums: __m512) {
        self.add_to(D::STEP / Base::LANES, minimums, self.inputs);
    }
}
