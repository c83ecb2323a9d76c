use moe_core::{Backend, DType, Granularity, combine_into, convert, quantize, quantize_into};
use moe_cpu::reference;
use ndarray::{Array2, ArrayView2, Ix2, s};
use proptest::prelude::*;
use proptest::sample::select;

use super::plan::{Ids, Plan};
use crate::random::Random;
use crate::suite::compare::{F32_STEP, expect_close, expect_equal, sum_error};
use crate::suite::data::{WIDE_FLOATS, extent, round, scale_of_each};
use crate::suite::placed::{Placed, Placement, download, run_twice};
use crate::suite::{Case, Outcome};

/// Quantising tokens, and sending them to their rows and back with their scales.
#[derive(Clone, Debug)]
pub struct Quantize {
    plan: Plan,
    hidden: usize,
    granularity: Granularity,
    /// Of the tokens, and FP8.
    dtypes: [DType; 2],
    placements: [Placement; 3],
}

impl Case for Quantize {
    const OP: &'static str = "quantize";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |tokens, hidden, granularity, dtype| {
            let plan = Plan::packed(tokens, 2, 4, Ids::SomeInvalid).laid_out(|spec| spec.pad_to(4));
            Self {
                plan,
                hidden,
                granularity,
                dtypes: [dtype, DType::F8E4M3],
                placements: [Placement::Packed; 3],
            }
        };
        vec![
            ("no_tokens", case(0, 256, Granularity::Tensor, DType::BF16)),
            ("one_block", case(1, 128, Granularity::RowBlocks, DType::F32)),
            ("partial_block", case(40, 2200, Granularity::RowBlocks, DType::BF16)),
            ("partial_block_f32", case(40, 1100, Granularity::RowBlocks, DType::F32)),
            ("many_tokens", case(20_000, 16, Granularity::Tensor, DType::F16)),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let dtypes = [select(&WIDE_FLOATS), select(&[DType::F8E4M3, DType::F8E5M2])];
        (
            Plan::up_to(24, 3, 4),
            extent(700),
            select(&[Granularity::Tensor, Granularity::RowBlocks]),
            dtypes,
            Placement::strategy(),
        )
            .prop_map(|(plan, hidden, granularity, dtypes, placements)| Self {
                plan,
                hidden,
                granularity,
                dtypes,
                placements,
            })
    }
}

impl Quantize {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let (mut random, [dtype, fp8]) = (Random::new(self.plan.seed), self.dtypes);
        let mut x = random.array(dtype, (self.plan.tokens, self.hidden), 1.0);
        for mut row in x.rows_mut() {
            let factor = [0.0, 1e-3, 1.0, 600.0][random.below(4)];
            row.map_inplace(|value| *value = round(dtype, *value * factor));
        }
        let scale = |values: ArrayView2<'_, f64>| {
            let largest = if fp8 == DType::F8E4M3 { 448.0 } else { 57344.0 };
            values.fold(f32::MIN_POSITIVE.into(), |scale, value| (value.abs() / largest).max(scale))
        };
        let expected = match self.granularity {
            Granularity::Tensor => Array2::from_elem((1, 1), scale(x.view())),
            _ => Array2::from_shape_fn((x.nrows(), self.hidden.div_ceil(128)), |(row, block)| {
                scale(x.slice(s![row..=row, 128 * block..self.hidden.min(128 * block + 128)]))
            }),
        };
        let placed = Placed::input(device, dtype, &x, self.placements[0])?;
        let outputs =
            [(fp8, x.shape(), self.placements[1]), (DType::F32, expected.shape(), self.placements[2])];
        let [values, scales] = run_twice(device, outputs, |[values, scales]| {
            quantize_into(device, values, scales, placed.view())
        })?;
        expect_close("scales", DType::F32, &scales, &expected, &Array2::zeros(expected.dim()))?;
        let scales = scale_of_each(Some(&scales.into_dimensionality::<Ix2>()?), x.dim());
        expect_close("values", fp8, &values, &(&x / &scales), &(x.abs() / &scales * F32_STEP))?;

        // Gathering rounds nothing again, and combining applies each row's own scales.
        let (routing, plan) = self.plan.build(device)?;
        let tokens = quantize(device, placed.view(), fp8, self.granularity)?;
        let real = (values.into_dimensionality::<Ix2>()? * scales).mapv(|value| round(DType::F32, value));
        let (rows, expected) = (tokens.gather(&routing)?, reference::gather(real.view(), None, &plan)?);
        expect_equal("rows", &download(device, &convert(device, &rows, DType::F32)?)?, &expected)?;
        let [sums] = run_twice(device, [(dtype, x.shape(), self.placements[1])], |[out]| {
            combine_into(device, out, &rows, None, &routing)
        })?;
        let slack = reference::combine(expected.abs().view(), None, &plan)? * sum_error(self.plan.top_k);
        expect_close("sums", dtype, &sums, &reference::combine(expected.view(), None, &plan)?, &slack)
    }
}
