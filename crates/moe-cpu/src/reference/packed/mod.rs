//! Decoding quantised weights, one at a time.

mod codebooks;
mod gguf;

use moe_core::internal::Format;
use moe_core::{F8E4M3, Packed, Result, View, f16};
use ndarray::Array3;
use num_traits::Float;

use super::constant;
use crate::Cpu;

/// The weights that `packed` stands for, `[E, outputs, inputs]`.
pub fn unpack<F: Float>(packed: Packed<'_, Cpu>) -> Result<Array3<F>> {
    let format = Format::of(packed.packing());
    let (decode, header) = (decoder(format), format.scale_header_bytes());
    let weights = Array3::from_shape_fn(packed.stored_shape(), |(expert, row, column)| {
        let (block, index) = (column / format.block(), column % format.block());
        let codes = &row_bytes(packed.codes(), expert, row)[block * format.code_bytes()..];
        let scales = row_bytes(packed.scales(), expert, row / packed.rows_per_scale());
        let factor = if header > 0 { single(scales) } else { 1.0 };
        constant(factor * decode(codes, &scales[header + block * format.scale_bytes()..], index))
    });
    Ok(if packed.is_transposed() { weights.permuted_axes([0, 2, 1]) } else { weights })
}

/// From a block's codes and scales, the weight with the given index.
fn decoder(format: Format) -> fn(&[u8], &[u8], usize) -> f64 {
    match format {
        Format::Fp8 => |codes, scales, index| F8E4M3::from_bits(codes[index]).to_f64() * single(scales),
        Format::Mxfp4 => |codes, scales, index| e2m1(codes, index) * 2f64.powi(i32::from(scales[0]) - 127),
        Format::Nvfp4 => |codes, scales, index| e2m1(codes, index) * F8E4M3::from_bits(scales[0]).to_f64(),
        Format::Int4 | Format::Int4G32 => {
            |codes, scales, index| with_zero_point(bits(codes, 4 * index, 4), scales)
        }
        Format::Int8 | Format::Int8G32 => |codes, scales, index| with_zero_point(codes[index].into(), scales),
        Format::Q8_0 => gguf::q8_0,
        Format::Q4_0 => gguf::q4_0,
        Format::Q4_1 => gguf::q4_1,
        Format::Q5_0 => gguf::q5_0,
        Format::Q5_1 => gguf::q5_1,
        Format::Q2K => gguf::q2_k,
        Format::Q3K => gguf::q3_k,
        Format::Q4K => gguf::q4_k,
        Format::Q5K => gguf::q5_k,
        Format::Q6K => gguf::q6_k,
        Format::Iq4Nl => codebooks::iq4_nl,
        Format::Iq4Xs => codebooks::iq4_xs,
        Format::Iq3S => codebooks::iq3_s,
        Format::Iq3Xxs => codebooks::iq3_xxs,
        Format::Iq2S => codebooks::iq2_s,
        Format::Iq2Xs => codebooks::iq2_xs,
        Format::Iq2Xxs => codebooks::iq2_xxs,
        Format::Iq1S => codebooks::iq1_s,
        Format::Iq1M => codebooks::iq1_m,
    }
}

/// The memory from the start of a row on.
fn row_bytes(view: View<'_, Cpu>, expert: usize, row: usize) -> &[u8] {
    let element = (expert * view.shape()[1] + row) * view.shape()[2];
    &view.memory()[view.layout().byte_offset() + element * view.dtype().size()..]
}

/// `count` bits of `bytes` from bit `first` on, lowest first.
fn bits(bytes: &[u8], first: usize, count: usize) -> usize {
    let own = &bytes[first / 8..(first + count).div_ceil(8)];
    own.iter().rev().fold(0, |word, &byte| word << 8 | usize::from(byte)) >> (first % 8) & ((1 << count) - 1)
}

fn half(bytes: &[u8]) -> f64 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f64()
}

fn single(bytes: &[u8]) -> f64 {
    f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]).into()
}

fn e2m1(codes: &[u8], index: usize) -> f64 {
    let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][bits(codes, 4 * index, 3)];
    if bits(codes, 4 * index + 3, 1) == 0 { magnitude } else { -magnitude }
}

fn with_zero_point(code: usize, scales: &[u8]) -> f64 {
    (code as f64 - f64::from(scales[0])) * single(&[0, scales[1], scales[2], scales[3]])
}
