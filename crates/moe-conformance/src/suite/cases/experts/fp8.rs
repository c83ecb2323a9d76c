use moe_core::{Activation, Backend, DType};
use ndarray::{Array2, s};
use proptest::prelude::*;

use super::Experts;
use crate::suite::backward::Backward;
use crate::suite::cases::plan::{Ids, Plan};
use crate::suite::data::{CLAMPED, SOFT_CAPPED, extent, round};
use crate::suite::fp8_mode::Stored;
use crate::suite::placed::Placement;
use crate::suite::{Case, Outcome};

/// Experts with FP8 activations.
#[derive(Clone, Debug)]
pub struct Fp8Experts(Experts);

#[derive(Clone, Copy, Debug)]
pub(super) struct Fp8Mode {
    pub stored: [Stored; 2],
    /// See [`add_extremes`].
    pub has_extremes: bool,
}

/// Makes the first tokens zero, subnormal or tiny, or gives them a block of zeros or an outlier.
pub(super) fn add_extremes(x: &mut Array2<f64>, dtype: DType) {
    x.row_mut(0).fill(0.0);
    x.slice_mut(s![1, 128..256]).fill(0.0);
    x.row_mut(2).mapv_inplace(|value| round(dtype, value * 1e-39));
    x.slice_mut(s![3, ..128]).mapv_inplace(|value| round(dtype, value * 1e-39));
    x.row_mut(4).mapv_inplace(|value| round(dtype, value * 1e-6));
    x[[5, 200]] = 612.0;
}

impl Fp8Experts {
    fn new(stored: [Stored; 2], case: Experts) -> Self {
        let (hidden, width) = (stored[0].fit(case.hidden), stored[1].fit(case.width));
        Self(Experts {
            fp8: Some(Fp8Mode { stored, has_extremes: false }),
            quantization: None,
            hidden,
            width,
            ..case
        })
    }

    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        self.0.check(device)
    }
}

impl Case for Fp8Experts {
    const OP: &'static str = "fp8_mode_experts";

    /// Most have one hidden size and width, since a GPU may compile its kernels for each. The slow ones reach no other
    /// code on the CPU.
    fn examples() -> Vec<(&'static str, Self)> {
        use Stored::*;
        let (f32, f16, bf16) = (DType::F32, DType::F16, DType::BF16);
        let sized = |plan| Experts::dense(plan, 320, 192, bf16);
        let one = || sized(Plan::packed(1, 2, 2, Ids::InTurn));
        let ten = || sized(Plan::packed(14, 2, 2, Ids::SomeInvalid));
        let fifty = || sized(Plan::packed(50, 2, 2, Ids::Uniform));
        // Groups of about 390, 0, 130 and 0 rows.
        let many = || sized(Plan::packed(260, 2, 4, Ids::Skewed));
        let case = |stored, case| Self::new([stored; 2], case);
        let gpt_oss = |case| Experts { activation: CLAMPED, biased: true, ..case };
        let ungated = |case| Experts { activation: Activation::ReluSquared, biased: true, ..case };
        let in_dtype = |dtype, case| Experts {
            dtypes: [dtype, dtype, f32, dtype],
            backward: Backward::all(dtype),
            ..case
        };
        let laid_out =
            |case: Experts, change: fn(_) -> _| Experts { plan: case.plan.clone().laid_out(change), ..case };
        let extreme =
            |case| Self(Experts { fp8: Some(Fp8Mode { stored: [Dense; 2], has_extremes: true }), ..case });
        let added = Backward { accumulate: true, ..Backward::all(f32) };
        vec![
            ("training_one_token", case(Dense, one())),
            ("training_ten_rows", case(Dense, ten())),
            ("training_fifty_rows", case(Dense, fifty())),
            ("training_many_rows", case(Dense, many())),
            ("training_whole_blocks_slow", case(Dense, Experts { hidden: 256, width: 128, ..many() })),
            (
                "training_f32_masters",
                case(Dense, Experts { dtypes: [bf16, f32, f32, bf16], backward: added, ..ten() }),
            ),
            ("training_with_biases", case(Dense, gpt_oss(fifty()))),
            (
                "training_without_input_gradient",
                case(Dense, Experts { backward: Backward { frozen: 1, ..Backward::all(bf16) }, ..ten() }),
            ),
            ("training_gate_up_alone", Self::new([Dense, Mxfp4], ten())),
            ("training_down_alone", Self::new([RowScales, Dense], ten())),
            ("block_scales_one_token", case(BlockScales, one())),
            ("row_scales_one_token", case(RowScales, one())),
            ("row_scales_fifty_rows_slow", case(RowScales, fifty())),
            ("row_scales_many_rows_slow", case(RowScales, many())),
            ("mxfp4_one_token", case(Mxfp4, gpt_oss(one()))),
            ("mxfp4_ten_rows", case(WideMxfp4, gpt_oss(ten()))),
            ("mxfp4_fifty_rows_slow", case(WideMxfp4, gpt_oss(fifty()))),
            ("mxfp4_many_rows_slow", case(Mxfp4, gpt_oss(many()))),
            ("mxfp4_halves_one_token", Self::new([Mxfp4Halves, Mxfp4], one())),
            ("mxfp4_halves_ten_rows", Self::new([Mxfp4Halves, Mxfp4], ten())),
            ("ungated_one_token", case(Dense, ungated(one()))),
            ("ungated_many_rows_slow", case(Dense, ungated(many()))),
            ("f16_fifty_rows", case(Dense, in_dtype(f16, fifty()))),
            ("f32_one_token", case(Dense, in_dtype(f32, one()))),
            ("f32_fifty_rows", case(Dense, in_dtype(f32, fifty()))),
            (
                "odd_sizes_ten_rows",
                case(Dense, Experts { hidden: 72, width: 50, activation: SOFT_CAPPED, ..ten() }),
            ),
            ("odd_sizes_many_rows", case(Dense, Experts { hidden: 137, width: 73, ..many() })),
            ("odd_strides", case(Dense, Experts { placements: [Placement::Odd; 5], ..ten() })),
            ("over_capacity_slow", case(Dense, laid_out(many(), |spec| spec.capacity(150)))),
            ("more_tokens_than_rows", case(Dense, laid_out(fifty(), |spec| spec.capacity(10)))),
            ("padded_groups", case(Dense, laid_out(ten(), |spec| spec.pad_to(16)))),
            ("zeros_subnormals_and_outliers", extreme(ten())),
            ("zeros_subnormals_and_outliers_in_many_rows_slow", extreme(many())),
            ("no_tokens", case(Dense, Experts::dense(Plan::packed(0, 2, 3, Ids::Uniform), 8, 8, bf16))),
            ("no_width", case(Dense, Experts { hidden: 8, width: 0, biased: true, ..ten() })),
            ("no_hidden", case(Dense, Experts { hidden: 0, width: 8, biased: true, ..ten() })),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        (
            [Stored::strategy(), Stored::strategy()],
            Experts::strategy(),
            Plan::up_to(32, 3, 3),
            [extent(160), extent(160)],
        )
            .prop_map(|(stored, case, plan, [hidden, width])| {
                Self::new(stored, Experts { plan, hidden, width, ..case })
            })
    }
}
