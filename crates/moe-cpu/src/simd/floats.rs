//! Conversions and functions of single floats, free of branches so that loops over them vectorise.

use crate::simd::Simd;

/// Drops the low `dropped` bits, rounding to nearest even.
#[inline(always)]
fn round_bits(bits: u32, dropped: u32) -> u32 {
    bits.wrapping_add((1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped
}

#[inline(always)]
pub(crate) fn decode_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
pub(crate) fn encode_bf16(value: f32) -> u16 {
    if value.is_nan() { 0x7fc0 } else { round_bits(value.to_bits(), 16) as u16 }
}

/// Adds up `N` partial sums, a power of two, pairwise. It spoils them.
#[inline(always)]
pub(crate) fn sum<const N: usize>(partial: &mut [f32; N]) -> f32 {
    for half in (0..N.ilog2()).rev().map(|level| 1 << level) {
        let (low, high) = partial.split_at_mut(half);
        low.iter_mut().zip(high).for_each(|(low, high)| *low += *high);
    }
    partial[0]
}

/// An FP8 format.
#[derive(Clone, Copy)]
pub(crate) struct Fp8 {
    mantissa: u32,
    bias: u32,
    largest: f32,
    /// The magnitude code of infinity, if there is one. The codes above it, or else 0x7f alone, are NaN.
    infinity: Option<u32>,
}

pub(crate) const E4M3: Fp8 = Fp8 { mantissa: 3, bias: 7, largest: 448.0, infinity: None };
pub(crate) const E5M2: Fp8 = Fp8 { mantissa: 2, bias: 15, largest: 57344.0, infinity: Some(0x7c) };

impl Fp8 {
    /// The smallest subnormal.
    #[inline(always)]
    const fn quantum(self) -> f32 {
        f32::from_bits((128 - self.bias - self.mantissa) << 23)
    }

    #[inline(always)]
    pub const fn decode(self, bits: u8) -> f32 {
        let code = (bits & 0x7f) as u32;
        let magnitude = if code > if let Some(infinity) = self.infinity { infinity } else { 0x7e } {
            f32::NAN
        } else if matches!(self.infinity, Some(infinity) if code == infinity) {
            f32::INFINITY
        } else if code < 1 << self.mantissa {
            code as f32 * self.quantum()
        } else {
            f32::from_bits((code << (23 - self.mantissa)) + ((127 - self.bias) << 23))
        };
        f32::from_bits(magnitude.to_bits() | ((bits & 0x80) as u32) << 24)
    }

    /// Rounds to nearest even, and saturates.
    #[inline(always)]
    pub fn encode(self, value: f32) -> u8 {
        let magnitude = if value.abs() < self.largest { value.abs() } else { self.largest };
        // Adding 2^23 quanta leaves the rounded number of quanta in the low bits.
        let shifter = self.quantum() * 8_388_608.0;
        let subnormal = (magnitude + shifter).to_bits().wrapping_sub(shifter.to_bits());
        let normal = round_bits(magnitude.to_bits(), 23 - self.mantissa)
            .wrapping_sub((127 - self.bias) << self.mantissa);
        let code = if subnormal <= 1 << self.mantissa { subnormal } else { normal };
        (if value.is_nan() { 0x7f } else { code | (value.to_bits() >> 24) & 0x80 }) as u8
    }
}

/// Below this, `exp` stops falling, and the true value is too small for a normal f32.
pub(crate) const LOWEST_EXPONENT: f32 = -87.0;
/// The first has so few bits that its small multiples are exact.
pub(crate) const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];

/// `e^x` to about one ulp. It is infinite above 88.4, and never less than `e^-87`.
#[inline(always)]
pub(crate) fn exp(simd: impl Simd, x: f32) -> f32 {
    // e^x = 2^n * e^r. Adding 1.5 * 2^23 rounds n to an integer and leaves it in the low bits.
    const SHIFTER: f32 = 12_582_912.0;
    let x = x.clamp(LOWEST_EXPONENT, 88.5);
    let shifted = simd.multiply_add_one(x, std::f32::consts::LOG2_E, SHIFTER);
    let n = shifted - SHIFTER;
    let r = simd.multiply_add_one(n, -LN_2_PARTS[1], simd.multiply_add_one(n, -LN_2_PARTS[0], x));
    let mut series = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = simd.multiply_add_one(series, r, 1.0 / factorial);
    }
    series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

#[inline(always)]
pub(crate) fn sigmoid(simd: impl Simd, x: f32) -> f32 {
    1.0 / (1.0 + exp(simd, -x))
}

#[cfg(test)]
mod tests {
    use moe_core::{F8E4M3, F8E5M2, bf16};

    use super::*;
    use crate::simd::Portable;

    fn same(a: f32, b: f32) -> bool {
        a == b || (a.is_nan() && b.is_nan())
    }

    #[test]
    fn conversions_agree_with_their_makers_crates() {
        // Every upper half of an f32, on and beside the ties of all three formats.
        for bits in
            (0..=0xffffu32).flat_map(|high| [0, 1, 0x7fff, 0x8000, 0x8001].map(|low| high << 16 | low))
        {
            let value = f32::from_bits(bits);
            assert!(same(decode_bf16(encode_bf16(value)), bf16::from_f32(value).to_f32()), "{value}");
            assert!(same(E4M3.decode(E4M3.encode(value)), F8E4M3::from_f32(value).to_f32()), "{value}");
            assert!(same(E5M2.decode(E5M2.encode(value)), F8E5M2::from_f32(value).to_f32()), "{value}");
        }
        assert_eq!(E5M2.decode(0xfc), f32::NEG_INFINITY);
    }

    #[test]
    fn exp_is_within_two_ulps() {
        for x in (-8700..8800).map(|step| step as f32 / 100.0) {
            let error = (f64::from(exp(Portable, x)) / f64::from(x).exp() - 1.0).abs();
            assert!(error < 2.0 * f64::from(f32::EPSILON), "{x}: {error}");
        }
        assert_eq!(exp(Portable, 100.0), f32::INFINITY);
        assert!(exp(Portable, f32::NAN).is_nan());
    }
}
