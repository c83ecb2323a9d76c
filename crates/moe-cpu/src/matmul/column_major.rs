//! The tile for weights whose rows are inputs, as both gradients of a matmul have them.
//!
//! Outputs are packed along the lanes, and tokens are broadcast. Nothing is then transposed, in or out.

use super::Product;
use super::kernel::{Lookahead, Operands, multiply};
use super::operand::Source;
use super::tile::{CHUNK, MAX_ROWS, MAX_WEIGHT_ROWS, PANELS, Tile, finish};
use super::words::{Lines, STAGING, lines_of, pack};
use crate::simd::Simd;

/// The inputs taken at a time: their panel, the sums and the next weights share L2.
const BLOCK_WORDS: usize = 128;
/// The extra word keeps the vectors' streams out of each other's cache sets.
const PANEL_WORDS: usize = BLOCK_WORDS + 1;
const _: () = assert!((MAX_WEIGHT_ROWS + MAX_ROWS) * PANEL_WORDS <= PANELS);

/// # Safety
/// No other thread may use the tile's part of the output, and `PAIRS` needs operands and a set that have them.
pub(super) unsafe fn compute<S: Simd, const PAIRS: bool>(
    simd: S,
    product: &Product<'_>,
    Tile { rows, outputs }: &Tile,
    buffer: &mut [f32],
) {
    let Product { x, weights, out, .. } = product;
    let words = x.inputs().div_ceil(1 + usize::from(PAIRS));
    // Even blocks spare a short last one, whose sums would cost more to load than to add to.
    let blocks = words.div_ceil(BLOCK_WORDS).max(1);
    let (block_words, panel_stride) =
        (words.div_ceil(blocks).next_multiple_of(S::LANES), PANEL_WORDS * S::LANES);
    // A row of sums has whole chunks for each half, and a cache line against aliasing.
    let (width, halves) = (outputs.len().next_multiple_of(CHUNK), product.halves());
    let (pitch, vectors) = (halves * width + 16, outputs.len().div_ceil(S::LANES));
    let (staging, buffer) = buffer.split_at_mut(STAGING);
    let (panels, all_sums) = buffer.split_at_mut(PANELS);
    let (panel, tokens) = panels.split_at_mut(MAX_WEIGHT_ROWS * PANEL_WORDS);
    let packs_tokens = x.source(PAIRS) == Source::Columns;

    for block in 0..blocks {
        let (span, is_last) =
            (block * block_words..words.min((block + 1) * block_words), block + 1 == blocks);
        for half in 0..halves {
            let (top, panel) = (half * out.columns(), &mut panel[half * width * PANEL_WORDS..]);
            let lines = top + outputs.start..top + outputs.end;
            pack::<S, PAIRS>(simd, weights, lines, span.clone(), (panel, panel_stride), staging);
        }
        if packs_tokens {
            pack::<S, PAIRS>(simd, x, rows.clone(), span.clone(), (tokens, panel_stride), staging);
        }
        let columns = [outputs.start, outputs.len()];
        let mut lookahead = if weights.packed.is_some() || weights.has_scattered_inputs() {
            Lookahead::NONE
        } else {
            let inputs = [span.end, block_words].map(|words| words << u8::from(PAIRS));
            Lookahead::new(&weights.matrix.transposed(), inputs, columns)
        };

        for first in rows.clone().step_by(S::LANES) {
            let (own, offset) = (first..rows.end.min(first + S::LANES), first - rows.start);
            // With one block, sums need not outlive their rows, and stay in a nearer cache.
            let sums = &mut all_sums[if blocks > 1 { offset * pitch } else { 0 }..][..S::LANES * pitch];
            let lines = match packs_tokens {
                true => Lines::in_panel::<S>(&tokens[offset * PANEL_WORDS..][..panel_stride]),
                false => lines_of::<S, PAIRS>(simd, x, own.clone(), span.clone(), staging),
            };
            if is_last {
                lookahead = Lookahead::new(out.as_matrix(), [first, own.len()], columns);
            }
            for half in 0..halves {
                let operands = Operands {
                    words: span.len(),
                    panel: panel[half * width * PANEL_WORDS..].as_ptr(),
                    panel_stride,
                    vectors,
                    sums: sums[half * width..].as_mut_ptr(),
                    sums_strides: [pitch, S::LANES],
                    accumulate: block > 0,
                };
                // SAFETY: the lines and the panel have the span's words, and `sums` has a row for each lane.
                unsafe { multiply::<S, PAIRS>(simd, (&lines, own.len()), operands, &mut lookahead) };
            }
            for (row, sums) in own.zip(sums.chunks_exact_mut(pitch)).filter(|_| is_last) {
                // SAFETY: the caller's promise.
                unsafe { finish(simd, product, sums.as_chunks_mut().0, row, outputs.clone()) };
            }
        }
    }
}
