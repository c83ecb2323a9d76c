//! The function between an expert's two projections.

use std::ops::RangeInclusive;

use crate::contract::{ActivateBackwardRequest, ActivateRequest, Device};
use crate::internal::check::{Check, WIDE_FLOATS, any, is};
use crate::{Backend, Result, Tensor, View, ViewMut};

const CHECK: Check = Check("activate");
const BACKWARD: Check = Check("activate_backward");

/// The function between an expert's two projections.
///
/// A gated one takes a row of `I` gate values and then `I` up values. The others take `I` values.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `silu(gate) * up`.
    SwiGlu,
    /// `gelu(gate) * up`.
    GeGlu,
    /// [`GeGlu`](Self::GeGlu) with the tanh approximation.
    GeGluTanh,
    /// GPT-OSS's `g * sigmoid(alpha * g) * (u + 1)`, with `g = min(gate, limit)` and `u = clamp(up, -limit, limit)`.
    ///
    /// A value at the limit itself still has a gradient, as in PyTorch.
    ClampedSwiGlu {
        /// Above zero; GPT-OSS has 7.
        limit: f32,
        /// Finite; GPT-OSS has 1.702.
        alpha: f32,
    },
    /// `x` times the normal distribution function of `x`.
    Gelu,
    /// [`Gelu`](Self::Gelu) with the tanh approximation.
    GeluTanh,
    /// `max(x, 0)`, whose gradient at zero is zero.
    Relu,
    /// `max(x, 0)^2`.
    ReluSquared,
    /// DeepSeek-V4's `silu(min(gate, limit)) * clamp(up, -limit, limit)`.
    PreClampedSwiGlu {
        /// Above zero.
        limit: f32,
    },
    /// Step-3.7's `min(silu(gate), limit) * clamp(up, -limit, limit)`.
    PostClampedSwiGlu {
        /// Above zero.
        limit: f32,
    },
    /// Kimi-K3's SiTU: `cap(gate, gate_cap) * sigmoid(gate) * cap(up, up_cap)`, with `cap(x, c) = c * tanh(x / c)`.
    SoftCappedSwiGlu {
        /// From 1e-18 to 1e18.
        gate_cap: f32,
        /// From 1e-18 to 1e18.
        up_cap: f32,
    },
}

/// One activation of each kind, for tests and for compiling every kernel.
pub const ACTIVATIONS: [Activation; 11] = [
    Activation::SwiGlu,
    Activation::GeGlu,
    Activation::GeGluTanh,
    Activation::ClampedSwiGlu { limit: 7.0, alpha: 1.702 },
    Activation::Gelu,
    Activation::GeluTanh,
    Activation::Relu,
    Activation::ReluSquared,
    Activation::PreClampedSwiGlu { limit: 7.0 },
    Activation::PostClampedSwiGlu { limit: 7.0 },
    Activation::SoftCappedSwiGlu { gate_cap: 4.0, up_cap: 25.0 },
];

/// A soft cap divides its operand, and within these bounds a fast division is as good as an exact one.
const SOFT_CAPS: RangeInclusive<f32> = 1e-18..=1e18;

/// The function that an activation applies to a gate value, or to its only operand. Each back end has it once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Nonlinearity {
    /// `x * sigmoid(x)`.
    Silu,
    /// `g * sigmoid(alpha * g)` of `g = min(x, limit)`. The up value is clamped to the limit too, and raised by one.
    ClampedSilu,
    /// `x` times the normal distribution function of `x`.
    Gelu,
    /// Its tanh approximation.
    GeluTanh,
    /// `max(x, 0)`.
    Relu,
    /// `max(x, 0)^2`.
    ReluSquared,
    /// The SiLU of `min(x, limit)`. The up value is clamped to the limit too.
    PreClampedSilu,
    /// The lesser of the SiLU of `x` and `limit`. The up value is clamped to the limit too.
    PostClampedSilu,
    /// `alpha * tanh(x / alpha) * sigmoid(x)`. The up value becomes `limit * tanh(up / limit)`.
    SoftCappedSilu,
}

impl Nonlinearity {
    /// Every nonlinearity, in the order of the enum.
    pub const ALL: &[Self] = &[
        Self::Silu,
        Self::ClampedSilu,
        Self::Gelu,
        Self::GeluTanh,
        Self::Relu,
        Self::ReluSquared,
        Self::PreClampedSilu,
        Self::PostClampedSilu,
        Self::SoftCappedSilu,
    ];
}

/// An [`Activation`] as a back end computes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ActivationParts {
    /// The function of the gate value, or of the only operand.
    pub nonlinearity: Nonlinearity,
    /// Whether the result is multiplied by an up value.
    pub is_gated: bool,
    /// The limit of a clamp or of the up value's soft cap. It is infinite where there is neither.
    pub limit: f32,
    /// The factor inside the sigmoid of [`Nonlinearity::ClampedSilu`], or the gate value's soft cap. Otherwise it is one.
    pub alpha: f32,
}

