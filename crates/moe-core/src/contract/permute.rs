//! The permutation contract: moving rows.

use super::Device;
use crate::{Result, Routing, Scaled, ScaledMut, View};

/// Ops that run at the speed of memory.
pub trait PermuteOps: Device {
    /// See [`convert_into`](crate::convert_into).
    fn convert(&self, request: ConvertRequest<'_, Self>) -> Result<()>;

    /// See [`gather_into`](crate::gather_into): `x` is `[T, H]` and `out` is `[rows, H]`.
    fn gather(&self, request: PermuteRequest<'_, Self>) -> Result<()>;

    /// See [`combine_into`](crate::combine_into): `x` is `[rows, H]` and `out` is `[T, H]`.
    fn combine(&self, request: PermuteRequest<'_, Self>) -> Result<()>;
}

/// The arguments of [`PermuteOps::convert`]: two matrices of one shape.
#[non_exhaustive]
pub struct ConvertRequest<'a, B: Device> {
    /// The output.
    pub out: ScaledMut<'a, B>,
    /// The input.
    pub x: Scaled<'a, B>,
}

/// The arguments of [`PermuteOps::gather`] and [`PermuteOps::combine`].
#[non_exhaustive]
pub struct PermuteRequest<'a, B: Device> {
    /// The output.
    pub out: ScaledMut<'a, B>,
    /// The input.
    pub x: Scaled<'a, B>,
    /// f32, f16 or bf16 `[T, K]`; ones if absent.
    pub weights: Option<View<'a, B>>,
    /// The plan.
    pub routing: &'a Routing<B>,
}
