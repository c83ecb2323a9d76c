//! The GEMM's loops for weights whose rows are outputs, as checkpoints have them.
//!
//! Tokens are packed along the lanes, and weights are broadcast from where they lie.

use super::lanes::{destinations, store_lanes};
use super::micro_kernel::{Operands, Prefetcher, hold_amx, lines_per_call, multiply};
use super::operand::{Operand, Source};
use super::pack::{BLOCK_WORDS, STAGING, lines_of, pack};
use super::scaled::RowScales;
use super::tile::{PANELS, Tile};
use super::{CHUNK, Product};
use crate::memory::CACHE_LINE;
use crate::simd::{MAX_LANES, Simd};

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
    let (_amx, height) = (hold_amx(simd, BF16_DOT), lines_per_call::<S, BF16_DOT>(simd));
    let lines_per_pass =
        (tile.rows.len() * height * product.out.dtype().size()).div_ceil(halves * CACHE_LINE);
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
        // Nothing has fetched the tile's first rows, and AMX would wait for them one square at a time.
        for (weights, top) in
            (0..halves).map(|half| product.half(half)).filter(|_| BF16_DOT && simd.has_amx())
        {
            Prefetcher::new(&weights.matrix, [top + tile.outputs.start, height], columns(weights))
                .advance(usize::MAX);
        }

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
                outputs.clone().step_by(height).flat_map(|start| (0..halves).map(move |half| (start, half)))
            {
                let (weights, top) = product.half(half);
                let (row, count) = (top + start, height.min(outputs.end - start));
                let stored = bare_weights.as_ref().map_or(weights, |bare| &bare[half]);
                let lines = lines_of::<S, BF16_DOT>(simd, stored, row..row + count, span.clone(), staging);
                let upcoming = height.min(tile.outputs.end - start - count);
                let mut prefetcher =
                    Prefetcher::new(&weights.matrix, [row + count, upcoming], columns(weights));
                prefetcher.interleaves_pages = true;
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
                // SAFETY: the lines and the panel have the span's words, and the height divides a chunk.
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
                    accumulators.chunks_exact_mut(accumulator_stride).zip(tile.rows.clone().step_by(S::LANES))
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
