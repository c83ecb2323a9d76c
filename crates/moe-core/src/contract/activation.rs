//! The activation contract.

use super::Device;
use crate::{Activation, Result, Routing, View, ViewMut};

/// Activations and their gradients. All their tensors are f32, f16 or bf16, each as it likes.
pub trait ActivationOps: Device {
    /// See [`activate_into`](crate::activate_into).
    fn activate(&self, request: ActivateRequest<'_, Self>) -> Result<()>;

    /// See [`activate_backward_into`](crate::activate_backward_into).
    fn activate_backward(&self, request: ActivateBackwardRequest<'_, Self>) -> Result<()>;
}

/// The arguments of [`ActivationOps::activate`].
#[non_exhaustive]
pub struct ActivateRequest<'a, B: Device> {
    /// Output: `[rows, I]`.
    pub out: ViewMut<'a, B>,
    /// `[rows, operands * I]`.
    pub x: View<'a, B>,
    /// The function.
    pub activation: Activation,
}

/// The arguments of [`ActivationOps::activate_backward`].
#[non_exhaustive]
pub struct ActivateBackwardRequest<'a, B: Device> {
    /// Output: the gradient of `x`, in its shape.
    pub out: ViewMut<'a, B>,
    /// `[rows, I]`.
    pub gradient: View<'a, B>,
    /// `[rows, operands * I]`.
    pub x: View<'a, B>,
    /// The function.
    pub activation: Activation,
    /// If set, this is the gradient of each row's activation times its pair's weight.
    pub routed: Option<RoutedRows<'a, B>>,
}

/// The routing weights in an [`ActivateBackwardRequest`]. Unused rows are then neither read nor written.
#[non_exhaustive]
pub struct RoutedRows<'a, B: Device> {
    /// The plan.
    pub routing: &'a Routing<B>,
    /// `[T, K]`.
    pub weights: View<'a, B>,
    /// Output: `[rows, I]`, the activation times the weight.
    pub weighted: Option<ViewMut<'a, B>>,
    /// Output: `[T, K]`, the dot product of a pair's activation and gradient, and zero for a dropped pair.
    pub weights_gradient: Option<ViewMut<'a, B>>,
    /// f32 `[rows, 1]`, added to each row's dot product.
    pub offsets: Option<View<'a, B>>,
}
