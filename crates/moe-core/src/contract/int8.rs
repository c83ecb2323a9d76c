//! The request of int8 activations. Their methods are in [`MatmulOps`](super::MatmulOps) and
//! [`ExpertsOps`](super::ExpertsOps).
//!
//! A block's scale is its largest magnitude over 127, in f32, and at least `f32::MIN_POSITIVE`. Each value is divided by
//! the scale or multiplied by its reciprocal, and rounded to the nearest integer. A block that holds NaN or an infinity
//! becomes NaN.

use super::{Device, MatmulOps, MatmulRequest};
use crate::{Result, View, ViewMut};

/// The values of a row that share a scale in int8. A row's last block may be short.
pub const INT8_BLOCK: usize = 32;

/// The arguments of [`MatmulOps::int8_matmul`](super::MatmulOps::int8_matmul).
///
/// A back end may multiply the weights' codes and their offsets apart. Each weight may then be off by 2^-20 of the
/// largest in its row.
#[non_exhaustive]
pub struct Int8MatmulRequest<'a, B: Device> {
    /// Its `x` is not yet rounded. Its weights are one stack in any quantised format but FP8, and are not transposed.
    pub product: MatmulRequest<'a, B>,
    /// Scratch: contiguous f32 in the shape of `x`, for its rounded form.
    pub rounded: ViewMut<'a, B>,
}

impl<B: MatmulOps> Int8MatmulRequest<'_, B> {
    /// The product in f32, after `round(out, x)` has written the values that the codes of `x` stand for.
    pub fn in_floats(
        self,
        device: &B,
        round: impl FnOnce(ViewMut<'_, B>, View<'_, B>) -> Result<()>,
    ) -> Result<()> {
        let Self { product, mut rounded } = self;
        device.batch(|| {
            round(rounded.view_mut(), product.x)?;
            device.grouped_matmul(MatmulRequest { x: rounded.view(), ..product })
        })
    }
}
