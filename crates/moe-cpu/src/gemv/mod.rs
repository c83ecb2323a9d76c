//! The GEMV, or decode kernel: a few tokens, whose dot products are taken as each row of weights streams past.
//!
//! The reduction lies along the lanes, so none is idle however few the tokens are. This module has the loops that every
//! [`Kernel`] shares: it stages the tokens, walks the rows, adds up the lanes and calls the epilogue.
//! Quantised weights whose rows are inputs have loops of their own, in [`transposed`].

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) mod avx2_neon;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512_bf16;
mod dense;
pub(crate) mod quantized;
mod transposed;

use std::ops::Range;

use crate::Cpu;
use crate::formats::{self, Blocks, Decoder, SUB_BLOCK};
use crate::gemm::operand::Operand;
use crate::gemm::{BUFFER_FLOATS, CHUNK, MAX_WEIGHT_ROWS, Product, Tile, epilogue};
use crate::memory::CACHE_LINE;
use crate::simd::{MAX_LANES, Simd, outlined, prefetch, with_simd};

/// With more rows than this, the GEMM is faster.
const MAX_ROWS: usize = 8;
const MAX_INPUTS: usize = 20 << 10;
/// The floats at the end of a thread's buffer that hold a tile's results until the epilogue.
const RESULTS: usize = MAX_ROWS * MAX_WEIGHT_ROWS;
const _: () = assert!(MAX_ROWS * staging_pitch(MAX_INPUTS) + RESULTS <= BUFFER_FLOATS);
/// The tokens that share one pass over a row.
const MAX_TOKENS: usize = 4;
/// How far ahead weights are prefetched, in bytes.
pub(crate) const PREFETCH_DISTANCE: usize = 4096;

/// Whether `product` is one for the GEMV.
pub(crate) fn suits(product: &Product<'_>) -> bool {
    let inputs = product.x.inputs();
    let is_row_major = product.x.has_stored_lines() && product.all_weights(Operand::has_stored_lines);
    let fits = product.rows.len() <= MAX_ROWS && inputs <= MAX_INPUTS && inputs.is_multiple_of(SUB_BLOCK);
    (fits && is_row_major) || transposed::suits(product)
}

/// Computes `tile` of `product`.
///
/// # Safety
/// The product must be one that [`suits`] the GEMV, and no other thread may use the tile's part of the output.
pub(crate) unsafe fn compute(cpu: &Cpu, product: &Product<'_>, tile: &Tile, buffer: &mut [f32]) {
    let count = product.halves();
    let per_task =
        if product.all_weights(|weights| weights.is_stored_like(&product.weights)) { count } else { 1 };
    for first in (0..count).step_by(per_task) {
        let task = &Task { product, tile, halves: first..first + per_task };
        match &product.half(first).0.quantized {
            // SAFETY: the caller's promise.
            Some(weights) if weights.is_interleaved() => unsafe {
                quantized::compute_buffered(cpu, task, buffer)
            },
            // SAFETY: as above.
            Some(weights) => unsafe { formats::compute_gemv(weights, cpu, task, buffer) },
            // SAFETY: as above.
            None => with_simd!(cpu, |simd| unsafe {
                compute_with(simd, &dense::Dense::new(simd, product, first), task, buffer)
            }),
        }
    }
}

/// What one kernel computes of a tile. That is all of it, unless the gate and up halves differ in format. The task
/// with the last half runs the epilogue.
pub(crate) struct Task<'a> {
    product: &'a Product<'a>,
    tile: &'a Tile,
    halves: Range<usize>,
}

impl Task<'_> {
    /// Whether it is one for the [`transposed`] GEMV.
    fn is_transposed(&self) -> bool {
        self.product.weights.transposed_blocks().is_some()
    }

    /// Offsets that are summed apart from the codes cancel part of the result. That costs more bits than f32 tokens can
    /// spare.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    fn may_sum_offsets_apart(&self) -> bool {
        self.product.x.matrix.dtype() != moe_core::DType::F32
    }
}

