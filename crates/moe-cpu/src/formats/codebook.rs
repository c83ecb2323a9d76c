//! What GGUF's IQ formats share. Their codes are indices into a codebook, whose entries have several values each.

use super::codes::{Codes, less};
use super::{Decoder, SUB_BLOCK};
use crate::simd::Simd;

/// What IQ1_S and IQ1_M add to a value, for each value of a sign bit.
pub(super) static EIGHTHS: [f32; 2] = [0.125, -0.125];

/// The core's codebook for `D`. Its length is in its type, so that masked indices need no bounds check.
#[inline(always)]
pub(super) fn codebook<D: Decoder, const WIDTH: usize, const ENTRIES: usize>()
-> &'static [[u8; WIDTH]; ENTRIES] {
    const {
        let bytes = D::FORMAT.row().codebook;
        assert!(bytes.len() == WIDTH * ENTRIES);
        bytes.as_chunks().0.first_chunk().unwrap()
    }
}

/// `unit * step * (2 * factor + 1)`, for the factor in the low nibble of `bits`.
#[inline(always)]
pub(super) fn odd_scale<S: Simd>(simd: S, unit: S::Vector, step: f32, bits: u8) -> S::Vector {
    static ODD: [f32; 16] = [1., 3., 5., 7., 9., 11., 13., 15., 17., 19., 21., 23., 25., 27., 29., 31.];
    simd.multiply(simd.multiply(unit, simd.splat(step)), simd.splat(ODD[usize::from(bits & 15)]))
}

/// [`odd_scale`] for a vector of `factors` from this `group` on, and no offsets.
#[inline(always)]
pub(super) fn odd_scales<S: Simd>(
    simd: S,
    unit: S::Vector,
    step: f32,
    factors: &[u8],
    group: usize,
) -> [S::Vector; 2] {
    // SAFETY: the factors were cut to a vector.
    let factors = unsafe { simd.load_masked(factors[group..][..S::LANES].as_ptr(), 15) };
    [
        simd.multiply(unit, simd.multiply_add(factors, simd.splat(2.0 * step), simd.splat(step))),
        simd.splat(-0.0),
    ]
}

/// Eight sign bits from the lowest seven of `bits`. The last makes the number of negative weights even.
#[inline(always)]
pub(super) fn with_parity(bits: u32) -> u8 {
    static BYTES: [u8; 128] = {
        let (mut bytes, mut seven) = ([0; 128], 0u8);
        while seven < 128 {
            bytes[seven as usize] = seven | (seven.count_ones() as u8 & 1) << 7;
            seven += 1;
        }
        bytes
    };
    BYTES[bits as usize & 127]
}

/// From a word with seven sign bits for each eight weights and then a factor, the 32 sign bits and the factor.
#[inline(always)]
pub(super) fn signs_and_factor(word: [u8; 4]) -> ([u8; 4], u8) {
    let word = u32::from_le_bytes(word);
    (
        [with_parity(word), with_parity(word >> 7), with_parity(word >> 14), with_parity(word >> 21)],
        (word >> 28) as u8,
    )
}

/// Values of a codebook, and a sign bit for each.
pub(super) struct Signed {
    values: [i8; SUB_BLOCK],
    signs: [u8; SUB_BLOCK / 8],
}

impl Signed {
    #[inline(always)]
    pub fn new(entries: impl bytemuck::Pod, signs: [u8; SUB_BLOCK / 8]) -> Self {
        Self { values: bytemuck::cast(entries), signs }
    }
}

impl Codes for Signed {
    #[inline(always)]
    fn to_floats<S: Simd>(&self, simd: S, column: usize) -> S::Vector {
        /// For any eight sign bits, 1 or -1 for each. No row straddles two cache lines.
        #[repr(align(32))]
        struct Units([[f32; 8]; 256]);
        static UNITS: Units = {
            let (mut units, mut entry) = ([[1.0; 8]; 256], 0);
            while entry < 256 * 8 {
                let (bits, place) = (entry / 8, entry % 8);
                units[bits][place] = [1.0, -1.0][bits >> place & 1];
                entry += 1;
            }
            Units(units)
        };
        let mut units = [[0.0; 8]; 2];
        for (units, &bits) in units.iter_mut().zip(&self.signs[column / 8..][..S::LANES.div_ceil(8)]) {
            *units = UNITS.0[usize::from(bits)];
        }
        // SAFETY: the units were cut to a vector.
        let units = unsafe { simd.load(units.as_flattened()[column % 8..][..S::LANES].as_ptr()) };
        simd.multiply(self.values.to_floats(simd, column), units)
    }

    #[inline(always)]
    fn to_integers<S: Simd>(&self, simd: S, zero: u8) -> ([u8; SUB_BLOCK], [f32; 2]) {
        (less(simd.negate_where(bytemuck::cast(self.values), u32::from_le_bytes(self.signs)), zero), [1.0; 2])
    }
}
