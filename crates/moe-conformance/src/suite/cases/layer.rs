pub(super) mod fp8;

use moe_core::internal::scratch_buffers;
use moe_core::{
    Activation, ActivationFormat, Backend, DType, Gate, OwnedWeights, Parameter, RoutingSpec, Tape,
};
use moe_cpu::reference;
use ndarray::{Array1, Array2, Array3, Axis, Ix2};
use proptest::prelude::*;
use proptest::sample::select;

use super::plan::expect_plan;
use super::top_k_backward::through_top_k;
use crate::random::Random;
use crate::suite::backward::{Backward, Expected, Target};
use crate::suite::bounded::Bounded;
use crate::suite::compare::{FUNCTION_ERROR, expect_close, expect_equal, sum_error};
use crate::suite::data::{ACTIVATIONS, CLAMPED, GATES, WIDE_FLOATS, extent};
use crate::suite::fp8_mode::{Fp8Weights, Stored};
use crate::suite::operands::{Operands, used_rows};
use crate::suite::placed::{Placed, Placement, download, poison, run_twice, upload};
use crate::suite::{Case, Outcome};

/// A whole layer: inference, and both passes of training.
#[derive(Clone, Copy, Debug)]
pub struct Layer {
    /// Tokens, hidden size, width and experts.
    sizes: [usize; 4],
    gate: Gate,
    activation: Activation,
    /// Whether the router and the experts have biases.
    biased: bool,
    capacity_factor: Option<f64>,
    /// The projections, with FP8 activations.
    fp8: Option<[Stored; 2]>,
    /// Whether the logits have a gradient of their own.
    has_loss: bool,
    dtype: DType,
    placements: [Placement; 2],
    backward: Backward,
    seed: u64,
}

/// A layer's input and parameters on the host, and the reference's routing.
struct Problem {
    operands: Operands,
    router: Array2<f64>,
    router_bias: Array1<f64>,
    logits: Array2<f64>,
    ids: Array2<i64>,
    weights: Array2<f64>,
    plan: reference::Plan,
}

impl Case for Layer {
    const OP: &'static str = "layer";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = Self::plain;
        let (f32, bf16) = (DType::F32, DType::BF16);
        vec![
            ("no_tokens", Self { biased: true, ..case([0, 8, 8, 4], 2, bf16) }),
            ("fine_grained", case([700, 128, 64, 32], 8, bf16)),
            ("one_token", case([1, 256, 128, 32], 8, bf16)),
            ("sixteen_tokens", Self { biased: true, ..case([16, 128, 64, 600], 8, bf16) }),
            ("three_tokens", Self { biased: true, ..case([3, 96, 64, 40], 4, DType::F16) }),
            ("coarse", case([600, 64, 200, 3], 2, f32)),
            (
                "gpt_oss",
                Self {
                    activation: CLAMPED,
                    biased: true,
                    has_loss: true,
                    ..case([1100, 72, 72, 16], 4, bf16)
                },
            ),
            (
                "switch",
                Self {
                    gate: Gate::softmax(1),
                    activation: Activation::Relu,
                    capacity_factor: Some(1.0),
                    ..case([9000, 16, 32, 8], 1, f32)
                },
            ),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let choice = (1..12usize).prop_flat_map(|experts| (Just(experts), 1..=experts.min(4)));
        let options =
            (select(&ACTIVATIONS), select(&GATES), any::<[bool; 3]>(), prop::option::weighted(0.3, 0.0..2.0));
        let memory = (select(&WIDE_FLOATS), Placement::strategy(), Backward::strategy());
        ([extent(64), extent(64), extent(64)], choice, options, memory, any::<u64>()).prop_map(
            |([tokens, hidden, width], (experts, top_k), options, (dtype, placements, backward), seed)| {
                let (activation, gate, [renormalize, biased, has_loss], capacity_factor) = options;
                let gate = gate(top_k);
                let (sizes, gate) =
                    ([tokens, hidden, width, experts], if renormalize { gate.renormalize() } else { gate });
                Self {
                    sizes,
                    gate,
                    activation,
                    biased,
                    capacity_factor,
                    fp8: None,
                    has_loss,
                    dtype,
                    placements,
                    backward,
                    seed,
                }
            },
        )
    }
}

