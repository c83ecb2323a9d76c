//! What a decoder yields: codes, with a scale and an offset for each 16 of them.

use crate::simd::{DOUBLED_E2M1, Simd};

/// The weights that are decoded together. As bytes, their codes fill an AVX2 register.
pub(crate) const SUB_BLOCK: usize = 32;
/// The weights that share a scale and an offset.
pub(crate) const SCALE_GROUP: usize = 16;

/// [`SUB_BLOCK`] weights, each `code * scale + offset`.
pub(crate) struct SubBlock<S: Simd, C> {
    pub codes: C,
    /// For the first 16 weights and for the last 16, each in every lane.
    pub scales: [S::Vector; SUB_BLOCK / SCALE_GROUP],
    pub offsets: [S::Vector; SUB_BLOCK / SCALE_GROUP],
}

impl<S: Simd, C: Codes> SubBlock<S, C> {
    /// Weights without offsets.
    #[inline(always)]
    pub fn scaled(simd: S, codes: C, scales: [S::Vector; 2]) -> Self {
        // Adding -0 changes nothing, so the compiler drops the addition.
        Self { codes, scales, offsets: [simd.splat(-0.0); 2] }
    }

    /// The weights from `vector * LANES` on.
    #[inline(always)]
    pub fn weights(&self, simd: S, vector: usize) -> S::Vector {
        let column = vector * S::LANES;
        let group = column / SCALE_GROUP;
        simd.multiply_add(self.codes.to_floats(simd, column), self.scales[group], self.offsets[group])
    }
}

/// The codes of a sub-block. Most formats yield `[i8; 32]`; the other forms convert to floats in fewer instructions.
pub(crate) trait Codes {
    /// The codes from `column`, a multiple of the lanes, on.
    fn to_floats<S: Simd>(&self, simd: S, column: usize) -> S::Vector;

    /// The codes as integers less `zero`, modulo 256, and what an integer must be multiplied by in each [`SCALE_GROUP`].
    fn to_integers<S: Simd>(&self, simd: S, zero: u8) -> ([u8; SUB_BLOCK], [f32; 2]);
}

/// Each of `bytes` less `zero`, modulo 256.
#[inline(always)]
pub(super) fn less<const N: usize>(mut bytes: [u8; N], zero: u8) -> [u8; N] {
    bytes.iter_mut().for_each(|byte| *byte = byte.wrapping_sub(zero));
    bytes
}

impl Codes for [i8; SUB_BLOCK] {
    #[inline(always)]
    fn to_floats<S: Simd>(&self, simd: S, column: usize) -> S::Vector {
        // SAFETY: the codes were cut to a vector.
        unsafe { simd.load_signed(self[column..][..S::LANES].as_ptr().cast()) }
    }

    #[inline(always)]
    fn to_integers<S: Simd>(&self, simd: S, zero: u8) -> ([u8; SUB_BLOCK], [f32; 2]) {
        (simd.add_where(bytemuck::cast(*self), u32::MAX, zero.wrapping_neg()), [1.0; 2])
    }
}

impl<C: Codes> Codes for &C {
    #[inline(always)]
    fn to_floats<S: Simd>(&self, simd: S, column: usize) -> S::Vector {
        C::to_floats(self, simd, column)
    }

    #[inline(always)]
    fn to_integers<S: Simd>(&self, simd: S, zero: u8) -> ([u8; SUB_BLOCK], [f32; 2]) {
        C::to_integers(self, simd, zero)
    }
}

/// Unsigned codes, each `byte & mask`. High bits are not shifted down: the decoder divides the scale instead.
pub(super) struct MaskedBytes<'a> {
    pub bytes: &'a [u8; SUB_BLOCK],
    pub mask: u8,
}

impl Codes for MaskedBytes<'_> {
    #[inline(always)]
    fn to_floats<S: Simd>(&self, simd: S, column: usize) -> S::Vector {
        // SAFETY: the bytes were cut to a vector.
        unsafe { simd.load_masked(self.bytes[column..][..S::LANES].as_ptr(), self.mask) }
    }

    #[inline(always)]
    fn to_integers<S: Simd>(&self, _: S, zero: u8) -> ([u8; SUB_BLOCK], [f32; 2]) {
        let (shift, mut codes) = (self.mask.trailing_zeros(), *self.bytes);
        codes.iter_mut().for_each(|code| *code = (*code & self.mask) >> shift);
        (less(codes, zero), [f32::from(1u8 << shift); 2])
    }
}

/// Unsigned 4-bit codes, two in a byte and the low nibble first.
pub(super) struct Nibbles<'a>(pub &'a [u8; SUB_BLOCK / 2]);