impl ActivationParts {
    /// The table of activations.
    pub const fn of(activation: Activation) -> Self {
        const fn plain(nonlinearity: Nonlinearity, is_gated: bool) -> ActivationParts {
            ActivationParts { nonlinearity, is_gated, limit: f32::INFINITY, alpha: 1.0 }
        }
        match activation {
            Activation::SwiGlu => plain(Nonlinearity::Silu, true),
            Activation::GeGlu => plain(Nonlinearity::Gelu, true),
            Activation::GeGluTanh => plain(Nonlinearity::GeluTanh, true),
            Activation::ClampedSwiGlu { limit, alpha } => {
                Self { limit, alpha, ..plain(Nonlinearity::ClampedSilu, true) }
            }
            Activation::Gelu => plain(Nonlinearity::Gelu, false),
            Activation::GeluTanh => plain(Nonlinearity::GeluTanh, false),
            Activation::Relu => plain(Nonlinearity::Relu, false),
            Activation::ReluSquared => plain(Nonlinearity::ReluSquared, false),
            Activation::PreClampedSwiGlu { limit } => {
                Self { limit, ..plain(Nonlinearity::PreClampedSilu, true) }
            }
            Activation::PostClampedSwiGlu { limit } => {
                Self { limit, ..plain(Nonlinearity::PostClampedSilu, true) }
            }
            Activation::SoftCappedSwiGlu { gate_cap, up_cap } => {
                Self { limit: up_cap, alpha: gate_cap, ..plain(Nonlinearity::SoftCappedSilu, true) }
            }
        }
    }
}

impl Activation {
    /// The values that make one result: 2 if it is gated, or else 1.
    pub const fn operands(self) -> usize {
        if ActivationParts::of(self).is_gated { 2 } else { 1 }
    }

    pub(crate) fn validate(self, check: Check) -> Result<()> {
        let ActivationParts { limit, alpha, .. } = ActivationParts::of(self);
        if let Self::SoftCappedSwiGlu { gate_cap, up_cap } = self {
            return check.that(SOFT_CAPS.contains(&gate_cap) && SOFT_CAPS.contains(&up_cap), || {
                format!("`activation` has the caps {gate_cap} and {up_cap}, expected both in {SOFT_CAPS:?}")
            });
        }
        check.that(limit > 0.0 && alpha.is_finite(), || {
            format!("`activation` has limit {limit} and alpha {alpha}, expected one above 0 and one finite")
        })
    }
}

/// `activation` of each row of `x`, which is `[rows, 2I]` for a gated one and `[rows, I]` otherwise: `[rows, I]`.
///
/// ```
/// # use moe_cpu as moekit;
/// use moekit::{Activation, Cpu, Tensor};
///
/// let device = Cpu::new();
/// let x = Tensor::from_slice(&device, &[-1.0f32, 3.0], &[1, 2])?;
/// assert_eq!(moekit::activate(&device, &x, Activation::ReluSquared)?.to_vec::<f32>()?, [0.0, 9.0]);
/// # Ok::<(), moekit::Error>(())
/// ```
pub fn activate<'a, B: Backend>(
    device: &B,
    x: impl Into<View<'a, B>>,
    activation: Activation,
) -> Result<Tensor<B>> {
    let x = x.into();
    let mut out = Tensor::empty(device, x.dtype(), &output_shape(CHECK, x, activation)?)?;
    activate_into(device, &mut out, x, activation)?;
    Ok(out)
}

/// [`activate`] into `out`.
pub fn activate_into<'o, 'x, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    x: impl Into<View<'x, B>>,
    activation: Activation,
) -> Result<()> {
    let (out, x) = (out.into(), x.into());
    let [rows, width] = output_shape(CHECK, x, activation)?;
    CHECK.tensor("out", out.layout(), WIDE_FLOATS, [is("rows", rows), is("width", width)])?;
    device.activate(ActivateRequest { out, x, activation })
}

/// The gradient of [`activate`]'s `x`, in its shape and dtype, from the `gradient` of the result.
pub fn activate_backward<'g, 'x, B: Backend>(
    device: &B,
    gradient: impl Into<View<'g, B>>,
    x: impl Into<View<'x, B>>,
    activation: Activation,
) -> Result<Tensor<B>> {
    let x = x.into();
    output_shape(BACKWARD, x, activation)?;
    let mut out = Tensor::empty(device, x.dtype(), x.shape())?;
    activate_backward_into(device, &mut out, gradient, x, activation)?;
    Ok(out)
}

/// [`activate_backward`] into `out`.
pub fn activate_backward_into<'o, 'g, 'x, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    gradient: impl Into<View<'g, B>>,
    x: impl Into<View<'x, B>>,
    activation: Activation,
) -> Result<()> {
    let (out, gradient, x) = (out.into(), gradient.into(), x.into());
    let [rows, width] = output_shape(BACKWARD, x, activation)?;
    BACKWARD.tensor("gradient", gradient.layout(), WIDE_FLOATS, [is("rows", rows), is("width", width)])?;
    BACKWARD.dtype("out", out.dtype(), WIDE_FLOATS)?;
    BACKWARD.same_shape(out.layout(), x.layout())?;
    device.activate_backward(ActivateBackwardRequest { out, gradient, x, activation, routed: None })
}

fn output_shape<B: Device>(check: Check, x: View<'_, B>, activation: Activation) -> Result<[usize; 2]> {
    activation.validate(check)?;
    let [rows, columns] = check.tensor("x", x.layout(), WIDE_FLOATS, [any("rows"), any("columns")])?;
    check.that(columns.is_multiple_of(activation.operands()), || {
        format!("`x` has {columns} columns, which cannot be gate and up halves")
    })?;
    Ok([rows, columns / activation.operands()])
}
