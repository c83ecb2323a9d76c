//! GGUF's formats whose codes are integers. Each function gives weight `index` of a block.

use super::{bits, half};

pub fn q8_0(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    half(scales) * f64::from(codes[index] as i8)
}

/// Of 32 codes in 16 bytes, the first half is in the low nibbles.
pub fn nibble(codes: &[u8], index: usize) -> usize {
    bits(&codes[index % 16..], index / 16 * 4, 4)
}

pub fn q4_0(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    half(scales) * (nibble(codes, index) as f64 - 8.0)
}

pub fn q4_1(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    half(scales) * nibble(codes, index) as f64 + half(&scales[2..])
}

/// The 32 fifth bits come before the nibbles.
fn five_bits(codes: &[u8], index: usize) -> f64 {
    (16 * bits(codes, index, 1) + nibble(&codes[4..], index)) as f64
}

pub fn q5_0(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    half(scales) * (five_bits(codes, index) - 16.0)
}

pub fn q5_1(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    half(scales) * five_bits(codes, index) + half(&scales[2..])
}

/// Each 128 weights have 32 bytes, and each 32 of them take two bits of every byte.
fn two_bits(codes: &[u8], index: usize) -> usize {
    bits(&codes[index / 128 * 32 + index % 32..], index % 128 / 32 * 2, 2)
}

/// Each 16 weights have a byte with a factor and a minimum of 4 bits.
pub fn q2_k(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    let [factor, minimum] = [0, 4].map(|first| bits(&codes[index / 16..], first, 4) as f64);
    half(scales) * factor * two_bits(&codes[16..], index) as f64 - half(&scales[2..]) * minimum
}

/// The third bits come first. Each 16 weights have a factor of 6 bits, cut into 4 bits and 2.
pub fn q3_k(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    let (part, fields) = (index / 16, &codes[96..]);
    let factor =
        bits(&fields[part % 8..], part / 8 * 4, 4) + 16 * bits(&fields[8 + part % 4..], part / 4 * 2, 2);
    let code = two_bits(&codes[32..], index) + 4 * bits(&codes[index % 32..], index / 32, 1);
    half(scales) * (factor as f64 - 32.0) * (code as f64 - 4.0)
}

/// Each 32 weights have a factor and a minimum of 6 bits. Those of the last four are cut into 4 bits and 2.
fn with_minimum(code: usize, scales: &[u8], index: usize) -> f64 {
    let (part, fields) = (index / 32, &scales[4..]);
    let [factor, minimum] = [0, 1].map(|which| match part {
        0..4 => fields[4 * which + part] % 64,
        _ => (fields[4 + part] >> (4 * which)) % 16 + fields[4 * which + part - 4] / 64 * 16,
    });
    half(scales) * f64::from(factor) * code as f64 - half(&scales[2..]) * f64::from(minimum)
}

/// Each 64 weights have 32 bytes, with the first half in the low nibbles.
fn four_bits(codes: &[u8], index: usize) -> usize {
    bits(&codes[index / 64 * 32 + index % 32..], index / 32 % 2 * 4, 4)
}

pub fn q4_k(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    with_minimum(four_bits(codes, index), scales, index)
}

/// The fifth bits come first.
pub fn q5_k(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    with_minimum(
        four_bits(&codes[32..], index) + 16 * bits(&codes[index % 32..], index / 32, 1),
        scales,
        index,
    )
}

/// Each 128 weights have 64 bytes of low bits and 32 of high ones. Each 16 have a signed factor.
pub fn q6_k(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    let low = bits(&codes[index / 128 * 64 + index % 64..], index % 128 / 64 * 4, 4);
    let code = low + 16 * two_bits(&codes[128..], index);
    half(scales) * f64::from(codes[192 + index / 16] as i8) * (code as f64 - 32.0)
}
