//! Bounds on quantised activations. Where its error lets a value cross a rounding boundary, either code will do.

use moe_core::DType;
use moe_core::contract::{INT8_BLOCK, SCALE_BLOCK};
use moe_cpu::reference::{Fp8Matrix, round_to_int8};
use ndarray::{Array2, Zip, s};

use super::bounded::Bounded;
use super::compare::F32_STEP;
use super::data::round;

const SMALLEST_SCALE: f64 = f32::MIN_POSITIVE as f64;

/// The codes of a format.
struct Codes {
    block: usize,
    largest: f64,
    nearest: fn(f64) -> f64,
}

impl Bounded {
    /// These rows as FP8 activations.
    pub fn quantized(&self) -> Self {
        let codes =
            Codes { block: SCALE_BLOCK, largest: 448.0, nearest: |value| round(DType::F8E4M3, value) };
        self.around_codes(&codes, Fp8Matrix::of_rows(self.values.view()).values())
    }

    /// These rows as int8 activations. A device may hold what the codes stand for in f32.
    pub fn in_int8(&self) -> Self {
        let codes = Codes { block: INT8_BLOCK, largest: 127.0, nearest: f64::round_ties_even };
        self.around_codes(&codes, round_to_int8(self.values.view())).rounded(DType::F32)
    }

    fn around_codes(&self, codes: &Codes, exact: Array2<f64>) -> Self {
        let [jumps, drifts] = codes.deviations(&self.values, &exact, &self.errors);
        let [usual_jumps, usual_drifts] = codes.deviations(&self.values, &exact, &self.squares.sqrt());
        // The margin of the norm is for errors that may be several times their usual size. A jump has only one size.
        let squares = (usual_jumps / 3.0).pow2() + usual_drifts.pow2();
        Self { values: exact, errors: jumps + drifts, squares }
    }
}

impl Codes {
    /// How far each `exact` quantised value can move if the `values` move by `errors`: by taking another code, and with
    /// its scale.
    fn deviations(
        &self,
        values: &Array2<f64>,
        exact: &Array2<f64>,
        errors: &Array2<f64>,
    ) -> [Array2<f64>; 2] {
        let &Self { block, largest, nearest } = self;
        // A device may multiply by a rounded reciprocal, and may flush subnormals.
        let sizes = values.abs();
        let errors = errors + &(&sizes * 4.0 * F32_STEP) + SMALLEST_SCALE;
        let (lows, highs) = (&sizes - &errors, &sizes + errors);
        let [mut jumps, mut drifts] = [(); 2].map(|()| Array2::zeros(values.dim()));
        for (row, index) in ndarray::indices((values.nrows(), values.ncols().div_ceil(block))) {
            let own = s![row, index * block..values.ncols().min((index + 1) * block)];
            let [least, most] = [&lows, &highs]
                .map(|sizes| sizes.slice(own).fold(SMALLEST_SCALE, |scale, size| scale.max(size / largest)));
            let scale = sizes
                .slice(own)
                .fold(f32::MIN_POSITIVE, |scale, &size| scale.max(size as f32 / largest as f32));
            let scale = f64::from(scale);
            Zip::from(jumps.slice_mut(own))
                .and(drifts.slice_mut(own))
                .and(lows.slice(own))
                .and(highs.slice(own))
                .and(exact.slice(own))
                .for_each(|jump, drift, &low, &high, exact| {
                    let code = exact.abs() / scale;
                    let [lowest, highest] = [(low / most).min(low / least), high / least]
                        .map(|quotient| nearest(quotient.clamp(-largest, largest)));
                    *jump = (highest - code).max(code - lowest) * most;
                    *drift = code * (most - scale).max(scale - least);
                });
        }
        [jumps, drifts]
    }
}
