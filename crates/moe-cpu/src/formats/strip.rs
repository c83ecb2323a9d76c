//! A few rows of a quantised matrix from some column on, for kernels that go down the rows.

use super::{Blocks, Decoder, QuantizedMatrix};

/// See [`QuantizedMatrix::strip`].
#[derive(Clone, Copy)]
pub(crate) struct Strip<'a> {
    pub(super) matrix: &'a QuantizedMatrix<'a>,
    pub(super) top: usize,
    pub(super) first: Blocks,
    pub(super) pitches: [usize; 2],
}

impl Strip<'_> {
    /// The blocks of this `row` of the strip, whose format is that of `D`.
    #[inline(always)]
    pub fn blocks<D: Decoder>(&self, row: usize) -> Blocks {
        let mut blocks = self.below(self.first, row);
        if const { D::FORMAT.row().row_factor.is_some() } {
            blocks.row_factor = self.matrix.blocks(self.top + row).row_factor;
        }
        blocks
    }

    /// The addresses of `blocks`, this many `rows` further down.
    #[inline(always)]
    pub fn below(&self, blocks: Blocks, rows: usize) -> Blocks {
        blocks.below(self.pitches, rows)
    }
}
