//! The GEMM's loops for weights whose rows are outputs, as checkpoints have them.
//!
//! Tokens are packed along the lanes, and weights are broadcast from where they lie.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::micro_kernel::{Operands, Prefetcher, multiply};
use super::operand::{Operand, Source};
use super::pack::{BLOCK_WORDS, STAGING, lines_of, pack};
use super::scaled::RowScales;
use super::tile::{PANELS, Tile};
use super::{CHUNK, Product, epilogue};
use crate::activation::Line;
use crate::memory::CACHE_LINE;
use crate::simd::{MAX_LANES, Simd, outlined};

/// # Safety
/// No other thread may use the tile's part of the output, and with `BF16_DOT` the operands and the set must suit it.
pub(super) unsafe fn compute<S: Simd, const BF16_DOT: bool>(
    simd: S,
    product: &Product<'_>,
    tile: &Tile,
    buffer: &mut [f32],
) {
    let x = &product.x;
    let words = x.inputs().div_ceil(1 + usize::from(BF16_DOT));
    // Processors without AVX-512 tend to have half the L2.
    let block_words = if S::LANES == MAX_LANES { BLOCK_WORDS } else { BLOCK_WORDS / 2 };
    let blocks = words.div_ceil(block_words).max(1);
    let (vectors, halves) = (tile.rows.len().div_ceil(S::LANES), product.halves());
    // The extra word keeps the vectors' streams out of each other's cache sets.
    let (panel_stride, accumulator_stride) = ((block_words + 1) * S::LANES, halves * CHUNK * S::LANES);
    let lines_per_pass =
        (tile.rows.len() * S::LANES * product.out.dtype().size()).div_ceil(halves * CACHE_LINE);
    let (staging, buffer) = buffer.split_at_mut(STAGING);
    let (panel, all_accumulators) = buffer.split_at_mut(PANELS);
    let bare_weights = (BF16_DOT && x.scales.is_some())
        .then(|| [0, 1].map(|half| product.half(half).0.without_fp8_scales()));

    for block in 0..blocks {
        let span = block * block_words..words.min((block + 1) * block_words);
        pack::<S, BF16_DOT>(simd, x, tile.rows.clone(), span.clone(), (panel, panel_stride), staging);
        let row_scales = if BF16_DOT { RowScales::of(x, tile.rows.clone(), &span) } else { None };
        // The whole of a quantised row is prefetched with the first block of the reduction.
        let columns = |weights: &Operand<'_>| match weights.source(BF16_DOT) {
            Source::Dequantized => [0, if block == 0 { weights.matrix.columns() } else { 0 }],
            _ => [span.start, span.len()].map(|words| words << u8::from(BF16_DOT)),
        };

        for (chunk, first) in tile.outputs.clone().step_by(CHUNK).enumerate() {
            let outputs = first..tile.outputs.end.min(first + CHUNK);
            // With one block, accumulators need not outlive their chunk, and stay in a nearer cache.
            let accumulators = &mut all_accumulators
                [if blocks > 1 { chunk * vectors * accumulator_stride } else { 0 }..]
                [..vectors * accumulator_stride];
            let mut stores = if block + 1 == blocks {
                destinations(product, &tile.rows, &outputs)
            } else {
                [Prefetcher::NONE; 3]
            };
            for (start, half) in
                outputs.clone().step_by(S::LANES).flat_map(|start| (0..halves).map(move |half| (start, half)))
            {
                let (weights, top) = product.half(half);
                let (row, count) = (top + start, S::LANES.min(outputs.end - start));
                let stored = bare_weights.as_ref().map_or(weights, |bare| &bare[half]);
                let lines = lines_of::<S, BF16_DOT>(simd, stored, row..row + count, span.clone(), staging);
                let upcoming = S::LANES.min(tile.outputs.end - start - count);
                let mut prefetcher =
                    Prefetcher::new(&weights.matrix, [row + count, upcoming], columns(weights));
                let operands = Operands {
                    words: span.len(),
                    panel: panel.as_ptr(),
                    panel_stride,
                    vectors,
                    accumulators: accumulators[(half * CHUNK + start - first) * S::LANES..].as_mut_ptr(),
                    accumulator_strides: [S::LANES, accumulator_stride],
                    accumulate: block > 0,
                };
                stores.iter_mut().for_each(|stores| stores.advance(lines_per_pass));
                // SAFETY: the lines and the panel have the span's words, and the lanes divide a chunk.
                unsafe {
                    match &row_scales {
                        Some(scales) if BF16_DOT => scales.multiply::<S, BF16_DOT>(
                            simd,
                            &lines,
                            (weights, row..row + count),
                            operands,
                            &mut prefetcher,
                        ),
                        _ => multiply::<S, BF16_DOT>(simd, (&lines, count), operands, &mut prefetcher),
                    }
                }
            }
            if block + 1 == blocks {
                for (accumulators, row) in
                    accumulators.chunks_exact(accumulator_stride).zip(tile.rows.clone().step_by(S::LANES))
                {
                    // SAFETY: the caller's promise.
                    unsafe {
                        store_lanes(
                            simd,
                            product,
                            accumulators,
                            row..tile.rows.end.min(row + S::LANES),
                            outputs.clone(),
                        )
                    };
                }
            }
        }
    }
}

/// Where a chunk will be stored. Its rows are too short for the hardware to follow, and stores that miss hold up all
/// others.
fn destinations(product: &Product<'_>, rows: &Range<usize>, outputs: &Range<usize>) -> [Prefetcher; 3] {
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

/// Turns one vector's `accumulators`, `[halves][CHUNK][LANES]`, back into rows, and gives those to the epilogue.
///
/// # Safety
/// No other thread may use that part of the output.
pub(crate) unsafe fn store_lanes<S: Simd>(
    simd: S,
    product: &Product<'_>,
    accumulators: &[f32],
    rows: Range<usize>,
    outputs: Range<usize>,
) {
    // Clearing these would cost a short product more than its transposes.
    let mut lines = [[MaybeUninit::<Line>::uninit(); 2]; MAX_LANES];
    outlined!(
        simd,
        for (half, accumulators) in accumulators.chunks_exact(CHUNK * S::LANES).enumerate() {
            for first in (0..CHUNK).step_by(S::LANES) {
                let mut square = [simd.splat(0.0); MAX_LANES];
                // SAFETY: `LANES` divides `CHUNK`, so whole squares lie inside `accumulators` and each line.
                unsafe {
                    for (output, vector) in square[..S::LANES].iter_mut().enumerate() {
                        *vector = simd.load(accumulators.as_ptr().add((first + output) * S::LANES));
                    }
                    simd.transpose(&mut square);
                    for (line, &vector) in lines.iter_mut().zip(&square[..S::LANES]) {
                        simd.store(line[half].as_mut_ptr().cast::<f32>().add(first), vector);
                    }
                }
            }
        }
    );
    for (operands, row) in lines[..S::LANES].iter_mut().zip(rows) {
        // SAFETY: the squares above filled a line of each half for each lane, and the caller excludes races.
        unsafe {
            epilogue(simd, product, operands[..product.halves()].assume_init_mut(), row, outputs.clone())
        };
    }
}
