//! The GEMV through transposed quantised weights, as the backward pass has them.
//!
//! A stored row is one input, so the outputs lie along the lanes, and each token adds its multiple of every row to its
//! accumulators. For few tokens, a [`kernel`] decodes the weights in registers. Otherwise they go through a
//! [buffer](buffered), whose loops know no format.
//!
//! Tiles are narrower with more threads. The way in which an output is computed therefore never depends on its tile.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) mod avx2_neon;
#[cfg(target_arch = "x86_64")]
pub(super) mod avx512_bf16;
mod buffered;
mod fused;
mod kernel;

use std::ops::Range;

use super::{MAX_ROWS, Task};
use crate::Cpu;
use crate::formats::{Decoder, MAX_BLOCK, QuantizedMatrix, unrolls};
use crate::gemm::{MAX_WEIGHT_ROWS, Product, Tile, epilogue};
use crate::simd::{MAX_LANES, Simd, outlined, with_simd};
use kernel::DynKernel;

/// The inputs of each token that are converted to f32 at a time.
const STAGED: usize = 256;
/// The floats from one row of the buffer to the next. A kernel may have a vector more for each of the longest blocks,
/// and the last cache line keeps rows out of each other's cache sets.
const PITCH: usize = MAX_WEIGHT_ROWS / MAX_BLOCK * (MAX_BLOCK + MAX_LANES) + 16;

type Row = [f32; PITCH];

/// Whether `product` is one for this GEMV.
pub(super) fn suits(product: &Product<'_>) -> bool {
    let is_plain = product.halves() == 1 && !product.x.has_scattered_inputs();
    product.weights.transposed_blocks().is_some() && product.rows.len() <= MAX_ROWS && is_plain
}

/// Computes `task` with the kernels that work for any format.
///
/// # Safety
/// No other thread may use the tile's part of the output.
pub(super) unsafe fn compute<D: Decoder>(cpu: &Cpu, task: &Task<'_>, buffer: &mut [f32]) {
    // SAFETY: the caller's promise.
    with_simd!(cpu, |simd| unsafe { compute_generic::<_, D>(simd.base(), task, buffer) });
}

/// [`compute`] through a buffer, for weights in any format and layout. Safety as there.
pub(super) unsafe fn compute_buffered(cpu: &Cpu, task: &Task<'_>, buffer: &mut [f32]) {
    // SAFETY: the caller's promise.
    with_simd!(cpu, |simd| unsafe { compute_with(simd.base(), None, task, buffer) });
}

/// As [`compute`].
unsafe fn compute_generic<S: Simd, D: Decoder>(simd: S, task: &Task<'_>, buffer: &mut [f32]) {
    // Accumulators stay in registers only if a block's loop is written out.
    let kernel: Option<&dyn DynKernel<S>> =
        if const { unrolls::<S, D>() } { Some(&fused::Fused::<D>::NEW) } else { None };
    // SAFETY: the caller's promise.
    unsafe { compute_with(simd, kernel, task, buffer) };
}

/// Computes `task`, with `kernel` if that takes as many tokens. Safety as for [`compute`].
#[inline(never)]
unsafe fn compute_with<S: Simd>(
    simd: S,
    kernel: Option<&dyn DynKernel<S>>,
    &Task { product, tile: Tile { rows, outputs }, .. }: &Task<'_>,
    buffer: &mut [f32],
) {
    let weights = product.weights.transposed_blocks().expect("the product suits");
    let (results, rest) = buffer.as_chunks_mut::<PITCH>().0.split_at_mut(rows.len());
    let (tokens, spare) = rest.split_at_mut(rows.len());
    let mut operands = Operands { product, weights, rows: rows.clone(), tokens };

    let mut done = 0;
    if let Some(kernel) = kernel.filter(|kernel| rows.len() <= kernel.max_tokens()) {
        done = kernel::multiply(simd, kernel, &mut operands, outputs.clone(), results, spare);
    }
    // A tuned kernel's accumulators are larger than the results, and may overflow where those do not. Such outputs are
    // computed again, in strips that no tile cuts.
    assert!(outputs.start.is_multiple_of(MAX_BLOCK));
    for start in (0..done).step_by(MAX_BLOCK) {
        let strip = start..done.min(start + MAX_BLOCK);
        if !outlined!(simd, results.iter().all(|row| are_finite(&row[strip.clone()]))) {
            buffered::multiply(simd, &mut operands, outputs.start, strip, results, spare);
        }
    }
    // This is the whole tile, or the end of the rows if that is less than a step.
    if done < outputs.len() {
        buffered::multiply(simd, &mut operands, outputs.start, done..outputs.len(), results, spare);
    }
    for (results, row) in results.iter_mut().zip(rows.clone()) {
        // SAFETY: the caller's promise.
        unsafe { epilogue(simd, product, results.as_chunks_mut().0, row, outputs.clone()) };
    }
}

#[inline(always)]
fn are_finite(values: &[f32]) -> bool {
    // Without an early exit, the loop vectorises.
    values.iter().fold(true, |all, value| all & value.is_finite())
}

/// The two sides of a tile.
struct Operands<'a> {
    product: &'a Product<'a>,
    weights: &'a QuantizedMatrix<'a>,
    rows: Range<usize>,
    /// For each of `rows`, its staged inputs.
    tokens: &'a mut [Row],
}

impl Operands<'_> {
    /// Calls `visit(inputs, tokens)` for `depth` inputs at a time, which must divide [`STAGED`]. Each token has an input
    /// at its index modulo that.
    #[inline(always)]
    fn for_inputs(&mut self, simd: impl Simd, depth: usize, mut visit: impl FnMut(Range<usize>, &[Row])) {
        let x = &self.product.x;
        for start in (0..x.inputs()).step_by(STAGED) {
            let end = x.inputs().min(start + STAGED);
            for (token, row) in self.tokens.iter_mut().zip(self.rows.clone()) {
                outlined!(simd, x.matrix.read(simd, x.stored_line(row), start, &mut token[..end - start]));
            }
            for first in (start..end).step_by(depth) {
                visit(first..end.min(first + depth), self.tokens);
            }
        }
    }
}
