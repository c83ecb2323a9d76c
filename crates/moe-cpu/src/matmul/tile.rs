//! One thread's unit of a matmul: gather and pack some rows, multiply, activate, and store.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::Product;
use super::kernel::{Operands, multiply};
use super::words::{BLOCK_WORDS, Source, pack, words_of};
use crate::activation::{LINE, Line};
use crate::memory::CacheLine;
use crate::simd::{MAX_LANES, Simd};

/// With `BLOCK_WORDS`, this keeps the packed tokens within half of a 1 MiB L2.
pub(super) const MAX_ROWS: usize = 192;
/// The outputs that are finished and stored together.
pub(super) const CHUNK: usize = LINE;
/// Weight rows in a tile. Packing its tokens costs about as much as multiplying them by 8.
pub(super) const MAX_WEIGHT_ROWS: usize = 512;

pub(super) struct Tile {
    pub rows: Range<usize>,
    pub outputs: Range<usize>,
}

thread_local! {
    /// Under 1 MiB, and kept so that no call pays for page faults.
    static BUFFER: RefCell<Vec<CacheLine>> = const { RefCell::new(Vec::new()) };
}

/// Calls `body` with this thread's buffer: converted rows, packed tokens and sums for the largest tile.
pub(super) fn with_buffer(body: impl FnOnce(&mut [f32])) {
    const LENGTH: usize = MAX_LANES * BLOCK_WORDS + MAX_ROWS * (BLOCK_WORDS + 1 + MAX_WEIGHT_ROWS) + 16;
    BUFFER.with_borrow_mut(|lines| {
        lines.resize(LENGTH / 16, CacheLine([0.0; 16]));
        body(bytemuck::cast_slice_mut(lines));
    });
}

/// Computes `tile` of `product`.
///
/// # Safety
/// No other thread may use the tile's part of the output.
#[inline(always)]
pub(super) unsafe fn compute<S: Simd>(simd: S, product: &Product<'_>, tile: &Tile, buffer: &mut [f32]) {
    // SAFETY: the caller's promise.
    unsafe {
        if S::HAS_PAIRS && product.x.gives_pairs() && product.weights.gives_pairs() {
            compute_in_words::<S, true>(simd, product, tile, buffer);
        } else {
            compute_in_words::<S, false>(simd, product, tile, buffer);
        }
    }
}

#[inline(always)]
unsafe fn compute_in_words<S: Simd, const PAIRS: bool>(
    simd: S,
    product: &Product<'_>,
    tile: &Tile,
    buffer: &mut [f32],
) {
    let x = (&product.x, product.x.source(PAIRS));
    let weights = (&product.weights, product.weights.source(PAIRS));
    let words = product.x.inputs().div_ceil(1 + usize::from(PAIRS));
    let blocks = words.div_ceil(BLOCK_WORDS).max(1);
    let (vectors, halves) = (tile.rows.len().div_ceil(S::LANES), product.halves());
    // The extra word keeps the vectors' streams out of each other's cache sets.
    let (tokens_stride, sums_stride) = ((BLOCK_WORDS + 1) * S::LANES, halves * CHUNK * S::LANES);
    let (staging, buffer) = buffer.split_at_mut(MAX_LANES * BLOCK_WORDS);
    let (packed, all_sums) = buffer.split_at_mut((vectors * tokens_stride).next_multiple_of(16));

    for block in 0..blocks {
        let span = block * BLOCK_WORDS..words.min((block + 1) * BLOCK_WORDS);
        for (packed, row) in packed.chunks_exact_mut(tokens_stride).zip(tile.rows.clone().step_by(S::LANES)) {
            // Spare lanes repeat the last row, and their results are dropped.
            let rows = row..tile.rows.end.min(row + S::LANES);
            let sources = words_of::<S, PAIRS>(simd, x, rows, span.clone(), staging);
            // SAFETY: each source has the span's words.
            unsafe { pack(simd, &sources, span.len(), packed) };
        }

        for (chunk, first) in tile.outputs.clone().step_by(CHUNK).enumerate() {
            let outputs = first..tile.outputs.end.min(first + CHUNK);
            // With one block, sums need not outlive their chunk, and stay in a nearer cache.
            let sums = &mut all_sums[if blocks > 1 { chunk * vectors * sums_stride } else { 0 }..]
                [..vectors * sums_stride];
            for (start, half) in
                outputs.clone().step_by(S::LANES).flat_map(|start| (0..halves).map(move |half| (start, half)))
            {
                let (lines, top) = (start..outputs.end.min(start + S::LANES), half * product.out.columns());
                let rows = words_of::<S, PAIRS>(
                    simd,
                    weights,
                    top + lines.start..top + lines.end,
                    span.clone(),
                    staging,
                );
                // The rows that take these rows' place in the next round, wherever the tile has them.
                let address = |output: usize| {
                    product.weights.matrix.run(top + output.min(tile.outputs.end - 1), 0, 0).addr()
                };
                let lookahead = match weights.1 {
                    Source::InPlace => address(start + S::LANES).wrapping_sub(address(start)) as isize,
                    _ => 0,
                };
                for line in (0..lines.len()).step_by(S::STRIP) {
                    let operands = Operands {
                        weights: std::array::from_fn(|offset| rows[line + offset]),
                        lookahead,
                        words: span.len(),
                        tokens: packed.as_ptr(),
                        tokens_stride,
                        sums: sums[(half * CHUNK + start + line - first) * S::LANES..].as_mut_ptr(),
                        sums_stride,
                        accumulate: block > 0,
                    };
                    // SAFETY: the weights and the packed tokens have the span's words, and a strip divides the lanes.
                    unsafe { multiply::<S, PAIRS>(simd, operands, vectors) };
                }
            }
            if block + 1 == blocks {
                for (sums, row) in sums.chunks_exact(sums_stride).zip(tile.rows.clone().step_by(S::LANES)) {
                    // SAFETY: the caller's promise.
                    unsafe {
                        store(simd, product, sums, row..tile.rows.end.min(row + S::LANES), outputs.clone())
                    };
                }
            }
        }
    }
}

