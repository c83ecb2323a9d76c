//! What model families add to a layer: a selection bias, a shared expert, weighted inputs, and a capacity for each
//! sequence. Each is compared with the reference's experts, in f32.

use moe_core::DType::F32;
use moe_core::{Activation, Backend, Gate, GroupScore, Layer, Parameter, RoutingSpec};
use moe_cpu::reference::{self, ExpertsGradients};
use ndarray::{Array, Array2, ArrayD, Axis, Dimension};

use super::compare::{expect, expect_close};
use super::operands::Operands;
use super::placed::{download, upload};
use super::{Outcome, Scenario};
use crate::random::Random;

const SEQUENCES: usize = 3;
const HIDDEN: usize = 64;
const EXPERTS: usize = 8;

#[derive(Clone, Copy)]
struct Family {
    sequence: usize,
    gate: Gate,
    has_selection_bias: bool,
    /// Whether the shared expert has a gate, if there is one.
    shared: Option<bool>,
    weighs_inputs: bool,
    capacity: Option<usize>,
}

pub fn all<B: Backend>() -> Vec<Scenario<B>> {
    fn plain(sequence: usize, gate: Gate) -> Family {
        Family {
            sequence,
            gate,
            has_selection_bias: false,
            shared: None,
            weighs_inputs: false,
            capacity: None,
        }
    }
    fn deepseek(sequence: usize) -> Family {
        let gate = Gate::sigmoid(3).groups(4, 2, GroupScore::BestTwo).renormalize().scale(2.5);
        Family { has_selection_bias: true, shared: Some(false), ..plain(sequence, gate) }
    }
    vec![
        ("gated_shared_expert", |device| {
            Family { shared: Some(true), ..plain(50, Gate::softmax(2)) }.check(device)
        }),
        ("selection_bias", |device| deepseek(50).check(device)),
        ("selection_bias_decoding", |device| deepseek(1).check(device)),
        ("weighted_inputs", |device| {
            Family { weighs_inputs: true, shared: Some(false), ..plain(50, Gate::sigmoid(2)) }.check(device)
        }),
        ("sequence_capacity", |device| {
            Family { capacity: Some(9), ..plain(70, Gate::softmax(2).renormalize()) }.check(device)
        }),
        ("no_capacity_but_shared", |device| {
            Family { capacity: Some(0), shared: Some(true), ..plain(4, Gate::softmax(1)) }.check(device)
        }),
        ("no_tokens", |device| {
            Family { capacity: Some(1), weighs_inputs: true, ..deepseek(0) }.check(device)
        }),
    ]
}

/// A router and its experts on the host.
struct Branch {
    router: Array2<f64>,
    operands: Operands,
}

impl Branch {
    fn draw(random: &mut Random, width: usize, experts: usize) -> Self {
        let operands =
            Operands::draw(random, [0, HIDDEN, width, experts], [F32; 2], Activation::SwiGlu, false);
        Self { router: random.array(F32, (experts, HIDDEN), 0.2), operands }
    }

    /// The result, and the gradients. Each pair is taken as a token of its own, so that either side can be weighed.
    fn run(
        &self,
        [x, gradient]: [&Array2<f64>; 2],
        ids: &Array2<i64>,
        weights: &Array2<f64>,
        weighs_inputs: bool,
    ) -> Outcome<(Array2<f64>, ExpertsGradients<f64>)> {
        let ((tokens, top_k), pairs) = (ids.dim(), (ids.len(), 1));
        let by_pair = |rows: &Array2<f64>| {
            Array2::from_shape_fn((pairs.0, HIDDEN), |(pair, column)| rows[[pair / top_k, column]])
        };
        let by_token =
            |rows: Array2<f64>| Outcome::Ok(rows.to_shape((tokens, top_k, HIDDEN))?.sum_axis(Axis(1)));
        let (weights, ones) = (weights.to_shape(pairs)?.to_owned(), Array2::ones(pairs));
        let (before, after) = if weighs_inputs { (&weights, &ones) } else { (&ones, &weights) };
        let plan = reference::plan(ids.to_shape(pairs)?.view(), RoutingSpec::new(self.router.nrows()))?;

        let (experts, inputs) = (self.operands.reference(), by_pair(x) * before);
        let saved = experts.pre_activation(inputs.view(), &plan)?;
        let mut all =
            experts.backward(by_pair(gradient).view(), saved.view(), inputs.view(), after.view(), &plan)?;
        if weighs_inputs {
            all.weights = (&all.x * by_pair(x)).sum_axis(Axis(1)).insert_axis(Axis(1));
        }
        (all.weights, all.x) = (all.weights.to_shape(ids.dim())?.to_owned(), by_token(&all.x * before)?);
        Ok((by_token(experts.forward(inputs.view(), after.view(), &plan)?)?, all))
    }
}

