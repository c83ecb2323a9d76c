//! The layout of repacked weights, in which one load gives each lane of a vector a word of its own row.
//!
//! A matrix is its plane of codes and then its plane of scales, and no byte changes. In each plane, every [`PANEL`]
//! rows are cut into *units*. The first unit of each of those rows comes first, then the second of each, and so on.

use moe_core::internal::Format;

use super::{Blocks, SUB_BLOCK, block_bytes, block_length, can_interleave};
use crate::simd::MAX_LANES;

/// The rows that are interleaved. It is the same for every instruction set, so any of them reads the layout.
pub(crate) const PANEL: usize = MAX_LANES;
/// The most weights of a row that [`Gathered`] holds.
pub(crate) const GATHERED_WEIGHTS: usize = 1024;
const WORD: usize = 4;

/// One plane of an interleaved matrix.
#[derive(Clone, Copy)]
pub(crate) struct Plane {
    pub row_bytes: usize,
    /// A word, or all the scales of a block if they are shorter.
    unit: usize,
}

impl Plane {
    /// Those of the codes and of the scales, for rows of this many weights.
    #[inline(always)]
    pub fn both(format: Format, columns: usize) -> [Self; 2] {
        block_bytes(format)
            .map(|bytes| Self { row_bytes: columns / block_length(format) * bytes, unit: bytes.min(WORD) })
    }

    /// The same, if matrices of this size are to be interleaved. The gate and the up half of one each start a panel.
    pub fn if_suited(format: Format, [rows, columns]: [usize; 2]) -> Option<[Self; 2]> {
        let fits = rows.is_multiple_of(2 * PANEL) && columns <= crate::int8::MAX_GEMV_INPUTS;
        (can_interleave(format) && fits && rows > 0 && columns > 0).then(|| Self::both(format, columns))
    }

    /// Where the unit at this `byte` of a `row` lies in the plane.
    #[inline(always)]
    pub fn offset(self, row: usize, byte: usize) -> usize {
        (row / PANEL * self.row_bytes + byte) * PANEL + row % PANEL * self.unit
    }

    /// Puts the `bytes` of a whole `row` in their places in `plane`.
    pub fn scatter(self, bytes: &[u8], row: usize, plane: &mut [u8]) {
        self.copy_units(&mut plane[self.offset(row, 0)..], bytes, bytes.len(), [PANEL, 1]);
    }

    /// Fills `bytes` from a `row` of `plane`, starting with the unit at this `byte`.
    #[inline(always)]
    pub fn gather(self, plane: &[u8], row: usize, byte: usize, bytes: &mut [u8]) {
        self.copy_units(bytes, &plane[self.offset(row, byte)..], bytes.len(), [1, PANEL]);
    }

    /// Copies `length` bytes. On each side, `steps` is the units from one of them to the next.
    #[inline(always)]
    fn copy_units(self, to: &mut [u8], from: &[u8], length: usize, steps: [usize; 2]) {
        #[inline(always)]
        fn copy<const UNIT: usize>(to: &mut [u8], from: &[u8], count: usize, steps: [usize; 2]) {
            let (to, from) = (to.as_chunks_mut::<UNIT>().0, from.as_chunks::<UNIT>().0);
            assert!(count <= to.len().div_ceil(steps[0]) && count <= from.len().div_ceil(steps[1]));
            for index in 0..count {
                // SAFETY: both sides were checked to have the last of these units.
                unsafe { *to.get_unchecked_mut(index * steps[0]) = *from.get_unchecked(index * steps[1]) };
            }
        }
        match self.unit {
            1 => copy::<1>(to, from, length, steps),
            2 => copy::<2>(to, from, length / 2, steps),
            _ => copy::<WORD>(to, from, length / WORD, steps),
        }
    }
}

/// Some blocks of one row in their own order, for the kernels that do not read the layout.
pub(super) struct Gathered {
    codes: [u8; GATHERED_WEIGHTS / 2],
    scales: [u8; GATHERED_WEIGHTS / SUB_BLOCK * WORD],
    strides: [usize; 2],
}

impl Gathered {
    /// Copies `count` blocks of a `row` of these `planes`, from the `first` on.
    #[inline(always)]
    pub fn new(format: Format, planes: [(Plane, &[u8]); 2], row: usize, [first, count]: [usize; 2]) -> Self {
        let mut own = Self {
            codes: [0; GATHERED_WEIGHTS / 2],
            scales: [0; GATHERED_WEIGHTS / SUB_BLOCK * WORD],
            strides: block_bytes(format),
        };
        let parts = [&mut own.codes[..], &mut own.scales[..]];
        for (((plane, bytes), to), stride) in planes.into_iter().zip(parts).zip(own.strides) {
            plane.gather(bytes, row, first * stride, &mut to[..count * stride]);
        }
        own
    }

    pub fn blocks(&self) -> Blocks {
        Blocks {
            codes: self.codes.as_ptr(),
            scales: self.scales.as_ptr(),
            strides: self.strides,
            row_factor: 1.0,
        }
    }
}
