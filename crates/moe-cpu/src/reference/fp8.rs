//! The rounding of FP8 activations, and of the FP8 copies of weights.

use moe_core::contract::SCALE_BLOCK;
use ndarray::{Array2, ArrayView2};
use num_traits::Float;

use super::constant;

const LARGEST: f32 = 448.0;

/// A matrix in E4M3 with a scale for each block of 128 columns.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fp8Matrix {
    /// The values of the codes.
    pub codes: Array2<f32>,
    /// One for each block.
    pub scales: Array2<f32>,
    rows_per_scale: usize,
}

impl Fp8Matrix {
    /// `x` as FP8 activations: each row has its own scales. See [`moe_core::ActivationFormat::Fp8`].
    pub fn of_rows<F: Float>(x: ArrayView2<'_, F>) -> Self {
        Self::new(x.mapv(single), 1)
    }

    /// One matrix of [`moe_core::quantize_weights`]: 128 rows share their scales.
    pub fn of_weights<F: Float>(weights: ArrayView2<'_, F>) -> Self {
        Self::new(weights.mapv(single), SCALE_BLOCK)
    }

    fn new(mut codes: Array2<f32>, rows_per_scale: usize) -> Self {
        let block = |(row, column): (usize, usize)| [row / rows_per_scale, column / SCALE_BLOCK];
        let blocks = (codes.nrows().div_ceil(rows_per_scale), codes.ncols().div_ceil(SCALE_BLOCK));
        let mut scales = Array2::from_elem(blocks, f32::MIN_POSITIVE);
        for (index, value) in codes.indexed_iter().filter(|(_, value)| value.is_finite()) {
            scales[block(index)] = scales[block(index)].max(value.abs() / LARGEST);
        }
        for (index, value) in codes.indexed_iter_mut() {
            *value = if value.is_finite() { nearest_code(*value / scales[block(index)]) } else { f32::NAN };
        }
        Self { codes, scales, rows_per_scale }
    }

    /// What the codes and the scales stand for, which is exact in f64.
    pub fn values<F: Float>(&self) -> Array2<F> {
        Array2::from_shape_fn(self.codes.dim(), |(row, column)| {
            let scale = self.scales[[row / self.rows_per_scale, column / SCALE_BLOCK]];
            constant(f64::from(self.codes[[row, column]]) * f64::from(scale))
        })
    }
}

pub(super) fn single<F: Float>(value: F) -> f32 {
    value.to_f64().map_or(f32::NAN, |value| value as f32)
}

/// E4M3 has eight codes for each power of two from 2^-6 on, and below that keeps its finest step.
fn nearest_code(value: f32) -> f32 {
    let mut step = 1.0 / 512.0;
    while value.abs().min(LARGEST) >= 16.0 * step {
        step *= 2.0;
    }
    ((value / step).round_ties_even() * step).clamp(-LARGEST, LARGEST)
}
