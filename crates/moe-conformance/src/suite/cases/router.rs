use moe_core::{Activation, Backend, DType, Gate, GroupScore, Layer, RoutingSpec, Tensor, top_k};
use moe_cpu::reference;
use ndarray::{Array2, Ix2};
use proptest::prelude::*;
use proptest::sample::select;

use super::plan::expect_plan;
use crate::random::Random;
use crate::suite::compare::{FUNCTION_ERROR, expect, expect_close, expect_equal, sum_error};
use crate::suite::data::{GATES, WIDE_FLOATS, extent};
use crate::suite::placed::{Placed, Placement, download, upload};
use crate::suite::{Case, Outcome};

/// A layer's logits, choices and plan, which a back end may compute in one kernel.
#[derive(Clone, Copy, Debug)]
pub struct Router {
    /// Tokens, hidden size and experts.
    sizes: [usize; 3],
    gate: Gate,
    /// Whether the logits have a bias, and whether the choice has.
    biased: [bool; 2],
    /// Whether many logits tie, and some are NaN or infinite.
    hostile: bool,
    capacity_factor: Option<f64>,
    dtype: DType,
    placement: Placement,
    seed: u64,
}

impl Case for Router {
    const OP: &'static str = "router";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |sizes, gate| Self {
            sizes,
            gate,
            biased: [false; 2],
            hostile: false,
            capacity_factor: None,
            dtype: DType::BF16,
            placement: Placement::Packed,
            seed: 1,
        };
        let qwen3 = |tokens| case([tokens, 2048, 128], Gate::softmax(8).renormalize());
        let deepseek_v3 = Gate::sigmoid(8).groups(8, 4, GroupScore::BestTwo).renormalize().scale(2.5);
        let deepseek_v2 = Gate::softmax(6).groups(8, 3, GroupScore::Best).scale(16.0);
        vec![
            ("one_token", qwen3(1)),
            ("sixteen_tokens", qwen3(16)),
            ("thirty_two_tokens", case([32, 96, 100], Gate::softmax(16))),
            ("many_tokens", case([131, 160, 128], Gate::softmax(8).renormalize())),
            ("hundreds_of_tokens", case([323, 64, 128], Gate::sigmoid(3))),
            (
                "gpt_oss",
                Self { biased: [true, false], ..case([5, 2880, 32], Gate::softmax(4).renormalize()) },
            ),
            ("deepseek_v2", Self { dtype: DType::F16, ..case([11, 288, 160], deepseek_v2) }),
            ("deepseek_v3", Self { biased: [false, true], ..case([27, 1056, 256], deepseek_v3) }),
            (
                "deepseek_v4",
                Self {
                    biased: [false, true],
                    ..case([7, 1024, 256], Gate::sqrt_softplus(6).renormalize().scale(1.5))
                },
            ),
            ("qwen3_next", case([13, 128, 512], Gate::softmax(10).renormalize())),
            ("one_expert", Self { placement: Placement::Pitched, ..case([9, 32, 1], Gate::sigmoid(1)) }),
            ("many_choices", case([6, 32, 70], Gate::softmax(40).renormalize())),
            ("over_capacity", Self { capacity_factor: Some(0.8), ..case([14, 64, 8], Gate::softmax(2)) }),
            (
                "ties_and_non_finite",
                Self {
                    hostile: true,
                    biased: [true, false],
                    ..case([29, 96, 37], Gate::softmax(5).renormalize())
                },
            ),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let groups =
            (1..9usize, 2..20usize).prop_flat_map(|(count, size)| (Just(count), Just(size), 1..=count));
        let choice = groups
            .prop_flat_map(|(count, size, keep)| (Just([count, size, keep]), 1..=(keep * size).min(18)));
        let grouping = select(&[None, None, Some(GroupScore::Best), Some(GroupScore::BestTwo)]);
        let hidden = prop_oneof![3 => (1..12usize).prop_map(|steps| 32 * steps), 1 => 1..100usize];
        let options = (grouping, select(&GATES), any::<[bool; 4]>(), prop::option::weighted(0.2, 0.0..2.0));
        (extent(48), hidden, choice, options, select(&WIDE_FLOATS), Placement::strategy(), any::<u64>())
            .prop_map(|(tokens, hidden, ([count, size, keep], top_k), options, dtype, [placement], seed)| {
                let (grouping, gate, [renormalize, hostile, biased @ ..], capacity_factor) = options;
                let mut gate = gate(top_k);
                gate = if renormalize { gate.renormalize() } else { gate };
                gate = grouping.map_or(gate, |score| gate.groups(count, keep, score));
                let sizes = [tokens, hidden, count * size];
                Self { sizes, gate, biased, hostile, capacity_factor, dtype, placement, seed }
            })
    }
}

