use moe_core::{Activation, Backend, DType, activate_backward_into, activate_into};
use moe_cpu::reference;
use proptest::prelude::*;
use proptest::sample::select;

use crate::random::Random;
use crate::suite::bounded::Bounded;
use crate::suite::data::{ACTIVATIONS, WIDE_FLOATS, dtypes, extent};
use crate::suite::placed::{Placed, Placement, run_twice};
use crate::suite::{Case, Outcome};

/// Activations and their gradients.
#[derive(Clone, Debug)]
pub struct Activate {
    activations: Vec<Activation>,
    rows: usize,
    width: usize,
    spread: f64,
    /// Of the input, the output and the output's gradient, like the placements.
    dtypes: [DType; 3],
    placements: [Placement; 3],
    seed: u64,
}

impl Case for Activate {
    const OP: &'static str = "activate";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |rows, width, spread, dtype| Self {
            activations: ACTIVATIONS.into(),
            rows,
            width,
            spread,
            dtypes: [dtype; 3],
            placements: [Placement::Packed; 3],
            seed: 1,
        };
        vec![
            ("wide", case(3, 2100, 1.0, DType::F32)),
            ("tails", case(9, 640, 5.0, DType::F32)),
            ("overflowing_exponential", case(9, 64, 100.0, DType::F32)),
            // With so few digits, some values land on the clamp's limit.
            ("at_the_limit", case(70, 136, 1.5, DType::BF16)),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        (
            select(&ACTIVATIONS),
            extent(20),
            extent(100),
            dtypes(&WIDE_FLOATS),
            Placement::strategy(),
            any::<u64>(),
        )
            .prop_map(|(activation, rows, width, dtypes, placements, seed)| Self {
                activations: vec![activation],
                rows,
                width,
                spread: 3.0,
                dtypes,
                placements,
                seed,
            })
    }
}

impl Activate {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        self.activations.iter().try_for_each(|&activation| {
            self.check_one(device, activation).map_err(|error| format!("{activation:?}: {error}").into())
        })
    }

    fn check_one<B: Backend>(&self, device: &B, activation: Activation) -> Outcome {
        let ([x_dtype, out_dtype, gradient_dtype], [at_x, at_out, at_gradient]) =
            (self.dtypes, self.placements);
        let mut random = Random::new(self.seed);
        let x = random.array(x_dtype, (self.rows, activation.operands() * self.width), self.spread);
        let placed = Placed::input(device, x_dtype, &x, at_x)?;
        let [out] = run_twice(device, [(out_dtype, &[self.rows, self.width], at_out)], |[out]| {
            activate_into(device, out, placed.view(), activation)
        })?;
        Bounded::exact(&x).activated(activation)?.expect("out", out_dtype, &out)?;

        let gradient = random.array(gradient_dtype, (self.rows, self.width), 1.0);
        let placed_gradient = Placed::input(device, gradient_dtype, &gradient, at_gradient)?;
        let [out] = run_twice(device, [(out_dtype, x.shape(), at_out)], |[out]| {
            activate_backward_into(device, out, placed_gradient.view(), placed.view(), activation)
        })?;
        let expected = reference::activate_backward(gradient.view(), x.view(), activation)?;
        let bounded = Bounded::exact(&gradient).through_activation(&x, activation)?.around(expected);
        bounded.expect("the input's gradient", out_dtype, &out)
    }
}
