use std::ops::Range;

use moe_core::{
    Backend, DType, Groups, MatmulOptions, OutputMode, bias_gradient_into, grouped_matmul_into, linear_into,
    weight_gradient_into,
};
use moe_cpu::reference;
use ndarray::{Array2, ArrayD, Axis, s};
use proptest::prelude::*;
use proptest::sample::select;

use super::plan::{Ids, Plan};
use crate::random::Random;
use crate::suite::compare::{expect_close, sum_error};
use crate::suite::data::{WIDE_FLOATS, dtypes, extent};
use crate::suite::placed::{Placed, Placement, run_twice_onto};
use crate::suite::{Case, Outcome, products};

#[derive(Clone, Debug)]
enum Rows {
    /// Groups of these sizes, and then rows in none.
    Sizes(Vec<usize>, usize),
    /// A routing's groups, which can have gaps.
    Routed(Plan),
    /// No groups: a linear layer.
    All(usize),
}

/// A grouped matmul, and the gradients of its input, its weights and its bias.
#[derive(Clone, Debug)]
pub struct Matmul {
    rows: Rows,
    inputs: usize,
    outputs: usize,
    /// Of the input, the weights and the output, like the placements.
    dtypes: [DType; 3],
    placements: [Placement; 3],
    /// The groups left out before the local ones, and after them.
    skipped: [usize; 2],
    mode: OutputMode,
    bias: Option<DType>,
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
            skipped: [0; 2],
            mode: OutputMode::Replace,
            bias: None,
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
            (
                "shard_added_with_bias",
                Self {
                    skipped: [2, 3],
                    mode: OutputMode::Add,
                    bias: Some(f32),
                    ..case(sizes(&edges, 3), 264, 328, bf16)
                },
            ),
            ("wide_gradients", case(sizes(&[70, 0, 1, 64, 200, 33, 129, 5], 2), 776, 648, bf16)),
            ("narrow_gradients", case(sizes(&[[9, 0, 70]; 40].concat(), 0), 264, 136, f16)),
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
        let modes =
            select(&[OutputMode::Replace, OutputMode::Replace, OutputMode::ReplaceLocal, OutputMode::Add]);
        let options = (
            prop_oneof![Just([0; 2]), [0..3usize, 0..3usize]],
            modes,
            prop::option::weighted(0.3, select(&WIDE_FLOATS)),
        );
        (rows, extent(150), extent(150), dtypes(&WIDE_FLOATS), Placement::strategy(), options, any::<u64>())
            .prop_map(|(rows, inputs, outputs, dtypes, placements, (skipped, mode, bias), seed)| Self {
                rows,
                inputs,
                outputs,
                dtypes,
                placements,
                skipped,
                mode,
                bias,
                seed,
            })
    }
}

impl Matmul {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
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

