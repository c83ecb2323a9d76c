use moe_core::{Activation, Backend, DType, Gate, RoutingSpec};
use moe_cpu::reference;
use ndarray::{Array2, Ix2};
use proptest::prelude::*;
use proptest::sample::select;

use super::experts::Operands;
use super::plan::expect_plan;
use crate::random::Random;
use crate::suite::compare::{FUNCTION_ERROR, expect_close, expect_equal, sum_error};
use crate::suite::data::{WIDE_FLOATS, extent};
use crate::suite::placed::{Placed, Placement, download, run_twice, upload};
use crate::suite::{Case, Outcome};

#[derive(Clone, Debug)]
pub struct Layer {
    /// Tokens, hidden size, width and experts.
    sizes: [usize; 4],
    gate: Gate,
    dtype: DType,
    placements: [Placement; 2],
    seed: u64,
}

impl Case for Layer {
    const OP: &'static str = "layer";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |sizes, top_k, dtype| Self {
            sizes,
            gate: Gate::softmax(top_k).renormalize(),
            dtype,
            placements: [Placement::Packed; 2],
            seed: 1,
        };
        vec![
            ("no_tokens", case([0, 8, 8, 4], 2, DType::BF16)),
            ("fine_grained", case([700, 128, 64, 32], 8, DType::BF16)),
            ("coarse", case([600, 64, 200, 3], 2, DType::F32)),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let choice = (1..12usize).prop_flat_map(|experts| (Just(experts), 1..=experts.min(4)));
        (
            [extent(64), extent(64), extent(64)],
            choice,
            select(&WIDE_FLOATS),
            Placement::strategy(),
            any::<u64>(),
        )
            .prop_map(|([tokens, hidden, width], (experts, top_k), dtype, placements, seed)| Self {
                sizes: [tokens, hidden, width, experts],
                gate: Gate::softmax(top_k),
                dtype,
                placements,
                seed,
            })
    }

    fn check<B: Backend>(&self, device: &B) -> Outcome {
        let (Self { sizes: [tokens, hidden, _, experts], gate, dtype, .. }, mut random) =
            (self.clone(), Random::new(self.seed));
        let mut operands = Operands::draw(&mut random, self.sizes, [dtype; 2]);
        // On these grids the logits are exact in f32, so every back end must choose as the reference does, ties included.
        operands.x.mapv_inplace(|value| (value * 16.0).round() / 16.0);
        let router: Array2<f64> = random.array(dtype, (experts, hidden), 4.0).round() / 32.0;

        let layer = moe_core::Layer::new(
            upload(device, dtype, &router, router.shape())?,
            gate,
            upload(device, dtype, &operands.gate_up, operands.gate_up.shape())?,
            upload(device, dtype, &operands.down, operands.down.shape())?,
            Activation::SwiGlu,
        )?;
        // A larger call on NaN comes first, and leaves the workspace dirty.
        let mut workspace = layer.workspace(tokens + 3, dtype)?;
        let junk = || Placed::output(device, dtype, &[tokens + 3, hidden], Placement::Packed);
        layer.forward_into(junk()?.view_mut(), junk()?.view(), &mut workspace)?;
        let x = Placed::input(device, dtype, &operands.x, self.placements[0])?;
        let output = (dtype, operands.x.shape(), self.placements[1]);
        let [out] = run_twice(device, [output], |[out]| layer.forward_into(out, x.view(), &mut workspace))?;

        let (ids, weights) =
            reference::top_k(reference::linear(operands.x.view(), router.view())?.view(), gate, None)?;
        expect_equal("expert_ids", &download(device, workspace.expert_ids())?, &ids.mapv(|id| id as f64))?;
        let own_weights = download(device, workspace.expert_weights())?;
        let slack = &weights * (2.0 * FUNCTION_ERROR + sum_error(experts));
        expect_close("expert_weights", DType::F32, &own_weights, &weights, &slack)?;
        let plan = reference::plan(ids.view(), RoutingSpec::new(experts))?;
        expect_plan(device, workspace.routing(), &plan)?;
        operands.expect(&out, &own_weights.into_dimensionality::<Ix2>()?, &plan, [dtype; 2])
    }
}
