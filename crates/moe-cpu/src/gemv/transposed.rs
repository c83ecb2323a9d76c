//! The GEMV through transposed quantised weights, as the backward pass has them.
//!
//! A stored row is one input, so the outputs lie along the lanes. A few rows at a time are dequantised into L1, and
//! each token adds its multiples of them to its accumulators. These loops know no format.

use super::MAX_ROWS;
use crate::gemm::pack::ROWS_AHEAD;
use crate::gemm::{MAX_WEIGHT_ROWS, Product, Tile, epilogue};
use crate::simd::{MAX_LANES, Simd, outlined};

/// The stored rows that are dequantised at a time.
const DEPTH: usize = 8;
/// The accumulators that stay in registers meanwhile: enough to hide the latency of an addition.
const VECTORS: usize = 8;
/// The inputs of each token that are converted to f32 at a time.
const STAGED: usize = 32 * DEPTH;
/// The floats from one row of the buffer to the next. The last cache line keeps rows out of each other's cache sets.
const PITCH: usize = MAX_WEIGHT_ROWS + 16;
const _: () = assert!(MAX_WEIGHT_ROWS.is_multiple_of(VECTORS * MAX_LANES));

type Row = [f32; PITCH];

/// Whether `product` is one for this kernel.
pub(crate) fn suits(product: &Product<'_>) -> bool {
    let is_plain = product.halves() == 1 && !product.x.has_scattered_inputs();
    product.weights.transposed_blocks().is_some() && product.rows.len() <= MAX_ROWS && is_plain
}

/// Computes `tile` of a product that [`suits`] this kernel.
///
/// # Safety
/// No other thread may use the tile's part of the output.
#[inline(never)]
pub(crate) unsafe fn compute<S: Simd>(
    simd: S,
    product: &Product<'_>,
    Tile { rows, outputs }: &Tile,
    buffer: &mut [f32],
) {
    let (x, weights) = (&product.x, product.weights.transposed_blocks().expect("the product suits"));
    let width = outputs.len().next_multiple_of(VECTORS * S::LANES);
    let (dequantized, rest) = buffer.as_chunks_mut::<PITCH>().0.split_at_mut(DEPTH);
    let (accumulators, rest) = rest.split_at_mut(rows.len());
    let tokens = &mut rest[..rows.len()];
    outlined!(simd, {
        // Spare lanes are multiplied too, and leftover subnormals would make that slow.
        dequantized.iter_mut().for_each(|row| row[outputs.len()..width].fill(0.0));
        accumulators.iter_mut().for_each(|row| row[..width].fill(0.0));
        for first in (0..x.inputs()).step_by(DEPTH) {
            let (remaining, offset) = (x.inputs() - first, first % STAGED);
            if offset == 0 {
                for (token, row) in tokens.iter_mut().zip(rows.clone()) {
                    x.matrix.read(simd, x.stored_line(row), first, &mut token[..STAGED.min(remaining)]);
                }
            }
            let dequantized = &mut dequantized[..DEPTH.min(remaining)];
            for (input, row) in (first..).zip(dequantized.iter_mut()) {
                weights.prefetch(input + 2 * ROWS_AHEAD, outputs);
                weights.read::<S, false>(simd, input, outputs.clone(), row);
            }
            for (accumulators, token) in accumulators.iter_mut().zip(&*tokens) {
                add_multiples(simd, &mut accumulators[..width], dequantized, &token[offset..]);
            }
        }
    });
    for (accumulators, row) in accumulators.iter_mut().zip(rows.clone()) {
        // SAFETY: the caller's promise.
        unsafe { epilogue(simd, product, accumulators.as_chunks_mut().0, row, outputs.clone()) };
    }
}

/// Adds each of `rows`, times its factor, to `accumulators`, whose length is a multiple of [`VECTORS`] vectors.
#[inline(always)]
fn add_multiples<S: Simd>(simd: S, accumulators: &mut [f32], rows: &[Row], factors: &[f32]) {
    assert!(accumulators.len() <= PITCH);
    for (index, accumulators) in accumulators.chunks_exact_mut(VECTORS * S::LANES).enumerate() {
        let (at, mut registers) = (accumulators.as_mut_ptr(), [simd.splat(0.0); VECTORS]);
        // SAFETY: the chunk has these vectors, and so has each row, which is no shorter than the accumulators.
        unsafe {
            for (vector, register) in registers.iter_mut().enumerate() {
                *register = simd.load(at.add(vector * S::LANES));
            }
            for (row, &factor) in rows.iter().zip(factors) {
                for (vector, register) in registers.iter_mut().enumerate() {
                    let weights = simd.load(row.as_ptr().add((index * VECTORS + vector) * S::LANES));
                    *register = simd.multiply_add(weights, simd.splat(factor), *register);
                }
            }
            for (vector, register) in registers.into_iter().enumerate() {
                simd.store(at.add(vector * S::LANES), register);
            }
        }
    }
}
