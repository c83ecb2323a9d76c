//! What a layer with FP8 activations does besides its arithmetic: its copies, its shared expert, and bad tokens.

use moe_core::ActivationFormat::{Float, Fp8};
use moe_core::DType::{BF16, F32, I32};
use moe_core::{
    Activation, Backend, ExpertsPass, Gate, Gradients, Layer, OwnedWeights, Packing, Parameter, Routing,
    RoutingSpec, Scratch, Tensor, Weights, convert_into,
};
use moe_cpu::reference;
use ndarray::{Array2, Array3, ArrayD, Axis, Ix2};

use super::{Fp8Weights, Stored, expect_near, expect_relative_error};
use crate::packed::HostWeights;
use crate::random::Random;
use crate::suite::compare::{expect, expect_equal};
use crate::suite::data::round;
use crate::suite::operands::Operands;
use crate::suite::placed::{download, upload};
use crate::suite::refusals::{expect_refusal, refuses};
use crate::suite::{Outcome, Scenario};

/// The sizes of the named cases, so that a GPU needs no more kernels.
const HIDDEN: usize = 320;
const WIDTH: usize = 192;
const EXPERTS: usize = 2;
const TOKENS: usize = 20;

pub fn all<B: Backend>() -> Vec<Scenario<B>> {
    vec![
        ("repacked_weights_are_restored", repacked_weights_are_restored),
        ("a_stale_copy_is_refused_until_refreshed", a_stale_copy_is_refused_until_refreshed),
        ("shared_experts", shared_experts),
        ("both_passes_follow_the_reference", |device| follows_the_reference(device, false)),
        ("weighted_inputs", |device| follows_the_reference(device, true)),
        ("error_against_float_activations", error_against_float_activations),
        ("nan_and_infinity_stay_in_their_token", nan_and_infinity_stay_in_their_token),
    ]
}

fn draw_operands(experts: usize, seed: u64) -> Operands {
    Operands::draw(
        &mut Random::new(seed),
        [TOKENS, HIDDEN, WIDTH, experts],
        [BF16; 2],
        Activation::SwiGlu,
        false,
    )
}

fn projections<B: Backend>(
    device: &B,
    stored: Stored,
    operands: &mut Operands,
) -> Outcome<[OwnedWeights<B>; 2]> {
    let [gate_up, down] = Fp8Weights::draw(device, [stored; 2], operands, 0)?.quantized;
    let dense = |values: &Array3<f64>| upload(device, BF16, values, values.shape()).map(Into::into);
    Ok([
        gate_up.map_or_else(|| dense(&operands.gate_up), Ok)?,
        down.map_or_else(|| dense(&operands.down), Ok)?,
    ])
}

/// With float activations. Each token goes to one expert.
fn layer_of<B: Backend>(device: &B, stored: Stored, operands: &mut Operands) -> Outcome<Layer<B>> {
    let [gate_up, down] = projections(device, stored, operands)?;
    let router = Random::new(9).array(BF16, (EXPERTS, HIDDEN), 0.05);
    Ok(Layer::new(matrix(device, &router)?, Gate::softmax(1), gate_up, down, Activation::SwiGlu)?)
}

fn matrix<B: Backend>(device: &B, values: &Array2<f64>) -> Outcome<Tensor<B>> {
    upload(device, BF16, values, values.shape())
}

/// The output, and the gradient of `x`.
fn both_passes<B: Backend>(
    layer: &Layer<B>,
    x: &Array2<f64>,
    gradient: &Array2<f64>,
) -> Outcome<[ArrayD<f64>; 2]> {
    let (device, x) = (layer.device(), matrix(layer.device(), x)?);
    let (y, tape) = layer.forward_taped(&x)?;
    let gradients = layer.backward(&matrix(device, gradient)?, &x, &tape)?;
    Ok([download(device, &y)?, download(device, &gradients.input)?])
}

