//! NaN and infinities reach the outputs that they reach in the reference, and no others.
//!
//! A loss scaler looks for them in the gradients, so a kernel that drops one hides an overflow. Whether such an output
//! is NaN or infinite depends on the order of a sum, and is left open.

use moe_core::internal::Format;
use moe_core::{
    Activation, Backend, DType, Experts, ExpertsPass, Gate, Gradients, Packing, Parameter, RouterLosses,
    Scratch, Tensor, activate, activate_backward, top_k_backward,
};
use moe_cpu::reference;
use ndarray::{Array, Array1, Array2, ArrayD, Dimension, arr1};

use super::cases::{Ids, Plan};
use super::compare::{expect_close, expect_equal};
use super::data::{ACTIVATIONS, GATES, WIDE_FLOATS, round};
use super::operands::Operands;
use super::placed::{download, upload};
use super::quantized::Quantization;
use super::{Outcome, Suite};
use crate::random::Random;

const NON_FINITE: [f64; 3] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY];

pub(super) fn add_all<B: Backend>(suite: &mut Suite, device: &B) {
    for dtype in WIDE_FLOATS {
        suite.add(device, "non_finite", &format!("activations_{dtype}"), move |device| {
            ACTIVATIONS.into_iter().try_for_each(|activation| {
                activations(device, activation, dtype)
                    .map_err(|error| format!("{activation:?}: {error}").into())
            })
        });
    }
    // Few tokens take the GEMV kernels, and many the GEMM kernels.
    for (name, tokens) in [("one_token", 1), ("decoding", 3), ("long_groups", 300)] {
        let case = move |dtype, packing| SpoiledExperts { tokens, dtype, packing, is_repacked: false };
        let dense = [DType::F32, DType::BF16].map(|dtype| (dtype.to_string(), case(dtype, None)));
        // One format with an offset and one without: what a format adds is only its decoder.
        let packed = [Format::Mxfp4, Format::Q4K]
            .map(|format| (format.name().to_string(), case(DType::BF16, Some(format.packing()))));
        let repacked = packed
            .clone()
            .map(|(name, case)| (name + "_repacked", SpoiledExperts { is_repacked: true, ..case }));
        for (weights, case) in dense.into_iter().chain(packed).chain(repacked) {
            suite.add(device, "non_finite", &format!("experts_{weights}_{name}"), move |device| {
                case.check(device)
            });
        }
    }
    suite.add(device, "non_finite", "router", router);
}

/// The same elements must be finite as in `expected`, and those must be within their `slack` of it.
fn expect_same_reach<D: Dimension>(
    name: &str,
    (results, dtype): (&ArrayD<f64>, DType),
    expected: &Array<f64, D>,
    slack: impl Fn(f64) -> f64,
) -> Outcome {
    let expected = expected.mapv(|value| round(dtype, value)).into_dyn();
    let finite = |values: &ArrayD<f64>| values.mapv(|value| f64::from(value.is_finite()));
    expect_equal(&format!("whether {name} is finite"), &finite(results), &finite(&expected))?;
    let rest = |values: &ArrayD<f64>| values.mapv(|value| if value.is_finite() { value } else { 0.0 });
    let expected = rest(&expected);
    expect_close(name, dtype, &rest(results), &expected, &expected.mapv(slack))
}

/// [`expect_same_reach`] for sums. Their exact bounds are checked on finite inputs, so a share of the largest will do.
fn expect_sums<B: Backend, D: Dimension>(
    name: &str,
    result: &Tensor<B>,
    expected: &Array<f64, D>,
) -> Outcome {
    let largest =
        expected.iter().filter(|value| value.is_finite()).fold(0.0, |top, value| value.abs().max(top));
    let share = if result.dtype() == DType::F32 { 1e-4 } else { 3e-2 };
    expect_same_reach(name, (&download(result.device(), result)?, result.dtype()), expected, |_| {
        share * largest
    })
}

