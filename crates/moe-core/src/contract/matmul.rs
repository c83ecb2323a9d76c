//! The matmul contract.

use super::Device;
use crate::{Activation, Groups, Result, View, ViewMut, Weights};

/// The pieces of an MLP. All their tensors are f32, f16 or bf16, each as it likes.
pub trait MatmulOps: Device {
    /// See [`grouped_matmul_into`](crate::grouped_matmul_into).
    fn grouped_matmul(&self, request: MatmulRequest<'_, Self>) -> Result<()>;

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
    /// `[groups, outputs, inputs]`.
    pub weights: Weights<'a, B>,
    /// If absent, one group has all the rows.
    pub groups: Option<&'a Groups<B>>,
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
