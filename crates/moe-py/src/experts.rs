//! The fused experts.

use moe_core::{
    ActivationFormat, Adapter, Experts, ExpertsPass, Gradients, Parameter, Result, Routing, RoutingSpec,
    Scratch, View, Weights,
};
use pyo3::prelude::*;

use crate::activation::parse_activation;
use crate::device::{Call, Host, Lent, on_device};
use crate::error::invalid;
use crate::fp8::Fp8Copy;
use crate::quantized::{LentWeights, Operand, parse_activation_format};
use crate::tensor::Foreign;

/// What both passes take: the tokens, ids and routing weights; the two projections; their biases; their adapters'
/// factors; the activation; and the format of the rows.
///
/// It is a plain tuple because a derived extractor would turn any exception, even an interrupt, into a `TypeError`.
type Arguments = (
    [Foreign; 3],
    [Operand; 2],
    [Option<Foreign>; 2],
    [Option<[Foreign; 2]>; 2],
    (String, f32, f32),
    Option<String>,
);

/// The parameters that a backward pass has outputs for, after those of the tokens and the routing weights.
const PARAMETERS: [Parameter; 8] = {
    use Parameter::*;
    [GateUp, Down, GateUpBias, DownBias, GateUpLoraA, GateUpLoraB, DownLoraA, DownLoraB]
};

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Forward,
    Backward,
}

struct Inputs<'a, B: Host> {
    x: View<'a, B>,
    experts: &'a Experts<'a, B>,
    weights: View<'a, B>,
    routing: &'a Routing<B>,
    adapters: [Option<Adapter<'a, B>>; 2],
}

/// Plans the routing, and gives `run` what it needs.
fn with_inputs<B: Host>(
    call: &Call<B>,
    arguments: &Arguments,
    direction: Direction,
    run: impl FnOnce(Inputs<'_, B>) -> Result<()>,
) -> Result<()> {
    let ([x, ids, weights], [gate_up, down], biases, factors, (activation, limit, alpha), format) = arguments;
    let format = parse_activation_format(format.as_deref())?;
    let (x, weights) = (call.lend("x", x)?, call.lend("weights", weights)?);
    let lent = [LentWeights::new(call, "gate_up", gate_up)?, LentWeights::new(call, "down", down)?];
    let (gate_up, down) = (lent[0].weights()?, lent[1].weights()?);
    let activation = parse_activation(activation, *limit, *alpha)?;
    let experts = Experts::new(gate_up, down, activation)?;

    // The copies last for this call alone, so none can be stale, however the weights are changed.
    let copy = |weights| match weights {
        Weights::Dense(values) if format == ActivationFormat::Fp8 => {
            Fp8Copy::new(&call.device, values, direction == Direction::Backward).map(Some)
        }
        _ => Ok(None),
    };
    let copies = [copy(gate_up)?, copy(down)?];
    let experts = Fp8Copy::apply(&copies, experts)?.with_activation_format(format)?;
    let biases = (call.optional("gate_up_bias", &biases[0])?, call.optional("down_bias", &biases[1])?);
    let experts = &match &biases {
        (Some(gate_up), Some(down)) => experts.with_biases(gate_up.view(), down.view())?,
        (None, None) => experts,
        _ => return Err(invalid("`gate_up_bias` and `down_bias` must be given together".into())),
    };
    let lend_factors = |name, factors: &Option<[Foreign; 2]>| -> Result<Option<[Lent<B>; 2]>> {
        factors.as_ref().map(|[a, b]| Ok([call.lend(name, a)?, call.lend(name, b)?])).transpose()
    };
    let factors = [lend_factors("gate_up_lora", &factors[0])?, lend_factors("down_lora", &factors[1])?];
    let adapters = factors.each_ref().map(|own| own.as_ref().map(|[a, b]| Adapter::new(a.view(), b.view())));
    let routing =
        &Routing::new(&call.device, call.lend("ids", ids)?.view(), RoutingSpec::new(experts.count()))?;
    run(Inputs { x: x.view(), experts, weights: weights.view(), routing, adapters })
}

/// `pre_activation` is for the backward pass. With adapters it is always given, and so is `reduced`.
#[pyfunction]
pub fn experts(
    py: Python<'_>,
    out: Foreign,
    pre_activation: Option<Foreign>,
    reduced: Option<Foreign>,
    arguments: Arguments,
) -> PyResult<()> {
    on_device!(py, out, |call| with_inputs(call, &arguments, Direction::Forward, |inputs| {
        let Inputs { x, experts, weights, routing, adapters: [gate_up, down] } = inputs;
        let (device, mut out) = (&call.device, call.lend("out", &out)?);
        let pass = ExpertsPass::new(device, x, experts, weights, routing)?;
        let scratch = || Scratch::for_experts(device, experts, routing.rows(), x.dtype());
        match (call.optional("pre_activation", &pre_activation)?, call.optional("reduced", &reduced)?) {
            (Some(mut saved), Some(mut reduced)) => {
                let pass = pass.with_lora(gate_up, down)?;
                let saved = [saved.output()?, reduced.output()?];
                pass.forward_into(out.output()?, saved, &mut Scratch::for_lora(&pass)?)
            }
            (Some(mut saved), None) => pass.forward_into(out.output()?, saved.output()?, &mut scratch()?),
            (None, _) => {
                moe_core::experts_into(device, out.output()?, x, experts, weights, routing, &mut scratch()?)
            }
        }
    }))
}

/// `outputs` are the gradients of the tokens, of the routing weights, and of [`PARAMETERS`].
#[pyfunction]
pub fn experts_backward(
    py: Python<'_>,
    outputs: [Option<Foreign>; 10],
    gradient: Foreign,
    pre_activation: Foreign,
    reduced: Option<Foreign>,
    arguments: Arguments,
) -> PyResult<()> {
    on_device!(py, gradient, |call| with_inputs(call, &arguments, Direction::Backward, |inputs| {
        let Inputs { x, experts, weights, routing, adapters: [gate_up, down] } = inputs;
        let mut outputs = outputs.iter().map(|out| call.optional("out", out)).collect::<Result<Vec<_>>>()?;
        let mut gradients = Gradients::new();
        for (index, out) in outputs.iter_mut().enumerate() {
            let Some(out) = out.as_mut().map(|out| out.output()).transpose()? else { continue };
            gradients = match index {
                0 => gradients.input(out),
                1 => gradients.routing_weights(out),
                _ => gradients.parameter(PARAMETERS[index - 2], out),
            };
        }
        let (gradient, saved) =
            (call.lend("gradient", &gradient)?, call.lend("pre_activation", &pre_activation)?);
        let pass = ExpertsPass::new(&call.device, x, experts, weights, routing)?;
        let Some(reduced) = call.optional("reduced", &reduced)? else {
            let scratch = &mut Scratch::for_training(&call.device, experts, routing.rows(), x.dtype())?;
            return pass.backward_into(gradients, gradient.view(), saved.view(), scratch);
        };
        let pass = pass.with_lora(gate_up, down)?;
        let scratch = &mut Scratch::for_lora_training(&pass)?;
        pass.backward_into(gradients, gradient.view(), [saved.view(), reduced.view()], scratch)
    }))
}