/// Every combination of special values as the gate, the up value and the gradient.
fn activations<B: Backend>(device: &B, activation: Activation, dtype: DType) -> Outcome {
    // The cube of 1e15 overflows f32, but the activation and its derivative do not.
    let special = [NON_FINITE.as_slice(), &[1e15, -1e15, 0.75, -0.5]].concat();
    let (count, width) = (special.len(), special.len().pow(2));
    let x = Array2::from_shape_fn((1 + NON_FINITE.len(), activation.operands() * width), |(_, column)| {
        round(dtype, special[if column < width { column / count } else { column % count }])
    });
    let gradient =
        Array2::from_shape_fn((x.nrows(), width), |(row, _)| NON_FINITE.get(row).copied().unwrap_or(1.0));
    let (own_x, own_gradient) =
        (upload(device, dtype, &x, x.shape())?, upload(device, dtype, &gradient, gradient.shape())?);
    let slack = |value: f64| 1e-2 * value.abs();

    let out = download(device, &activate(device, &own_x, activation)?)?;
    expect_same_reach("out", (&out, dtype), &reference::activate(x.view(), activation)?, slack)?;
    let grad_x = download(device, &activate_backward(device, &own_gradient, &own_x, activation)?)?;
    let expected = reference::activate_backward(gradient.view(), x.view(), activation)?;
    expect_same_reach("the input's gradient", (&grad_x, dtype), &expected, slack)
}

/// Which input of the experts has one bad value.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Spoiled {
    Token,
    Gradient,
    RoutingWeight,
    GateUp,
    Down,
}

#[derive(Clone, Copy)]
struct SpoiledExperts {
    tokens: usize,
    dtype: DType,
    packing: Option<Packing>,
    is_repacked: bool,
}

impl SpoiledExperts {
    fn check<B: Backend>(self, device: &B) -> Outcome {
        let trials = [
            (Spoiled::Token, f64::NAN, Activation::GeGluTanh),
            (Spoiled::Gradient, f64::INFINITY, Activation::SwiGlu),
            (Spoiled::Token, f64::INFINITY, Activation::SwiGlu),
            (Spoiled::RoutingWeight, f64::NAN, Activation::SwiGlu),
            (Spoiled::GateUp, f64::NAN, Activation::GeGluTanh),
            (Spoiled::Down, f64::NEG_INFINITY, Activation::SwiGlu),
        ];
        let count = if self.packing.is_some() { 2 + 2 * usize::from(self.is_repacked) } else { trials.len() };
        trials.into_iter().take(count).try_for_each(|(spoiled, value, activation)| {
            self.check_one(device, spoiled, value, activation)
                .map_err(|error| format!("{value} in {spoiled:?}: {error}").into())
        })
    }

    fn check_one<B: Backend>(
        self,
        device: &B,
        spoiled: Spoiled,
        value: f64,
        activation: Activation,
    ) -> Outcome {
        let Self { tokens, dtype, packing, is_repacked } = self;
        let size = packing.map_or(0, Packing::block).max(64);
        let (routing, plan) = Plan::packed(tokens, 2, 4, Ids::InTurn).build(device)?;
        let mut random = Random::new(7);
        let mut operands =
            Operands::draw(&mut random, [tokens, size, size, 4], [dtype; 2], activation, false);
        let packed = packing
            .map(|packing| {
                Quantization { is_repacked, ..Quantization::plain(packing) }.apply(device, &mut operands, 7)
            })
            .transpose()?;
        let (mut weights, mut gradient) =
            (random.array(DType::F32, (tokens, 2), 1.0), random.array(dtype, (tokens, size), 1.0));
        // Token 1 goes to the experts 2 and 3, and token 0 to the other two.
        let token = usize::from(tokens > 1);
        *match spoiled {
            Spoiled::Token => &mut operands.x[[token, 5]],
            Spoiled::Gradient => &mut gradient[[token, 5]],
            Spoiled::RoutingWeight => &mut weights[[token, 0]],
            Spoiled::GateUp => &mut operands.gate_up[[2 * token, 3, 5]],
            Spoiled::Down => &mut operands.down[[2 * token, 3, 5]],
        } = value;

        let matrix = |dtype, values: &Array2<f64>| upload(device, dtype, values, values.shape());
        let (x, own_weights) = (matrix(dtype, &operands.x)?, matrix(DType::F32, &weights)?);
        let dense = |values: &ndarray::Array3<f64>| upload(device, dtype, values, values.shape());
        let projections = match packed {
            Some(packed) => packed,
            None => [dense(&operands.gate_up)?.into(), dense(&operands.down)?.into()],
        };
        let experts = Experts::new(&projections[0], &projections[1], activation)?;
        let empty = |shape: &[usize]| Tensor::empty(device, dtype, shape);
        let (expected, all) = both_passes(&operands, &weights, &gradient, &plan)?;
        expect_sums("out", &moe_core::experts(device, &x, &experts, &own_weights, &routing)?, &expected)?;

        let pass = ExpertsPass::new(device, &x, &experts, &own_weights, &routing)?;
        let mut scratch = Scratch::for_training(device, &experts, routing.rows(), dtype)?;
        let (mut out, mut saved) = (empty(x.shape())?, empty(&[routing.rows(), 2 * size])?);
        pass.forward_into(&mut out, &mut saved, &mut scratch)?;
        expect_sums("out in training", &out, &expected)?;

        let (mut grad_x, mut grad_weights) = (empty(x.shape())?, empty(weights.shape())?);
        let (mut grad_gate_up, mut grad_down) =
            (empty(operands.gate_up.shape())?, empty(operands.down.shape())?);
        let mut wanted = Gradients::new().input(&mut grad_x).routing_weights(&mut grad_weights);
        if packing.is_none() {
            wanted = wanted
                .parameter(Parameter::GateUp, &mut grad_gate_up)
                .parameter(Parameter::Down, &mut grad_down);
        }
        pass.backward_into(wanted, &matrix(dtype, &gradient)?, &saved, &mut scratch)?;
        expect_sums("gradient Input", &grad_x, &all.x)?;
        expect_sums("gradient RoutingWeights", &grad_weights, &all.weights)?;
        if packing.is_none() {
            expect_sums("gradient GateUp", &grad_gate_up, &all.gate_up)?;
            expect_sums("gradient Down", &grad_down, &all.down)?;
        }
        Ok(())
    }
}

