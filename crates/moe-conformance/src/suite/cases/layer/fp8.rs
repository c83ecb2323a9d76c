use moe_core::{Backend, DType};
use proptest::prelude::*;

use super::Layer;
use crate::suite::data::CLAMPED;
use crate::suite::fp8_mode::Stored;
use crate::suite::{Case, Outcome};

/// A layer with FP8 activations. Its quantised weights are repacked first, as a loader leaves them.
#[derive(Clone, Copy, Debug)]
pub struct Fp8Layer(Layer);

impl Fp8Layer {
    fn new(stored: [Stored; 2], case: Layer) -> Self {
        let [tokens, hidden, width, experts] = case.sizes;
        let sizes = [tokens, stored[0].fit(hidden), stored[1].fit(width), experts];
        Self(Layer { fp8: Some(stored), sizes, ..case })
    }

    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        self.0.check(device)
    }
}

impl Case for Fp8Layer {
    const OP: &'static str = "fp8_mode_layer";

    fn examples() -> Vec<(&'static str, Self)> {
        use Stored::*;
        let of = |tokens| Layer::plain([tokens, 320, 192, 3], 2, DType::BF16);
        vec![
            ("one_token", Self::new([BlockScales; 2], of(1))),
            ("gpt_oss", Self::new([Mxfp4; 2], Layer { activation: CLAMPED, biased: true, ..of(16) })),
            ("training", Self::new([Dense; 2], Layer { has_loss: true, ..of(16) })),
            ("training_many_tokens_slow", Self::new([Dense; 2], of(600))),
            ("training_over_capacity", Self::new([Dense; 2], Layer { capacity_factor: Some(0.2), ..of(75) })),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        ([Stored::strategy(), Stored::strategy()], Layer::strategy())
            .prop_map(|(stored, case)| Self::new(stored, case))
    }
}
