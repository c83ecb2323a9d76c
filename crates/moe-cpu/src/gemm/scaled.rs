//! FP8 rows on the BF16 dot product.
//!
//! Their codes are exact in bf16, as are those of FP8 weights, but neither is once it is scaled. So the micro-kernel
//! multiplies the bare codes, 128 inputs at a time, and the scales multiply those partial sums, as on a GPU.

use std::mem::MaybeUninit;
use std::ops::Range;

use moe_core::contract::SCALE_BLOCK;

use super::micro_kernel::{Operands, Prefetcher, multiply};
use super::operand::Operand;
use super::pack::{BLOCK_WORDS, Lines, MAX_LINES};
use super::tile::MAX_ROWS;
use crate::simd::{Simd, outlined};

/// The words that share a scale.
const SCALE_WORDS: usize = SCALE_BLOCK / 2;

/// The scales of a tile's rows, in one block of the reduction.
pub(super) struct RowScales {
    /// For each 128 inputs, that of each row. Spare lanes are zero.
    scales: [[f32; MAX_ROWS]; BLOCK_WORDS / SCALE_WORDS],
    /// The number of the first 128 in a whole row.
    first: usize,
}

impl RowScales {
    /// Those of `x`, if it has any, for the words `span`, which starts with a scale's first.
    pub fn of(x: &Operand<'_>, rows: Range<usize>, span: &Range<usize>) -> Option<Self> {
        let (stored, first) = (x.scales.as_ref()?, span.start / SCALE_WORDS);
        let mut scales = [[0.0; MAX_ROWS]; BLOCK_WORDS / SCALE_WORDS];
        for (scales, block) in scales.iter_mut().zip(first..span.end.div_ceil(SCALE_WORDS)) {
            for (scale, row) in scales.iter_mut().zip(rows.clone()) {
                *scale = stored.float(x.stored_line(row), block);
            }
        }
        Some(Self { scales, first })
    }

    /// [`multiply`] for `lines` that hold these `rows` of [`Operand::without_fp8_scales`] of `weights`.
    ///
    /// # Safety
    /// As there, and the panel must hold the tile and the span that these scales are for.
    #[inline(never)]
    pub unsafe fn multiply<S: Simd, const BF16_DOT: bool>(
        &self,
        simd: S,
        lines: &Lines,
        (weights, rows): (&Operand<'_>, Range<usize>),
        operands: Operands,
        prefetcher: &mut Prefetcher,
    ) {
        assert!(operands.vectors * S::LANES <= MAX_ROWS && rows.len() <= MAX_LINES);
        #[repr(align(64))]
        struct Partial([f32; MAX_ROWS * MAX_LINES]);
        let mut partial = MaybeUninit::<Partial>::uninit();
        // SAFETY: this only takes an address.
        let partial = unsafe { &raw mut (*partial.as_mut_ptr()).0 }.cast::<f32>();
        let [line_stride, vector_stride] = operands.accumulator_strides;
        // With no inputs, one empty step still clears the accumulators.
        for (step, word) in (0..operands.words.max(1)).step_by(SCALE_WORDS).enumerate() {
            let own =
                Lines { starts: lines.starts.map(|start| start.wrapping_add(word * lines.step)), ..*lines };
            let sums = Operands {
                words: SCALE_WORDS.min(operands.words - word),
                panel: operands.panel.wrapping_add(word * S::LANES),
                accumulators: partial,
                accumulator_strides: [S::LANES, MAX_LINES * S::LANES],
                accumulate: false,
                ..operands
            };
            let keeps_old = operands.accumulate || step > 0;
            // SAFETY: these words lie within the caller's. `partial` has all lines of each vector, as was asserted,
            // and the micro-kernel fills the lines that are read from it.
            outlined!(simd, unsafe {
                multiply::<S, BF16_DOT>(simd, (&own, rows.len()), sums, prefetcher);
                for (line, row) in rows.clone().enumerate() {
                    let weight_scale = simd.splat(weights.fp8_scale(row, self.first + step));
                    for vector in 0..operands.vectors {
                        let to = operands.accumulators.add(line * line_stride + vector * vector_stride);
                        let sum = simd.load(partial.add((vector * MAX_LINES + line) * S::LANES));
                        let row_scales = simd.load(self.scales[step].as_ptr().add(vector * S::LANES));
                        let old = if keeps_old { simd.load(to) } else { simd.splat(0.0) };
                        simd.store(to, simd.multiply_add(simd.multiply(sum, weight_scale), row_scales, old));
                    }
                }
            });
        }
    }
}
