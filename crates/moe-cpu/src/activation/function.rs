//! The activations and their slopes, on lines of a fixed length so that every loop vectorises.

use moe_core::{Activation, Result};

use crate::floats::{exp, sigmoid};
use crate::simd::Simd;
use crate::unsupported;

pub(crate) const LINE: usize = 64;
pub(crate) type Line = [f32; LINE];

/// The function of a gate, or of the one operand if there is no gate.
#[derive(Clone, Copy)]
enum Curve {
    /// `g * sigmoid(alpha * g)` of `g = min(x, limit)`.
    Silu {
        limit: f32,
        alpha: f32,
    },
    Gelu,
    GeluTanh,
    Relu,
    ReluSquared,
}

/// An [`Activation`] that this back end knows.
#[derive(Clone, Copy)]
pub(crate) struct Function {
    curve: Curve,
    pub is_gated: bool,
    /// An up value is clamped to this magnitude, and then raised by `up_offset`.
    up_limit: f32,
    up_offset: f32,
}

impl Function {
    pub fn new(op: &'static str, activation: Activation) -> Result<Self> {
        let plain = |curve| Self {
            curve,
            is_gated: activation.operands() == 2,
            up_limit: f32::INFINITY,
            up_offset: 0.0,
        };
        Ok(match activation {
            Activation::SwiGlu => plain(Curve::Silu { limit: f32::INFINITY, alpha: 1.0 }),
            Activation::ClampedSwiGlu { limit, alpha } => {
                Self { up_limit: limit, up_offset: 1.0, ..plain(Curve::Silu { limit, alpha }) }
            }
            Activation::GeGlu | Activation::Gelu => plain(Curve::Gelu),
            Activation::GeGluTanh | Activation::GeluTanh => plain(Curve::GeluTanh),
            Activation::Relu => plain(Curve::Relu),
            Activation::ReluSquared => plain(Curve::ReluSquared),
            _ => return Err(unsupported(op, "this activation")),
        })
    }

    pub fn operands(&self) -> usize {
        1 + usize::from(self.is_gated)
    }

    /// The results, and their slopes along each operand. Without a gate, `ups` and the last slope mean nothing.
    #[inline(always)]
    pub fn evaluate(&self, simd: impl Simd, [gates, ups]: [&Line; 2]) -> (Line, [Line; 2]) {
        let (mut values, mut slopes, mut up_slopes) = ([0.0; LINE], [0.0; LINE], [0.0; LINE]);
        // A loop for each curve keeps the choice out of it.
        macro_rules! each {
            (|$x:ident| $value_and_slope:expr) => {
                for (index, &$x) in gates.iter().enumerate() {
                    (values[index], slopes[index]) = $value_and_slope;
                }
            };
        }
        match self.curve {
            Curve::Silu { limit, alpha } => each!(|x| silu(simd, x, limit, alpha)),
            Curve::Gelu => each!(|x| gelu(simd, x)),
            Curve::GeluTanh => each!(|x| gelu_tanh(simd, x)),
            Curve::Relu => each!(|x| (relu(x), f32::from(x > 0.0))),
            Curve::ReluSquared => each!(|x| (relu(x) * relu(x), 2.0 * relu(x))),
        }
        if self.is_gated {
            for (index, &up) in ups.iter().enumerate() {
                let is_clamped = up.abs() > self.up_limit;
                let factor = if is_clamped { self.up_limit.copysign(up) } else { up } + self.up_offset;
                up_slopes[index] = if is_clamped { 0.0 } else { values[index] };
                values[index] *= factor;
                slopes[index] *= factor;
            }
        }
        (values, [slopes, up_slopes])
    }
}

/// NaN stays NaN, which `max` would lose.
#[inline(always)]
fn relu(x: f32) -> f32 {
    if x < 0.0 { 0.0 } else { x }
}

#[inline(always)]
fn silu(simd: impl Simd, x: f32, limit: f32, alpha: f32) -> (f32, f32) {
    let gate = if x > limit { limit } else { x };
    let share = sigmoid(simd, alpha * gate);
    let value = gate * share;
    (value, if x > limit { 0.0 } else { share + value * (alpha * (1.0 - share)) })
}

/// `(1 + tanh(u)) / 2` is `sigmoid(2u)`, which keeps its digits where the tanh is near -1.
#[inline(always)]
fn gelu_tanh(simd: impl Simd, x: f32) -> (f32, f32) {
    const LINEAR: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    const CUBIC: f32 = 0.044715 * LINEAR;
    // Past this the sigmoid is 0 or 1, and the square might overflow.
    let near = x.clamp(-20.0, 20.0);
    let share = sigmoid(simd, near * (LINEAR + CUBIC * near * near));
    (x * share, share + near * share * (1.0 - share) * (LINEAR + 3.0 * CUBIC * near * near))
}

#[inline(always)]
fn gelu(simd: impl Simd, x: f32) -> (f32, f32) {
    // The normal tail past |x| is `exp(-x^2 / 2) * t * P(t)`. P is a least-squares fit up to 14, good to 3e-7.
    const FIT: [f32; 8] =
        [0.035853103, -0.13796188, 0.14401126, -0.007802788, 0.107078984, 0.1091869, 0.12497663, 0.124657914];
    const DENSITY: f32 = 0.5 * std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::FRAC_1_SQRT_2;
    let (t, power) = (1.0 / (1.0 + 0.3125 * x.abs()), -0.5 * x * x);
    let bell = if power < -87.0 { 0.0 } else { exp(simd, power) };
    let tail = bell * t * FIT.iter().fold(0.0, |sum, &factor| simd.multiply_add_one(sum, t, factor));
    let share = if x < 0.0 { tail } else { 1.0 - tail };
    (x * share, share + x * bell * DENSITY)
}
