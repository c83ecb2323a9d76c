//! The GEMM's loops for weights whose rows are inputs, as both gradients of a matmul have them.
//!
//! Outputs are packed along the lanes, and tokens are broadcast. Nothing is then transposed, in or out.

use super::micro_kernel::{Operands, Prefetcher, hold_amx, lines_per_call, multiply};
use super::operand::Source;
use super::pack::{Lines, STAGING, lines_of, pack};
use super::tile::{MAX_ROWS, MAX_WEIGHT_ROWS, PANELS, Tile};
use super::{CHUNK, Product, epilogue};
use crate::simd::Simd;

/// The inputs taken at a time: their panel, the accumulators and the next weights share L2.
const BLOCK_WORDS: usize = 128;
/// The extra word keeps the vectors' streams out of each other's cache sets.
const PANEL_WORDS: usize = BLOCK_WORDS + 1;
const _: () = assert!((MAX_WEIGHT_ROWS + MAX_ROWS) * PANEL_WORDS <= PANELS);

/// # Safety
/// No other thread may use the tile's part of the output, and with `BF16_DOT` the operands and the set must suit it.
pub(super) unsafe fn compute<S: Simd, const BF16_DOT: bool>(
    simd: S,
    product: &Product<'_>,
    Tile { rows, outputs }: &Tile,
    buffer: &mut [f32],
) {
    let Product { x, weights, out, .. } = product;
    let words = x.inputs().div_ceil(1 + usize::from(BF16_DOT));
    // Even blocks spare a short last one, whose accumulators would cost more to load than to add to.
    let blocks = words.div_ceil(BLOCK_WORDS).max(1);
    let (block_words, panel_stride) =
        (words.div_ceil(blocks).next_multiple_of(S::LANES), PANEL_WORDS * S::LANES);
    // A row of accumulators has whole chunks for each half, and a cache line against aliasing.
    let (width, halves) = (outputs.len().next_multiple_of(CHUNK), product.halves());
    let (pitch, vectors) = (halves * width + 16, outputs.len().div_ceil(S::LANES));
    let (staging, buffer) = buffer.split_at_mut(STAGING);
    let (panels, all_accumulators) = buffer.split_at_mut(PANELS);
    let (panel, tokens) = panels.split_at_mut(MAX_WEIGHT_ROWS * PANEL_WORDS);
    let packs_tokens = x.source(BF16_DOT) == Source::Columns;
    let (_amx, height) = (hold_amx(simd, BF16_DOT), lines_per_call::<S, BF16_DOT>(simd));

    for block in 0..blocks {
        let (span, is_last) =
            (block * block_words..words.min((block + 1) * block_words), block + 1 == blocks);
        for half in 0..halves {
            let ((weights, top), panel) = (product.half(half), &mut panel[half * width * PANEL_WORDS..]);
            let lines = top + outputs.start..top + outputs.end;
            pack::<S, BF16_DOT>(simd, weights, lines, span.clone(), (panel, panel_stride), staging);
        }
        if packs_tokens {
            pack::<S, BF16_DOT>(simd, x, rows.clone(), span.clone(), (tokens, panel_stride), staging);
        }
        let columns = [outputs.start, outputs.len()];
        let mut prefetcher = if weights.quantized.is_some() || weights.has_scattered_inputs() {
            Prefetcher::NONE
        } else {
            let inputs = [span.end, block_words].map(|words| words << u8::from(BF16_DOT));
            Prefetcher::new(&weights.matrix.transposed(), inputs, columns)
        };

        for first in rows.clone().step_by(height) {
            let (own, offset) = (first..rows.end.min(first + height), first - rows.start);
            // With one block, accumulators need not outlive their rows, and stay in a nearer cache.
            let accumulators =
                &mut all_accumulators[if blocks > 1 { offset * pitch } else { 0 }..][..height * pitch];
            let lines = match packs_tokens {
                true => Lines::in_panel::<S>(&tokens[offset * PANEL_WORDS..], panel_stride),
                false => lines_of::<S, BF16_DOT>(simd, x, own.clone(), span.clone(), staging),
            };
            if is_last {
                prefetcher = Prefetcher::new(out.as_matrix(), [first, own.len()], columns);
            }
            for half in 0..halves {
                let operands = Operands {
                    words: span.len(),
                    panel: panel[half * width * PANEL_WORDS..].as_ptr(),
                    panel_stride,
                    vectors,
                    accumulators: accumulators[half * width..].as_mut_ptr(),
                    accumulator_strides: [pitch, S::LANES],
                    accumulate: block > 0,
                };
                // SAFETY: the lines and the panel have the span's words, and `accumulators` has a row for each line.
                unsafe { multiply::<S, BF16_DOT>(simd, (&lines, own.len()), operands, &mut prefetcher) };
            }
            for (row, accumulators) in own.zip(accumulators.chunks_exact_mut(pitch)).filter(|_| is_last) {
                // SAFETY: the caller's promise.
                unsafe { epilogue(simd, product, accumulators.as_chunks_mut().0, row, outputs.clone()) };
            }
        }
    }
}
