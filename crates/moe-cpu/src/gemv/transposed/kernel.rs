//! The transposed GEMV that decodes weights in registers. It goes down a few rows, one *step* of columns wide, and
//! keeps that step's accumulators in registers as far as they fit.

#![expect(
    clippy::needless_range_loop,
    reason = "a token indexes several arrays, which must all end up in registers"
)]

use std::ops::Range;

use moe_core::contract::SCALE_BLOCK;

use super::{Operands, Row, STAGED};
use crate::formats::{Blocks, Decoder, MAX_BLOCK, QuantizedMatrix, block_length};
use crate::gemv::prefetch_step;
use crate::simd::{Simd, outlined, prefetch};

/// The rows that are added before a step's accumulators go back to memory. The next as many are prefetched meanwhile,
/// because the hardware cannot follow short pieces of many rows.
const DEPTH: usize = 32;
const _: () = assert!(STAGED.is_multiple_of(DEPTH) && SCALE_BLOCK.is_multiple_of(DEPTH));
/// The most accumulators for a step: the longest block in eight lanes, and one vector more.
const MAX_VECTORS: usize = MAX_BLOCK / 8 + 1;

/// One way to add multiples of stored rows to accumulators, which it may keep in any order and unit.
pub(super) trait Kernel<S: Simd> {
    type Decoder: Decoder;
    /// The columns in a step: whole blocks. It divides [`MAX_BLOCK`].
    const STEP: usize;
    /// The vectors of accumulators that a token has for a step.
    const VECTORS: usize;
    /// With more tokens than this, the buffer is faster.
    const MAX_TOKENS: usize;

    /// Adds the step that starts at `blocks`.
    ///
    /// # Safety
    /// The blocks must have a step of weights.
    unsafe fn add_step<const TOKENS: usize>(simd: S, blocks: Blocks, multiples: &mut Multiples<S, TOKENS>);

    /// Turns a step's `accumulators` into its `results`.
    fn finish(accumulators: &[f32], results: &mut [f32]);
}

/// Each token's input for the current row, in every lane, and its accumulators for the current step.
pub(super) struct Multiples<S: Simd, const TOKENS: usize> {
    simd: S,
    pub inputs: [S::Vector; TOKENS],
    accumulators: [[S::Vector; TOKENS]; MAX_VECTORS],
}

impl<S: Simd, const TOKENS: usize> Multiples<S, TOKENS> {
    /// Each token's input times `scales`.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    #[inline(always)]
    pub fn scaled_inputs(&self, scales: S::Vector) -> [S::Vector; TOKENS] {
        let mut scaled = self.inputs;
        for input in &mut scaled {
            *input = self.simd.multiply(*input, scales);
        }
        scaled
    }

    /// Adds `values`, times each token's factor, to this `vector` of its accumulators.
    #[inline(always)]
    pub fn add_to(&mut self, vector: usize, values: S::Vector, factors: [S::Vector; TOKENS]) {
        for token in 0..TOKENS {
            let accumulator = &mut self.accumulators[vector][token];
            // Left alone, the compiler decodes the whole step first, and spills its weights.
            *accumulator = self.simd.multiply_add_in_order(values, factors[token], *accumulator);
        }
    }
}

/// A [`Kernel`] as a trait object, so that the outer loops are compiled once for an instruction set.
pub(super) trait DynKernel<S: Simd> {
    fn max_tokens(&self) -> usize;

    /// The columns in a step, and the floats of a token's accumulators for it.
    fn step_sizes(&self) -> [usize; 2];

    /// Adds `patch`, times each token's inputs, to its accumulators.
    fn add_patch(&self, simd: S, patch: &Patch<'_>, tokens: &[Row], accumulators: &mut [Row]);

    fn finish_step(&self, simd: S, accumulators: &[f32], results: &mut [f32]);
}

impl<S: Simd, K: Kernel<S>> DynKernel<S> for K {
    fn max_tokens(&self) -> usize {
        K::MAX_TOKENS
    }

    fn step_sizes(&self) -> [usize; 2] {
        const { assert!(MAX_BLOCK.is_multiple_of(K::STEP)) };
        [K::STEP, K::VECTORS * S::LANES]
    }

    fn add_patch(&self, simd: S, patch: &Patch<'_>, tokens: &[Row], accumulators: &mut [Row]) {
        // The accumulators of more than two tokens would not fit in registers.
        let per_pass = K::MAX_TOKENS.min(2);
        for (tokens, accumulators) in tokens.chunks(per_pass).zip(accumulators.chunks_mut(per_pass)) {
            if const { K::MAX_TOKENS > 1 } && tokens.len() == 2 {
                add_in_steps::<S, K, 2>(simd, patch, tokens, accumulators);
            } else {
                add_in_steps::<S, K, 1>(simd, patch, tokens, accumulators);
            }
        }
    }

