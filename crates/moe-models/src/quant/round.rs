//! Quantising dense weights by rounding each to the nearest value of its block.

use moe_core::internal::Format;
use moe_core::{F8E4M3, Packing, f16};
use rayon::prelude::*;

use super::Planes;
use super::integer::{round_scale, scale_word};
use super::shuffle::pack;

/// How to quantise to one format.
#[derive(Clone, Copy)]
pub(crate) struct Quantizer {
    pub format: Format,
    /// The rows that share a row of scales.
    pub rows_per_scale: usize,
    /// The largest magnitude that it can hold.
    pub limit: f32,
    /// Quantises up to `rows_per_scale` rows of the given length.
    round: fn(&[f32], usize) -> Planes,
}

const INT4_G32: Quantizer = Quantizer {
    format: Format::Int4G32,
    rows_per_scale: 1,
    // Fifteen steps span twice this, and on wgpu a step must be below 2^104.
    limit: 1.5e32,
    round: |row, _| int4(row, Format::Int4G32),
};

const QUANTIZERS: [Quantizer; 5] = [
    Quantizer { format: Format::Fp8, rows_per_scale: Format::Fp8.block(), limit: f32::MAX, round: fp8 },
    Quantizer { format: Format::Q8_0, rows_per_scale: 1, limit: 127.0 * 65504.0, round: |row, _| q8_0(row) },
    Quantizer { format: Format::Int4, round: |row, _| int4(row, Format::Int4), ..INT4_G32 },
    INT4_G32,
    // Kernels take scales up to 2^113.
    Quantizer { format: Format::Mxfp4, rows_per_scale: 1, limit: 6e34, round: |row, _| mxfp4(row) },
];

impl Quantizer {
    /// The formats that weights can be quantised to.
    pub fn packings() -> impl Iterator<Item = Packing> {
        QUANTIZERS.iter().map(|quantizer| quantizer.format.packing())
    }

    /// For rows of `columns` weights, or why there is none. `Int4` has shorter blocks where its own do not fit.
    pub fn new(packing: Packing, columns: usize) -> Result<Self, String> {
        let Some(&own) = QUANTIZERS.iter().find(|quantizer| quantizer.format.packing() == packing) else {
            let known: Vec<_> = Self::packings().map(|packing| packing.to_string()).collect();
            return Err(format!("weights can be quantised only to {}", known.join(", ")));
        };
        let fits = |format: Format| format == Format::Fp8 || columns.is_multiple_of(format.block());
        let own = if own.format == Format::Int4 && !fits(own.format) { INT4_G32 } else { own };
        match fits(own.format) {
            true => Ok(own),
            false => Err(format!("its rows of {columns} are not whole blocks of {}", own.format.block())),
        }
    }

    /// One matrix, on all the threads.
    pub fn quantize(self, matrix: &[f32], columns: usize) -> Planes {
        let strips = matrix.par_chunks(self.rows_per_scale * columns).map(|rows| (self.round)(rows, columns));
        let (codes, scales): (Vec<_>, Vec<_>) =
            strips.map(|Planes { codes, scales }| (codes, scales)).unzip();
        Planes { codes: codes.concat(), scales: scales.concat() }
    }
}

fn largest_magnitude(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |largest, value| value.abs().max(largest))
}

/// DeepSeek-V3's recipe: the largest magnitude of each square block becomes that of E4M3.
fn fp8(rows: &[f32], columns: usize) -> Planes {
    let block = Format::Fp8.block();
    let mut scales = vec![f32::MIN_POSITIVE; columns.div_ceil(block)];
    for row in rows.chunks(columns) {
        for (scale, values) in scales.iter_mut().zip(row.chunks(block)) {
            *scale = scale.max(largest_magnitude(values) / 448.0);
        }
    }
    let mut codes = Vec::with_capacity(rows.len());
    for (values, scale) in rows.chunks(columns).flat_map(|row| row.chunks(block).zip(&scales)) {
        codes.extend(values.iter().map(|value| F8E4M3::from_f32(value / scale).to_bits()));
    }
    Planes { codes, scales: scales.into_iter().flat_map(f32::to_le_bytes).collect() }
}

/// To give ggml's bytes, it multiplies by the reciprocal of the unrounded scale, and rounds ties away from zero.
fn q8_0(row: &[f32]) -> Planes {
    let (mut codes, mut scales) = (Vec::with_capacity(row.len()), Vec::new());
    for values in row.chunks(Format::Q8_0.block()) {
        let scale = largest_magnitude(values) / 127.0;
        let reciprocal = if scale == 0.0 { 0.0 } else { scale.recip() };
        codes.extend(values.iter().map(|value| (value * reciprocal).round() as i8 as u8));
        scales.extend(f16::from_f32(scale).to_le_bytes());
    }
    Planes { codes, scales }
}

/// The sixteen codes span a block's values and zero, which one of them stands for exactly.
fn int4(row: &[f32], format: Format) -> Planes {
    let (mut codes, mut scales) = (Vec::with_capacity(row.len()), Vec::new());
    for values in row.chunks(format.block()) {
        let (least, most) =
            values.iter().fold((0f32, 0f32), |(least, most), &value| (least.min(value), most.max(value)));
        let scale = round_scale(((most - least) / 15.0).max(f32::MIN_POSITIVE));
        let zero_point = (-least / scale).round_ties_even();
        let code = |value: &f32| ((value / scale).round_ties_even() + zero_point).clamp(0.0, 15.0) as u8;
        codes.extend(values.iter().map(code));
        scales.extend(scale_word(scale, zero_point as u8));
    }
    Planes { codes: pack(codes, 4), scales }
}

/// To give ggml's bytes, the exponent comes from a logarithm in f32, ties go toward zero, and no zero is negative.
fn mxfp4(row: &[f32]) -> Planes {
    /// Halfway between the magnitudes of E2M1, the largest of which has the exponent 2.
    const MIDPOINTS: [f32; 7] = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0];
    let (mut codes, mut scales) = (Vec::with_capacity(row.len()), Vec::new());
    for values in row.chunks(Format::Mxfp4.block()) {
        let exponent = (largest_magnitude(values).log2().floor() - 2.0 + 127.0) as u8;
        let reciprocal = f32::from_bits((254 - u32::from(exponent)) << 23);
        codes.extend(values.iter().map(|&value| {
            let scaled = value.abs() * reciprocal;
            let magnitude = MIDPOINTS.iter().filter(|&&midpoint| scaled > midpoint).count() as u8;
            if value < 0.0 && magnitude > 0 { 8 | magnitude } else { magnitude }
        }));
        scales.push(exponent);
    }
    Planes { codes: pack(codes, 4), scales }
}
