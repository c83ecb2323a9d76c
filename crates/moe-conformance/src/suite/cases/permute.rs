use moe_core::{Backend, DType, combine_into, gather_into};
use moe_cpu::reference;
use ndarray::Array2;
use proptest::prelude::*;
use proptest::sample::select;

use super::convert::Ends;
use super::plan::{Ids, Plan};
use crate::random::Random;
use crate::suite::data::{Scaling, WIDE_FLOATS, extent};
use crate::suite::placed::{Placed, Placement};
use crate::suite::{Case, Outcome};

#[derive(Clone, Debug)]
pub struct Permute {
    plan: Plan,
    hidden: usize,
    ends: Ends,
    weights: Option<DType>,
}

/// With their signs and without, and on the device.
type Weights<B> = ([Option<Array2<f64>>; 2], Option<Placed<B>>);

impl Permute {
    fn examples() -> Vec<(&'static str, Self)> {
        let case = |plan, hidden, dtype, weights| Self { plan, hidden, ends: Ends::plain(dtype), weights };
        let (f32, bf16, weighted) = (DType::F32, DType::BF16, Some(DType::F32));
        let scaled = Ends { scalings: [Scaling::Blocks, Scaling::Tensor], ..Ends::plain(DType::F8E4M3) };
        vec![
            ("no_tokens", case(Plan::packed(0, 2, 4, Ids::Uniform), 8, f32, weighted)),
            (
                "no_tokens_binned",
                case(Plan::packed(0, 2, 4, Ids::Uniform).laid_out(|spec| spec.capacity(70)), 8, f32, None),
            ),
            ("no_choices", case(Plan::packed(3, 0, 4, Ids::Uniform), 8, f32, weighted)),
            ("many_rows", case(Plan::packed(8192, 8, 16, Ids::Uniform), 1, f32, weighted)),
            ("many_choices", case(Plan::packed(9, 70, 5, Ids::SomeInvalid), 40, bf16, weighted)),
            (
                "choices_fill_windows",
                case(
                    Plan::packed(9, 32, 5, Ids::Uniform).laid_out(|spec| spec.max_pairs(200)),
                    40,
                    bf16,
                    weighted,
                ),
            ),
            ("wide_rows", case(Plan::packed(33, 3, 4, Ids::SomeInvalid), 4104, bf16, weighted)),
            (
                "padded",
                case(
                    Plan::packed(500, 1, 8, Ids::Skewed).laid_out(|spec| spec.pad_to(128)),
                    768,
                    DType::F16,
                    None,
                ),
            ),
            (
                "scaled_fp8",
                Self { ends: scaled, ..case(Plan::packed(50, 3, 4, Ids::SomeInvalid), 2320, f32, weighted) },
            ),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let weights = prop::option::of(select(&WIDE_FLOATS));
        (
            prop_oneof![3 => Plan::up_to(40, 5, 8), 1 => Plan::up_to(8, 50, 8)],
            prop_oneof![extent(40), extent(1200)],
            Ends::floats(),
            weights,
        )
            .prop_map(|(plan, hidden, ends, weights)| Self { plan, hidden, ends, weights })
    }

    /// A dropped pair's weight is NaN.
    fn weights<B: Backend>(&self, device: &B, plan: &reference::Plan) -> Outcome<Weights<B>> {
        let Some(dtype) = self.weights else { return Ok(([None, None], None)) };
        let mut weights = Random::new(!self.plan.seed).array(dtype, plan.row_of_pair().dim(), 1.0);
        weights.zip_mut_with(&plan.row_of_pair(), |weight, row| *weight = row.map_or(f64::NAN, |_| *weight));
        let placed = Placed::input(device, dtype, &weights, self.plan.placement)?;
        Ok(([Some(weights.clone()), Some(weights.abs())], Some(placed)))
    }
}

#[derive(Clone, Debug)]
pub struct Gather(Permute);

impl Case for Gather {
    const OP: &'static str = "gather";

    fn examples() -> Vec<(&'static str, Self)> {
        let plan = Plan::packed(3, 1, 3, Ids::Uniform);
        let odd = |dtype| Permute {
            plan: plan.clone(),
            hidden: 3,
            ends: Ends { placements: [Placement::Odd; 2], ..Ends::plain(dtype) },
            weights: None,
        };
        let own = [("odd_bytes_f16", odd(DType::F16)), ("odd_bytes_fp8", odd(DType::F8E5M2))];
        Permute::examples().into_iter().chain(own).map(|(name, case)| (name, Self(case))).collect()
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let integers = (Permute::strategy(), Ends::integers()).prop_map(|(case, ends)| Permute {
            ends,
            weights: None,
            ..case
        });
        prop_oneof![4 => Permute::strategy(), 1 => integers].prop_map(Self)
    }
}

impl Gather {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let Self(case) = self;
        let (routing, plan) = case.plan.build(device)?;
        let (weights, placed) = case.weights(device, &plan)?;
        let x = Random::new(case.plan.seed).array(case.ends.dtypes[0], (case.plan.tokens, case.hidden), 1.0);
        case.ends.check(
            device,
            &x,
            usize::from(case.weights.is_some()),
            |x, magnitudes| {
                reference::gather(
                    x.view(),
                    weights[usize::from(magnitudes)].as_ref().map(|array| array.view()),
                    &plan,
                )
            },
            |out, x| gather_into(device, out, x, placed.as_ref().map(Placed::view), &routing),
        )
    }
}

#[derive(Clone, Debug)]
pub struct Combine(Permute);

impl Case for Combine {
    const OP: &'static str = "combine";

    fn examples() -> Vec<(&'static str, Self)> {
        Permute::examples().into_iter().map(|(name, case)| (name, Self(case))).collect()
    }

    fn strategy() -> impl Strategy<Value = Self> {
        Permute::strategy().prop_map(Self)
    }
}

impl Combine {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let Self(case) = self;
        let (routing, plan) = case.plan.build(device)?;
        let (weights, placed) = case.weights(device, &plan)?;
        let mut rows =
            Random::new(case.plan.seed).array(case.ends.dtypes[0], (routing.rows(), case.hidden), 1.0);
        for (mut row, _) in
            rows.rows_mut().into_iter().zip(plan.pair_of_row()).filter(|(_, pair)| pair.is_none())
        {
            row.fill(f64::NAN);
        }
        case.ends.check(
            device,
            &rows,
            case.plan.top_k,
            |rows, magnitudes| {
                reference::combine(
                    rows.view(),
                    weights[usize::from(magnitudes)].as_ref().map(|array| array.view()),
                    &plan,
                )
            },
            |out, rows| combine_into(device, out, rows, placed.as_ref().map(Placed::view), &routing),
        )
    }
}
