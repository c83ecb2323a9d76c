//! The experts and the layer. `J` is `2I`, and `W` the layer's hidden size.

use moe_core::*;

use super::{Argument, F32, Trial, WIDE};
use crate::suite::Outcome;

const TOKENS: Argument = (WIDE, "TH");
const WEIGHTS: Argument = (WIDE, "TK");
const GATE_UP: Argument = (WIDE, "EJH");
const DOWN: Argument = (WIDE, "EHI");
const SAVED: Argument = (F32, "RJ");

pub fn experts<B: Backend>(trial: &mut Trial<'_, B>) -> Outcome {
    let (device, routing, gated) = (trial.device, &trial.routing()?, Activation::SwiGlu);
    let inputs = [TOKENS, WEIGHTS, GATE_UP, DOWN, (WIDE, "EJ"), (WIDE, "EH")];
    trial.op("experts", [], inputs, |[], [x, weights, gate_up, down, first, second]| {
        let all = Experts::new(gate_up, down, gated)?.with_biases(first, second)?;
        moe_core::experts(device, x, &all, weights, routing).map(drop)
    })?;

    let scratch = |all: &Experts<'_, B>| Scratch::for_training(device, all, routing.rows(), DType::F32);
    let inputs = [TOKENS, WEIGHTS, GATE_UP, DOWN];
    trial.op("experts_into", [TOKENS], inputs, |[out], [x, weights, gate_up, down]| {
        let all = Experts::new(gate_up, down, gated)?;
        experts_into(device, out, x, &all, weights, routing, &mut scratch(&all)?)
    })?;
    trial.op("forward_into", [TOKENS, SAVED], inputs, |[out, saved], [x, weights, gate_up, down]| {
        let all = Experts::new(gate_up, down, gated)?;
        ExpertsPass::new(device, x, &all, weights, routing)?.forward_into(out, saved, &mut scratch(&all)?)
    })?;
    let more = [TOKENS, WEIGHTS, GATE_UP, DOWN, TOKENS, SAVED];
    trial.op("backward_into", inputs, more, |[grad_x, grad_weights, grad_gate_up, grad_down], inputs| {
        let [x, weights, gate_up, down, gradient, saved] = inputs;
        let all = Experts::new(gate_up, down, gated)?;
        let wanted = Gradients::new().input(grad_x).routing_weights(grad_weights);
        let wanted = wanted.parameter(Parameter::GateUp, grad_gate_up).parameter(Parameter::Down, grad_down);
        ExpertsPass::new(device, x, &all, weights, routing)?.backward_into(
            wanted,
            gradient,
            saved,
            &mut scratch(&all)?,
        )
    })
}

pub fn layer<B: Backend>(trial: &mut Trial<'_, B>) -> Outcome {
    let (device, [tokens, top_k], f32) = (trial.device, trial.sizes_of("TK"), DType::F32);
    let zeros = |axes| Tensor::zeros(device, f32, &trial.shape(axes));
    let (router, gate_up, down, right) = (zeros("EW")?, zeros("EJW")?, zeros("EWI")?, zeros("TW")?);
    let layer = Layer::new(router, Gate::softmax(top_k), gate_up, down, Activation::SwiGlu)?;
    trial.op("forward", [], [(WIDE, "aW")], |[], [x]| layer.forward(x).map(drop))?;
    trial.op("forward_taped", [], [(WIDE, "aW")], |[], [x]| layer.forward_taped(x).map(drop))?;

    let (mut workspace, mut scratch) = (layer.workspace(tokens, f32)?, layer.training_scratch(tokens, f32)?);
    let (mut tape, x, like_x) = (layer.tape(tokens, f32)?, (F32, "TW"), (WIDE, "TW"));
    trial.op("forward_into", [like_x], [x], |[out], [x]| layer.forward_into(out, x, &mut workspace))?;
    trial.op("forward_taped_into", [like_x], [x], |[out], [x]| {
        layer.forward_taped_into(out, x, &mut tape, &mut scratch)
    })?;

    let tape = layer.forward_taped(&right)?.1;
    trial
        .op("backward", [], [like_x, x], |[], [gradient, x]| layer.backward(gradient, x, &tape).map(drop))?;
    let (outputs, inputs) = ([like_x, (WIDE, "EW"), (WIDE, "EWI")], [like_x, (WIDE, "TE"), x]);
    trial.op(
        "backward_into",
        outputs,
        inputs,
        |[grad_x, grad_router, grad_down], [gradient, grad_logits, x]| {
            let wanted = Gradients::new()
                .input(grad_x)
                .parameter(Parameter::Router, grad_router)
                .parameter(Parameter::Down, grad_down);
            layer.backward_into(wanted, gradient, Some(grad_logits), x, &tape, &mut scratch)
        },
    )
}
