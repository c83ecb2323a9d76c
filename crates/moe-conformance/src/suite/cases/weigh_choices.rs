use moe_core::internal::weigh_choices_into;
use moe_core::{Backend, DType, Gate};
use moe_cpu::reference;
use ndarray::Array2;
use proptest::prelude::*;
use proptest::sample::select;

use crate::random::Random;
use crate::suite::compare::{FUNCTION_ERROR, expect_close, expect_equal, sum_error};
use crate::suite::data::{GATES, WIDE_FLOATS, extent};
use crate::suite::placed::{Placed, Placement, run_twice};
use crate::suite::{Case, Outcome};

/// The weights of given ids, some of which repeat or name no expert.
#[derive(Clone, Debug)]
pub struct WeighChoices {
    tokens: usize,
    experts: usize,
    gates: Vec<Gate>,
    /// Of the logits and of the ids.
    dtypes: [DType; 2],
    /// Of the inputs and of the outputs.
    placements: [Placement; 2],
    seed: u64,
}

impl Case for WeighChoices {
    const OP: &'static str = "weigh_choices";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |tokens, experts, top_k, index| Self {
            tokens,
            experts,
            gates: GATES
                .into_iter()
                .flat_map(|gate| [gate(top_k), gate(top_k).renormalize().scale(1.5)])
                .collect(),
            dtypes: [DType::F32, index],
            placements: [Placement::Packed; 2],
            seed: 1,
        };
        vec![
            ("no_tokens", case(0, 4, 2, DType::I32)),
            ("each_rule", case(100, 256, 6, DType::I64)),
            ("many_choices", case(9, 70, 70, DType::I32)),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let choice = (1..150usize).prop_flat_map(|experts| (Just(experts), 1..=experts.min(40)));
        let dtypes = (select(&WIDE_FLOATS), select(&[DType::I32, DType::I64]));
        (extent(20), choice, (select(&GATES), any::<bool>()), dtypes, Placement::strategy(), any::<u64>())
            .prop_map(|(tokens, (experts, top_k), (gate, renormalize), dtypes, placements, seed)| {
                let gate = if renormalize { gate(top_k).renormalize() } else { gate(top_k) };
                Self { tokens, experts, gates: vec![gate], dtypes: dtypes.into(), placements, seed }
            })
    }
}

impl WeighChoices {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        self.gates.iter().try_for_each(|&gate| {
            self.check_one(device, gate).map_err(|error| format!("{gate:?}: {error}").into())
        })
    }

    fn check_one<B: Backend>(&self, device: &B, gate: Gate) -> Outcome {
        let ([dtype, index], [at_inputs, at_outputs]) = (self.dtypes, self.placements);
        let (mut random, shape, experts) =
            (Random::new(self.seed), [self.tokens, gate.top_k()], self.experts as i64);
        let logits = random.array(dtype, (self.tokens, self.experts), 1.5);
        // Cut to 32 bits, the last would name an expert.
        let strays = [-1, experts, if index == DType::I64 { 1 << 32 } else { i32::MIN.into() }];
        let ids = Array2::from_shape_simple_fn(shape, || {
            strays.get(random.below(20)).copied().unwrap_or_else(|| random.below(self.experts) as i64)
        });

        let placed_logits = Placed::input(device, dtype, &logits, at_inputs)?;
        let placed_ids = Placed::input(device, index, &ids.mapv(|id| id as f64), at_inputs)?;
        let outputs = [DType::I32, DType::F32].map(|dtype| (dtype, &shape[..], at_outputs));
        let [known, weights] = run_twice(device, outputs, |outputs| {
            weigh_choices_into(device, outputs, placed_logits.view(), placed_ids.view(), gate)
        })?;
        expect_equal(
            "experts",
            &known,
            &ids.mapv(|id| if (0..experts).contains(&id) { id as f64 } else { -1.0 }),
        )?;
        let expected = reference::weigh_choices(logits.view(), ids.view(), gate)?;
        let slack = &expected * (2.0 * FUNCTION_ERROR + sum_error(self.experts));
        expect_close("weights", DType::F32, &weights, &expected, &slack)
    }
}