fn expect_same_results<B: Backend>(layer: &Layer<B>, other: &Layer<B>) -> Outcome {
    let x = draw_operands(0, 5).x;
    let (results, expected) = (both_passes(layer, &x, &x)?, both_passes(other, &x, &x)?);
    expect_equal("y", &results[0], &expected[0])?;
    expect_equal("the input's gradient", &results[1], &expected[1])
}

fn repacked_weights_are_restored<B: Backend>(device: &B) -> Outcome {
    for stored in [Stored::BlockScales, Stored::RowScales, Stored::Mxfp4, Stored::WideMxfp4] {
        let layer = || layer_of(device, stored, &mut draw_operands(EXPERTS, 1));
        let restored = layer()?.repacked()?.with_activation_format(Fp8)?.repacked()?;
        let is_packed = |weights| matches!(weights, Weights::Packed(_));
        expect(
            [restored.experts().gate_up(), restored.experts().down()].into_iter().all(is_packed),
            "the weights stay packed",
        )?;
        expect_same_results(&restored, &layer()?.with_activation_format(Fp8)?)?;

        let repacked = layer()?.repacked()?;
        if !is_packed(repacked.experts().down()) {
            expect_refusal(repacked.experts().with_activation_format(Fp8), "is repacked")?;
        }
    }
    Ok(())
}

fn with_shared<B: Backend>(layer: Layer<B>, stored: Stored, seed: u64) -> Outcome<Layer<B>> {
    let [gate_up, down] = projections(layer.device(), stored, &mut draw_operands(1, seed))?;
    Ok(layer.with_shared_expert(gate_up, down, None)?)
}

fn a_stale_copy_is_refused_until_refreshed<B: Backend>(device: &B) -> Outcome {
    let dense = |seed| {
        with_shared(
            layer_of(device, Stored::Dense, &mut draw_operands(EXPERTS, seed))?,
            Stored::Dense,
            seed + 1,
        )
    };
    let (mut layer, updated) =
        (dense(1)?.with_activation_format(Fp8)?, dense(3)?.with_activation_format(Fp8)?);
    let x = Tensor::zeros(device, BF16, &[TOKENS, HIDDEN])?;
    let (_, tape) = layer.forward_taped(&x)?;
    for ((_, out), (_, values)) in layer.parameters_mut().zip(updated.parameters()) {
        convert_into(device, out, values)?;
    }

    let (mut workspace, mut scratch) =
        (layer.workspace(TOKENS, BF16)?, layer.training_scratch(TOKENS, BF16)?);
    refuses(device, x.shape(), "is stale", |out| layer.forward_into(out, &x, &mut workspace))?;
    refuses(device, x.shape(), "is stale", |out| {
        layer.backward_into(Gradients::new().input(out), &x, None, &x, &tape, &mut scratch)
    })?;
    let borrowed = moe_core::experts(device, &x, &layer.experts(), tape.routing_weights(), tape.routing());
    expect_refusal(borrowed, "call `refresh_fp8_copies`")?;
    expect_refusal(layer.precompile(1, BF16), "is stale")?;
    expect(layer.experts().fp8_copy(Parameter::Down).is_none(), "a stale copy is not lent")?;
    layer.refresh_fp8_copies()?;
    expect_same_results(&layer, &updated)?;

    // Float activations need no copy, so none can be stale.
    layer.parameters_mut().for_each(drop);
    let layer = layer.with_activation_format(Float)?;
    expect(layer.experts().fp8_copy(Parameter::Down).is_none(), "the copies are freed")?;
    expect_same_results(&layer, &dense(3)?)
}