    fn finish_step(&self, simd: S, accumulators: &[f32], results: &mut [f32]) {
        outlined!(simd, K::finish(&accumulators[..K::VECTORS * S::LANES], &mut results[..K::STEP]));
    }
}

/// Some columns of up to [`DEPTH`] stored rows.
pub(super) struct Patch<'a> {
    weights: &'a QuantizedMatrix<'a>,
    rows: Range<usize>,
    columns: Range<usize>,
}

/// Fills the start of each token's `results` with the whole steps among `columns`, and returns how many columns they have.
pub(super) fn multiply<S: Simd>(
    simd: S,
    kernel: &dyn DynKernel<S>,
    operands: &mut Operands<'_>,
    columns: Range<usize>,
    results: &mut [Row],
    spare: &mut [Row],
) -> usize {
    let ([step, floats], weights) = (kernel.step_sizes(), operands.weights);
    let (steps, accumulators) = (columns.len() / step, &mut spare[..results.len()]);
    accumulators.iter_mut().for_each(|row| row[..steps * floats].fill(0.0));
    operands.for_inputs(simd, DEPTH, |rows, tokens| {
        kernel.add_patch(simd, &Patch { weights, rows, columns: columns.clone() }, tokens, accumulators);
    });
    for (results, accumulators) in results.iter_mut().zip(accumulators) {
        for index in 0..steps {
            kernel.finish_step(simd, &accumulators[index * floats..], &mut results[index * step..]);
        }
    }
    steps * step
}

/// A loop over `0..$count`, written out. Accumulators stay in registers only if their indices are constants.
macro_rules! for_each_vector {
    ($count:expr, |$vector:ident| $body:expr) => {
        const { assert!(MAX_VECTORS == 33) };
        for_each_vector!($count, $vector, $body;
            0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32);
    };
    ($count:expr, $vector:ident, $body:expr; $($index:literal)*) => {$(
        if const { $count > $index } {
            let $vector = $index;
            $body;
        }
    )*};
}

/// [`DynKernel::add_patch`] for one pass.
#[inline(never)]
fn add_in_steps<S: Simd, K: Kernel<S>, const TOKENS: usize>(
    simd: S,
    &Patch { weights, ref rows, ref columns }: &Patch<'_>,
    tokens: &[Row],
    accumulators: &mut [Row],
) {
    outlined!(simd, {
        let (tokens, accumulators) = (&tokens[..TOKENS], &mut accumulators[..TOKENS]);
        let (strip, zero) = (weights.strip::<K::Decoder>(rows.clone(), columns.clone()), simd.splat(0.0));
        let (step_blocks, floats) =
            (K::STEP / const { block_length(<K::Decoder>::FORMAT) }, K::VECTORS * S::LANES);
        let mut inputs = [&[][..]; TOKENS];
        for (inputs, token) in inputs.iter_mut().zip(tokens) {
            *inputs = &token[rows.start % STAGED..][..rows.len()];
        }
        for step in 0..columns.len() / K::STEP {
            let mut stored = [std::ptr::null_mut(); TOKENS];
            for (stored, accumulators) in stored.iter_mut().zip(&mut *accumulators) {
                *stored = accumulators[step * floats..][..floats].as_mut_ptr();
            }
            let mut multiples =
                Multiples { simd, inputs: [zero; TOKENS], accumulators: [[zero; TOKENS]; MAX_VECTORS] };
            for_each_vector!(K::VECTORS, |vector| for token in 0..TOKENS {
                // SAFETY: `stored` was cut to these vectors.
                multiples.accumulators[vector][token] =
                    unsafe { simd.load(stored[token].add(vector * S::LANES)) };
            });
            for row in 0..rows.len() {
                for token in 0..TOKENS {
                    multiples.inputs[token] = simd.splat(inputs[token][row]);
                }
                let blocks = strip.blocks::<K::Decoder>(row).skip(step * step_blocks);
                let upcoming = strip.below(blocks, DEPTH);
                prefetch_step::<K::Decoder>(upcoming, K::STEP);
                // A step need not start with a cache line, and then it reaches into one more.
                prefetch(upcoming.skip(step_blocks).codes.wrapping_sub(1));
                // SAFETY: the strip was checked to have this row, and these columns of it.
                unsafe { K::add_step(simd, blocks, &mut multiples) };
            }
            for_each_vector!(K::VECTORS, |vector| for token in 0..TOKENS {
                // SAFETY: `stored` was cut to these vectors.
                unsafe {
                    simd.store(stored[token].add(vector * S::LANES), multiples.accumulators[vector][token])
                };
            });
        }
    });
}
