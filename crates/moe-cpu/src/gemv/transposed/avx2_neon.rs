//! The transposed GEMV for the formats that have a [`Step`] on AVX2 and NEON.
//!
//! It mirrors the forward kernel. Scales multiply the inputs first, and the accumulators are in the order of a staged
//! token, each too large by the value of its code's place.

use std::marker::PhantomData;

use super::compute_with;
use super::kernel::{Kernel, Multiples};
use crate::formats::{Blocks, MAX_BLOCK, SUB_BLOCK};
use crate::gemv::Task;
use crate::gemv::avx2_neon::{LANES, Products, Step, codes_at, place, words};
use crate::simd::Bits;

/// # Safety
/// No other thread may use the tile's part of the output.
pub(in crate::gemv) unsafe fn compute<S: Bits, D: Step>(simd: S, task: &Task<'_>, buffer: &mut [f32]) {
    // SAFETY: the caller's promise.
    unsafe { compute_with(simd, Some(&Avx2NeonKernel::<D>(PhantomData)), task, buffer) };
}

struct Avx2NeonKernel<D>(PhantomData<D>);

impl<S: Bits, D: Step> Kernel<S> for Avx2NeonKernel<D> {
    type Decoder = D;
    const STEP: usize = D::STEP;
    const VECTORS: usize = words::<D>() / LANES;
    /// The longest steps have far more accumulators than there are registers.
    const MAX_TOKENS: usize = if D::STEP < MAX_BLOCK { 4 } else { 2 };

    #[inline(always)]
    unsafe fn add_step<const TOKENS: usize>(simd: S, blocks: Blocks, multiples: &mut Multiples<S, TOKENS>) {
        // SAFETY: the caller's promise. `Multiples` reads no staged token.
        unsafe { D::add_step(simd, blocks, multiples) };
    }

    #[inline(always)]
    fn finish(accumulators: &[f32], results: &mut [f32]) {
        let (vectors, minimums) = accumulators.split_at(D::STEP);
        for (vector, slots) in vectors.as_chunks::<SUB_BLOCK>().0.iter().enumerate() {
            let minimum = if D::HAS_INPUT_SUMS { minimums[vector] } else { 0.0 };
            for (byte, slots) in slots.as_chunks::<LANES>().0.iter().enumerate() {
                for (lane, slot) in slots.iter().enumerate() {
                    results[D::column(vector, 4 * lane + byte)] = slot * place::<D>(byte).recip() - minimum;
                }
            }
        }
    }
}

impl<S: Bits, D: Step, const TOKENS: usize> Products<S, D> for Multiples<S, TOKENS> {
    #[inline(always)]
    unsafe fn add(
        &mut self,
        simd: S,
        couple: usize,
        vectors: [S::Vector; 2],
        mask: u32,
        scales: [S::Vector; 2],
    ) {
        for side in 0..2 {
            let factors = self.scaled_inputs(scales[side]);
            for byte in 0..4 {
                let codes = codes_at::<S, D>(simd, vectors[side], byte, mask);
                self.add_to((2 * couple + side) * 4 + byte, codes, factors);
            }
        }
    }

    #[inline(always)]
    unsafe fn subtract(&mut self, _: S, minimums: S::Vector) {
        self.add_to(D::STEP / LANES, minimums, self.inputs);
    }
}
