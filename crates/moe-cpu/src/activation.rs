//! The activations and their derivatives, on lines of a fixed length so that every loop vectorises.
//!
//! The GEMM's epilogue and the activation ops all come here. Non-finite values give what PyTorch gives.

use moe_core::Activation;
use moe_core::internal::{ActivationParts, Nonlinearity};

use crate::simd::Simd;
use crate::simd::floats::{exp, sigmoid};

pub(crate) const LINE: usize = 64;
pub(crate) type Line = [f32; LINE];

/// Computes one [`Activation`]. Its operands are the gate and up values; without a gate, the second is ignored.
#[derive(Clone, Copy)]
pub(crate) struct ActivationKernel(ActivationParts);

/// A function at one point.
struct Point {
    value: f32,
    derivative: f32,
    /// Whether a clamp stops the gradient here. It then becomes zero, even if it was NaN or infinite.
    stops_gradient: bool,
}

impl Point {
    #[inline(always)]
    fn smooth(value: f32, derivative: f32) -> Self {
        Self { value, derivative, stops_gradient: false }
    }
}

impl ActivationKernel {
    pub fn new(activation: Activation) -> Self {
        Self(ActivationParts::of(activation))
    }

    pub fn operands(&self) -> usize {
        1 + usize::from(self.0.is_gated)
    }

    /// The results. The compiler drops the work on gradients.
    #[inline(always)]
    pub fn forward(&self, simd: impl Simd, operands: [&Line; 2]) -> Line {
        self.backward(simd, operands, &[0.0; LINE]).0
    }

    /// The results, and the gradient of each operand from the `gradients` of the results.
    #[inline(always)]
    pub fn backward(&self, simd: impl Simd, [gates, ups]: [&Line; 2], gradients: &Line) -> (Line, [Line; 2]) {
        let ActivationParts { nonlinearity, is_gated, limit, alpha } = self.0;
        let ups = if is_gated { ups } else { &[1.0; LINE] };
        let (mut values, mut grad_gates, mut grad_ups) = ([0.0; LINE], [0.0; LINE], [0.0; LINE]);
        // A loop for each nonlinearity keeps the choice out of it.
        macro_rules! each {
            (|$gate:ident| $gate_point:expr) => {
                each!(|$gate| $gate_point, |up| Point::smooth(up, 1.0))
            };
            (|$gate:ident| $gate_point:expr, |$up:ident| $up_point:expr) => {
                for index in 0..LINE {
                    let ($gate, $up) = (gates[index], ups[index]);
                    let (gate, up) = ($gate_point, $up_point);
                    values[index] = gate.value * up.value;
                    grad_gates[index] = gradient_of(&gate, &up, gradients[index]);
                    grad_ups[index] = gradient_of(&up, &gate, gradients[index]);
                }
            };
        }
        match nonlinearity {
            Nonlinearity::Silu => each!(|x| silu(simd, x, 1.0)),
            Nonlinearity::ClampedSilu => {
                each!(|x| clamped_silu(simd, x, limit, alpha), |up| raised(clamped_up(up, limit)))
            }
            Nonlinearity::Gelu => each!(|x| gelu(simd, x)),
            Nonlinearity::GeluTanh => each!(|x| gelu_tanh(simd, x)),
            Nonlinearity::Relu => each!(|x| relu(x)),
            Nonlinearity::ReluSquared => each!(|x| relu_squared(x)),
            Nonlinearity::PreClampedSilu => {
                each!(|x| clamped_silu(simd, x, limit, 1.0), |up| clamped_up(up, limit))
            }
            Nonlinearity::PostClampedSilu => {
                each!(|x| at_most(silu(simd, x, 1.0), limit), |up| clamped_up(up, limit))
            }
            Nonlinearity::SoftCappedSilu => {
                each!(|x| soft_capped_silu(simd, x, alpha), |up| soft_cap(simd, up, limit))
            }
        }
        (values, [grad_gates, grad_ups])
    }
}

/// The gradient of the argument of `factor`, from that of its product with `other`.
#[inline(always)]
fn gradient_of(factor: &Point, other: &Point, gradient: f32) -> f32 {
    if factor.stops_gradient { 0.0 } else { factor.derivative * other.value * gradient }
}

/// NaN stays NaN, which `max` would lose, and lets the gradient pass.
#[inline(always)]
fn relu(x: f32) -> Point {
    Point { value: if x < 0.0 { 0.0 } else { x }, derivative: 1.0, stops_gradient: x <= 0.0 }
}