    fn check_groups<B: Backend>(
        &self,
        device: &B,
        groups: Option<&Groups<B>>,
        ranges: &[Range<usize>],
        rows: usize,
    ) -> Outcome {
        let ([x_dtype, weights_dtype, out_dtype], [at_x, at_weights, at_out]) =
            (self.dtypes, self.placements);
        let plain = Self { skipped: [0; 2], mode: OutputMode::Replace, bias: None, ..self.clone() };
        let Self { skipped, mode, bias, .. } = if groups.is_some() { self } else { &plain };
        let first = skipped[0].min(ranges.len());
        let ranges = &ranges[first..ranges.len().saturating_sub(skipped[1]).max(first)];
        let options =
            if *skipped == [0; 2] { MatmulOptions::new() } else { MatmulOptions::new().group_offset(first) }
                .mode(*mode);

        // What belongs to no product is NaN, and must not reach one.
        let mut random = Random::new(self.seed);
        let mut is_local = Array2::from_elem((rows, 1), f64::NAN);
        ranges.iter().for_each(|range| is_local.slice_mut(s![range.clone(), ..]).fill(1.0));
        let x = random.array(x_dtype, (rows, self.inputs), 1.0) * &is_local;
        let gradient = random.array(out_dtype, (rows, self.outputs), 1.0) * &is_local;
        let mut weights = random.array(weights_dtype, (ranges.len(), self.outputs, self.inputs), 1.0);
        weights
            .outer_iter_mut()
            .zip(ranges)
            .filter(|(_, range)| range.is_empty())
            .for_each(|(mut matrix, _)| matrix.fill(f64::NAN));
        let biases = random.array(
            bias.unwrap_or(out_dtype),
            (ranges.len(), self.outputs),
            if bias.is_some() { 3.0 } else { 0.0 },
        );
        let placed_x = Placed::input(device, x_dtype, &x, at_x)?;
        let placed_gradient = Placed::input(device, out_dtype, &gradient, at_out)?;
        let placed_weights = Placed::input(device, weights_dtype, &weights, at_weights)?;
        let placed_bias = bias.map(|dtype| Placed::input(device, dtype, &biases, at_x)).transpose()?;

        // `sums(false)` is the result, and `sums(true)` that on magnitudes. `written` is NaN where nothing is.
        type Sums<'a> = &'a dyn Fn(bool) -> Outcome<ArrayD<f64>>;
        type Op<'a, B> = &'a dyn Fn(moe_core::ViewMut<'_, B>) -> moe_core::Result<()>;
        let mut check =
            |name, (dtype, placement), terms: usize, written: &ArrayD<f64>, sums: Sums<'_>, op: Op<'_, B>| {
                let (mut expected, mut magnitudes) = (sums(false)?, sums(true)?);
                let old =
                    (*mode != OutputMode::Replace).then(|| random.array(dtype, expected.raw_dim(), 3.0));
                if let Some(old) = &old {
                    let kept = if *mode == OutputMode::Add {
                        old.clone()
                    } else {
                        old * written.mapv(|one| f64::from(one.is_nan()))
                    };
                    (expected, magnitudes) = (expected + &kept, magnitudes + kept.abs());
                }
                let [out] =
                    run_twice_onto(device, [(dtype, expected.shape(), placement)], old.as_ref(), |[out]| {
                        op(out)
                    })?;
                expect_close(name, dtype, &out, &expected, &(magnitudes * sum_error(terms + 2)))
            };
        let pick =
            |array: &Array2<f64>, magnitudes: bool| if magnitudes { array.abs() } else { array.clone() };
        let product = |x: &Array2<f64>, axes: [usize; 3], magnitudes: bool| {
            let weights = weights.clone().permuted_axes(axes);
            match magnitudes {
                true => products::by_group(&x.abs(), &weights.abs(), ranges),
                false => products::grouped_matmul(x, &weights, ranges),
            }
        };
        let written = is_local.clone().into_dyn();

        let forward = |magnitudes| {
            let mut out = product(&x, [0, 1, 2], magnitudes)?;
            for (range, bias) in ranges.iter().zip(pick(&biases, magnitudes).axis_iter(Axis(0))) {
                out.slice_mut(s![range.clone(), ..]).scaled_add(1.0, &bias);
            }
            Ok(out.into_dyn())
        };
        let with_selection_bias = placed_bias.as_ref().map_or(options, |bias| options.bias(bias.view()));
        check("out", (out_dtype, at_out), self.inputs, &written, &forward, &|out| match groups {
            Some(groups) => grouped_matmul_into(
                device,
                out,
                placed_x.view(),
                placed_weights.view(),
                groups,
                with_selection_bias,
            ),
            None => linear_into(device, out, placed_x.view(), placed_weights.view().select(0)?),
        })?;
        let Some(groups) = groups else { return Ok(()) };

        let backward = |magnitudes| Ok(product(&gradient, [0, 2, 1], magnitudes)?.into_dyn());
        check("the input's gradient", (x_dtype, at_x), self.outputs, &written, &backward, &|out| {
            grouped_matmul_into(
                device,
                out,
                placed_gradient.view(),
                placed_weights.view().transpose(1, 2)?,
                groups,
                options,
            )
        })?;
        let outer = |magnitudes| {
            let sums = match magnitudes {
                true => products::outer_by_group(&gradient.abs(), &x.abs(), ranges),
                false => products::weight_gradient(&gradient, &x, ranges),
            };
            Ok(sums?.into_dyn())
        };
        let longest = ranges.iter().map(Range::len).max().unwrap_or(0);
        let everywhere = ndarray::arr0(1.0).into_dyn();
        check("the weights' gradient", (weights_dtype, at_weights), longest, &everywhere, &outer, &|out| {
            weight_gradient_into(device, out, placed_gradient.view(), placed_x.view(), groups, options)
        })?;
        let columns =
            |magnitudes| Ok(reference::bias_gradient(pick(&gradient, magnitudes).view(), ranges)?.into_dyn());
        check("the bias's gradient", (weights_dtype, at_x), longest, &everywhere, &columns, &|out| {
            bias_gradient_into(device, out, placed_gradient.view(), groups, options)
        })
    }
}
