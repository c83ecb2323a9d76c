//! The fused experts.

use moe_core::{
    Activation, Experts, ExpertsPass, Gradients, Parameter, Result, Routing, RoutingSpec, Scratch,
};
use pyo3::prelude::*;

use crate::device::{Call, Host, on_device};
use crate::error::{invalid, to_python};
use crate::tensor::Foreign;

/// The tensors and settings that both passes take, in the order of the schema.
///
/// It is a plain tuple because a derived extractor would turn any exception, even an interrupt, into a `TypeError`.
type Arguments =
    (Foreign, Foreign, Foreign, Foreign, Foreign, Option<Foreign>, Option<Foreign>, String, f32, f32);

fn parse_activation(name: &str, limit: f32, alpha: f32) -> Result<Activation> {
    use Activation::*;
    let known = [
        ("swiglu", SwiGlu),
        ("geglu", GeGlu),
        ("geglu_tanh", GeGluTanh),
        ("clamped_swiglu", ClampedSwiGlu { limit, alpha }),
        ("gelu", Gelu),
        ("gelu_tanh", GeluTanh),
        ("relu", Relu),
        ("relu_squared", ReluSquared),
    ];
    let found = known.into_iter().find(|&(own, _)| own == name).map(|(_, activation)| activation);
    found.ok_or_else(|| {
        invalid(format!(
            "`activation` is {name:?}, expected one of {}",
            known.map(|(name, _)| name).join(", ")
        ))
    })
}

/// Whether the activation of this name takes a gate beside its input. An unknown name is refused.
#[pyfunction]
pub fn is_gated(activation: &str) -> PyResult<bool> {
    Ok(parse_activation(activation, 1.0, 1.0).map_err(to_python)?.operands() == 2)
}

/// Plans the routing, and gives `run` what it needs.
fn with_inputs<B: Host>(
    call: &Call<B>,
    arguments: &Arguments,
    run: impl FnOnce(Inputs<'_, B>) -> Result<()>,
) -> Result<()> {
    let (x, ids, weights, gate_up, down, gate_up_bias, down_bias, activation, limit, alpha) = arguments;
    let (x, weights) = (call.lend("x", x)?, call.lend("weights", weights)?);
    let (gate_up, down) = (call.lend("gate_up", gate_up)?, call.lend("down", down)?);
    let biases = (call.optional("gate_up_bias", gate_up_bias)?, call.optional("down_bias", down_bias)?);
    let experts = Experts::new(gate_up.view(), down.view(), parse_activation(activation, *limit, *alpha)?)?;
    let experts = &match &biases {
        (Some(gate_up), Some(down)) => experts.with_biases(gate_up.view(), down.view())?,
        (None, None) => experts,
        _ => return Err(invalid("`gate_up_bias` and `down_bias` must be given together".into())),
    };
    let routing =
        &Routing::new(&call.device, call.lend("ids", ids)?.view(), RoutingSpec::new(experts.count()))?;
    run(Inputs { x: x.view(), experts, weights: weights.view(), routing })
}

struct Inputs<'a, B: Host> {
    x: moe_core::View<'a, B>,
    experts: &'a Experts<'a, B>,
    weights: moe_core::View<'a, B>,
    routing: &'a Routing<B>,
}

#[pyfunction]
pub fn experts(
    py: Python<'_>,
    out: Foreign,
    pre_activation: Option<Foreign>,
    arguments: Arguments,
) -> PyResult<()> {
    on_device!(py, out, |call| with_inputs(call, &arguments, |Inputs { x, experts, weights, routing }| {
        let (device, mut out) = (&call.device, call.lend("out", &out)?);
        let pass = ExpertsPass::new(device, x, experts, weights, routing)?;
        let scratch = &mut Scratch::for_experts(device, experts, routing.rows(), x.dtype())?;
        match call.optional("pre_activation", &pre_activation)? {
            Some(mut saved) => pass.forward_into(out.output()?, saved.output()?, scratch),
            None => moe_core::experts_into(device, out.output()?, x, experts, weights, routing, scratch),
        }
    }))
}

/// `outputs` are the gradients of the tokens, of the routing weights, of the two projections and of their biases.
#[pyfunction]
pub fn experts_backward(
    py: Python<'_>,
    outputs: [Option<Foreign>; 6],
    gradient: Foreign,
    pre_activation: Foreign,
    arguments: Arguments,
) -> PyResult<()> {
    on_device!(py, gradient, |call| with_inputs(
        call,
        &arguments,
        |Inputs { x, experts, weights, routing }| {
            let mut outputs =
                outputs.iter().map(|out| call.optional("out", out)).collect::<Result<Vec<_>>>()?;
            let mut gradients = Gradients::new();
            for (index, out) in outputs.iter_mut().enumerate() {
                let Some(out) = out.as_mut().map(|out| out.output()).transpose()? else { continue };
                use Parameter::*;
                gradients = match index {
                    0 => gradients.input(out),
                    1 => gradients.routing_weights(out),
                    _ => gradients.parameter([GateUp, Down, GateUpBias, DownBias][index - 2], out),
                };
            }
            let (gradient, saved) =
                (call.lend("gradient", &gradient)?, call.lend("pre_activation", &pre_activation)?);
            let pass = ExpertsPass::new(&call.device, x, experts, weights, routing)?;
            let scratch = &mut Scratch::for_training(&call.device, experts, routing.rows(), x.dtype())?;
            pass.backward_into(gradients, gradient.view(), saved.view(), scratch)
        }
    ))
}
