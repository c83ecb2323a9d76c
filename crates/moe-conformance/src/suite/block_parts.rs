//! What some families put around the experts: norms, latent projections, a scale for each expert, and the caller's own
//! choice of experts. Each layer is compared with the same steps in the reference.

use std::collections::HashMap;

use moe_core::DType::{self, BF16, F32, I64};
use moe_core::Parameter::{self, *};
use moe_core::{Activation, Backend, Gate, Gradients, Layer, NormPlace, RoutingSpec, Tensor};
use moe_cpu::reference;
use ndarray::{Array2, ArrayD, ArrayView, Axis, Dimension, Ix1, Ix2};

use super::compare::{expect, expect_close, expect_equal};
use super::data::{POST_CLAMPED, PRE_CLAMPED, SOFT_CAPPED};
use super::placed::{download, upload};
use super::{Outcome, Scenario};
use crate::random::Random;

const HIDDEN: usize = 64;
const LATENT: usize = 40;
const WIDTH: usize = 24;
const EXPERTS: usize = 8;
const EPSILON: f32 = 0.125;
const NORMS: [(Parameter, NormPlace); 4] = [
    (RouterNorm, NormPlace::Router),
    (ExpertsInputNorm, NormPlace::ExpertsInput),
    (ExpertsOutputNorm, NormPlace::ExpertsOutput),
    (OutputNorm, NormPlace::Output),
];
const EVERY_PART: &[Parameter] = &[
    RouterNorm,
    ExpertsInputNorm,
    ExpertsOutputNorm,
    OutputNorm,
    ToLatent,
    FromLatent,
    ExpertScales,
    SharedGateUp,
    SharedDown,
];

#[derive(Clone, Copy)]
struct Block {
    tokens: usize,
    dtype: DType,
    gate: Gate,
    /// Of the routed experts and of the shared one.
    activations: [Activation; 2],
    /// Those that it has beside the router and the routed experts.
    parts: &'static [Parameter],
    is_given_ids: bool,
}

pub fn all<B: Backend>() -> Vec<Scenario<B>> {
    fn block(tokens: usize, parts: &'static [Parameter], activations: [Activation; 2]) -> Block {
        Block {
            tokens,
            dtype: F32,
            gate: Gate::softmax(3).renormalize(),
            activations,
            parts,
            is_given_ids: false,
        }
    }
    fn every_part(tokens: usize) -> Block {
        block(tokens, EVERY_PART, [SOFT_CAPPED, Activation::SwiGlu])
    }
    vec![
        ("gemma_4", |device| {
            block(
                50,
                &[RouterNorm, ExpertsInputNorm, ExpertsOutputNorm, ExpertScales],
                [Activation::GeGluTanh; 2],
            )
            .check(device)
        }),
        ("latent", |device| {
            block(50, &[ToLatent, FromLatent, SharedGateUp, SharedDown], [Activation::ReluSquared; 2])
                .check(device)
        }),
        ("given_ids", |device| {
            let plain = block(50, &[SharedGateUp, SharedDown], [PRE_CLAMPED, POST_CLAMPED]);
            Block { gate: Gate::sqrt_softplus(3).renormalize().scale(1.5), is_given_ids: true, ..plain }
                .check(device)
        }),
        ("every_part", |device| Block { is_given_ids: true, ..every_part(50) }.check(device)),
        ("every_part_in_bf16", |device| Block { dtype: BF16, ..every_part(300) }.check(device)),
        ("every_part_decoding", |device| Block { dtype: BF16, ..every_part(1) }.check(device)),
        ("no_tokens", |device| every_part(0).check(device)),
    ]
}

/// A value for each parameter, or its gradient.
#[derive(Default)]
struct Values(HashMap<Parameter, ArrayD<f64>>);

impl Values {
    fn view<D: Dimension>(&self, parameter: Parameter) -> Option<ArrayView<'_, f64, D>> {
        self.0.get(&parameter)?.view().into_dimensionality().ok()
    }

    fn experts(
        &self,
        [gate_up, down]: [Parameter; 2],
        activation: Activation,
    ) -> Option<reference::Experts<'_, f64>> {
        Some(reference::Experts::new(self.view(gate_up)?, self.view(down)?, activation))
    }

    /// The norm or the product with this weight, or `x` itself without one.
    fn apply(&self, parameter: Parameter, x: &Array2<f64>) -> Outcome<Array2<f64>> {
        Ok(match (self.view::<Ix1>(parameter), self.view::<Ix2>(parameter)) {
            (Some(weight), _) => reference::rms_norm(x.view(), weight, EPSILON)?,
            (_, Some(weight)) => x.dot(&weight.t()),
            _ => x.clone(),
        })
    }

    /// Returns the gradient of the `x` of [`apply`](Self::apply), and puts that of the weight in `all`.
    fn back(
        &self,
        parameter: Parameter,
        gradient: &Array2<f64>,
        x: &Array2<f64>,
        all: &mut Self,
    ) -> Outcome<Array2<f64>> {
        if let Some(weight) = self.view::<Ix1>(parameter) {
            let [grad_x, terms] = reference::rms_norm_backward(gradient.view(), x.view(), weight, EPSILON)?;
            all.0.insert(parameter, terms.sum_axis(Axis(0)).into_dyn());
            return Ok(grad_x);
        }
        let Some(weight) = self.view::<Ix2>(parameter) else { return Ok(gradient.clone()) };
        all.0.insert(parameter, gradient.t().dot(x).into_dyn());
        Ok(gradient.dot(&weight))
    }
}

