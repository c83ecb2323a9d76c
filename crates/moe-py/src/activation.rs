//! Activations by name, and as an op of their own.

use moe_core::internal::ActivationParts;
use moe_core::{Activation, Result, activate_backward_into, activate_into};
use pyo3::prelude::*;

use crate::device::on_device;
use crate::error::{invalid, to_python};
use crate::tensor::Foreign;

fn table(limit: f32, alpha: f32) -> [(&'static str, Activation); 11] {
    use Activation::*;
    [
        ("swiglu", SwiGlu),
        ("geglu", GeGlu),
        ("geglu_tanh", GeGluTanh),
        ("clamped_swiglu", ClampedSwiGlu { limit, alpha }),
        ("pre_clamped_swiglu", PreClampedSwiGlu { limit }),
        ("post_clamped_swiglu", PostClampedSwiGlu { limit }),
        ("soft_capped_swiglu", SoftCappedSwiGlu { gate_cap: alpha, up_cap: limit }),
        ("gelu", Gelu),
        ("gelu_tanh", GeluTanh),
        ("relu", Relu),
        ("relu_squared", ReluSquared),
    ]
}

pub fn parse_activation(name: &str, limit: f32, alpha: f32) -> Result<Activation> {
    let known = table(limit, alpha);
    let found = known.into_iter().find(|&(own, _)| own == name).map(|(_, activation)| activation);
    found.ok_or_else(|| {
        let names = known.map(|(name, _)| name).join(", ");
        invalid(format!("`activation` is {name:?}, expected one of {names}"))
    })
}

/// The arguments of [`parse_activation`] that give `activation`.
pub fn describe_activation(activation: Activation) -> (&'static str, f32, f32) {
    let ActivationParts { limit, alpha, .. } = ActivationParts::of(activation);
    let found = table(limit, alpha).into_iter().find(|&(_, own)| own == activation);
    (found.expect("the table has every activation").0, limit, alpha)
}

/// Whether the activation of this name takes a gate beside its input. An unknown name is refused.
#[pyfunction]
pub fn is_gated(activation: &str) -> PyResult<bool> {
    Ok(parse_activation(activation, 1.0, 1.0).map_err(to_python)?.operands() == 2)
}

#[pyfunction]
pub fn activate(
    py: Python<'_>,
    out: Foreign,
    x: Foreign,
    name: &str,
    limit: f32,
    alpha: f32,
) -> PyResult<()> {
    on_device!(py, x, |call| {
        let (mut out, x) = (call.lend("out", &out)?, call.lend("x", &x)?);
        activate_into(&call.device, out.output()?, x.view(), parse_activation(name, limit, alpha)?)
    })
}

#[pyfunction]
pub fn activate_backward(
    py: Python<'_>,
    out: Foreign,
    gradient: Foreign,
    x: Foreign,
    name: &str,
    limit: f32,
    alpha: f32,
) -> PyResult<()> {
    on_device!(py, x, |call| {
        let (mut out, activation) = (call.lend("out", &out)?, parse_activation(name, limit, alpha)?);
        let (gradient, x) = (call.lend("gradient", &gradient)?, call.lend("x", &x)?);
        activate_backward_into(&call.device, out.output()?, gradient.view(), x.view(), activation)
    })
}
