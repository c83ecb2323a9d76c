use std::ops::Range;

use moe_core::{
    Backend, DType, Groups, histogram, inclusive_cumsum, replicate_backward_into, replicate_into,
};
use moe_cpu::reference;
use ndarray::Array1;
use proptest::prelude::*;
use proptest::sample::select;

use super::plan::{Plan, expect_groups};
use crate::random::Random;
use crate::suite::compare::{expect_close, expect_equal, sum_error};
use crate::suite::data::{WIDE_FLOATS, dtypes, extent};
use crate::suite::placed::{Placed, Placement, run_twice, upload};
use crate::suite::{Case, Outcome};

/// Where the groups come from.
#[derive(Clone, Debug)]
enum Source {
    /// The running sum of a histogram of this many tokens among this many groups, all on the device.
    Counted(usize, usize),
    /// Sizes or ends on the device that may be negative, fall, or pass the rows.
    Unchecked { count: usize, rows: usize, are_sizes: bool, dtype: DType },
    /// A routing, whose groups can have gaps.
    Routed(Plan),
}

/// Making groups on the device, replicating over them, and the gradient of that.
#[derive(Clone, Debug)]
pub struct Replicate {
    source: Source,
    batch: usize,
    dtypes: [DType; 2],
    placements: [Placement; 2],
    seed: u64,
}

impl Replicate {
    fn plain(source: Source, batch: usize) -> Self {
        Self { source, batch, dtypes: [DType::F16; 2], placements: [Placement::Packed; 2], seed: 1 }
    }

    /// The parameters of MegaBlocks' own test.
    pub fn megablocks_grid() -> Vec<(String, Self)> {
        let mut grid = vec![(8, 1, 1)];
        for (tokens, most) in [(8, 3), (16384, 7)] {
            grid.extend(
                [1, 2, 4, 8]
                    .into_iter()
                    .flat_map(|batch| (1..=most).map(move |power| (tokens, 1 << power, batch))),
            );
        }
        let case = |(tokens, groups, batch)| {
            (format!("t{tokens}_e{groups}_k{batch}"), Self::plain(Source::Counted(tokens, groups), batch))
        };
        grid.into_iter().map(case).collect()
    }
}

impl Case for Replicate {
    const OP: &'static str = "replicate";

    fn examples() -> Vec<(&'static str, Self)> {
        let unchecked =
            |count, are_sizes| Source::Unchecked { count, rows: 5000, are_sizes, dtype: DType::I64 };
        vec![
            ("no_tokens", Self::plain(Source::Counted(0, 4), 2)),
            ("no_groups", Self::plain(unchecked(0, true), 2)),
            ("many_sizes", Self::plain(unchecked(1025, true), 1)),
            ("many_ends", Self::plain(unchecked(1025, false), 1)),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let unchecked = (extent(20), extent(900), any::<bool>(), select(&[DType::I32, DType::I64]))
            .prop_map(|(count, rows, are_sizes, dtype)| Source::Unchecked { count, rows, are_sizes, dtype });
        let source = prop_oneof![unchecked, Plan::up_to(300, 3, 9).prop_map(Source::Routed)];
        (source, 0..4usize, dtypes(&WIDE_FLOATS), Placement::strategy(), any::<u64>()).prop_map(
            |(source, batch, dtypes, placements, seed)| Self { source, batch, dtypes, placements, seed },
        )
    }
}

impl Replicate {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let mut random = Random::new(self.seed);
        match self.source {
            Source::Counted(tokens, count) => {
                let ids: Vec<f64> = (0..tokens).map(|_| random.below(count) as f64).collect();
                let bins = inclusive_cumsum(
                    device,
                    &histogram(device, &upload(device, DType::I32, &ids, &[tokens])?, count)?,
                )?;
                let below = |group: usize| ids.iter().filter(|&&id| id < group as f64).count();
                let expected: Vec<_> = (0..count).map(|group| below(group)..below(group + 1)).collect();
                self.check_groups(device, &Groups::from_device_ends(device, &bins, tokens)?, &expected)
            }
            Source::Unchecked { count, rows, are_sizes, dtype } => {
                let (step, huge) = (
                    rows / count.max(1) + 1,
                    if dtype == DType::I64 { 2f64.powi(62) } else { i32::MAX.into() },
                );
                let bounds = Array1::from_shape_fn(count, |group| match random.below(4 * count) {
                    0 => huge,
                    1 => -huge,
                    _ => {
                        (random.below(3 * step) + if are_sizes { 0 } else { group * step }) as f64
                            - (step / 2) as f64
                    }
                });
                let expected = bounds.iter().scan(0, |end, &bound| {
                    let next = if are_sizes { *end as f64 + bound } else { bound }
                        .clamp(*end as f64, rows as f64) as usize;
                    Some(std::mem::replace(end, next)..next)
                });
                let bounds_on_device = Placed::input(device, dtype, &bounds, self.placements[0])?;
                let make = if are_sizes { Groups::from_device_sizes } else { Groups::from_device_ends };
                self.check_groups(
                    device,
                    &make(device, bounds_on_device.view(), rows)?,
                    &expected.collect::<Vec<_>>(),
                )
            }
            Source::Routed(ref plan) => {
                let (routing, plan) = plan.build(device)?;
                self.check_groups(device, routing.groups(), plan.groups())
            }
        }
    }

    fn check_groups<B: Backend>(&self, device: &B, groups: &Groups<B>, ranges: &[Range<usize>]) -> Outcome {
        expect_groups(device, groups, ranges)?;
        let (mut random, [value_dtype, sum_dtype], [first, second]) =
            (Random::new(!self.seed), self.dtypes, self.placements);
        let x = random.array(value_dtype, (self.batch, ranges.len()), 1.0);
        let (placed, spread) = (
            Placed::input(device, value_dtype, &x, first)?,
            reference::replicate(x.view(), ranges, groups.rows())?,
        );
        let [out] = run_twice(device, [(value_dtype, spread.shape(), second)], |[out]| {
            replicate_into(device, out, placed.view(), groups)
        })?;
        expect_equal("out", &out, &spread)?;

        // Equal values lose the most in a running sum, and random ones show a sum over the wrong columns.
        let inside = reference::replicate(x.mapv(|_| 1.0).view(), ranges, groups.rows())?;
        for gradient in [spread, random.array(value_dtype, inside.dim(), 1.0) / &inside] {
            let placed = Placed::input(device, value_dtype, &gradient, second)?;
            let [sums] = run_twice(device, [(sum_dtype, x.shape(), first)], |[out]| {
                replicate_backward_into(device, out, placed.view(), groups)
            })?;
            let slack =
                reference::replicate_backward(gradient.abs().view(), ranges)? * sum_error(groups.rows());
            expect_close(
                "sums",
                sum_dtype,
                &sums,
                &reference::replicate_backward(gradient.view(), ranges)?,
                &slack,
            )?;
        }
        Ok(())
    }
}
