//! The rounding of int8 activations.

use moe_core::contract::INT8_BLOCK;
use ndarray::{Array2, ArrayView2, Axis};
use num_traits::Float;

use super::constant;
use super::fp8::single;

/// What `x` stands for as [int8 activations](moe_core::ActivationFormat::Int8), which is exact in f64.
pub fn round_to_int8<F: Float>(x: ArrayView2<'_, F>) -> Array2<F> {
    let mut rounded = x.to_owned();
    for mut blocks in rounded.axis_chunks_iter_mut(Axis(1), INT8_BLOCK) {
        for mut block in blocks.rows_mut() {
            let scale = block.fold(f32::MIN_POSITIVE, |scale, &value| scale.max(single(value).abs() / 127.0));
            let scale = if block.iter().all(|&value| single(value).is_finite()) { scale } else { f32::NAN };
            block.mapv_inplace(|value| {
                constant(f64::from((single(value) / scale).round_ties_even()) * f64::from(scale))
            });
        }
    }
    rounded
}
