use moe_core::{Activation, Backend, DType, activate_into};
use moe_cpu::reference;
use proptest::prelude::*;

use crate::random::Random;
use crate::suite::compare::{FUNCTION_ERROR, expect_close};
use crate::suite::data::{WIDE_FLOATS, dtypes, extent};
use crate::suite::placed::{Placed, Placement, run_twice};
use crate::suite::{Case, Outcome};

#[derive(Clone, Debug)]
pub struct Activate {
    rows: usize,
    width: usize,
    spread: f64,
    dtypes: [DType; 2],
    placements: [Placement; 2],
    seed: u64,
}

impl Case for Activate {
    const OP: &'static str = "activate";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |rows, width, spread| Self {
            rows,
            width,
            spread,
            dtypes: [DType::F32; 2],
            placements: [Placement::Packed; 2],
            seed: 1,
        };
        vec![("wide", case(3, 2100, 1.0)), ("overflowing_exponential", case(9, 64, 100.0))]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        (extent(20), extent(100), dtypes(&WIDE_FLOATS), Placement::strategy(), any::<u64>()).prop_map(
            |(rows, width, dtypes, placements, seed)| Self {
                rows,
                width,
                spread: 3.0,
                dtypes,
                placements,
                seed,
            },
        )
    }

    fn check<B: Backend>(&self, device: &B) -> Outcome {
        let x = Random::new(self.seed).array(self.dtypes[0], (self.rows, 2 * self.width), self.spread);
        let placed = Placed::input(device, self.dtypes[0], &x, self.placements[0])?;
        let output = (self.dtypes[1], &[self.rows, self.width][..], self.placements[1]);
        let [out] = run_twice(device, [output], |[out]| {
            activate_into(device, out, placed.view(), Activation::SwiGlu)
        })?;
        let expected = reference::activate(x.view(), Activation::SwiGlu)?;
        // Where the exponential overflows f32, the sigmoid is below 1e-38 and counts as zero.
        let slack = expected.abs() * FUNCTION_ERROR + 1e-38 * (3.5 * self.spread).powi(2);
        expect_close("out", self.dtypes[1], &out, &expected, &slack)
    }
}