/// Turns one vector's `sums`, `[halves][CHUNK][LANES]`, back into rows, and finishes and stores those.
///
/// # Safety
/// No other thread may use that part of the output.
#[inline(always)]
unsafe fn store<S: Simd>(
    simd: S,
    product: &Product<'_>,
    sums: &[f32],
    rows: Range<usize>,
    outputs: Range<usize>,
) {
    let halves = product.halves();
    // Clearing these would cost a short product more than its transposes.
    let mut lines = [[MaybeUninit::<Line>::uninit(); 2]; MAX_LANES];
    for (half, sums) in sums.chunks_exact(CHUNK * S::LANES).enumerate() {
        for first in (0..CHUNK).step_by(S::LANES) {
            let mut square = [simd.splat(0.0); MAX_LANES];
            // SAFETY: `LANES` divides `CHUNK`, so whole squares lie inside `sums` and each line.
            unsafe {
                for (output, vector) in square[..S::LANES].iter_mut().enumerate() {
                    *vector = simd.load(sums.as_ptr().add((first + output) * S::LANES));
                }
                simd.transpose(&mut square);
                for (line, &vector) in lines.iter_mut().zip(&square[..S::LANES]) {
                    simd.store(line[half].as_mut_ptr().cast::<f32>().add(first), vector);
                }
            }
        }
    }
    for (operands, row) in lines[..S::LANES].iter_mut().zip(rows) {
        // SAFETY: the squares above filled `halves` lines for each lane, and the caller excludes races.
        unsafe { finish(simd, product, operands[..halves].assume_init_mut(), row, outputs.clone()) };
    }
}

/// Adds the bias and the old output to one row's sums, a line for each half, and activates and stores them.
///
/// # Safety
/// No other thread may use that part of the output.
#[inline(always)]
pub(super) unsafe fn finish<S: Simd>(
    simd: S,
    product: &Product<'_>,
    lines: &mut [Line],
    row: usize,
    outputs: Range<usize>,
) {
    let (width, length) = (product.out.columns(), outputs.len());
    // SAFETY: the caller's promise.
    unsafe {
        for (half, line) in lines.iter_mut().enumerate() {
            let (line, column) = (&mut line[..length], half * width + outputs.start);
            if let Some(bias) = &product.bias {
                bias.merge(simd, 0, column, line, |result, bias| result + bias);
            }
            if product.add {
                product.out.add_to(simd, row, column, line);
            }
            if let Some(out) =
                product.fusion.as_ref().map_or(Some(&product.out), |fusion| fusion.kept.as_ref())
            {
                out.write(simd, row, column, line);
            }
        }
        if let Some(fusion) = &product.fusion {
            let (results, _) = fusion.function.evaluate(simd, [&lines[0], &lines[lines.len() - 1]]);
            product.out.write(simd, row, outputs.start, &results[..length]);
        }
    }
}