fn shared_experts<B: Backend>(device: &B) -> Outcome {
    use Stored::{BlockScales, Dense, Mxfp4};
    let routed = |stored| layer_of(device, stored, &mut draw_operands(EXPERTS, 1));
    let format_of = |layer: &Layer<B>| layer.shared_expert().map(|shared| shared.activation_format());
    let cases = [(Dense, Dense, Fp8), (BlockScales, Mxfp4, Fp8), (BlockScales, Dense, Float)];
    for (own, shared, format) in cases {
        let before = with_shared(routed(own)?, shared, 2)?.repacked()?.with_activation_format(Fp8)?;
        let after = with_shared(routed(own)?.with_activation_format(Fp8)?, shared, 2)?;
        expect(
            [format_of(&before), format_of(&after)] == [Some(format); 2],
            "the shared expert has its format",
        )?;

        // The layer must be the sum of its parts, each of which the cases check.
        let (x, ones) =
            (matrix(device, &draw_operands(0, 5).x)?, upload(device, F32, &[1.0; TOKENS], &[TOKENS, 1])?);
        let ids = Tensor::zeros(device, I32, &[TOKENS, 1])?;
        let routing = Routing::new(device, &ids, RoutingSpec::new(1))?;
        let expert = after.shared_expert().ok_or("there is no shared expert")?;
        let parts = [
            routed(own)?.with_activation_format(Fp8)?.forward(&x)?,
            moe_core::experts(device, &x, &expert, &ones, &routing)?,
        ];
        let sum = (download(device, &parts[0])? + download(device, &parts[1])?).into_dimensionality()?;
        for layer in [before, after] {
            expect_relative_error("y", &download(device, &layer.forward(&x)?)?, &sum, 0.0..1.0 / 128.0)?;
        }
    }
    let q8_0 = |shape| HostWeights::random(Packing::Q8_0, shape, 1, 0.1, 1)?.upload(device);
    let layer =
        routed(BlockScales)?.with_shared_expert(q8_0([1, 64, HIDDEN])?, q8_0([1, HIDDEN, 32])?, None)?;
    expect(
        format_of(&layer.with_activation_format(Fp8)?) == Some(Float),
        "another format keeps float activations",
    )
}

/// The routing weights and the plan of a call.
fn routing_of<B: Backend>(layer: &Layer<B>, x: &Array2<f64>) -> Outcome<(Array2<f64>, reference::Plan)> {
    let (_, tape) = layer.forward_taped(&matrix(layer.device(), x)?)?;
    let ids = download(layer.device(), tape.expert_ids())?.into_dimensionality::<Ix2>()?.mapv(|id| id as i64);
    let weights = download(layer.device(), tape.routing_weights())?.into_dimensionality()?;
    Ok((weights, reference::plan(ids.view(), RoutingSpec::new(EXPERTS))?))
}

/// Each token has one expert, so those that weigh their inputs are plain ones on tokens that carry their weights.
fn follows_the_reference<B: Backend>(device: &B, weighs_inputs: bool) -> Outcome {
    let (mut operands, tokens) = (draw_operands(EXPERTS, 1), 5 * TOKENS);
    let layer = layer_of(device, Stored::Dense, &mut operands)?.with_activation_format(Fp8)?;
    let layer = if weighs_inputs { layer.weighing_inputs() } else { layer };
    let [x, gradient] = [2, 3].map(|seed| Random::new(seed).array(BF16, (tokens, HIDDEN), 1.0));
    let (weights, plan) = routing_of(&layer, &x)?;
    let ones = Array2::ones(weights.dim());
    let (before, after) = if weighs_inputs { (weights, ones) } else { (ones, weights) };
    operands.use_fp8(device, &layer.experts(), [Stored::Dense; 2])?;
    let weighted = (&x * &before).mapv(|value| round(BF16, value));
    let experts = operands.reference().with_activation_format(Fp8);

    let x = matrix(device, &x)?;
    let (y, tape) = layer.forward_taped(&x)?;
    expect_near("y", &download(device, &y)?, &experts.forward(weighted.view(), after.view(), &plan)?)?;
    // Without the layer, so that the router adds nothing to the gradient.
    let (borrowed, mut grad_x) = (layer.experts(), Tensor::empty(device, BF16, x.shape())?);
    ExpertsPass::new(device, &x, &borrowed, tape.routing_weights(), tape.routing())?.backward_into(
        Gradients::new().input(&mut grad_x),
        &matrix(device, &gradient)?,
        tape.pre_activation(),
        &mut Scratch::for_training(device, &borrowed, tokens, BF16)?,
    )?;
    let saved = download(device, tape.pre_activation())?.into_dimensionality()?;
    let expected = experts.backward(gradient.view(), saved.view(), weighted.view(), after.view(), &plan)?;
    expect_near("the input's gradient", &download(device, &grad_x)?, &(expected.x * before))
}

