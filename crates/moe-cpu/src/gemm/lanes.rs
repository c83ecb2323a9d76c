//! The epilogue for accumulators that have a token in each lane.
//!
//! All arithmetic comes before they are transposed into rows. A gated activation then leaves half as much to
//! transpose, and rounding to int8 needs no sum across lanes.

use std::ops::Range;

use moe_core::contract::INT8_BLOCK;
use moe_core::internal::WideFloat;

use super::epilogue::activate;
use super::micro_kernel::Prefetcher;
use super::{CHUNK, Product};
use crate::int8;
use crate::matrix::MatrixMut;
use crate::simd::{MAX_LANES, Simd, outlined};

/// Where a chunk will be stored. Its rows are too short for the hardware to follow, and stores that miss hold up all
/// others.
pub(crate) fn destinations(
    product: &Product<'_>,
    rows: &Range<usize>,
    outputs: &Range<usize>,
) -> [Prefetcher; 3] {
    let saved = product.fusion.and_then(|fusion| fusion.saved);
    [(Some(product.out), 0), (saved, 0), (saved.filter(|_| product.halves() > 1), product.out.columns())].map(
        |(out, top)| {
            let columns = [top + outputs.start, outputs.len()];
            out.map_or(Prefetcher::NONE, |out| {
                Prefetcher::new(out.as_matrix(), [rows.start, rows.len()], columns)
            })
        },
    )
}

/// [`epilogue`](super::epilogue()) for one vector's `accumulators`, `[halves][CHUNK][LANES]`. It spoils them.
///
/// # Safety
/// No other thread may use that part of the output.
#[inline(never)]
pub(crate) unsafe fn store_lanes<S: Simd>(
    simd: S,
    product: &Product<'_>,
    accumulators: &mut [f32],
    rows: Range<usize>,
    outputs: Range<usize>,
) {
    let pre_activation = product.fusion.as_ref().map_or(Some(&product.out), |fusion| fusion.saved.as_ref());
    for (half, accumulators) in accumulators.chunks_exact_mut(CHUNK * S::LANES).enumerate() {
        let first = half * product.out.columns() + outputs.start;
        if let Some(bias) = &product.bias {
            let biases = &mut [0.0; CHUNK][..outputs.len()];
            outlined!(simd, {
                bias.read(simd, 0, first, biases);
                for (vector, bias) in accumulators.chunks_exact_mut(S::LANES).zip(&*biases) {
                    vector.iter_mut().for_each(|sum| *sum += bias);
                }
            });
        }
        if let Some(out) = pre_activation {
            // SAFETY: the caller's promise.
            unsafe {
                write_lanes(
                    simd,
                    out,
                    accumulators,
                    [rows.clone(), first..first + outputs.len()],
                    product.add,
                )
            };
        }
    }
    let Some(fusion) = &product.fusion else { return };
    let (results, ups) = accumulators.split_at_mut(CHUNK * S::LANES);
    activate(simd.base(), &fusion.activation, results.as_chunks_mut().0, ups.as_chunks().0);
    if !product.is_int8 {
        // SAFETY: the caller's promise.
        return unsafe { write_lanes(simd, &product.out, results, [rows, outputs], false) };
    }
    results[outputs.len() * S::LANES..].fill(0.0);
    for (block, first) in results.chunks_exact_mut(INT8_BLOCK * S::LANES).zip(outputs.step_by(INT8_BLOCK)) {
        int8::round_lanes(simd.base(), block);
        // SAFETY: the caller's promise. Even a short block has these words, and they are all that it uses.
        unsafe { write_lanes(simd, &product.out, block, [rows.clone(), first..first + MAX_LANES], false) };
    }
}

/// Stores `vectors`, one for each of the `columns` and whole squares of them, or with `add` adds them to the old values.
///
/// # Safety
/// No other thread may use that part of `out`.
#[inline(never)]
unsafe fn write_lanes<S: Simd>(
    simd: S,
    out: &MatrixMut<'_>,
    vectors: &[f32],
    [rows, columns]: [Range<usize>; 2],
    add: bool,
) {
    let matrix = out.as_matrix();
    assert!(rows.len() <= S::LANES && rows.end <= matrix.rows());
    // Set if whole vectors can be stored.
    let dtype = WideFloat::of(matrix.dtype()).filter(|_| matrix.has_contiguous_rows());
    let (pitch, height) = (matrix.pitch(), rows.len());
    // SAFETY: each load is of a chunk that is a vector. `address` checks the columns, the rows were asserted, and the
    // caller excludes races.
    outlined!(simd, unsafe {
        for (vectors, column) in
            vectors.chunks_exact(S::LANES * S::LANES).zip(columns.clone().step_by(S::LANES))
        {
            let (mut square, count) = ([simd.splat(0.0); MAX_LANES], S::LANES.min(columns.end - column));
            for (vector, from) in square.iter_mut().zip(vectors.chunks_exact(S::LANES)) {
                *vector = simd.load(from.as_ptr());
            }
            simd.transpose(&mut square);
            let to = matrix.address(rows.start, column, count).cast_mut();
            macro_rules! each {
                ($load:ident, $store:ident) => {
                    for (lane, &vector) in square[..height].iter().enumerate() {
                        let to = to.add(lane * pitch).cast();
                        simd.$store(to, if add { simd.add(vector, simd.$load(to)) } else { vector });
                    }
                };
            }
            match dtype.filter(|_| count == S::LANES) {
                Some(WideFloat::BF16) => each!(load_bf16, store_bf16),
                Some(WideFloat::F16) => each!(load_f16, store_f16),
                Some(WideFloat::F32) => each!(load, store),
                None => {
                    for (row, &vector) in rows.clone().zip(&square) {
                        let values = &mut simd.lanes(vector)[..count];
                        if add {
                            out.add_to(simd, row, column, values);
                        }
                        out.write(simd, row, column, values);
                    }
                }
            }
        }
    });
}
