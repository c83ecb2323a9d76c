//! A few rows of weights, unpacked into L1.

use std::ops::Range;

use crate::formats::{Integers, MAX_BLOCK, QuantizedMatrix, SCALE_GROUP, Unpacked};
use crate::simd::MAX_LANES;
use crate::simd::byte_dot::ByteDot;

/// The most rows at a time.
pub(super) const ROWS: usize = 16;
/// The most columns at a time. They are whole blocks of any format.
pub(super) const COLUMNS: usize = 4 * MAX_BLOCK;
const _: () = assert!(COLUMNS <= crate::formats::interleaved::GATHERED_WEIGHTS);
const GROUPS: usize = COLUMNS / SCALE_GROUP;

/// Its size is no power of two, which keeps rows out of each other's cache sets.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Row {
    /// Four to a word. These are bits, not numbers.
    pub codes: [f32; COLUMNS / 4],
    pub scales: [f32; GROUPS],
    pub offsets: [f32; GROUPS],
    padding: [f32; MAX_LANES],
}

// SAFETY: it is floats with no gaps between them.
unsafe impl bytemuck::Zeroable for Row {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Row {}

/// Takes the room for [`ROWS`] rows from the start of `buffer`.
pub(super) fn split_rows(buffer: &mut [f32]) -> (&mut [Row], &mut [f32]) {
    let (rows, rest) = buffer.split_at_mut(ROWS * size_of::<Row>() / size_of::<f32>());
    (bytemuck::cast_slice_mut(rows), rest)
}

impl Row {
    /// Unpacks these `columns` of a `row`. Groups up to the next multiple of `step` are zeros.
    #[inline(always)]
    pub fn fill<D: ByteDot>(
        &mut self,
        dot: D,
        weights: &QuantizedMatrix<'_>,
        row: usize,
        columns: Range<usize>,
        step: usize,
    ) {
        let count = columns.len();
        assert!(count <= COLUMNS);
        let to = Unpacked::new::<D>(&mut self.codes, &mut self.scales, &mut self.offsets);
        // SAFETY: the arrays hold `COLUMNS` weights, which are whole blocks.
        unsafe { weights.unpack(dot.unpacking(), row, columns, &to) };
        if !count.is_multiple_of(step) {
            let Integers { group, .. } = weights.integers();
            let padding = count / group..count.next_multiple_of(step) / group;
            self.scales[padding.clone()].fill(0.0);
            self.offsets[padding].fill(0.0);
        }
    }
}