/// Other libraries' FP8 layers are 4.2 to 4.8% from the dequantised result on such data.
fn error_against_float_activations<B: Backend>(device: &B) -> Outcome {
    let mut operands = draw_operands(EXPERTS, 1);
    let layer = layer_of(device, Stored::BlockScales, &mut operands)?.with_activation_format(Fp8)?;
    let x = Random::new(2).array(BF16, (5 * TOKENS, HIDDEN), 1.0);
    let (weights, plan) = routing_of(&layer, &x)?;
    let expected = operands.reference().forward(x.view(), weights.view(), &plan)?;
    expect_relative_error(
        "y",
        &download(device, &layer.forward(&matrix(device, &x)?)?)?,
        &expected,
        0.04..0.05,
    )
}

fn nan_and_infinity_stay_in_their_token<B: Backend>(device: &B) -> Outcome {
    let bad = [(0, 3, f64::INFINITY), (7, HIDDEN - 1, f64::NEG_INFINITY), (TOKENS - 1, 130, f64::NAN)];
    let spoil = |rows: &Array2<f64>| {
        let mut spoiled = rows.clone();
        for &(token, column, value) in bad.iter().filter(|bad| bad.0 < rows.nrows()) {
            spoiled[[token, column]] = value;
        }
        spoiled
    };
    // Every element of a bad token must be NaN. The others may change in their last bits, since a kernel may step
    // aside for values that it cannot take.
    let expect_contained = |name, results: &ArrayD<f64>, clean: &ArrayD<f64>| {
        expect(clean.iter().all(|value| value.is_finite()), "clean tokens give finite results")?;
        let mut others = results.clone();
        for &(token, ..) in bad.iter().filter(|bad| bad.0 < clean.shape()[0]) {
            let own = results.index_axis(Axis(0), token).to_owned();
            expect_equal(name, &own, &own.mapv(|_| f64::NAN))?;
            others.index_axis_mut(Axis(0), token).assign(&clean.index_axis(Axis(0), token));
        }
        expect_relative_error(name, &others, &clean.clone().into_dimensionality()?, 0.0..0.01)
    };
    for (stored, tokens) in
        [(Stored::Dense, 1), (Stored::Dense, TOKENS), (Stored::Dense, 600), (Stored::Mxfp4, TOKENS)]
    {
        let layer = layer_of(device, stored, &mut draw_operands(EXPERTS, 1))?.with_activation_format(Fp8)?;
        let x = Random::new(2).array(BF16, (tokens, HIDDEN), 1.0);
        let clean = matrix(device, &x)?;
        let (_, tape) = layer.forward_taped(&clean)?;
        // The routing is that of the clean tokens, so that the router's own NaN hides nothing.
        let (experts, spoiled) = (layer.experts(), matrix(device, &spoil(&x))?);
        let forward = |x| {
            download(device, &moe_core::experts(device, x, &experts, tape.routing_weights(), tape.routing())?)
        };
        expect_contained("y", &forward(&spoiled)?, &forward(&clean)?)?;
        if stored == Stored::Dense {
            let backward = |gradient| download(device, &layer.backward(gradient, &clean, &tape)?.input);
            expect_contained("the input's gradient", &backward(&spoiled)?, &backward(&clean)?)?;
        }
    }
    Ok(())
}
