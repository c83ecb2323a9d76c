//! Blocks times a dense matrix on AMX.
//!
//! A block is only a few steps of the unit, which would take longer to load and store its accumulators. Here they stay
//! in the registers for several blocks.

use std::ops::Range;

use super::{PITCH, SparseTimesDense, Tile};
use crate::gemm::amx::{Accumulators, Squares};
use crate::gemm::micro_kernel::Prefetcher;
use crate::gemm::operand::{Operand, Source};
use crate::matrix::Matrix;
use crate::simd::Simd;
use crate::simd::amx::{Amx, SIDE};

/// The words of the reduction in one pass. With this many, 32 rows of the blocks stay in L1.
const PASS_WORDS: usize = 256;

impl SparseTimesDense<'_> {
    /// Multiplies all of `entries` or none, and returns those that are left.
    #[inline(always)]
    pub(super) fn multiply_on_amx<S: Simd>(
        &self,
        tile: &mut Tile<'_, S>,
        batch: usize,
        entries: Range<usize>,
        packed: &[f32],
        columns: usize,
    ) -> Range<usize> {
        let (block, vectors, words) = (tile.block, columns.div_ceil(SIDE), tile.block / 2);
        let lies_in_words = |left: &Matrix<'_>| {
            Operand::rows(*left, None).source(true) == Source::InPlace
                && left.pitch().is_multiple_of(size_of::<f32>())
        };
        let suits = S::HAS_BF16_DOT
            && tile.bf16_dot
            && tile.simd.has_amx()
            && words >= SIDE
            && self.sources.is_none();
        let Some(pitch) =
            super::Product::left(self).filter(|left| suits && lies_in_words(left)).map(|left| left.pitch())
        else {
            return entries;
        };
        let (stride, pace) =
            (self.values.inner_stride() * size_of::<u16>(), (2 * SIDE).div_ceil(vectors.div_ceil(2)));
        // SAFETY: `simd` proves AMX, and nothing here makes another `Amx`.
        let amx = &unsafe { Amx::configure(SIDE) };
        let per_pass = PASS_WORDS / words;
        for first in entries.clone().step_by(per_pass) {
            let own = &self.lines.columns[first..entries.end.min(first + per_pass)];
            let [left, _] =
                [first, first + own.len() - 1].map(|entry| self.values.at(batch, entry).address(0, 0, block));
            let mut upcoming =
                Prefetcher::of_rows(left.wrapping_add(own.len() * stride), stride, own.len(), block * pitch);
            for row in (0..block).step_by(2 * SIDE) {
                for vector in (0..vectors).step_by(2) {
                    let home = tile.accumulators[row * PITCH + vector * SIDE..].as_mut_ptr();
                    let is_wide = vector + 1 < vectors;
                    let accumulators =
                        Accumulators { amx, is_tall: true, is_wide, home, strides: [PITCH, SIDE] };
                    // SAFETY: the tile has a block of rows by all the vectors. The first and the last of the left
                    // blocks were checked, and each right one is cut to the vectors that are read.
                    unsafe {
                        accumulators.start(first > entries.start);
                        for (index, &column) in own.iter().enumerate() {
                            let right = &packed[column as usize * tile.block_pitch + vector * tile.pitch..]
                                [..tile.pitch << u8::from(is_wide)];
                            let left = Squares::of_lines(
                                left.add(index * stride + row * pitch).cast(),
                                pitch / size_of::<f32>(),
                            );
                            accumulators.add(
                                [left, Squares::of_panel(right.as_ptr(), tile.pitch)],
                                words / SIDE,
                                (&mut upcoming, pace),
                            );
                        }
                        accumulators.store();
                    }
                }
            }
        }
        entries.end..entries.end
    }
}