/// Prefetches the codes and the scales of a `step` of weights, which is whole blocks.
#[inline(always)]
pub(crate) fn prefetch_step<D: Decoder>(blocks: Blocks, step: usize) {
    let bytes = step / const { D::FORMAT.block() } * const { D::FORMAT.code_bytes() };
    (0..bytes.div_ceil(CACHE_LINE)).for_each(|line| prefetch(blocks.codes.wrapping_add(line * CACHE_LINE)));
    prefetch(blocks.scales);
}

/// The floats from one staged token to the next. The last cache line keeps them out of each other's cache sets.
const fn staging_pitch(inputs: usize) -> usize {
    inputs.div_ceil(256) * (256 + 16) + 16
}

/// One way to multiply a product's rows of weights by its tokens.
trait Kernel<S: Simd>: Copy {
    /// Without this, [`dot`](Self::dot) is compiled for one token alone, and the product may have no more.
    const TAKES_SEVERAL_TOKENS: bool = true;

    /// The same kernel for the weights of another half, which must be stored like its own.
    fn for_half(self, simd: S, half: usize) -> Self;

    /// Puts this `row` of the tokens into `staging`, in the form that `dot` reads. There is room for it as f32, in
    /// whole blocks of any format, and for a cache line more in each 256 inputs.
    fn stage(self, simd: S, row: usize, staging: &mut [f32]);

    /// For each token, lanes that add up to its dot product with this `row` of weights.
    ///
    /// # Safety
    /// Each token must have been staged.
    unsafe fn dot<const TOKENS: usize>(
        self,
        simd: S,
        row: usize,
        tokens: [*const f32; TOKENS],
    ) -> [S::Vector; TOKENS];
}

/// For each token and each of up to `LANES` rows of weights, the result of [`Kernel::dot`].
type Partial<S> = [[<S as Simd>::Vector; MAX_LANES]; MAX_ROWS];

/// A [`Kernel`] as a trait object, so that [`compute_with`] is compiled once for an instruction set, not for each
/// format.
trait DynKernel<S: Simd> {
    fn stage_token(&self, simd: S, row: usize, staging: &mut [f32]);

    /// Multiplies some rows of one half by `tokens`, taking `per_pass` of those at a time.
    ///
    /// # Safety
    /// Each token must have been staged.
    unsafe fn dot_rows(
        &self,
        simd: S,
        half_and_rows: (usize, Range<usize>),
        tokens: &[*const f32],
        per_pass: usize,
        partial: &mut Partial<S>,
    );
}

impl<S: Simd, K: Kernel<S>> DynKernel<S> for K {
    fn stage_token(&self, simd: S, row: usize, staging: &mut [f32]) {
        outlined!(simd, self.stage(simd, row, staging));
    }

    unsafe fn dot_rows(
        &self,
        simd: S,
        (half, rows): (usize, Range<usize>),
        tokens: &[*const f32],
        per_pass: usize,
        partial: &mut Partial<S>,
    ) {
        let kernel = self.for_half(simd, half);
        // SAFETY: the caller's promise.
        unsafe {
            if per_pass == 1 {
                dot_in_passes::<S, 1>(simd, kernel, rows, tokens, partial);
            } else if K::TAKES_SEVERAL_TOKENS {
                match per_pass {
                    2 => dot_in_passes::<S, 2>(simd, kernel, rows, tokens, partial),
                    3 => dot_in_passes::<S, 3>(simd, kernel, rows, tokens, partial),
                    _ => dot_in_passes::<S, MAX_TOKENS>(simd, kernel, rows, tokens, partial),
                }
            } else {
                unreachable!("this kernel takes one token");
            }
        }
    }
}

