use moe_core::{Backend, DType, MatmulOptions, OutputMode, scaled_matmul_into};
use ndarray::{Array2, s};
use proptest::prelude::*;
use proptest::sample::select;

use super::plan::{Ids, Plan};
use crate::random::Random;
use crate::suite::bounded::Bounded;
use crate::suite::data::{Scaling, WIDE_FLOATS, extent, scale_of_each};
use crate::suite::fp8_mode::{Stored, scaled_products};
use crate::suite::placed::{Placed, Placement, run_twice_onto};
use crate::suite::{Case, Outcome};

/// The grouped matmul of FP8 rows.
#[derive(Clone, Debug)]
pub struct ScaledMatmul {
    /// Only its groups are used.
    plan: Plan,
    stored: Stored,
    outputs: usize,
    inputs: usize,
    scaling: Scaling,
    /// Whether each row picks one weight, which then shows alone.
    is_one_hot: bool,
    /// Of the output and of the bias.
    dtype: DType,
    biased: bool,
    mode: OutputMode,
    /// The groups left out before the local ones.
    skipped: usize,
    /// Of the codes, their scales and the output.
    placements: [Placement; 3],
}

impl Case for ScaledMatmul {
    const OP: &'static str = "fp8_mode_scaled_matmul";

    fn examples() -> Vec<(&'static str, Self)> {
        use Stored::*;
        let case = |stored, [rows, groups]: [usize; 2], ids| Self {
            plan: Plan::packed(rows, 1, groups, ids),
            stored,
            outputs: 320,
            inputs: 192,
            scaling: Scaling::Blocks,
            is_one_hot: false,
            dtype: DType::BF16,
            biased: false,
            mode: OutputMode::Replace,
            skipped: 0,
            placements: [Placement::Packed; 3],
        };
        let few = |stored| case(stored, [30, 3], Ids::SomeInvalid);
        let many = |stored| case(stored, [520, 4], Ids::Skewed);
        let each_weight =
            |stored| Self { is_one_hot: true, dtype: DType::F32, ..case(stored, [192, 1], Ids::Same) };
        let turned = [Placement::Packed, Placement::Transposed, Placement::Pitched];
        vec![
            ("one_row_a_group", case(BlockScales, [3, 3], Ids::InTurn)),
            ("ten_rows_a_group", few(RowScales)),
            ("fifty_rows_a_group", case(BlockScales, [150, 3], Ids::Uniform)),
            ("many_rows", many(BlockScales)),
            ("many_rows_with_transposed_scales_slow", Self { placements: turned, ..many(RowScales) }),
            ("mxfp4_one_row_a_group", case(WideMxfp4, [3, 3], Ids::InTurn)),
            ("mxfp4_many_rows_slow", many(WideMxfp4)),
            ("halves_with_a_bias", Self { biased: true, ..few(Mxfp4Halves) }),
            ("each_weight", each_weight(RowScales)),
            ("each_mxfp4_weight", each_weight(WideMxfp4)),
            ("long_reduction", Self { inputs: 2880, outputs: 72, dtype: DType::F32, ..few(BlockScales) }),
            (
                "long_reduction_one_row",
                Self { inputs: 2880, outputs: 72, ..case(RowScales, [2, 2], Ids::InTurn) },
            ),
            ("odd_sizes", Self { inputs: 137, outputs: 131, dtype: DType::F16, ..few(BlockScales) }),
            ("odd_strides", Self { placements: [Placement::Odd; 3], ..few(BlockScales) }),
            ("one_scale", Self { scaling: Scaling::Tensor, ..few(BlockScales) }),
            (
                "shard_added_with_a_bias",
                Self { skipped: 1, mode: OutputMode::Add, biased: true, ..many(BlockScales) },
            ),
            ("no_rows", case(BlockScales, [0, 2], Ids::Uniform)),
            ("no_inputs", Self { inputs: 0, biased: true, ..few(BlockScales) }),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let modes =
            select(&[OutputMode::Replace, OutputMode::Replace, OutputMode::ReplaceLocal, OutputMode::Add]);
        let options =
            (select(&[Scaling::Blocks, Scaling::Blocks, Scaling::Tensor]), any::<bool>(), modes, 0..2usize);
        (
            Plan::up_to(60, 1, 4),
            Stored::strategy(),
            [extent(150), extent(400)],
            options,
            select(&WIDE_FLOATS),
            Placement::strategy(),
        )
            .prop_map(
                |(plan, stored, [outputs, inputs], (scaling, biased, mode, skipped), dtype, placements)| {
                    Self {
                        plan,
                        stored,
                        outputs,
                        inputs: stored.fit(inputs),
                        scaling,
                        is_one_hot: false,
                        dtype,
                        biased,
                        mode,
                        skipped,
                        placements,
                    }
                },
            )
    }
}

impl ScaledMatmul {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let ((routing, plan), mut random) = (self.plan.build(device)?, Random::new(self.plan.seed));
        let (rows, groups) = (routing.rows(), &plan.groups()[self.skipped..]);
        let (weights, values) =
            self.stored.draw(device, [groups.len(), self.outputs, self.inputs], self.plan.seed >> 40)?;
        let mut codes = match self.is_one_hot {
            true => Array2::from_shape_fn((rows, self.inputs), |(row, input)| {
                f64::from(row % self.inputs == input)
            }),
            false => random.array(DType::F8E4M3, (rows, self.inputs), 30.0),
        };
        let scales = random.scales(self.scaling, codes.dim()).ok_or("FP8 rows have scales")?;
        let x = Bounded::exact(&(&codes * &scale_of_each(Some(&scales), codes.dim())));
        let biases = random.array(self.dtype, (groups.len(), self.outputs), 30.0 * f64::from(self.biased));
        let old = random.array(self.dtype, (rows, self.outputs), 30.0);

        // A row of no group is NaN, and must reach no result.
        let mut row_biases = Array2::zeros(old.dim());
        let mut kept = if self.mode == OutputMode::Replace { Array2::zeros(old.dim()) } else { old.clone() };
        let mut is_local = Array2::from_elem((rows, 1), f64::NAN);
        for (group, bias) in groups.iter().zip(biases.rows()) {
            let own = s![group.clone(), ..];
            kept.slice_mut(own).mapv_inplace(|old| old * f64::from(self.mode == OutputMode::Add));
            row_biases.slice_mut(own).assign(&bias);
            is_local.slice_mut(own).fill(1.0);
        }
        codes *= &is_local;
        let expected = scaled_products(&x, &values, self.stored.is_mxfp4(), groups)?
            .plus(&Bounded::exact(&row_biases), self.inputs)
            .plus(&Bounded::exact(&kept), self.inputs);

        let [at_codes, at_scales, at_out] = self.placements;
        let codes = Placed::input(device, DType::F8E4M3, &codes, at_codes)?;
        let scales = Placed::input(device, DType::F32, &scales, at_scales)?;
        let bias = Placed::optional(device, self.dtype, self.biased.then_some(&biases), at_out)?;
        let options = MatmulOptions::new().mode(self.mode).group_offset(self.skipped);
        let options = bias.as_ref().map_or(options, |bias| options.bias(bias.view()));
        let (old, output) = (old.into_dyn(), (self.dtype, &[rows, self.outputs][..], at_out));
        let [out] =
            run_twice_onto(device, [output], (self.mode != OutputMode::Replace).then_some(&old), |[out]| {
                scaled_matmul_into(
                    device,
                    out,
                    codes.view().scaled_by(scales.view()),
                    &weights,
                    routing.groups(),
                    options,
                )
            })?;
        expected.expect("out", self.dtype, &out)
    }
}
