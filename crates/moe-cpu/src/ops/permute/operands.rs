//! The two ends of a move: rows of any float dtype, with or without scales, a chunk at a time.

use std::ops::Range;

use moe_core::contract::SCALE_BLOCK;
use moe_core::{Scaled, ScaledMut};

use crate::Cpu;
use crate::matrix::VectorSlice;
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::{MAX_LANES, Simd, outlined};

/// The columns taken at a time: few enough that loads and stores overlap, and a multiple of the scales' block.
pub(super) const CHUNK: usize = 4 * SCALE_BLOCK;

#[repr(align(64))]
pub(super) struct Chunk(pub [f32; CHUNK]);

impl Chunk {
    pub const ZERO: Self = Self([0.0; CHUNK]);
}

/// The chunks of a row.
#[inline(always)]
pub(super) fn chunks(columns: usize) -> impl Iterator<Item = Range<usize>> {
    (0..columns.div_ceil(CHUNK)).map(move |index| index * CHUNK..columns.min((index + 1) * CHUNK))
}

#[derive(Clone, Copy)]
pub(super) struct Input<'a> {
    pub values: Matrix<'a>,
    scales: Option<Matrix<'a>>,
}

impl<'a> Input<'a> {
    pub fn new(x: Scaled<'a, Cpu>) -> Self {
        Self { values: Matrix::new(x.values), scales: x.scales.map(Matrix::new) }
    }

    pub fn row_bytes(&self) -> usize {
        self.values.columns() * self.values.dtype().size()
    }

    /// These columns of `row`, if they need no decoding and are whole vectors.
    #[inline(always)]
    pub fn plain<S: Simd>(&self, row: usize, first: usize, length: usize) -> Option<VectorSlice<'a>> {
        self.values.vectors::<S>(row, first, length).filter(|_| self.scales.is_none())
    }

    /// Calls `visit(index, vector)` for each vector of a chunk of `row`, with zeros past its end. The same chunk of the
    /// `upcoming` row is asked for meanwhile: the hardware cannot guess which row that is.
    #[inline(always)]
    pub fn for_each_vector<S: Simd>(
        &self,
        simd: S,
        [row, upcoming]: [usize; 2],
        columns: Range<usize>,
        staging: &mut Chunk,
        visit: impl FnMut(usize, S::Vector),
    ) {
        assert!(columns.len() <= CHUNK);
        let upcoming = self.values.address(upcoming, columns.start, 0);
        match self.plain::<S>(row, columns.start, columns.len()) {
            Some(slice) => slice,
            None => self.decode(simd, row, columns, staging),
        }
        .for_each_vector(simd, Some(upcoming), visit);
    }

    #[inline(never)]
    fn decode<'s>(
        &self,
        simd: impl Simd,
        row: usize,
        columns: Range<usize>,
        staging: &'s mut Chunk,
    ) -> VectorSlice<'s> {
        let padded = &mut staging.0[..columns.len().next_multiple_of(MAX_LANES)];
        let (values, padding) = padded.split_at_mut(columns.len());
        padding.fill(0.0);
        outlined!(simd, {
            self.values.read(simd, row, columns.start, values);
            for_each_scale(self.scales, row, columns.start, values, |value, scale| value * scale);
        });
        VectorSlice::of(padded)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Output<'a> {
    pub values: MatrixMut<'a>,
    scales: Option<Matrix<'a>>,
}

impl<'a> Output<'a> {
    pub fn new(out: ScaledMut<'a, Cpu>) -> Self {
        Self { values: MatrixMut::new(out.values), scales: out.scales.map(Matrix::new) }
    }

    /// Whether a row of `x` can be copied as it is.
    pub fn takes_bits_of(&self, x: &Input<'_>) -> bool {
        self.values.dtype() == x.values.dtype() && self.scales.is_none() && x.scales.is_none()
    }

    /// Stores the start of `chunk`, which it spoils. Call `finish_streaming` afterwards.
    ///
    /// # Safety
    /// No other thread may use the row.
    #[inline(never)]
    pub unsafe fn write(&self, simd: impl Simd, row: usize, columns: Range<usize>, chunk: &mut Chunk) {
        let values = &mut chunk.0[..columns.len()];
        outlined!(simd, {
            for_each_scale(self.scales, row, columns.start, values, |value, scale| value / scale);
            // SAFETY: the caller's promise.
            unsafe { self.values.stream(simd, row, columns.start, values) };
        });
    }
}

#[inline(always)]
fn for_each_scale(
    scales: Option<Matrix<'_>>,
    row: usize,
    column: usize,
    values: &mut [f32],
    apply: impl Fn(f32, f32) -> f32,
) {
    let Some(scales) = scales else { return };
    for (block, index) in values.chunks_mut(SCALE_BLOCK).zip(column / SCALE_BLOCK..) {
        let scale = scales.float(row, index);
        block.iter_mut().for_each(|value| *value = apply(*value, scale));
    }
}
