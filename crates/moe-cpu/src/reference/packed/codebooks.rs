//! GGUF's IQ formats, whose codes are indices into a codebook. Each function gives weight `index` of a block.

use moe_core::f16;
use moe_core::internal::Format;

use super::gguf::nibble;
use super::{bits, half};

/// Of the codebook's `entry` of `width` values, the one for weight `index`.
fn look_up(format: Format, width: usize, entry: usize, index: usize) -> f64 {
    f64::from(format.row().codebook[entry * width + index % width] as i8)
}

fn sign(bit: usize) -> f64 {
    if bit == 0 { 1.0 } else { -1.0 }
}

/// Seven bits hold the signs of eight weights. The last makes the number of negative ones even.
fn sign_of_eight(seven: usize, index: usize) -> f64 {
    sign(if index % 8 < 7 { seven >> (index % 8) & 1 } else { seven.count_ones() as usize % 2 })
}

pub fn iq4_nl(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    half(scales) * look_up(Format::Iq4Nl, 1, nibble(codes, index), 0)
}

/// Each 32 weights have a factor of 6 bits, cut into 2 bits and 4.
pub fn iq4_xs(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    let part = index / 32;
    let factor = 16 * bits(&scales[2..], 2 * part, 2) + bits(&scales[4..], 4 * part, 4);
    half(scales)
        * (factor as f64 - 32.0)
        * look_up(Format::Iq4Xs, 1, nibble(&codes[16 * part..], index % 32), 0)
}

/// The entries' low bytes, their ninth bits, a sign for each weight, and a factor for each 32.
pub fn iq3_s(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    let entry = usize::from(codes[index / 4]) + 256 * bits(&codes[64..], index / 4, 1);
    let factor = 1 + 2 * bits(&codes[104..], index / 32 * 4, 4);
    half(scales) * factor as f64 * look_up(Format::Iq3S, 4, entry, index) * sign(bits(&codes[72..], index, 1))
}

/// A `word` for 32 weights has the signs of each eight, and then their factor.
fn signed_factor(word: &[u8], index: usize) -> f64 {
    (0.5 + bits(word, 28, 4) as f64) * sign_of_eight(bits(word, index % 32 / 8 * 7, 7), index)
}

pub fn iq3_xxs(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    let value = look_up(Format::Iq3Xxs, 4, codes[index / 4].into(), index);
    half(scales) / 2.0 * signed_factor(&codes[64 + index / 32 * 4..], index) * value
}

/// Each 32 weights have their four entries, and then their word.
pub fn iq2_xxs(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    let own = &codes[index / 32 * 8..];
    let value = look_up(Format::Iq2Xxs, 8, own[index % 32 / 8].into(), index);
    half(scales) / 4.0 * signed_factor(&own[4..], index) * value
}

/// Each eight weights have an entry of 9 bits and their signs. Then each 16 have a factor.
pub fn iq2_xs(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    let (own, factor) = (&codes[index / 8 * 2..], 0.5 + bits(&codes[64..], index / 16 * 4, 4) as f64);
    let value = look_up(Format::Iq2Xs, 8, bits(own, 0, 9), index);
    half(scales) / 4.0 * factor * value * sign_of_eight(bits(own, 9, 7), index)
}

/// The entries' low bytes, a sign for each weight, the entries' two high bits, and a factor for each 16.
pub fn iq2_s(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    let entry = usize::from(codes[index / 8]) + 256 * bits(&codes[64..], index / 8 * 2, 2);
    let factor = 0.5 + bits(&codes[72..], index / 16 * 4, 4) as f64;
    half(scales) / 4.0 * factor * look_up(Format::Iq2S, 8, entry, index) * sign(bits(&codes[32..], index, 1))
}

/// After the entries' low bytes, each 32 weights have a word: three high bits for each entry, a factor, and the sign
/// of a shift by one eighth.
pub fn iq1_s(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    let word = &codes[32 + index / 32 * 2..];
    let entry = usize::from(codes[index / 8]) + 256 * bits(word, index % 32 / 8 * 3, 3);
    let value = look_up(Format::Iq1S, 8, entry, index) + sign(bits(word, 15, 1)) / 8.0;
    half(scales) * (2 * bits(word, 12, 3) + 1) as f64 * value
}

/// Each entry has a nibble with its high bits and the sign of its shift. Each 64 weights have a word of scales, with
/// four factors and a quarter of the block's f16.
pub fn iq1_m(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    let entry = usize::from(codes[index / 8]) + 256 * bits(&codes[32..], index / 8 * 4, 3);
    let value = look_up(Format::Iq1M, 8, entry, index) + sign(bits(&codes[32..], index / 8 * 4 + 3, 1)) / 8.0;
    let factor = 2 * bits(scales, index / 64 * 16 + index % 64 / 16 * 3, 3) + 1;
    let scale: usize = (0..4).map(|word| bits(scales, 16 * word + 12, 4) << (4 * word)).sum();
    f16::from_bits(scale as u16).to_f64() * factor as f64 * value
}