impl Block {
    fn draw(&self, random: &mut Random) -> Values {
        let inner = if self.parts.contains(&ToLatent) { LATENT } else { HIDDEN };
        let projected = self.activations[0].operands() * WIDTH;
        let draw = |&parameter: &Parameter| {
            let shape = match parameter {
                Router => vec![EXPERTS, HIDDEN],
                GateUp => vec![EXPERTS, projected, inner],
                Down => vec![EXPERTS, inner, WIDTH],
                SharedGateUp => vec![1, projected, HIDDEN],
                SharedDown => vec![1, HIDDEN, WIDTH],
                ToLatent => vec![LATENT, HIDDEN],
                FromLatent => vec![HIDDEN, LATENT],
                ExpertScales => vec![EXPERTS],
                ExpertsOutputNorm => vec![inner],
                _ => vec![HIDDEN],
            };
            let spread = if shape.len() == 1 { 1.0 } else { 0.15 };
            (parameter, random.array(self.dtype, shape, spread))
        };
        Values([Router, GateUp, Down].iter().chain(self.parts).map(draw).collect())
    }

    fn layer<B: Backend>(&self, device: &B, values: &Values) -> Outcome<Layer<B>> {
        let tensor = |parameter| {
            let (own, dtype) =
                (&values.0[&parameter], if parameter == ExpertScales { F32 } else { self.dtype });
            upload(device, dtype, own, own.shape())
        };
        let (has, [activation, shared]) = (|parameter| self.parts.contains(&parameter), self.activations);
        let (router, gate_up, down) = (tensor(Router)?, tensor(GateUp)?, tensor(Down)?);
        let mut layer = if has(ToLatent) {
            Layer::latent(
                router,
                self.gate,
                [tensor(ToLatent)?, tensor(FromLatent)?],
                gate_up,
                down,
                activation,
            )?
        } else {
            Layer::new(router, self.gate, gate_up, down, activation)?
        };
        for (parameter, place) in NORMS.into_iter().filter(|&(parameter, _)| has(parameter)) {
            layer = layer.with_norm(place, tensor(parameter)?, EPSILON)?;
        }
        if has(ExpertScales) {
            layer = layer.with_expert_scales(tensor(ExpertScales)?)?;
        }
        if has(SharedDown) {
            layer = layer
                .with_shared_expert(tensor(SharedGateUp)?, tensor(SharedDown)?, None)?
                .with_shared_activation(shared)?;
        }
        Ok(layer)
    }

    /// The output and the gradient of `x`, and the gradients of the parameters.
    fn expected(
        &self,
        values: &Values,
        [x, gradient]: [&Array2<f64>; 2],
        ids: &Array2<i64>,
    ) -> Outcome<([Array2<f64>; 2], Values)> {
        let router_input = values.apply(RouterNorm, x)?;
        let logits = values.apply(Router, &router_input)?;
        let unscaled = reference::weigh_choices(logits.view(), ids.view(), self.gate)?;
        let scale_of =
            |id: i64| values.view::<Ix1>(ExpertScales).and_then(|scales| scales.get(id as usize).copied());
        let scales = ids.mapv(|id| scale_of(id).unwrap_or(1.0));
        let (weights, plan) = (&unscaled * &scales, reference::plan(ids.view(), RoutingSpec::new(EXPERTS))?);
        let experts = values.experts([GateUp, Down], self.activations[0]).ok_or("there are no experts")?;
        let normed_input = values.apply(ExpertsInputNorm, x)?;
        let input = values.apply(ToLatent, &normed_input)?;
        let output = experts.forward(input.view(), weights.view(), &plan)?;
        let normed_output = values.apply(ExpertsOutputNorm, &output)?;
        let mut sum = values.apply(FromLatent, &normed_output)?;
        let (shared, ones) =
            (values.experts([SharedGateUp, SharedDown], self.activations[1]), Array2::ones((self.tokens, 1)));
        let every_token = reference::plan(Array2::zeros(ones.dim()).view(), RoutingSpec::new(1))?;
        if let Some(shared) = &shared {
            sum += &shared.forward(x.view(), ones.view(), &every_token)?;
        }

        let mut all = Values::default();
        let grad_sum = values.back(OutputNorm, gradient, &sum, &mut all)?;
        let gradient = values.back(FromLatent, &grad_sum, &normed_output, &mut all)?;
        let gradient = values.back(ExpertsOutputNorm, &gradient, &output, &mut all)?;
        let saved = experts.pre_activation(input.view(), &plan)?;
        let routed = experts.backward(gradient.view(), saved.view(), input.view(), weights.view(), &plan)?;
        let gradient = values.back(ToLatent, &routed.x, &normed_input, &mut all)?;
        let mut grad_x = values.back(ExpertsInputNorm, &gradient, x, &mut all)?;
        let gradient = reference::top_k_backward(
            (&routed.weights * scales).view(),
            logits.view(),
            ids.view(),
            self.gate,
        )?;
        let gradient = values.back(Router, &gradient, &router_input, &mut all)?;
        grad_x += &values.back(RouterNorm, &gradient, x, &mut all)?;
        let terms = routed.weights * unscaled;
        let grad_scales = ArrayD::from_shape_fn(vec![EXPERTS], |expert| {
            (&terms * ids.mapv(|id| f64::from(id == expert[0] as i64))).sum()
        });
        all.0.extend([
            (GateUp, routed.gate_up.into_dyn()),
            (Down, routed.down.into_dyn()),
            (ExpertScales, grad_scales),
        ]);
        if let Some(shared) = &shared {
            let saved = shared.pre_activation(x.view(), &every_token)?;
            let own = shared.backward(grad_sum.view(), saved.view(), x.view(), ones.view(), &every_token)?;
            grad_x += &own.x;
            all.0.extend([(SharedGateUp, own.gate_up.into_dyn()), (SharedDown, own.down.into_dyn())]);
        }
        Ok(([values.apply(OutputNorm, &sum)?, grad_x], all))
    }