/// The reference's output and gradients. This is not generic, so that it is compiled once, and with optimisation.
fn both_passes(
    operands: &Operands,
    weights: &Array2<f64>,
    gradient: &Array2<f64>,
    plan: &reference::Plan,
) -> Outcome<(Array2<f64>, reference::ExpertsGradients<f64>)> {
    let (host, x) = (operands.reference(), operands.x.view());
    let pre_activation = host.pre_activation(x, plan)?;
    let gradients = host.backward(gradient.view(), pre_activation.view(), x, weights.view(), plan)?;
    Ok((host.forward(x, weights.view(), plan)?, gradients))
}

/// The gradient of the choice, and the losses with theirs.
fn router<B: Backend>(device: &B) -> Outcome {
    let mut gates = GATES.into_iter().flat_map(|gate| [gate(2), gate(2).renormalize()]);
    gates.try_for_each(|gate| one_router(device, gate).map_err(|error| format!("{gate:?}: {error}").into()))
}

fn one_router<B: Backend>(device: &B, gate: Gate) -> Outcome {
    let mut random = Random::new(11);
    let (mut logits, mut gradient) =
        (random.array(DType::F32, (6, 8), 1.0), random.array(DType::F32, (6, 2), 1.0));
    // Tokens with NaN in one logit and in all, and tokens with NaN and infinity in a weight's gradient.
    logits[[1, 3]] = f64::NAN;
    logits.row_mut(2).fill(f64::NAN);
    (gradient[[3, 0]], gradient[[4, 1]]) = (f64::NAN, f64::INFINITY);
    let ids = reference::top_k(logits.view(), gate, None)?.0;
    let own_logits = upload(device, DType::F32, &logits, logits.shape())?;
    let own_ids = upload(device, DType::I32, &ids.mapv(|id| id as f64), ids.shape())?;
    let own_gradient = upload(device, DType::F32, &gradient, gradient.shape())?;
    let grad_logits = top_k_backward(device, &own_gradient, &own_logits, &own_ids, gate)?;
    let expected = reference::top_k_backward(gradient.view(), logits.view(), ids.view(), gate)?;
    expect_sums("the logits' gradient", &grad_logits, &expected)?;

    let mut losses = RouterLosses::new(device, 8, gate)?;
    losses.measure(&own_logits, &own_ids, None)?;
    let mut grad_logits = Tensor::empty(device, DType::F32, logits.shape())?;
    losses.gradient_into(&mut grad_logits, &own_logits, None, 1.0, 1.0)?;
    let expected =
        reference::router_losses(logits.view(), ids.view(), Array1::from_elem(6, true).view(), gate)?;
    for (name, loss, expected) in [
        ("balance_loss", losses.balance_loss(), expected.balance_loss),
        ("z_loss", losses.z_loss(), expected.z_loss),
    ] {
        expect_same_reach(name, (&download(device, loss)?, DType::F32), &arr1(&[expected]), |_| 0.0)?;
    }
    expect_sums("the losses' gradient", &grad_logits, &(expected.balance_gradient + expected.z_gradient))
}
