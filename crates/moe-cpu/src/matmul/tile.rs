//! One thread's unit of a matmul, and what becomes of its sums.

use std::cell::RefCell;
use std::ops::Range;

use super::operand::Source;
use super::words::{BLOCK_WORDS, STAGING};
use super::{Product, column_major, narrow, row_major};
use crate::Cpu;
use crate::activation::{LINE, Line};
use crate::memory::CacheLine;
use crate::simd::{Simd, apart, with_simd};

/// With `BLOCK_WORDS`, this keeps the packed tokens within half of a 1 MiB L2.
pub(super) const MAX_ROWS: usize = 192;
/// The outputs that are activated together.
pub(super) const CHUNK: usize = LINE;
/// Weight rows in a tile. Packing its tokens costs about as much as multiplying them by 8.
pub(super) const MAX_WEIGHT_ROWS: usize = 512;
/// The floats of a tile's panels.
pub(super) const PANELS: usize = MAX_ROWS * (BLOCK_WORDS + 1);

pub(super) struct Tile {
    pub rows: Range<usize>,
    pub outputs: Range<usize>,
}

thread_local! {
    /// Converted rows, panels and sums for the largest tile: under 1 MiB, and kept so that no call pays for page faults.
    static BUFFER: RefCell<Vec<CacheLine>> =
        RefCell::new(CacheLine::zeros(STAGING + PANELS + MAX_ROWS * (MAX_WEIGHT_ROWS + 16)));
}

/// Computes `tile` of `product`.
///
/// # Safety
/// No other thread may use the tile's part of the output.
pub(super) unsafe fn compute(cpu: &Cpu, product: &Product<'_>, tile: &Tile) {
    BUFFER.with_borrow_mut(|lines| {
        let buffer = bytemuck::cast_slice_mut(lines);
        if product.is_narrow() {
            // SAFETY: the caller's promise.
            return unsafe { narrow::compute(cpu, product, tile, buffer) };
        }
        // SAFETY: as above.
        with_simd!(cpu, |simd| unsafe { compute_wide(simd, product, tile, buffer) });
    });
}

#[inline(always)]
unsafe fn compute_wide<S: Simd>(simd: S, product: &Product<'_>, tile: &Tile, buffer: &mut [f32]) {
    let is_column_major = product.weights.source(false) == Source::Columns;
    // SAFETY: the caller's promise.
    unsafe {
        if S::HAS_PAIRS && product.x.gives_pairs() && product.weights.gives_pairs() {
            match is_column_major {
                true => column_major::compute::<S, true>(simd, product, tile, buffer),
                false => row_major::compute::<S, true>(simd, product, tile, buffer),
            }
        } else if is_column_major {
            column_major::compute::<S, false>(simd, product, tile, buffer);
        } else {
            row_major::compute::<S, false>(simd, product, tile, buffer);
        }
    }
}

/// Adds the bias and the old output to one row's sums, and activates and stores them. Each half has as many `lines`.
///
/// # Safety
/// No other thread may use that part of the output.
#[inline(never)]
pub(super) unsafe fn finish<S: Simd>(
    simd: S,
    product: &Product<'_>,
    lines: &mut [Line],
    row: usize,
    outputs: Range<usize>,
) {
    let (width, count) = (product.out.columns(), outputs.len().div_ceil(CHUNK));
    let plain = product.fusion.as_ref().map_or(Some(&product.out), |fusion| fusion.kept.as_ref());
    // SAFETY: the caller's promise.
    apart!(simd, unsafe {
        for half in 0..product.halves() {
            let sums = &mut lines[half * count..].as_flattened_mut()[..outputs.len()];
            let column = half * width + outputs.start;
            if let Some(bias) = &product.bias {
                bias.merge(simd, 0, column, sums, |result, bias| result + bias);
            }
            if product.add {
                product.out.add_to(simd, row, column, sums);
            }
            if let Some(out) = plain {
                out.write(simd, row, column, sums);
            }
        }
        let Some(fusion) = &product.fusion else { return };
        for (index, column) in outputs.clone().step_by(CHUNK).enumerate() {
            let operands = [&lines[index], &lines[(product.halves() - 1) * count + index]];
            let (results, _) = fusion.function.evaluate(simd, operands);
            product.out.write(simd, row, column, &results[..CHUNK.min(outputs.end - column)]);
        }
    });
}
