//! The requests of FP8 activations. Their methods are in [`MatmulOps`](super::MatmulOps) and
//! [`ExpertsOps`](super::ExpertsOps).
//!
//! To quantise a block of values, take the scale of a [`ScalesRequest`](super::ScalesRequest) with 448 as `largest`,
//! divide each value by it in f32, and round to the nearest E4M3 code, ties to even. NaN and infinity both become NaN.

use super::{Device, MatmulRequest};
use crate::{Repacked, View, ViewMut};

/// The arguments of [`MatmulOps::scaled_matmul`](super::MatmulOps::scaled_matmul).
///
/// A weight counts as its exact value. Each 128 products may be summed with only 13 bits below the largest of them or
/// of their partial sums, and an MXFP4 weight may be off by 2^-16 of the largest scale of its 128. Those sums are
/// added in f32.
#[non_exhaustive]
pub struct ScaledMatmulRequest<'a, B: Device> {
    /// Its `x` is E4M3, and its weights are FP8 or MXFP4 and not transposed. They are [`Packed`](crate::Packed), or
    /// [`Blocks`](crate::Blocks) if the back end reads those.
    pub product: MatmulRequest<'a, B>,
    /// f32 `[rows of x, ceil(inputs / 128)]`.
    pub scales: View<'a, B>,
}

/// The arguments of [`ExpertsOps::quantize_rows`](super::ExpertsOps::quantize_rows).
#[non_exhaustive]
pub struct QuantizeRowsRequest<'a, B: Device> {
    /// Output: E4M3 `[rows, columns]`, with rows that are contiguous and start on 16 bytes.
    pub values: ViewMut<'a, B>,
    /// Output: f32 `[rows, ceil(columns / 128)]`.
    pub scales: ViewMut<'a, B>,
    /// f32, f16 or bf16 `[rows, columns]`.
    pub x: View<'a, B>,
}

/// The arguments of [`MatmulOps::quantize_weights`](super::MatmulOps::quantize_weights). Every output is contiguous.
#[non_exhaustive]
pub struct QuantizeWeightsRequest<'a, B: Device> {
    /// f32, f16 or bf16 `[E, outputs, inputs]`, not empty.
    pub weights: View<'a, B>,
    /// Output: E4M3 `[E, outputs, inputs]`.
    pub codes: ViewMut<'a, B>,
    /// Output: f32 `[E, ceil(outputs / 128), ceil(inputs / 128)]`.
    pub scales: ViewMut<'a, B>,
    /// Outputs: the same codes and scales, with their last two axes swapped.
    pub transposed: Option<[ViewMut<'a, B>; 2]>,
}

/// The arguments of [`MatmulOps::unpack`](super::MatmulOps::unpack).
#[non_exhaustive]
pub struct UnpackRequest<'a, B: Device> {
    /// Output: new and contiguous, in the shape that the codes had when they were repacked.
    pub codes: ViewMut<'a, B>,
    /// Output: the same for the scales.
    pub scales: ViewMut<'a, B>,
    /// FP8 or MXFP4, and not transposed.
    pub weights: Repacked<'a, B>,
}