impl Router {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let (Self { sizes: [tokens, hidden, experts], gate, dtype, .. }, mut random) =
            (*self, Random::new(self.seed));
        // On these grids the logits are exact in f32, in any order of summation.
        let mut x = (random.array(dtype, (tokens, hidden), 1.0) * 16.0).round() / 16.0;
        let router = random.array(dtype, (experts, hidden), 2.0).round() / 64.0;
        let router_bias = random.array(dtype, experts, 8.0 * f64::from(self.biased[0])).round() / 32.0;
        let selection_bias = random.array(DType::F32, experts, 0.2);
        if self.hostile {
            for mut token in x.rows_mut() {
                token.fill(0.0);
                token[random.below(hidden)] = [0.0, 1.0, 1.0, f64::INFINITY, f64::NAN][random.below(5)];
            }
        }

        let zeros = |shape: [usize; 3]| Tensor::zeros(device, dtype, &shape);
        let mut layer = Layer::new(
            upload(device, dtype, &router, router.shape())?,
            gate,
            zeros([experts, 1, hidden])?,
            zeros([experts, hidden, 1])?,
            Activation::Relu,
        )?;
        let upload_selection_bias = || upload(device, DType::F32, &selection_bias, &[experts]);
        let mut spec = RoutingSpec::new(experts);
        if self.biased[0] {
            layer = layer.with_router_bias(upload(device, dtype, &router_bias, &[experts])?)?;
        }
        if self.biased[1] {
            layer = layer.with_selection_bias(upload_selection_bias()?)?;
        }
        if let Some(factor) = self.capacity_factor {
            layer = layer.with_capacity_factor(factor)?;
            spec = spec
                .capacity(((factor * (tokens * gate.top_k()) as f64 / experts as f64) as usize).min(tokens));
        }

        // A larger call on NaN comes first, and leaves the workspace dirty.
        let junk = |tokens| Placed::output(device, dtype, &[tokens, hidden], Placement::Packed);
        let (placed, mut workspace) =
            (Placed::input(device, dtype, &x, self.placement)?, layer.workspace(tokens + 3, dtype)?);
        let mut run = || -> Outcome<[Array2<f64>; 3]> {
            layer.forward_into(junk(tokens + 3)?.view_mut(), junk(tokens + 3)?.view(), &mut workspace)?;
            layer.forward_into(junk(tokens)?.view_mut(), placed.view(), &mut workspace)?;
            let read = |view| -> Outcome<_> { Ok(download(device, view)?.into_dimensionality::<Ix2>()?) };
            Ok([read(workspace.logits())?, read(workspace.expert_ids())?, read(workspace.routing_weights())?])
        };
        let (first, second) = (run()?, run()?);
        let bits = |results: &[Array2<f64>; 3]| results.each_ref().map(|values| values.mapv(f64::to_bits));
        expect(bits(&first) == bits(&second), "two runs give the same bits")?;
        let [logits, ids, weights] = second;

        expect_equal(
            "logits",
            &logits.into_dyn(),
            &(reference::linear(x.view(), router.view())? + &router_bias),
        )?;
        // The case of `top_k` holds that op to the reference, and so decides what a near tie may give.
        let bias = self.biased[1].then(upload_selection_bias).transpose()?;
        let biased_gate = bias.as_ref().map_or(gate.into(), |bias| gate.with_selection_bias(bias.view()));
        let expected = top_k(device, workspace.logits(), biased_gate)?;
        expect_equal("expert_ids", &download(device, &expected.experts)?, &ids)?;
        let expected = download(device, &expected.weights)?;
        let slack = expected.mapv(|weight| weight.abs() * (2.0 * FUNCTION_ERROR + sum_error(experts)));
        expect_close("expert_weights", DType::F32, &weights.into_dyn(), &expected, &slack)?;
        expect_plan(device, workspace.routing(), &reference::plan(ids.mapv(|id| id as i64).view(), spec)?)
    }
}