impl Layer {
    fn plain(sizes: [usize; 4], top_k: usize, dtype: DType) -> Self {
        Self {
            sizes,
            gate: Gate::softmax(top_k).renormalize(),
            activation: Activation::SwiGlu,
            biased: false,
            capacity_factor: None,
            fp8: None,
            has_loss: false,
            dtype,
            placements: [Placement::Packed; 2],
            backward: Backward::all(dtype),
            seed: 1,
        }
    }

    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let (Self { sizes: [tokens, hidden, _, experts], dtype, .. }, mut problem) = (*self, self.draw()?);
        let (layer, mut random) = (self.build(device, &mut problem)?, Random::new(!self.seed));
        let gradient = random.array(dtype, (tokens, hidden), 1.0);
        problem.operands.note_gradient(device, &gradient)?;
        let Problem { operands, ids, weights, plan, .. } = &problem;
        let x = Placed::input(device, dtype, &operands.x, self.placements[0])?;
        let output = (dtype, operands.x.shape(), self.placements[1]);
        // A larger call on NaN comes first, and leaves the workspace and the tape dirty.
        let junk = || Placed::output(device, dtype, &[tokens + 3, hidden], Placement::Packed);

        let mut workspace = layer.workspace(tokens + 3, dtype)?;
        layer.forward_into(junk()?.view_mut(), junk()?.view(), &mut workspace)?;
        let [out] = run_twice(device, [output], |[out]| layer.forward_into(out, x.view(), &mut workspace))?;
        expect_equal("expert_ids", &download(device, workspace.expert_ids())?, &ids.mapv(|id| id as f64))?;
        let own_weights = download(device, workspace.routing_weights())?;
        let slack = weights * (2.0 * FUNCTION_ERROR + sum_error(experts));
        expect_close("expert_weights", DType::F32, &own_weights, weights, &slack)?;
        expect_plan(device, workspace.routing(), plan)?;
        let own_weights = own_weights.into_dimensionality::<Ix2>()?;
        let projected = operands.pre_activation(plan)?;
        operands.expect_inference((&out, dtype), &projected, &own_weights, plan)?;

        let (mut tape, mut scratch) =
            (layer.tape(tokens + 3, dtype)?, layer.training_scratch(tokens + 3, dtype)?);
        layer.forward_taped_into(junk()?.view_mut(), junk()?.view(), &mut tape, &mut scratch)?;
        let [out] = run_twice(device, [output], |[out]| {
            layer.forward_taped_into(out, x.view(), &mut tape, &mut scratch)
        })?;
        let saved = used_rows(download(device, tape.pre_activation())?, plan)?;
        operands.expect_training((&out, dtype), (&saved, &projected), &own_weights, plan)?;

