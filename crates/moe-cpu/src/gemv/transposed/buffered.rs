//! The transposed GEMV for any format and any columns: a few rows at a time are dequantised into L1, and each token
//! adds its multiples of them to its accumulators.

use std::ops::Range;

use super::{Operands, Row, STAGED};
use crate::gemm::MAX_WEIGHT_ROWS;
use crate::gemm::pack::ROWS_AHEAD;
use crate::simd::{MAX_LANES, Simd, outlined};

/// The stored rows that are dequantised at a time.
const DEPTH: usize = 8;
/// The accumulators that stay in registers meanwhile: enough to hide the latency of an addition.
const VECTORS: usize = 8;
const _: () = assert!(MAX_WEIGHT_ROWS.is_multiple_of(VECTORS * MAX_LANES) && STAGED.is_multiple_of(DEPTH));

/// Fills these `places` of each token's `results`, whose first is the output `origin`.
#[inline(never)]
pub(super) fn multiply<S: Simd>(
    simd: S,
    operands: &mut Operands<'_>,
    origin: usize,
    places: Range<usize>,
    results: &mut [Row],
    spare: &mut [Row],
) {
    let (weights, columns) = (operands.weights, origin + places.start..origin + places.end);
    let width = columns.len().next_multiple_of(VECTORS * S::LANES);
    let (accumulators, dequantized) = spare[..results.len() + DEPTH].split_at_mut(results.len());
    // Spare lanes are multiplied too, and leftover subnormals would make that slow.
    dequantized.iter_mut().for_each(|row| row[columns.len()..width].fill(0.0));
    accumulators.iter_mut().for_each(|row| row[..width].fill(0.0));
    operands.for_inputs(simd, DEPTH, |inputs, tokens| {
        let (dequantized, offset) = (&mut dequantized[..inputs.len()], inputs.start % STAGED);
        for (input, row) in inputs.zip(dequantized.iter_mut()) {
            weights.prefetch(input + 2 * ROWS_AHEAD, &columns);
            weights.read::<S, false>(simd, input, columns.clone(), row);
        }
        // Two tokens share each load of weights.
        let (pairs, odd) = accumulators.as_chunks_mut::<2>();
        for (accumulators, tokens) in pairs.iter_mut().zip(tokens.as_chunks().0) {
            add_multiples::<S, 2, { VECTORS / 2 }>(simd, accumulators, width, dequantized, tokens, offset);
        }
        if let (Some(accumulators), Some(token)) = (odd.first_chunk_mut(), tokens.last_chunk()) {
            add_multiples::<S, 1, VECTORS>(simd, accumulators, width, dequantized, token, offset);
        }
    });
    for (results, accumulators) in results.iter_mut().zip(accumulators) {
        results[places.clone()].copy_from_slice(&accumulators[..places.len()]);
    }
}

/// Adds `width` columns of each of `rows` to each token's accumulators, times its inputs from `offset` on. It takes
/// `WIDE` vectors at a time, and so may add a few columns more.
#[inline(never)]
fn add_multiples<S: Simd, const TOKENS: usize, const WIDE: usize>(
    simd: S,
    accumulators: &mut [Row; TOKENS],
    width: usize,
    rows: &[Row],
    tokens: &[Row; TOKENS],
    offset: usize,
) {
    outlined!(simd, {
        assert!(width <= MAX_WEIGHT_ROWS && rows.len() <= DEPTH && offset < STAGED);
        for start in (0..width).step_by(WIDE * S::LANES) {
            let column = |vector: usize| start + vector * S::LANES;
            let mut registers = [[simd.splat(0.0); WIDE]; TOKENS];
            // SAFETY: these vectors end within `MAX_WEIGHT_ROWS`, which is whole groups of them and fits in a `Row`.
            unsafe {
                for (registers, accumulators) in registers.iter_mut().zip(&*accumulators) {
                    for (vector, register) in registers.iter_mut().enumerate() {
                        *register = simd.load(accumulators.as_ptr().add(column(vector)));
                    }
                }
                for (index, row) in rows.iter().enumerate() {
                    for vector in 0..WIDE {
                        let weights = simd.load(row.as_ptr().add(column(vector)));
                        for (registers, token) in registers.iter_mut().zip(tokens) {
                            let input = simd.splat(token[offset + index]);
                            registers[vector] = simd.multiply_add(weights, input, registers[vector]);
                        }
                    }
                }
                for (registers, accumulators) in registers.iter().zip(&mut *accumulators) {
                    for (vector, &register) in registers.iter().enumerate() {
                        simd.store(accumulators.as_mut_ptr().add(column(vector)), register);
                    }
                }
            }
        }
    });
}
