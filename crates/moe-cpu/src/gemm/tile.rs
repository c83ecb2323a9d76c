//! A tile is one thread's task. This module holds its buffer and chooses its kernel.

use std::cell::RefCell;
use std::ops::Range;

use super::operand::{Operand, Source};
use super::pack::{BLOCK_WORDS, STAGING};
use super::{Product, column_major, row_major};
use crate::memory::CacheLine;
use crate::simd::{Simd, with_simd};
use crate::{Cpu, InstructionSet, gemv, int8};

/// With `BLOCK_WORDS`, this keeps the packed tokens within half of a 1 MiB L2.
pub(crate) const MAX_ROWS: usize = 192;
/// Weight rows in a tile. Packing its tokens costs about as much as multiplying them by 8.
pub(crate) const MAX_WEIGHT_ROWS: usize = 512;
/// The floats of a tile's panels.
pub(super) const PANELS: usize = MAX_ROWS * (BLOCK_WORDS + 1);
/// The floats of a thread's buffer: converted rows, panels and accumulators for the largest tile.
pub(crate) const BUFFER_FLOATS: usize = STAGING + PANELS + MAX_ROWS * (MAX_WEIGHT_ROWS + 16);

/// Some rows of a product by some of its outputs.
pub(crate) struct Tile {
    pub rows: Range<usize>,
    pub outputs: Range<usize>,
}

thread_local! {
    /// It is under 1 MiB, and is kept so that no call pays for page faults.
    static BUFFER: RefCell<Vec<CacheLine>> =
        RefCell::new(CacheLine::zeros(BUFFER_FLOATS));
}

/// Whether its kernel takes tiles of more than [`MAX_WEIGHT_ROWS`]. Those that pack whole tokens do, since they keep
/// no accumulators from one chunk to the next.
pub(super) fn takes_any_width(cpu: &Cpu, product: &Product<'_>) -> bool {
    if product.is_int8 {
        return int8::packs_whole_tokens(product);
    }
    let is_row_major = !gemv::suits(product) && product.weights.source(false) != Source::Columns;
    cpu.instructions == InstructionSet::Amx
        && is_row_major
        && suits_bf16_dot(product)
        && product.x.inputs() <= 2 * BLOCK_WORDS
}

fn suits_bf16_dot(product: &Product<'_>) -> bool {
    product.x.suits_bf16_dot() && product.all_weights(Operand::suits_bf16_dot)
}

/// Computes `tile` of `product`, in pieces if it is too wide for its kernel.
///
/// # Safety
/// No other thread may use the tile's part of the output.
pub(super) unsafe fn compute(cpu: &Cpu, product: &Product<'_>, tile: &Tile) {
    let (Tile { rows, outputs }, usual) = (tile, MAX_WEIGHT_ROWS / product.halves());
    let width = if outputs.len() > usual && takes_any_width(cpu, product) { outputs.len() } else { usual };
    for first in outputs.clone().step_by(width) {
        let piece = Tile { rows: rows.clone(), outputs: first..outputs.end.min(first + width) };
        // SAFETY: the caller's promise.
        unsafe { compute_piece(cpu, product, &piece) };
    }
}

/// [`compute`] for a tile that its kernel takes. Safety as there.
unsafe fn compute_piece(cpu: &Cpu, product: &Product<'_>, tile: &Tile) {
    BUFFER.with_borrow_mut(|lines| {
        let buffer = bytemuck::cast_slice_mut(lines);
        if product.is_int8 {
            // SAFETY: the caller's promise.
            return unsafe { int8::compute(cpu, product, tile, buffer) };
        }
        if gemv::suits(product) {
            // SAFETY: as above.
            return unsafe { gemv::compute(cpu, product, tile, buffer) };
        }
        // SAFETY: as above.
        with_simd!(cpu, |simd| unsafe { compute_gemm(simd, product, tile, buffer) });
    });
}

#[inline(always)]
unsafe fn compute_gemm<S: Simd>(simd: S, product: &Product<'_>, tile: &Tile, buffer: &mut [f32]) {
    let is_column_major = product.weights.source(false) == Source::Columns;
    // SAFETY: the caller's promise.
    unsafe {
        if S::HAS_BF16_DOT && suits_bf16_dot(product) {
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