    fn check<B: Backend>(&self, device: &B) -> Outcome {
        let (Self { tokens, dtype, .. }, mut random) = (*self, Random::new(5));
        let values = self.draw(&mut random);
        let [x, gradient] = [(); 2].map(|()| random.array(dtype, (tokens, HIDDEN), 1.0));
        let given = Array2::from_shape_simple_fn((tokens, self.gate.top_k()), || {
            random.below(EXPERTS + 1) as f64 - 1.0
        });
        let (own_x, own_gradient) =
            (upload(device, dtype, &x, x.shape())?, upload(device, dtype, &gradient, x.shape())?);
        let (layer, own_ids) = (self.layer(device, &values)?, upload(device, I64, &given, given.shape())?);

        // The tape and the scratch have room to spare, as they do in a training loop.
        let (mut tape, mut scratch) =
            (layer.tape(tokens + 3, dtype)?, layer.training_scratch(tokens + 3, dtype)?);
        let mut taped = Tensor::empty(device, dtype, x.shape())?;
        let y = if self.is_given_ids {
            layer.routed_by(&own_ids).forward_taped_into(&mut taped, &own_x, &mut tape, &mut scratch)?;
            layer.routed_by(&own_ids).forward(&own_x)?
        } else {
            layer.forward_taped_into(&mut taped, &own_x, &mut tape, &mut scratch)?;
            layer.forward(&own_x)?
        };
        // The logits are checked here, and the suite of `router` judges the choice that follows from them.
        let ids = download(device, tape.expert_ids())?;
        let logits = values.apply(Router, &values.apply(RouterNorm, &x)?)?.into_dyn();
        self.expect_near("logits", &download(device, tape.logits())?, &logits)?;
        if self.is_given_ids {
            expect_equal("expert_ids", &ids, &given)?;
        }
        let ids = ids.into_dimensionality::<Ix2>()?.mapv(|id| id as i64);
        let (matrices, expected) = self.expected(&values, [&x, &gradient], &ids)?;
        let [expected_y, grad_x] = matrices.map(Array2::into_dyn);
        self.expect_near("y", &download(device, &y)?, &expected_y)?;
        self.expect_near("y with a tape", &download(device, &taped)?, &expected_y)?;

        let mut all = layer.backward(&own_gradient, &own_x, &tape)?;
        self.expect_near("gradient Input", &download(device, &all.input)?, &grad_x)?;
        expect(all.parameters.len() == values.0.len(), "each parameter has a gradient")?;
        // A second pass adds to the first, and does without the input's gradient.
        let wanted = all
            .parameters
            .iter_mut()
            .fold(Gradients::new(), |wanted, (parameter, out)| wanted.parameter(*parameter, out));
        layer.backward_into(wanted.accumulate(), &own_gradient, None, &own_x, &tape, &mut scratch)?;
        all.parameters.iter().try_for_each(|(parameter, result)| {
            self.expect_near(
                &format!("gradient {parameter:?}"),
                &download(device, result)?,
                &(&expected.0[parameter] * 2.0),
            )
        })
    }

    /// The single ops have exact bounds. Here a missing or misplaced term is what matters.
    fn expect_near(&self, name: &str, results: &ArrayD<f64>, expected: &ArrayD<f64>) -> Outcome {
        let largest = expected.fold(0.0, |largest: f64, value| largest.max(value.abs()));
        let share = if self.dtype == F32 { 1e-5 } else { 4e-2 };
        expect_close(name, F32, results, expected, &ArrayD::from_elem(expected.raw_dim(), share * largest))
    }
}
