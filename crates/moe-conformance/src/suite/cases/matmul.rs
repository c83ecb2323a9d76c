use std::ops::Range;

use moe_core::{Backend, DType, Groups, grouped_matmul_into, linear_into};
use moe_cpu::reference;
use proptest::prelude::*;

use super::plan::{Ids, Plan};
use crate::random::Random;
use crate::suite::compare::{expect_close, sum_error};
use crate::suite::data::{WIDE_FLOATS, dtypes, extent};
use crate::suite::placed::{Placed, Placement, run_twice};
use crate::suite::{Case, Outcome};

#[derive(Clone, Debug)]
enum Rows {
    /// Groups of these sizes, and then rows in none.
    Sizes(Vec<usize>, usize),
    /// A routing's groups, which can have gaps.
    Routed(Plan),
    /// No groups: a linear layer.
    All(usize),
}

#[derive(Clone, Debug)]
pub struct Matmul {
    rows: Rows,
    inputs: usize,
    outputs: usize,
    /// Of the input, the weights and the output, like the placements.
    dtypes: [DType; 3],
    placements: [Placement; 3],
    seed: u64,
}

impl Case for Matmul {
    const OP: &'static str = "matmul";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |rows, inputs, outputs, dtype| Self {
            rows,
            inputs,
            outputs,
            dtypes: [dtype; 3],
            placements: [Placement::Packed; 3],
            seed: 1,
        };
        let sizes = |sizes: &[usize], tail| Rows::Sizes(sizes.into(), tail);
        let (f32, f16, bf16) = (DType::F32, DType::F16, DType::BF16);
        // On and beside the edges of tiles of 64, 128 and 256 rows, and past a band of 8 such tiles.
        let edges = [63, 64, 65, 0, 127, 128, 129, 255, 256, 257, 383, 385, 2305, 1];
        vec![
            ("no_rows", case(sizes(&[0, 0], 0), 8, 8, bf16)),
            ("no_groups", case(sizes(&[], 5), 8, 8, bf16)),
            ("no_inputs", case(sizes(&[3, 2], 0), 0, 8, bf16)),
            ("no_outputs", case(sizes(&[3, 2], 0), 8, 0, bf16)),
            ("partial_tiles", case(sizes(&[1, 2], 0), 257, 43, bf16)),
            ("group_edge_in_a_tile", case(sizes(&[1, 0, 130, 63], 0), 16, 130, f16)),
            ("tile_edges", case(sizes(&edges, 3), 72, 648, bf16)),
            ("tile_edges_f32", case(sizes(&edges, 3), 20, 130, f32)),
            (
                "tile_edges_f32_output",
                Self { dtypes: [f16, f16, f32], ..case(sizes(&edges, 0), 8, 520, f16) },
            ),
            ("short_groups_wide_tiles", case(sizes(&[[70, 3, 129, 0, 64]; 8].concat(), 0), 24, 520, f16)),
            ("long_reduction", case(sizes(&[150, 300], 0), 2120, 72, bf16)),
            ("long_reduction_f32", case(sizes(&[200], 0), 1100, 70, f32)),
            ("many_groups", case(Rows::Routed(Plan::packed(3000, 1, 2000, Ids::Skewed)), 16, 24, bf16)),
            (
                "binned",
                case(
                    Rows::Routed(Plan::packed(900, 2, 4, Ids::Skewed).laid_out(|spec| spec.capacity(600))),
                    64,
                    136,
                    bf16,
                ),
            ),
            ("router", Self { dtypes: [bf16, bf16, f32], ..case(Rows::All(13_000), 40, 128, bf16) }),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let size = prop_oneof![Just(0), 1..40usize, 1..600usize];
        let rows = prop_oneof![
            3 => (prop::collection::vec(size, 1..5), 0..3usize).prop_map(|(sizes, tail)| Rows::Sizes(sizes, tail * 20)),
            2 => Plan::up_to(150, 3, 40).prop_map(Rows::Routed),
            1 => extent(400).prop_map(Rows::All),
        ];
        (rows, extent(150), extent(150), dtypes(&WIDE_FLOATS), Placement::strategy(), any::<u64>()).prop_map(
            |(rows, inputs, outputs, dtypes, placements, seed)| Self {
                rows,
                inputs,
                outputs,
                dtypes,
                placements,
                seed,
            },
        )
    }

    fn check<B: Backend>(&self, device: &B) -> Outcome {
        match &self.rows {
            Rows::Sizes(sizes, tail) => {
                let ranges: Vec<_> = sizes
                    .iter()
                    .scan(0, |end, size| Some(std::mem::replace(end, *end + size)..*end))
                    .collect();
                let rows = sizes.iter().sum::<usize>() + tail;
                self.check_groups(device, Some(&Groups::from_sizes(device, sizes, rows)?), &ranges, rows)
            }
            Rows::Routed(plan) => {
                let (routing, plan) = plan.build(device)?;
                self.check_groups(device, Some(routing.groups()), plan.groups(), routing.rows())
            }
            Rows::All(rows) => self.check_groups(device, None, std::slice::from_ref(&(0..*rows)), *rows),
        }
    }
}

impl Matmul {
    fn check_groups<B: Backend>(
        &self,
        device: &B,
        groups: Option<&Groups<B>>,
        ranges: &[Range<usize>],
        rows: usize,
    ) -> Outcome {
        let mut random = Random::new(self.seed);
        let mut x = random.array(self.dtypes[0], (rows, self.inputs), 1.0);
        let mut weights = random.array(self.dtypes[1], (ranges.len(), self.outputs, self.inputs), 1.0);
        // What belongs to no product must not reach one.
        let mut end = 0;
        for (group, range) in ranges.iter().chain([&(rows..rows)]).enumerate() {
            x.slice_mut(ndarray::s![end..range.start, ..]).fill(f64::NAN);
            end = range.end;
            if range.is_empty() && group < ranges.len() {
                weights.index_axis_mut(ndarray::Axis(0), group).fill(f64::NAN);
            }
        }

        let placed_x = Placed::input(device, self.dtypes[0], &x, self.placements[0])?;
        let placed_weights = Placed::input(device, self.dtypes[1], &weights, self.placements[1])?;
        let [out] =
            run_twice(device, [(self.dtypes[2], &[rows, self.outputs], self.placements[2])], |[out]| {
                match groups {
                    Some(groups) => {
                        grouped_matmul_into(device, out, placed_x.view(), placed_weights.view(), groups)
                    }
                    None => linear_into(device, out, placed_x.view(), placed_weights.view().select(0)?),
                }
            })?;

        let expected = reference::grouped_matmul(x.view(), weights.view(), ranges)?;
        let slack =
            reference::grouped_matmul(x.abs().view(), weights.abs().view(), ranges)? * sum_error(self.inputs);
        expect_close("out", self.dtypes[2], &out, &expected, &slack)
    }
}
