//! Decoding quantised weights, one at a time.

use moe_core::internal::Format;
use moe_core::{F8E4M3, Packed, Result, View, f16};
use ndarray::Array3;
use num_traits::Float;

use super::constant;
use crate::Cpu;

/// The weights that `packed` stands for, `[E, outputs, inputs]`.
pub fn unpack<F: Float>(packed: Packed<'_, Cpu>) -> Result<Array3<F>> {
    let decode: fn(&[u8], &[u8], usize) -> f64 = match Format::of(packed.packing()) {
        Format::Fp8 => fp8,
        Format::Mxfp4 => mxfp4,
        Format::Q8_0 => |codes, scales, index| half(scales) * f64::from(codes[index] as i8),
        Format::Q4K => q4_k,
        Format::Q6K => q6_k,
        Format::Q5_0 => q5_0,
    };
    let (block, [codes, scales]) =
        (packed.packing().block(), packed.packing().parts().map(|(_, count)| count));
    let weights = Array3::from_shape_fn(packed.stored_shape(), |(expert, row, column)| {
        let codes = bytes_from(packed.codes(), [expert, row, column / block * codes]);
        let scales =
            bytes_from(packed.scales(), [expert, row / packed.rows_per_scale(), column / block * scales]);
        constant(decode(codes, scales, column % block))
    });
    Ok(if packed.is_transposed() { weights.permuted_axes([0, 2, 1]) } else { weights })
}

fn bytes_from(view: View<'_, Cpu>, [expert, row, column]: [usize; 3]) -> &[u8] {
    let element = (expert * view.shape()[1] + row) * view.shape()[2] + column;
    &view.memory()[view.layout().byte_offset() + element * view.dtype().size()..]
}

fn half(bytes: &[u8]) -> f64 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f64()
}

fn fp8(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    let scale = f32::from_le_bytes([scales[0], scales[1], scales[2], scales[3]]);
    F8E4M3::from_bits(codes[index]).to_f64() * f64::from(scale)
}

fn mxfp4(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    let code = usize::from(codes[index / 2]) >> (index % 2 * 4);
    let magnitude =
        [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code % 8] * 2f64.powi(i32::from(scales[0]) - 127);
    if code & 8 == 0 { magnitude } else { -magnitude }
}

/// Each 32 weights have a factor and a minimum of 6 bits. Those of the last four are cut into 4 bits and 2.
fn q4_k(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    let (part, fields) = (index / 32, &scales[4..]);
    let [factor, minimum] = [0, 1].map(|which| match part {
        0..4 => fields[4 * which + part] % 64,
        _ => (fields[4 + part] >> (4 * which)) % 16 + fields[4 * which + part - 4] / 64 * 16,
    });
    let code = (codes[index / 64 * 32 + index % 32] >> (part % 2 * 4)) % 16;
    half(scales) * f64::from(factor) * f64::from(code) - half(&scales[2..]) * f64::from(minimum)
}

/// Each 128 weights have 64 bytes of low bits and 32 of high ones. Each 16 have a signed factor.
fn q6_k(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    let (start, within) = (index / 128, index % 128);
    let low = (codes[64 * start + within % 64] >> (within / 64 * 4)) % 16;
    let high = (codes[128 + 32 * start + within % 32] >> (within / 32 * 2)) % 4;
    half(scales) * f64::from(codes[192 + index / 16] as i8) * (f64::from(16 * high + low) - 32.0)
}

/// 32 fifth bits come first. The low four bits of the first 16 codes are in the low nibbles of the bytes after them.
fn q5_0(codes: &[u8], scales: &[u8], index: usize) -> f64 {
    let high = (codes[index / 8] >> (index % 8)) % 2;
    let low = (codes[4 + index % 16] >> (index / 16 * 4)) % 16;
    half(scales) * (f64::from(16 * high + low) - 16.0)
}