        let loss_gradient = random.array(DType::F32, (tokens, experts), f64::from(self.has_loss));
        let mut expected = self.gradients(device, &problem, &tape, [&gradient, &loss_gradient, &saved])?;
        expected.retain(|own| match own.target {
            Target::Of(wanted @ (Parameter::GateUp | Parameter::Down)) => {
                self.fp8.is_none_or(|stored| stored[usize::from(wanted == Parameter::Down)] == Stored::Dense)
            }
            _ => true,
        });
        let gradient = Placed::input(device, dtype, &gradient, self.placements[1])?;
        let loss_gradient = Placed::optional(
            device,
            DType::F32,
            self.has_loss.then_some(&loss_gradient),
            self.placements[0],
        )?;
        self.backward.check(device, expected, |gradients| {
            scratch_buffers(&mut scratch).try_for_each(|buffer| poison(device, buffer))?;
            layer.backward_into(
                gradients,
                gradient.view(),
                loss_gradient.as_ref().map(Placed::view),
                x.view(),
                &tape,
                &mut scratch,
            )
        })
    }

    fn draw(&self) -> Outcome<Problem> {
        let (Self { sizes: [tokens, hidden, _, experts], dtype, .. }, mut random) =
            (*self, Random::new(self.seed));
        let mut operands = Operands::draw(&mut random, self.sizes, [dtype; 2], self.activation, self.biased);
        // On these grids the logits are exact in f32, so every back end must choose as the reference does, ties included.
        operands.x.mapv_inplace(|value| (value * 16.0).round() / 16.0);
        let router = random.array(dtype, (experts, hidden), 4.0).round() / 32.0;
        let router_bias = random.array(dtype, experts, 8.0 * f64::from(self.biased)).round() / 32.0;
        let logits = reference::linear(operands.x.view(), router.view())? + &router_bias;
        let (ids, weights) = reference::top_k(logits.view(), self.gate, None)?;
        let mut spec = RoutingSpec::new(experts);
        if let Some(factor) = self.capacity_factor {
            spec = spec.capacity(((factor * ids.len() as f64 / experts as f64) as usize).min(tokens));
        }
        let plan = reference::plan(ids.view(), spec)?;
        Ok(Problem { operands, router, router_bias, logits, ids, weights, plan })
    }

    fn build<B: Backend>(&self, device: &B, problem: &mut Problem) -> Outcome<moe_core::Layer<B>> {
        let Problem { operands, router, router_bias, .. } = problem;
        let fp8 = self.fp8.map(|stored| Fp8Weights::draw(device, stored, operands, self.seed)).transpose()?;
        let [gate_up, down] = fp8.map_or([None, None], |fp8| fp8.quantized);
        let weights = |quantized: Option<OwnedWeights<B>>, values: &Array3<f64>| {
            quantized.map_or_else(|| upload(device, self.dtype, values, values.shape()).map(Into::into), Ok)
        };
        let matrix = |values: &Array2<f64>| upload(device, self.dtype, values, values.shape());
        let mut layer = moe_core::Layer::new(
            matrix(router)?,
            self.gate,
            weights(gate_up, &operands.gate_up)?,
            weights(down, &operands.down)?,
            self.activation,
        )?;
        if self.biased {
            layer =
                layer.with_router_bias(upload(device, self.dtype, &*router_bias, router_bias.shape())?)?;
            layer = layer.with_biases(matrix(&operands.biases[0])?, matrix(&operands.biases[1])?)?;
        }
        if let Some(stored) = self.fp8 {
            layer = layer.repacked()?.with_activation_format(ActivationFormat::Fp8)?;
            operands.use_fp8(device, &layer.experts(), stored)?;
        }
        Ok(match self.capacity_factor {
            Some(factor) => layer.with_capacity_factor(factor)?,
            None => layer,
        })
    }

    fn gradients<B: Backend>(
        &self,
        device: &B,
        Problem { operands, router, logits, ids, plan, .. }: &Problem,
        tape: &Tape<B>,
        [gradient, loss_gradient, saved]: [&Array2<f64>; 3],
    ) -> Outcome<Vec<Expected>> {
        let [tokens, _, _, experts] = self.sizes;
        let weights = download(device, tape.routing_weights())?.into_dimensionality()?;
        let ([grad_x, grad_weights], parameters) =
            operands.gradients((gradient, self.dtype), saved, &weights, plan)?;
        let grad_logits = through_top_k(&grad_weights, logits, ids, self.gate)?
            .plus(&Bounded::exact(loss_gradient), ids.ncols())
            .rounded(self.dtype);
        let through_router =
            grad_logits.times(&Bounded::exact(router), experts, |left, right| Ok(left.dot(right)))?;
        // The experts' share is stored first, and the router's added to it.
        let grad_x = grad_x.rounded(self.backward.dtype).plus(&through_router, 1);
        let x = Bounded::exact(&operands.x);
        let grad_router = grad_logits.times(&x, tokens, |left, right| Ok(left.t().dot(right)))?;
        let grad_bias = grad_logits.times(&x, tokens, |left, _| Ok(left.sum_axis(Axis(0))))?;

        let mut expected = vec![
            Expected::new(Target::Input, grad_x),
            Expected::new(Target::RoutingWeights, grad_weights),
            Expected::new(Target::Of(Parameter::Router), grad_router),
        ];
        expected.extend(parameters);
        expected.push(Expected::new(Target::Of(Parameter::RouterBias), grad_bias));
        expected.truncate(if self.biased { 8 } else { 5 });
        Ok(expected)
    }
}