impl Family {
    fn check<B: Backend>(&self, device: &B) -> Outcome {
        let (mut random, shape) = (Random::new(5), [SEQUENCES, self.sequence, HIDDEN]);
        let [x, gradient] = [(); 2].map(|()| random.array(F32, (SEQUENCES * self.sequence, HIDDEN), 1.0));
        let (routed, shared) = (Branch::draw(&mut random, 24, EXPERTS), Branch::draw(&mut random, 40, 1));
        let bias = self.has_selection_bias.then(|| random.array(F32, EXPERTS, 0.3));

        let tensor = |values: ArrayD<f64>| upload(device, F32, &values, values.shape());
        let parts = |Branch { router, operands: Operands { gate_up, down, .. } }: &Branch| {
            Outcome::Ok((
                tensor(router.clone().into_dyn())?,
                tensor(gate_up.clone().into_dyn())?,
                tensor(down.clone().into_dyn())?,
            ))
        };
        let (router, gate_up, down) = parts(&routed)?;
        let mut layer = Layer::new(router, self.gate, gate_up, down, Activation::SwiGlu)?;
        if let Some(bias) = &bias {
            layer = layer.with_selection_bias(tensor(bias.clone().into_dyn())?)?;
        }
        if let Some(has_gate) = self.shared {
            let (gate, gate_up, down) = parts(&shared)?;
            layer = layer.with_shared_expert(gate_up, down, has_gate.then_some(gate))?;
        }
        layer = if self.weighs_inputs { layer.weighing_inputs() } else { layer };
        layer = self.capacity.into_iter().fold(layer, Layer::with_sequence_capacity);

        let logits = x.dot(&routed.router.t());
        let (ids, weights) =
            reference::top_k(logits.view(), self.gate, bias.as_ref().map(|bias| bias.view()))?;
        let (mut y, all) = routed.run([&x, &gradient], &self.kept(&ids), &weights, self.weighs_inputs)?;
        let grad_logits =
            reference::top_k_backward(all.weights.view(), logits.view(), ids.view(), self.gate)?;
        let mut grad_x = all.x + grad_logits.dot(&routed.router);
        let mut expected = vec![
            (Parameter::Router, grad_logits.t().dot(&x).into_dyn()),
            (Parameter::GateUp, all.gate_up.into_dyn()),
            (Parameter::Down, all.down.into_dyn()),
        ];
        if let Some(has_gate) = self.shared {
            let weights = x
                .dot(&shared.router.t())
                .mapv(|logit| if has_gate { 1.0 / (1.0 + (-logit).exp()) } else { 1.0 });
            let (own, all) = shared.run([&x, &gradient], &Array2::zeros(weights.dim()), &weights, false)?;
            let grad_logits = all.weights * &weights * (1.0 - &weights);
            (y, grad_x) = (y + own, grad_x + all.x + grad_logits.dot(&shared.router));
            expected.extend(has_gate.then(|| (Parameter::SharedGate, grad_logits.t().dot(&x).into_dyn())));
            expected.extend([
                (Parameter::SharedGateUp, all.gate_up.into_dyn()),
                (Parameter::SharedDown, all.down.into_dyn()),
            ]);
        }

        let (x, gradient) = (upload(device, F32, &x, &shape)?, upload(device, F32, &gradient, &shape)?);
        let (taped, tape) = layer.forward_taped(&x)?;
        let gradients = layer.backward(&gradient, &x, &tape)?;
        expect_near("y", &download(device, &layer.forward(&x)?)?, &y.to_shape(shape)?.to_owned())?;
        expect_near("y with a tape", &download(device, &taped)?, &y.to_shape(shape)?.to_owned())?;
        expect_near(
            "gradient Input",
            &download(device, &gradients.input)?,
            &grad_x.to_shape(shape)?.to_owned(),
        )?;
        let listed = layer.parameters_mut().map(|(parameter, _)| parameter);
        expect(
            listed.eq(expected.iter().map(|(parameter, _)| *parameter)),
            "the layer lists its parameters",
        )?;
        expect(gradients.parameters.len() == expected.len(), "each parameter has a gradient")?;
        gradients.parameters.iter().zip(&expected).try_for_each(|((parameter, result), (_, expected))| {
            expect_near(&format!("gradient {parameter:?}"), &download(device, result)?, expected)
        })
    }

    /// `ids`, with -1 for the pairs that a sequence has no room for.
    fn kept(&self, ids: &Array2<i64>) -> Array2<i64> {
        let mut taken = [[0; EXPERTS]; SEQUENCES];
        let mut kept = ids.clone();
        for ((token, _), id) in kept.indexed_iter_mut() {
            let count = &mut taken[token / self.sequence][*id as usize];
            *count += 1;
            *id = if self.capacity.is_some_and(|capacity| *count > capacity) { -1 } else { *id };
        }
        kept
    }
}

/// The single ops have exact bounds. Here a missing or misplaced term is what matters.
fn expect_near<D: Dimension>(name: &str, results: &ArrayD<f64>, expected: &Array<f64, D>) -> Outcome {
    let largest = expected.fold(0.0, |largest: f64, value| largest.max(value.abs()));
    expect_close(name, F32, results, expected, &Array::from_elem(expected.raw_dim(), 1e-5 * largest))
}
