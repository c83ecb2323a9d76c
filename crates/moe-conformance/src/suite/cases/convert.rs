use moe_core::{Backend, DType, Scaled, ScaledMut, ViewMut, convert_into};
use ndarray::{Array2, ArrayD, IxDyn};
use proptest::prelude::*;
use proptest::sample::select;

use crate::random::Random;
use crate::suite::compare::{expect_close, expect_equal, sum_error};
use crate::suite::data::{FLOATS, Scaling, dtypes, extent, round, scale_of_each};
use crate::suite::placed::{Placed, Placement, run_twice};
use crate::suite::{Case, Outcome};

/// The input and the output of an op that moves rows: their dtypes, scales and placements.
#[derive(Clone, Copy, Debug)]
pub struct Ends {
    pub dtypes: [DType; 2],
    pub scalings: [Scaling; 2],
    pub placements: [Placement; 2],
}

impl Ends {
    pub fn plain(dtype: DType) -> Self {
        Self { dtypes: [dtype; 2], scalings: [Scaling::None; 2], placements: [Placement::Packed; 2] }
    }

    pub fn floats() -> impl Strategy<Value = Self> {
        let scalings = prop_oneof![Just([Scaling::None; 2]), [Scaling::strategy(), Scaling::strategy()]];
        (dtypes(&FLOATS), scalings, Placement::strategy()).prop_map(|(dtypes, scalings, placements)| Self {
            dtypes,
            scalings,
            placements,
        })
    }

    pub fn integers() -> impl Strategy<Value = Self> {
        let dtype = select(&[DType::U8, DType::I16, DType::I32, DType::I64]);
        (dtype, Placement::strategy())
            .prop_map(|(dtype, placements)| Self { placements, ..Self::plain(dtype) })
    }

    /// Checks `op` on the stored values `x` against `linear`, a map that sums up to `terms` of their real values
    /// and is told whether to take its factors' magnitudes. With no terms, it only moves values.
    pub fn check<B: Backend>(
        &self,
        device: &B,
        x: &Array2<f64>,
        terms: usize,
        linear: impl Fn(&Array2<f64>, bool) -> moe_core::Result<Array2<f64>>,
        op: impl Fn(ScaledMut<'_, B>, Scaled<'_, B>) -> moe_core::Result<()>,
    ) -> Outcome {
        let ([x_dtype, out_dtype], [x_placement, out_placement]) = (self.dtypes, self.placements);
        let mut random = Random::new(x.len() as u64);
        let x_scales = random.scales(self.scalings[0], x.dim());
        let real = x * scale_of_each(x_scales.as_ref(), x.dim());
        let sums = linear(&real, false)?;
        let out_scales = random.scales(self.scalings[1], sums.dim());

        let placed_x = Placed::input(device, x_dtype, x, x_placement)?;
        let placed_x_scales = Placed::optional(device, DType::F32, x_scales.as_ref(), out_placement)?;
        let placed_out_scales = Placed::optional(device, DType::F32, out_scales.as_ref(), x_placement)?;
        let [out] =
            run_twice(device, [(out_dtype, sums.shape(), out_placement)], |[out]: [ViewMut<'_, B>; 1]| {
                let x = placed_x_scales
                    .as_ref()
                    .map_or(placed_x.view().into(), |scales| placed_x.view().scaled_by(scales.view()));
                match &placed_out_scales {
                    Some(scales) => op(out.scaled_by(scales.view()), x),
                    None => op(out.into(), x),
                }
            })?;

        if terms == 0 && self.scalings == [Scaling::None; 2] {
            // The makers' crates round; a copy must not even saturate.
            return expect_equal(
                "out",
                &out,
                &if x_dtype == out_dtype { sums } else { sums.mapv(|value| round(out_dtype, value)) },
            );
        }
        let divisors = scale_of_each(out_scales.as_ref(), sums.dim());
        let slack = linear(&real.abs(), true)? / &divisors * sum_error(terms + 1);
        expect_close("out", out_dtype, &out, &(sums / divisors), &slack)
    }
}

#[derive(Clone, Debug)]
pub struct Convert {
    shape: Vec<usize>,
    ends: Ends,
    /// The values' spread is ten to this power, to reach subnormals and saturation.
    exponent: i32,
    seed: u64,
}

impl Case for Convert {
    const OP: &'static str = "convert";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |shape: &[usize], dtypes, exponent| Self {
            shape: shape.into(),
            ends: Ends { dtypes, ..Ends::plain(DType::F32) },
            exponent,
            seed: 1,
        };
        vec![
            ("scalar", case(&[], [DType::F32, DType::F16], 0)),
            ("long_vector", case(&[100_003], [DType::F32, DType::BF16], 0)),
            ("e4m3_saturates", case(&[40, 256], [DType::F32, DType::F8E4M3], 3)),
            ("e4m3_subnormals", case(&[40, 256], [DType::BF16, DType::F8E4M3], -2)),
            ("e5m2_saturates", case(&[40, 256], [DType::BF16, DType::F8E5M2], 5)),
            ("e5m2_subnormals", case(&[40, 255], [DType::F32, DType::F8E5M2], -4)),
            ("f16_overflows", case(&[40, 256], [DType::F32, DType::F16], 5)),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let any_rank =
            (prop::collection::vec(0..6usize, 0..5), prop_oneof![Ends::floats(), Ends::integers()])
                .prop_map(|(shape, ends)| (shape, Ends { scalings: [Scaling::None; 2], ..ends }));
        let matrix = (extent(16), extent(1500), Ends::floats())
            .prop_map(|(rows, columns, ends)| (vec![rows, columns], ends));
        (prop_oneof![1 => any_rank, 2 => matrix], -3..2, any::<u64>())
            .prop_map(|((shape, ends), exponent, seed)| Self { shape, ends, exponent, seed })
    }
}

impl Convert {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let ([x_dtype, out_dtype], [x_placement, out_placement]) = (self.ends.dtypes, self.ends.placements);
        let x: ArrayD<f64> =
            Random::new(self.seed).array(x_dtype, IxDyn(&self.shape), 10f64.powi(self.exponent));
        if let Ok(matrix) = x.clone().into_dimensionality() {
            return self.ends.check(
                device,
                &matrix,
                0,
                |x, _| Ok(x.clone()),
                |out, x| convert_into(device, out, x),
            );
        }
        let placed = Placed::input(device, x_dtype, &x, x_placement)?;
        let [out] = run_twice(device, [(out_dtype, &self.shape, out_placement)], |[out]| {
            convert_into(device, out, placed.view())
        })?;
        expect_equal("out", &out, &x.mapv(|value| round(out_dtype, value)))
    }
}
