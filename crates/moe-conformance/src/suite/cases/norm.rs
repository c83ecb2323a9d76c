use moe_core::internal::{rms_norm_backward_into, rms_norm_into};
use moe_core::{Backend, DType};
use moe_cpu::reference;
use ndarray::{Array1, Array2, Axis};
use proptest::prelude::*;

use crate::random::Random;
use crate::suite::compare::{FUNCTION_ERROR, expect_close, sum_error};
use crate::suite::data::{WIDE_FLOATS, dtypes, extent};
use crate::suite::placed::{Placed, Placement, run_twice, run_twice_onto};
use crate::suite::{Case, Outcome};

/// Large enough to matter.
const EPSILON: f32 = 0.125;

/// The RMS norm and its gradients.
#[derive(Clone, Debug)]
pub struct Norm {
    shape: [usize; 2],
    /// Whether the first row is zeros, and the second has a NaN.
    hostile: bool,
    /// Of the input, the weight, the outputs and the output's gradient, like the placements.
    dtypes: [DType; 4],
    placements: [Placement; 4],
    seed: u64,
}

impl Case for Norm {
    const OP: &'static str = "norm";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |shape, dtype| Self {
            shape,
            hostile: false,
            dtypes: [dtype; 4],
            placements: [Placement::Packed; 4],
            seed: 1,
        };
        vec![
            ("no_rows", case([0, 8], DType::F32)),
            ("wide", case([3, 2816], DType::BF16)),
            ("many_rows", case([700, 37], DType::F16)),
            ("zeros_and_nan", Self { hostile: true, ..case([4, 300], DType::F32) }),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        ([extent(20), extent(300)], dtypes(&WIDE_FLOATS), Placement::strategy(), any::<u64>()).prop_map(
            |(shape, dtypes, placements, seed)| Self { shape, hostile: false, dtypes, placements, seed },
        )
    }
}

impl Norm {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let ([x_dtype, weight_dtype, out_dtype, gradient_dtype], [at_x, at_weight, at_out, at_gradient]) =
            (self.dtypes, self.placements);
        let (mut random, columns) = (Random::new(self.seed), self.shape[1]);
        let (mut x, weight) =
            (random.array(x_dtype, self.shape, 2.0), random.array(weight_dtype, columns, 1.0));
        let (gradient, old) =
            (random.array(gradient_dtype, self.shape, 1.0), random.array(out_dtype, self.shape, 1.0));
        if self.hostile {
            x.row_mut(0).fill(0.0);
            x[[1, 5]] = f64::NAN;
        }
        let (placed_x, placed_weight) = (
            Placed::input(device, x_dtype, &x, at_x)?,
            Placed::input(device, weight_dtype, &weight, at_weight)?,
        );
        let placed_gradient = Placed::input(device, gradient_dtype, &gradient, at_gradient)?;
        let (output, relative) =
            ((out_dtype, &self.shape[..], at_out), FUNCTION_ERROR + 3.0 * sum_error(columns));
        let inputs @ [_, own_x, own_weight] = [placed_gradient.view(), placed_x.view(), placed_weight.view()];

        let [out] =
            run_twice(device, [output], |[out]| rms_norm_into(device, out, [own_x, own_weight], EPSILON))?;
        let expected = reference::rms_norm(x.view(), weight.view(), EPSILON)?;
        expect_close("out", out_dtype, &out, &expected, &(expected.abs() * relative))?;

        let [grad_x, terms] =
            reference::rms_norm_backward(gradient.view(), x.view(), weight.view(), EPSILON)?;
        let slack = cancelling_terms(&gradient, &x, &weight) * relative;
        let [out, own_terms] = run_twice(device, [output; 2], |[out, terms]| {
            rms_norm_backward_into(device, (Some(out), false), Some(terms), inputs, EPSILON)
        })?;
        expect_close("the input's gradient", out_dtype, &out, &grad_x, &slack)?;
        expect_close("weight_terms", out_dtype, &own_terms, &terms, &(terms.abs() * relative))?;
        let [out] = run_twice_onto(device, [output], Some(&old.clone().into_dyn()), |[out]| {
            rms_norm_backward_into(device, (Some(out), true), None, inputs, EPSILON)
        })?;
        expect_close(
            "the added gradient",
            out_dtype,
            &out,
            &(grad_x + &old),
            &(slack + old.abs() * sum_error(0)),
        )
    }
}

/// The sum of the magnitudes of the terms of the input's gradient.
fn cancelling_terms(gradient: &Array2<f64>, x: &Array2<f64>, weight: &Array1<f64>) -> Array2<f64> {
    let means = |matrix: Array2<f64>| matrix.sum_axis(Axis(1)).insert_axis(Axis(1)) / x.ncols().max(1) as f64;
    let (weighted, roots) = ((gradient * weight).abs(), (means(x.pow2()) + f64::from(EPSILON)).sqrt());
    let normalized = x.abs() / &roots;
    (&normalized * &means(&weighted * &normalized) + weighted) / roots
}
