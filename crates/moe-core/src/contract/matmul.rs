//! The matmul contract.

use std::ops::Range;

use super::Device;
use crate::{Activation, Groups, OutputMode, Result, View, ViewMut, Weights};

/// The pieces of an MLP. All their tensors are f32, f16 or bf16, each as it likes.
pub trait MatmulOps: Device {
    /// See [`grouped_matmul_into`](crate::grouped_matmul_into).
    fn grouped_matmul(&self, request: MatmulRequest<'_, Self>) -> Result<()>;

    /// See [`weight_gradient_into`](crate::weight_gradient_into).
    fn weight_gradient(&self, request: WeightGradientRequest<'_, Self>) -> Result<()>;

    /// See [`activate_into`](crate::activate_into).
    fn activate(&self, request: ActivateRequest<'_, Self>) -> Result<()>;
}

/// The arguments of [`MatmulOps::grouped_matmul`].
#[non_exhaustive]
pub struct MatmulRequest<'a, B: Device> {
    /// Output: `[rows, outputs]`.
    pub out: ViewMut<'a, B>,
    /// `[rows, inputs]`.
    pub x: View<'a, B>,
    /// `[matrices, outputs, inputs]`.
    pub weights: Weights<'a, B>,
    /// If absent, one group has all the rows.
    pub groups: Option<&'a Groups<B>>,
    /// The groups that take part, one for each matrix.
    pub local: Range<usize>,
    /// `[matrices, outputs]`.
    pub bias: Option<View<'a, B>>,
    /// What becomes of the output's old values.
    pub mode: OutputMode,
}

impl<'a, B: Device> MatmulRequest<'a, B> {
    /// With the default options.
    pub(crate) fn plain(
        out: ViewMut<'a, B>,
        x: View<'a, B>,
        weights: Weights<'a, B>,
        groups: Option<&'a Groups<B>>,
    ) -> Self {
        Self {
            out,
            x,
            weights,
            groups,
            local: 0..groups.map_or(1, Groups::count),
            bias: None,
            mode: OutputMode::Replace,
        }
    }
}

/// The arguments of [`MatmulOps::weight_gradient`].
#[non_exhaustive]
pub struct WeightGradientRequest<'a, B: Device> {
    /// Output: `[matrices, outputs, inputs]`.
    pub out: ViewMut<'a, B>,
    /// `[rows, outputs]`.
    pub gradient: View<'a, B>,
    /// `[rows, inputs]`.
    pub x: View<'a, B>,
    /// The rows that each matrix sums over.
    pub groups: &'a Groups<B>,
    /// The groups that take part, one for each matrix.
    pub local: Range<usize>,
    /// Whether results are added to the output's old values.
    pub add: bool,
}

/// The arguments of [`MatmulOps::activate`].
#[non_exhaustive]
pub struct ActivateRequest<'a, B: Device> {
    /// Output: `[rows, I]`.
    pub out: ViewMut<'a, B>,
    /// `[rows, 2I]`.
    pub x: View<'a, B>,
    /// The function.
    pub activation: Activation,
}
