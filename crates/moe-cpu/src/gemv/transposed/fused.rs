//! The transposed GEMV's kernel for any format. It rounds as the buffer does, and spares one token the trip through it.

use std::marker::PhantomData;

use super::kernel::{Kernel, Multiples};
use crate::formats::{Blocks, Decoder, SUB_BLOCK, block_length};
use crate::simd::Simd;

pub(super) struct Fused<D>(PhantomData<D>);

impl<D> Fused<D> {
    pub const NEW: Self = Self(PhantomData);
}

impl<S: Simd, D: Decoder> Kernel<S> for Fused<D> {
    type Decoder = D;
    /// One block, or two of the shortest: those have too few accumulators to hide the latency of an addition.
    const STEP: usize = block_length(D::FORMAT).next_multiple_of(2 * SUB_BLOCK);
    const VECTORS: usize = <Self as Kernel<S>>::STEP / S::LANES;
    const MAX_TOKENS: usize = 1;

    #[inline(always)]
    unsafe fn add_step<const TOKENS: usize>(simd: S, blocks: Blocks, multiples: &mut Multiples<S, TOKENS>) {
        macro_rules! block {
            ($index:literal) => {
                // SAFETY: the caller's promise, and the step has this block.
                unsafe { blocks.skip($index).first::<D>() }.for_each_vector::<S, D>(
                    simd,
                    #[inline(always)]
                    |within, weights| {
                        let column = $index * const { block_length(D::FORMAT) } + within;
                        multiples.add_to(column / S::LANES, weights, multiples.inputs);
                    },
                )
            };
        }
        // Written out, so that the accumulators' indices are constants.
        block!(0);
        if const { block_length(D::FORMAT) < <Self as Kernel<S>>::STEP } {
            block!(1);
        }
    }

    #[inline(always)]
    fn finish(accumulators: &[f32], results: &mut [f32]) {
        results.copy_from_slice(accumulators);
    }
}