/// [`compute`] with a given kernel. Safety as there.
#[inline(never)]
unsafe fn compute_with<S: Simd>(
    simd: S,
    kernel: &dyn DynKernel<S>,
    &Task { product, tile, ref halves }: &Task<'_>,
    buffer: &mut [f32],
) {
    let (buffer, results) = buffer.split_at_mut(BUFFER_FLOATS - RESULTS);
    let (count, pitch) = (tile.rows.len(), staging_pitch(product.x.inputs()));
    for (row, staging) in tile.rows.clone().zip(buffer[..count * pitch].chunks_exact_mut(pitch)) {
        kernel.stage_token(simd, row, staging);
    }
    // All passes take the same number of tokens, so the last token may be repeated.
    let tokens: [_; MAX_ROWS] = std::array::from_fn(|token| buffer[token.min(count - 1) * pitch..].as_ptr());
    let per_pass = count.div_ceil(count.div_ceil(MAX_TOKENS));
    let tokens = &tokens[..count.next_multiple_of(per_pass)];
    // Each token's results have whole chunks for each half.
    let (outputs, width) = (&tile.outputs, tile.outputs.len().next_multiple_of(CHUNK));
    let results = &mut results.as_chunks_mut::<MAX_WEIGHT_ROWS>().0[..count];

    outlined!(simd, {
        let mut partial = [[simd.splat(0.0); MAX_LANES]; MAX_ROWS];
        for half in halves.clone() {
            let top = product.half(half).1;
            for start in outputs.clone().step_by(S::LANES) {
                let rows = top + start..top + outputs.end.min(start + S::LANES);
                // SAFETY: the tokens were staged.
                unsafe { kernel.dot_rows(simd, (half, rows), tokens, per_pass, &mut partial) };
                for (results, square) in results.iter_mut().zip(&mut partial) {
                    let results = &mut results[half * width + start - outputs.start..][..S::LANES];
                    // SAFETY: `results` was cut to a vector.
                    unsafe { simd.store(results.as_mut_ptr(), simd.sum_each(square)) };
                }
            }
        }
    });
    if halves.end == product.halves() {
        for (results, row) in results.iter_mut().zip(tile.rows.clone()) {
            // SAFETY: the caller's promise.
            unsafe { epilogue(simd, product, results.as_chunks_mut().0, row, outputs.clone()) };
        }
    }
}

/// Fills `partial[token][row]`. A row's passes follow each other, so that memory is never left idle for long.
///
/// # Safety
/// Each token must have been staged.
#[inline(never)]
unsafe fn dot_in_passes<S: Simd, const TOKENS: usize>(
    simd: S,
    kernel: impl Kernel<S>,
    rows: Range<usize>,
    tokens: &[*const f32],
    partial: &mut Partial<S>,
) {
    outlined!(
        simd,
        for (lane, row) in rows.enumerate() {
            for (&tokens, partial) in
                tokens.as_chunks::<TOKENS>().0.iter().zip(partial.as_chunks_mut::<TOKENS>().0)
            {
                // SAFETY: the caller's promise.
                let dots = unsafe { kernel.dot(simd, row, tokens) };
                (0..TOKENS).for_each(|token| partial[token][lane] = dots[token]);
            }
        }
    );
}

/// Adds `weights` times the f32 inputs from `column` on to each token's accumulators.
///
/// # Safety
/// Each token must have a vector of inputs there.
#[inline(always)]
unsafe fn accumulate<S: Simd, const TOKENS: usize>(
    simd: S,
    accumulators: &mut [Chains<S>; TOKENS],
    tokens: [*const f32; TOKENS],
    column: usize,
    weights: S::Vector,
) {
    for (chains, token) in accumulators.iter_mut().zip(tokens) {
        // SAFETY: the caller's promise.
        chains.push(simd.multiply_add(unsafe { simd.load(token.add(column)) }, weights, chains.next()));
    }
}

/// Two accumulators that take turns, to hide the latency of an addition.
#[derive(Clone, Copy)]
pub(crate) struct Chains<S: Simd>([S::Vector; 2]);

impl<S: Simd> Chains<S> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        Self([simd.splat(0.0); 2])
    }

    /// The accumulator whose turn it is. Give the result to [`push`](Self::push).
    #[inline(always)]
    pub fn next(&self) -> S::Vector {
        self.0[0]
    }

    #[inline(always)]
    pub fn push(&mut self, accumulator: S::Vector) {
        self.0 = [self.0[1], accumulator];
    }

    #[inline(always)]
    fn totals<const TOKENS: usize>(simd: S, all: [Self; TOKENS]) -> [S::Vector; TOKENS] {
        let mut totals = [simd.splat(0.0); TOKENS];
        for (total, Self([first, second])) in totals.iter_mut().zip(all) {
            *total = simd.add(first, second);
        }
        totals
    }
}