impl Codes for Nibbles<'_> {
    #[inline(always)]
    fn to_floats<S: Simd>(&self, simd: S, column: usize) -> S::Vector {
        // SAFETY: the bytes were cut to a vector.
        unsafe { simd.load_nibbles(self.0[column / 2..][..S::LANES / 2].as_ptr()) }
    }

    #[inline(always)]
    fn to_integers<S: Simd>(&self, simd: S, zero: u8) -> ([u8; SUB_BLOCK], [f32; 2]) {
        (less(simd.widen_nibbles(self.0, true), zero), [1.0; 2])
    }
}

/// Weights whose unsigned codes fill the low nibbles of `bytes` and then the high ones.
#[inline(always)]
pub(super) fn split_nibbles<S: Simd>(
    simd: S,
    bytes: &[u8; SUB_BLOCK / 2],
    scale: S::Vector,
    offset: S::Vector,
) -> SubBlock<S, impl Codes> {
    struct SplitNibbles<'a>(&'a [u8; SUB_BLOCK / 2]);
    impl Codes for SplitNibbles<'_> {
        #[inline(always)]
        fn to_floats<S: Simd>(&self, simd: S, column: usize) -> S::Vector {
            let mask = if column < SUB_BLOCK / 2 { 0x0f } else { 0xf0 };
            // SAFETY: the bytes were cut to a vector.
            unsafe { simd.load_masked(self.0[column % (SUB_BLOCK / 2)..][..S::LANES].as_ptr(), mask) }
        }

        #[inline(always)]
        fn to_integers<S: Simd>(&self, simd: S, zero: u8) -> ([u8; SUB_BLOCK], [f32; 2]) {
            (less(simd.widen_nibbles(self.0, false), zero), [1.0, 16.0])
        }
    }
    // The high nibbles are not shifted down, so their scale is divided instead.
    let scales = [scale, simd.multiply(scale, simd.splat(1.0 / 16.0))];
    SubBlock { codes: SplitNibbles(bytes), scales, offsets: [offset; 2] }
}

/// The signed entries of `table` for the low nibbles of `bytes` and then for the high ones.
pub(super) struct LookedUp<'a> {
    bytes: &'a [u8; SUB_BLOCK / 2],
    table: &'a [u8; 16],
    /// Looked up once for all vectors of floats. The compiler drops them where only integers are wanted.
    entries: [i8; SUB_BLOCK],
}

impl<'a> LookedUp<'a> {
    #[inline(always)]
    pub fn new<S: Simd>(simd: S, bytes: &'a [u8; SUB_BLOCK / 2], table: &'a [u8; 16]) -> Self {
        Self { bytes, table, entries: simd.look_up_nibbles(bytes, table) }
    }
}

impl Codes for LookedUp<'_> {
    #[inline(always)]
    fn to_floats<S: Simd>(&self, simd: S, column: usize) -> S::Vector {
        self.entries.to_floats(simd, column)
    }

    #[inline(always)]
    fn to_integers<S: Simd>(&self, simd: S, zero: u8) -> ([u8; SUB_BLOCK], [f32; 2]) {
        (simd.look_up_bytes(simd.widen_nibbles(self.bytes, false), &less(*self.table, zero)), [1.0; 2])
    }
}

/// 4-bit floats, two in a byte and the low nibble first.
pub(super) struct E2m1Nibbles<'a>(pub &'a [u8; SUB_BLOCK / 2]);

impl Codes for E2m1Nibbles<'_> {
    #[inline(always)]
    fn to_floats<S: Simd>(&self, simd: S, column: usize) -> S::Vector {
        // SAFETY: the bytes were cut to a vector.
        unsafe { simd.load_e2m1(self.0[column / 2..][..S::LANES / 2].as_ptr()) }
    }

    #[inline(always)]
    fn to_integers<S: Simd>(&self, simd: S, zero: u8) -> ([u8; SUB_BLOCK], [f32; 2]) {
        (
            simd.look_up_bytes(simd.widen_nibbles(self.0, true), &less(bytemuck::cast(DOUBLED_E2M1), zero)),
            [0.5; 2],
        )
    }
}

/// `unit` times each of two factors, which are signed bytes.
#[inline(always)]
pub(super) fn scale_pair<S: Simd>(simd: S, unit: S::Vector, [first, second]: [u8; 2]) -> [S::Vector; 2] {
    [simd.multiply(unit, splat_i8(simd, first as i8)), simd.multiply(unit, splat_i8(simd, second as i8))]
}

/// A factor of a scale in every lane. A broadcast from a table is cheaper than a conversion.
#[inline(always)]
pub(super) fn splat_i8<S: Simd>(simd: S, factor: i8) -> S::Vector {
    static VALUES: [f32; 256] = {
        let (mut values, mut bits) = ([0.0; 256], 0);
        while bits < 256 {
            values[bits] = bits as i8 as f32;
            bits += 1;
        }
        values
    };
    simd.splat(VALUES[usize::from(factor as u8)])
}
