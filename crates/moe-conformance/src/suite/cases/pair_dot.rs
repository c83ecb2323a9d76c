use moe_core::{Backend, DType, Scaled, combine_backward_into, pair_dot_into};
use moe_cpu::reference;
use ndarray::Array2;
use proptest::prelude::*;
use proptest::sample::select;

use super::plan::{Ids, Plan};
use crate::random::Random;
use crate::suite::compare::{expect_close, sum_error};
use crate::suite::data::{FLOATS, Scaling, WIDE_FLOATS, dtypes, extent, scale_of_each};
use crate::suite::placed::{Placed, Placement, run_twice};
use crate::suite::{Case, Outcome};

/// The pair dot alone, and within the gradients of a combine.
#[derive(Clone, Debug)]
pub struct PairDot {
    plan: Plan,
    hidden: usize,
    /// Of the tokens' gradient, the rows, and the rows' gradient, like the scalings and placements.
    dtypes: [DType; 3],
    scalings: [Scaling; 3],
    placements: [Placement; 3],
    weights: DType,
}

/// Stored values on the device, their scales, and the real values.
struct Input<B: Backend>(Placed<B>, Option<Placed<B>>, Array2<f64>);

impl<B: Backend> Input<B> {
    fn scaled(&self) -> Scaled<'_, B> {
        self.1.as_ref().map_or(self.0.view().into(), |scales| self.0.view().scaled_by(scales.view()))
    }
}

impl Case for PairDot {
    const OP: &'static str = "pair_dot";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |plan, hidden, dtype, scaling| Self {
            plan,
            hidden,
            dtypes: [dtype; 3],
            scalings: [scaling; 3],
            placements: [Placement::Packed; 3],
            weights: DType::F32,
        };
        let (bf16, none) = (DType::BF16, Scaling::None);
        vec![
            (
                "no_tokens",
                case(Plan::packed(0, 2, 4, Ids::Uniform).laid_out(|spec| spec.capacity(9)), 8, bf16, none),
            ),
            ("no_hidden", case(Plan::packed(5, 2, 4, Ids::Uniform), 0, bf16, none)),
            ("wide_rows", case(Plan::packed(33, 3, 4, Ids::SomeInvalid), 4104, bf16, none)),
            (
                "mostly_dropped",
                case(
                    Plan::packed(70, 100, 9, Ids::SomeInvalid).laid_out(|spec| spec.capacity(20)),
                    24,
                    bf16,
                    none,
                ),
            ),
            (
                "scaled_fp8",
                case(Plan::packed(50, 3, 4, Ids::SomeInvalid), 2320, DType::F8E4M3, Scaling::Blocks),
            ),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let scalings =
            prop_oneof![Just([Scaling::None; 3]), std::array::from_fn::<_, 3, _>(|_| Scaling::strategy())];
        (
            prop_oneof![3 => Plan::up_to(40, 5, 8), 1 => Plan::up_to(8, 50, 8)],
            prop_oneof![extent(40), extent(1200)],
            dtypes(&FLOATS),
            scalings,
            Placement::strategy(),
            select(&WIDE_FLOATS),
        )
            .prop_map(|(plan, hidden, dtypes, scalings, placements, weights)| Self {
                plan,
                hidden,
                dtypes,
                scalings,
                placements,
                weights,
            })
    }
}

impl PairDot {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let (routing, plan) = self.plan.build(device)?;
        let mut random = Random::new(self.plan.seed);
        let mut input = |index: usize, is_used: &[bool]| -> Outcome<Input<B>> {
            let (dtype, placement, shape) =
                (self.dtypes[index], self.placements[index], (is_used.len(), self.hidden));
            let (mut values, scales) =
                (random.array(dtype, shape, 1.0), random.scales(self.scalings[index], shape));
            values
                .indexed_iter_mut()
                .filter(|((row, _), _)| !is_used[*row])
                .for_each(|(_, value)| *value = f64::NAN);
            let placed_scales = Placed::optional(device, DType::F32, scales.as_ref(), placement)?;
            Ok(Input(
                Placed::input(device, dtype, &values, placement)?,
                placed_scales,
                values * scale_of_each(scales.as_ref(), shape),
            ))
        };
        let tokens = input(0, &vec![true; self.plan.tokens])?;
        let rows = input(1, &plan.pair_of_row().iter().map(Option::is_some).collect::<Vec<_>>())?;
        let out_scales = random.scales(self.scalings[2], rows.2.dim());
        let placed_out_scales =
            Placed::optional(device, DType::F32, out_scales.as_ref(), self.placements[2])?;
        let weights = random.array(self.weights, plan.row_of_pair().dim(), 1.0);
        let placed_weights = Placed::input(device, self.weights, &weights, self.plan.placement)?;

        let dots = (self.weights, weights.shape(), self.plan.placement);
        let [alone] = run_twice(device, [dots], |[out]| {
            pair_dot_into(device, out, rows.scaled(), tokens.scaled(), &routing)
        })?;
        let [gathered, together] = run_twice(
            device,
            [(self.dtypes[2], rows.2.shape(), self.placements[2]), dots],
            |[out, dots]| {
                let out = match &placed_out_scales {
                    Some(scales) => out.scaled_by(scales.view()),
                    None => out.into(),
                };
                combine_backward_into(
                    device,
                    out,
                    dots,
                    tokens.scaled(),
                    rows.scaled(),
                    placed_weights.view(),
                    &routing,
                )
            },
        )?;

        let expected = reference::pair_dot(rows.2.view(), tokens.2.view(), &plan)?;
        let slack = reference::pair_dot(rows.2.abs().view(), tokens.2.abs().view(), &plan)?
            * sum_error(self.hidden + 2);
        expect_close("out", self.weights, &alone, &expected, &slack)?;
        expect_close("weights_gradient", self.weights, &together, &expected, &slack)?;
        let expected = reference::gather(tokens.2.view(), Some(weights.view()), &plan)?
            / scale_of_each(out_scales.as_ref(), rows.2.dim());
        expect_close("rows_gradient", self.dtypes[2], &gathered, &expected, &(expected.abs() * sum_error(1)))
    }
}
