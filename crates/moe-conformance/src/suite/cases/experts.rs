use moe_core::{Activation, Backend, DType, Scratch, experts_into};
use moe_cpu::reference::{self, combine, grouped_matmul};
use ndarray::{Array2, Array3, ArrayD, s};
use proptest::prelude::*;

use super::plan::{Ids, Plan};
use crate::random::Random;
use crate::suite::compare::{FUNCTION_ERROR, expect_close, rounding_error, sum_error};
use crate::suite::data::{WIDE_FLOATS, dtypes, extent};
use crate::suite::placed::{Placed, Placement, poison, run_twice};
use crate::suite::{Case, Outcome};

#[derive(Clone, Debug)]
pub struct Experts {
    plan: Plan,
    hidden: usize,
    width: usize,
    /// Of the input, the experts' weights, the routing weights and the output.
    dtypes: [DType; 4],
    /// Of the input, the two projections and the output.
    placements: [Placement; 4],
}

/// Tokens and experts on the host, scaled so that every intermediate value is near one.
pub struct Operands {
    pub x: Array2<f64>,
    pub gate_up: Array3<f64>,
    pub down: Array3<f64>,
}

impl Operands {
    pub fn draw(
        random: &mut Random,
        [tokens, hidden, width, experts]: [usize; 4],
        [of_x, of_weights]: [DType; 2],
    ) -> Self {
        let spread = |inputs: usize| (inputs.max(1) as f64).sqrt().recip();
        Self {
            x: random.array(of_x, (tokens, hidden), 1.0),
            gate_up: random.array(of_weights, (experts, 2 * width, hidden), spread(hidden)),
            down: random.array(of_weights, (experts, hidden, width), spread(width)),
        }
    }

    /// Compares `out` with the reference, within the errors of each step carried through the later ones.
    /// Intermediate rows are rounded to the first of `dtypes`, and the output to the second.
    pub fn expect(
        &self,
        out: &ArrayD<f64>,
        weights: &Array2<f64>,
        plan: &reference::Plan,
        dtypes: [DType; 2],
    ) -> Outcome {
        let Self { x, gate_up, down } = self;
        let (groups, (_, hidden, width)) = (plan.groups(), down.dim());
        let with_rounding = |values: &Array2<f64>, errors: Array2<f64>| {
            (values.abs() + &errors).mapv(|magnitude| rounding_error(dtypes[0], magnitude)) + errors
        };

        let rows = reference::gather(x.view(), None, plan)?;
        let projected = grouped_matmul(rows.view(), gate_up.view(), groups)?;
        let errors = grouped_matmul(rows.abs().view(), gate_up.abs().view(), groups)? * sum_error(hidden);
        let (gate, up) = (s![.., ..width], s![.., width..]);
        let activated = reference::activate(projected.view(), Activation::SwiGlu)?;
        // SiLU's slope is at most 1.1, and its magnitude at most that of its argument.
        let through_gate = 1.1 * &errors.slice(gate) * (projected.slice(up).abs() + errors.slice(up));
        let through_up = projected.slice(gate).abs() * errors.slice(up);
        let errors = with_rounding(&activated, through_gate + through_up + activated.abs() * FUNCTION_ERROR);

        let results = grouped_matmul(activated.view(), down.view(), groups)?;
        let errors = (activated.abs() + &errors) * sum_error(width) + errors;
        let errors = with_rounding(&results, grouped_matmul(errors.view(), down.abs().view(), groups)?);
        let errors = (results.abs() + &errors) * sum_error(weights.ncols()) + errors;
        let expected = combine(results.view(), Some(weights.view()), plan)?;
        expect_close(
            "out",
            dtypes[1],
            out,
            &expected,
            &combine(errors.view(), Some(weights.abs().view()), plan)?,
        )
    }
}

impl Case for Experts {
    const OP: &'static str = "experts";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |plan, hidden, width, dtype| Self {
            plan,
            hidden,
            width,
            dtypes: [dtype, dtype, DType::F32, dtype],
            placements: [Placement::Packed; 4],
        };
        let (f32, f16, bf16) = (DType::F32, DType::F16, DType::BF16);
        vec![
            ("no_tokens", case(Plan::packed(0, 2, 4, Ids::Uniform), 8, 8, bf16)),
            ("no_width", case(Plan::packed(5, 2, 4, Ids::Uniform), 8, 0, bf16)),
            ("no_hidden", case(Plan::packed(5, 2, 4, Ids::Uniform), 0, 8, bf16)),
            ("one_token", case(Plan::packed(1, 8, 32, Ids::InTurn), 256, 128, bf16)),
            ("one_expert_has_all", case(Plan::packed(1301, 2, 3, Ids::Same), 72, 136, f16)),
            ("long_groups", case(Plan::packed(1500, 4, 9, Ids::SomeInvalid), 136, 328, bf16)),
            ("short_groups", case(Plan::packed(900, 4, 50, Ids::Skewed), 264, 136, f16)),
            ("long_reductions", case(Plan::packed(60, 2, 2, Ids::Uniform), 1096, 1032, bf16)),
            ("long_reductions_f32", case(Plan::packed(40, 2, 2, Ids::Uniform), 530, 520, f32)),
            (
                "over_capacity",
                case(Plan::packed(700, 2, 4, Ids::Skewed).laid_out(|spec| spec.capacity(300)), 64, 64, bf16),
            ),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        (Plan::up_to(160, 4, 5), extent(100), extent(100), dtypes(&WIDE_FLOATS), Placement::strategy())
            .prop_map(|(plan, hidden, width, dtypes, placements)| Self {
                plan,
                hidden,
                width,
                dtypes,
                placements,
            })
    }

    fn check<B: Backend>(&self, device: &B) -> Outcome {
        let (routing, plan) = self.plan.build(device)?;
        let (Plan { tokens, top_k, experts, seed, .. }, [of_x, of_experts, of_weights, of_out]) =
            (self.plan.clone(), self.dtypes);
        let mut random = Random::new(seed);
        let operands =
            Operands::draw(&mut random, [tokens, self.hidden, self.width, experts], [of_x, of_experts]);
        let weights = random.array(of_weights, (tokens, top_k), 1.0);

        let x = Placed::input(device, of_x, &operands.x, self.placements[0])?;
        let gate_up = Placed::input(device, of_experts, &operands.gate_up, self.placements[1])?;
        let down = Placed::input(device, of_experts, &operands.down, self.placements[2])?;
        let placed_weights = Placed::input(device, of_weights, &weights, self.plan.placement)?;
        let experts = moe_core::Experts::new(gate_up.view(), down.view(), Activation::SwiGlu)?;
        let mut scratch = Scratch::for_experts(device, &experts, routing.rows(), of_x)?;
        let [out] = run_twice(device, [(of_out, operands.x.shape(), self.placements[3])], |[out]| {
            scratch.buffers_mut().try_for_each(|buffer| poison(device, buffer))?;
            experts_into(device, out, x.view(), &experts, placed_weights.view(), &routing, &mut scratch)
        })?;
        operands.expect(&out, &weights, &plan, [of_x, of_out])
    }
}
