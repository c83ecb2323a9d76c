//! The activation contract.

use super::Device;
use crate::{Activation, Error, ErrorKind, Result, Routing, View, ViewMut};

/// Activations, norms and their gradients. All their tensors are f32, f16 or bf16, each as it likes.
pub trait ActivationOps: Device {
    /// See [`activate_into`](crate::activate_into).
    fn activate(&self, request: ActivateRequest<'_, Self>) -> Result<()>;

    /// See [`activate_backward_into`](crate::activate_backward_into).
    fn activate_backward(&self, request: ActivateBackwardRequest<'_, Self>) -> Result<()>;

    /// A layer [with a norm](crate::Layer::with_norm) is unsupported without this.
    fn rms_norm(&self, request: RmsNormRequest<'_, Self>) -> Result<()> {
        let _ = request;
        Err(Error::new(ErrorKind::Unsupported, "rms_norm", "this back end does not have it"))
    }

    /// The gradients of [`rms_norm`](Self::rms_norm).
    fn rms_norm_backward(&self, request: RmsNormBackwardRequest<'_, Self>) -> Result<()> {
        let _ = request;
        Err(Error::new(ErrorKind::Unsupported, "rms_norm_backward", "this back end does not have it"))
    }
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

/// The RMS norm of each row: `weight * x / sqrt(mean(x^2) + epsilon)`.
#[non_exhaustive]
pub struct RmsNorm<'a, B: Device> {
    /// `[rows, columns]`.
    pub x: View<'a, B>,
    /// `[columns]`.
    pub weight: View<'a, B>,
    /// Finite, and not negative.
    pub epsilon: f32,
}

/// The arguments of [`ActivationOps::rms_norm`].
#[non_exhaustive]
pub struct RmsNormRequest<'a, B: Device> {
    /// Output: in the shape of `x`.
    pub out: ViewMut<'a, B>,
    /// The inputs.
    pub norm: RmsNorm<'a, B>,
}

/// The arguments of [`ActivationOps::rms_norm_backward`]. Each matrix has the shape of `x`.
#[non_exhaustive]
pub struct RmsNormBackwardRequest<'a, B: Device> {
    /// Output: the gradient of `x`.
    pub out: Option<ViewMut<'a, B>>,
    /// Whether that is added to the old values of `out`.
    pub add: bool,
    /// Output: each row's share of the weight's gradient, which is `gradient` times the norm without its weight.
    pub weight_terms: Option<ViewMut<'a, B>>,
    /// The gradient of the norm's result.
    pub gradient: View<'a, B>,
    /// The inputs of the forward pass.
    pub norm: RmsNorm<'a, B>,
}