#[inline(always)]
fn relu_squared(x: f32) -> Point {
    let Point { value, stops_gradient, .. } = relu(x);
    Point { value: value * value, derivative: 2.0 * value, stops_gradient }
}

/// `x * sigmoid(alpha * x)`.
#[inline(always)]
fn silu(simd: impl Simd, x: f32, alpha: f32) -> Point {
    let share = sigmoid(simd, alpha * x);
    let value = x * share;
    Point::smooth(value, share + value * (alpha * (1.0 - share)))
}

/// A clamp keeps NaN, but lets a gradient pass only for a number within its limits.
#[inline(always)]
fn clamped_silu(simd: impl Simd, x: f32, limit: f32, alpha: f32) -> Point {
    let is_within = x <= limit;
    Point { stops_gradient: !is_within, ..silu(simd, if x > limit { limit } else { x }, alpha) }
}

/// The up value that goes with a clamped gate value.
#[inline(always)]
fn clamped_up(up: f32, limit: f32) -> Point {
    let (is_within, clamped) = (up.abs() <= limit, if up.abs() > limit { limit.copysign(up) } else { up });
    Point { value: clamped, derivative: 1.0, stops_gradient: !is_within }
}

#[inline(always)]
fn raised(point: Point) -> Point {
    Point { value: point.value + 1.0, ..point }
}

#[inline(always)]
fn at_most(point: Point, limit: f32) -> Point {
    let stops_gradient = point.value > limit;
    Point { value: if stops_gradient { limit } else { point.value }, stops_gradient, ..point }
}

/// `cap * tanh(x / cap)`.
#[inline(always)]
fn soft_cap(simd: impl Simd, x: f32, cap: f32) -> Point {
    // Near zero the sigmoid's form cancels, so there the Taylor series takes over.
    const SERIES: [f32; 5] = [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
    let ratio = x / cap;
    let near =
        ratio * SERIES.iter().fold(0.0, |sum, &factor| simd.multiply_add_one(sum, ratio * ratio, factor));
    let far = 2.0 * sigmoid(simd, 2.0 * ratio) - 1.0;
    let tanh = if ratio.abs() < 0.25 { near } else { far };
    Point::smooth(cap * tanh, 1.0 - tanh * tanh)
}

#[inline(always)]
fn soft_capped_silu(simd: impl Simd, x: f32, cap: f32) -> Point {
    let (capped, share) = (soft_cap(simd, x, cap), sigmoid(simd, x));
    let value = capped.value * share;
    Point::smooth(value, capped.derivative * share + value * (1.0 - share))
}

/// `(1 + tanh(u)) / 2` is `sigmoid(2u)`, which keeps its digits where the tanh is near -1.
#[inline(always)]
fn gelu_tanh(simd: impl Simd, x: f32) -> Point {
    const LINEAR: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    const CUBIC: f32 = 0.044715 * LINEAR;
    // Past this the sigmoid is 0 or 1, and the square might overflow.
    let near = x.clamp(-20.0, 20.0);
    let share = sigmoid(simd, near * (LINEAR + CUBIC * near * near));
    // With `x` rather than `near`, an infinite input gives a derivative of NaN, which a loss scaler must see.
    Point::smooth(x * share, share + x * share * (1.0 - share) * (LINEAR + 3.0 * CUBIC * near * near))
}

#[inline(always)]
fn gelu(simd: impl Simd, x: f32) -> Point {
    // The normal tail past |x| is `exp(-x^2 / 2) * t * P(t)`. P is a least-squares fit up to 14, good to 3e-7.
    const FIT: [f32; 8] =
        [0.035853103, -0.13796188, 0.14401126, -0.007802788, 0.107078984, 0.1091869, 0.12497663, 0.124657914];
    const DENSITY: f32 = 0.5 * std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::FRAC_1_SQRT_2;
    let (t, power) = (1.0 / (1.0 + 0.3125 * x.abs()), -0.5 * x * x);
    let bell = if power < -87.0 { 0.0 } else { exp(simd, power) };
    let tail = bell * t * FIT.iter().fold(0.0, |sum, &factor| simd.multiply_add_one(sum, t, factor));
    let share = if x < 0.0 { tail } else { 1.0 - tail };
    Point::smooth(x * share, share + x * bell * DENSITY)
}
