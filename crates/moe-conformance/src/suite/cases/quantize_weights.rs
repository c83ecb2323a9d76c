use moe_core::{Backend, DType, quantize_weights_into};
use moe_cpu::reference::Fp8Matrix;
use ndarray::{Array3, Axis};
use proptest::prelude::*;
use proptest::sample::select;

use crate::random::Random;
use crate::suite::compare::{F32_STEP, expect_close, expect_equal};
use crate::suite::data::{WIDE_FLOATS, extent, round};
use crate::suite::placed::{Placed, Placement, run_twice};
use crate::suite::{Case, Outcome};

/// The FP8 copy of dense weights, with its transpose and without.
#[derive(Clone, Debug)]
pub struct QuantizeWeights {
    shape: [usize; 3],
    dtype: DType,
    placement: Placement,
    /// Whether some blocks are zero or subnormal, or have an outlier, infinity or NaN.
    has_extremes: bool,
    seed: u64,
}

impl Case for QuantizeWeights {
    const OP: &'static str = "fp8_mode_quantize_weights";

    fn examples() -> Vec<(&'static str, Self)> {
        let case =
            |shape, dtype| Self { shape, dtype, placement: Placement::Packed, has_extremes: false, seed: 1 };
        vec![
            ("whole_blocks", case([3, 256, 384], DType::BF16)),
            ("partial_blocks", case([2, 320, 192], DType::F16)),
            ("odd_sizes", case([2, 131, 137], DType::F32)),
            ("transposed", Self { placement: Placement::Transposed, ..case([2, 192, 320], DType::BF16) }),
            ("extremes", Self { has_extremes: true, ..case([2, 320, 192], DType::BF16) }),
            ("extremes_f32", Self { has_extremes: true, ..case([2, 320, 192], DType::F32) }),
            ("no_inputs", case([2, 8, 0], DType::BF16)),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        (
            (1..3usize, extent(200), extent(200)),
            select(&WIDE_FLOATS),
            Placement::strategy(),
            any::<(bool, u64)>(),
        )
            .prop_map(|(shape, dtype, [placement], (has_extremes, seed))| Self {
                shape: shape.into(),
                dtype,
                placement,
                has_extremes,
                seed,
            })
    }
}

impl QuantizeWeights {
    fn draw(&self) -> Array3<f64> {
        let ([_, rows, columns], mut random) = (self.shape, Random::new(self.seed));
        let mut weights = random.array(self.dtype, self.shape, 0.02);
        for ((expert, row, column), weight) in weights.indexed_iter_mut().filter(|_| self.has_extremes) {
            let block = (expert * rows.div_ceil(128) + row / 128) * columns.div_ceil(128) + column / 128;
            let is_chosen = (row % 128, column % 128) == (5, 6);
            *weight = match (block as u64 + self.seed % 6) % 6 {
                0 => 0.0,
                1 => round(self.dtype, *weight * 1e-37),
                2 if is_chosen => 612.0,
                3 if is_chosen => f64::NEG_INFINITY,
                4 if is_chosen => f64::NAN,
                _ => *weight,
            };
        }
        weights
    }

    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let ([experts, rows, columns], weights) = (self.shape, self.draw());
        let placed = Placed::input(device, self.dtype, &weights, self.placement)?;
        let [down, across] = [rows, columns].map(|size| size.div_ceil(128));
        let shapes = [self.shape, [experts, down, across], [experts, columns, rows], [experts, across, down]];
        let outputs @ [first, second, ..]: [_; 4] = std::array::from_fn(|index| {
            ([DType::F8E4M3, DType::F32][index % 2], &shapes[index][..], Placement::Packed)
        });
        let [codes, scales, turned_codes, turned_scales] =
            run_twice(device, outputs, |[codes, scales, transposed @ ..]| {
                quantize_weights_into(device, [codes, scales], Some(transposed), placed.view())
            })?;

        let mut expected = Array3::zeros(shapes[1]);
        for (mut scales, matrix) in expected.axis_iter_mut(Axis(0)).zip(weights.outer_iter()) {
            scales.assign(&Fp8Matrix::of_weights(matrix).scales.mapv(f64::from));
        }
        expect_equal("scales", &scales, &expected)?;
        let quotients = Array3::from_shape_fn(self.shape, |index @ (expert, row, column)| {
            if weights[index].is_finite() {
                weights[index] / expected[[expert, row / 128, column / 128]]
            } else {
                f64::NAN
            }
        });
        // A device may flush a subnormal weight to zero.
        let slack = quotients.abs()
            * weights.mapv(|weight| if (weight as f32).is_subnormal() { 1.0 } else { F32_STEP });
        expect_close("codes", DType::F8E4M3, &codes, &quotients, &slack)?;
        expect_equal("transposed codes", &turned_codes.permuted_axes(vec![0, 2, 1]), &codes)?;
        expect_equal("transposed scales", &turned_scales.permuted_axes(vec![0, 2, 1]), &scales)?;

        let alone = run_twice(device, [first, second], |out| {
            quantize_weights_into(device, out, None, placed.view())
        })?;
        expect_equal("codes without a transpose", &alone[0], &codes)?;
        expect_equal("scales without a transpose", &alone[1], &scales)
    }
}
