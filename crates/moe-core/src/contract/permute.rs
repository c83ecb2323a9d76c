//! The permutation contract: moving rows.

use super::Device;
use crate::{Result, Routing, Scaled, ScaledMut, View, ViewMut};

/// Ops that run at the speed of memory.
pub trait PermuteOps: Device {
    /// See [`convert_into`](crate::convert_into).
    fn convert(&self, request: ConvertRequest<'_, Self>) -> Result<()>;

    /// See [`gather_into`](crate::gather_into): `x` is `[T, H]` and `out` is `[rows, H]`.
    fn gather(&self, request: PermuteRequest<'_, Self>) -> Result<()>;

    /// See [`combine_into`](crate::combine_into): `x` is `[rows, H]` and `out` is `[T, H]`.
    fn combine(&self, request: PermuteRequest<'_, Self>) -> Result<()>;

    /// See [`pair_dot_into`](crate::pair_dot_into).
    fn pair_dot(&self, request: PairDotRequest<'_, Self>) -> Result<()>;

    /// See [`combine_backward_into`](crate::combine_backward_into). Override it to read the gradient only once.
    fn combine_backward(&self, request: CombineBackwardRequest<'_, Self>) -> Result<()> {
        let CombineBackwardRequest { dot, rows_gradient: out, weights } = request;
        self.gather(PermuteRequest::new(out, dot.tokens, Some(weights), dot.routing))?;
        self.pair_dot(dot)
    }

    /// The scales of [`quantize_into`](crate::quantize_into).
    fn scales(&self, request: ScalesRequest<'_, Self>) -> Result<()>;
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
    /// Whether the output's old value is one more term. Only for a combine into f32, f16 or bf16.
    pub add: bool,
}

impl<'a, B: Device> PermuteRequest<'a, B> {
    pub(crate) fn new(
        out: impl Into<ScaledMut<'a, B>>,
        x: impl Into<Scaled<'a, B>>,
        weights: Option<View<'a, B>>,
        routing: &'a Routing<B>,
    ) -> Self {
        Self { out: out.into(), x: x.into(), weights, routing, add: false }
    }
}

/// The arguments of [`PermuteOps::pair_dot`].
#[non_exhaustive]
pub struct PairDotRequest<'a, B: Device> {
    /// Output: f32, f16 or bf16 `[T, K]`.
    pub out: ViewMut<'a, B>,
    /// Floats `[rows, H]`.
    pub rows: Scaled<'a, B>,
    /// Floats `[T, H]`.
    pub tokens: Scaled<'a, B>,
    /// The plan.
    pub routing: &'a Routing<B>,
}

/// The arguments of [`PermuteOps::combine_backward`].
#[non_exhaustive]
pub struct CombineBackwardRequest<'a, B: Device> {
    /// The gradient of the weights. Its `tokens` are the gradient of the combine's result.
    pub dot: PairDotRequest<'a, B>,
    /// Output: floats `[rows, H]`.
    pub rows_gradient: ScaledMut<'a, B>,
    /// f32, f16 or bf16 `[T, K]`.
    pub weights: View<'a, B>,
}

/// The arguments of [`PermuteOps::scales`]. A scale is the largest finite magnitude among its values divided by
/// `largest`, or `f32::MIN_POSITIVE` if that is more.
#[non_exhaustive]
pub struct ScalesRequest<'a, B: Device> {
    /// Output: f32 `[1, 1]` for the whole tensor, or else `[rows, ceil(columns / 128)]`.
    pub out: ViewMut<'a, B>,
    /// f32, f16 or bf16 `[rows, columns]`.
    pub x: View<'a, B>,
    /// Whether all values share one scale.
    pub whole_tensor: bool,
    /// The largest value of the FP8 dtype.
    pub largest: f32,
}
