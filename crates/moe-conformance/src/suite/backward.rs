//! Checking a backward pass that fills [`Gradients`].

use moe_core::{Backend, DType, Gradients, Parameter};
use ndarray::{ArrayD, Dimension, IxDyn};
use proptest::prelude::*;
use proptest::sample::select;

use super::Outcome;
use super::bounded::Bounded;
use super::data::WIDE_FLOATS;
use super::placed::{Placed, Placement, run_twice_on};
use crate::random::Random;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    Input,
    RoutingWeights,
    Of(Parameter),
}

/// One gradient from the reference, and how far a back end's may lie from it before its last rounding.
pub struct Expected {
    pub target: Target,
    pub bounded: Bounded<IxDyn>,
}

impl Expected {
    pub fn new<D: Dimension>(target: Target, bounded: Bounded<D>) -> Self {
        Self { target, bounded: bounded.into_dyn() }
    }
}

/// Which gradients are asked for, and where they go.
#[derive(Clone, Copy, Debug)]
pub struct Backward {
    /// Bit `i` leaves out the `i`-th gradient.
    pub frozen: u8,
    pub accumulate: bool,
    pub dtype: DType,
    pub placement: Placement,
}

impl Backward {
    pub fn all(dtype: DType) -> Self {
        Self { frozen: 0, accumulate: false, dtype, placement: Placement::Packed }
    }

    pub fn strategy() -> impl Strategy<Value = Self> {
        (prop_oneof![Just(0), any::<u8>()], any::<bool>(), select(&WIDE_FLOATS), Placement::strategy())
            .prop_map(|(frozen, accumulate, dtype, [placement])| Self {
                frozen,
                accumulate,
                dtype,
                placement,
            })
    }

    pub fn check<B: Backend>(
        &self,
        device: &B,
        expected: Vec<Expected>,
        mut backward: impl FnMut(Gradients<'_, B>) -> moe_core::Result<()>,
    ) -> Outcome {
        let (Self { frozen, accumulate, dtype, placement }, mut random) = (*self, Random::new(0));
        let wanted = expected.into_iter().enumerate().filter(|(index, _)| frozen >> index & 1 == 0);
        let wanted: Vec<_> = wanted
            .map(|(_, expected)| {
                let adds = accumulate && matches!(expected.target, Target::Of(_));
                (adds.then(|| random.array(dtype, expected.bounded.values.raw_dim(), 3.0)), expected)
            })
            .collect();
        let place = |(old, expected): &(Option<ArrayD<f64>>, Expected)| match old {
            Some(old) => Placed::input(device, dtype, old, placement),
            None => Placed::output(device, dtype, expected.bounded.values.shape(), placement),
        };
        let results = run_twice_on(
            || wanted.iter().map(place).collect(),
            |outputs| {
                let mut gradients = if accumulate { Gradients::new().accumulate() } else { Gradients::new() };
                for (out, (_, expected)) in outputs.into_iter().zip(&wanted) {
                    gradients = match expected.target {
                        Target::Input => gradients.input(out),
                        Target::RoutingWeights => gradients.routing_weights(out),
                        Target::Of(parameter) => gradients.parameter(parameter, out),
                    };
                }
                backward(gradients)
            },
        )?;
        for (result, (old, Expected { target, bounded })) in results.iter().zip(wanted) {
            let sum = old.iter().fold(bounded, |sum, old| sum.plus(&Bounded::exact(old), 1));
            sum.expect(&format!("gradient {target:?}"), dtype, result)?;
        }
        Ok(())
    }
}
