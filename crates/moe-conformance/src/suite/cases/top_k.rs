use moe_core::{Backend, BiasedGate, DType, Gate, GroupScore, top_k_into};
use moe_cpu::reference;
use ndarray::{Array1, Array2, ArrayD, Ix2, s};
use proptest::prelude::*;
use proptest::sample::select;

use crate::random::Random;
use crate::suite::compare::{F32_STEP, FUNCTION_ERROR, expect_close, expect_equal, sum_error};
use crate::suite::data::{GATES, WIDE_FLOATS, extent};
use crate::suite::placed::{Placed, Placement, run_twice};
use crate::suite::{Case, Outcome};

#[derive(Clone, Debug)]
pub struct TopK {
    tokens: usize,
    experts: usize,
    gate: Gate,
    biased: bool,
    /// Whether logits are a few values that tie, with NaN and infinities among them.
    hostile: bool,
    dtype: DType,
    placements: [Placement; 3],
    seed: u64,
}

impl Case for TopK {
    const OP: &'static str = "top_k";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |tokens, experts, gate, biased| {
            let placements = [Placement::Packed; 3];
            Self { tokens, experts, gate, biased, hostile: false, dtype: DType::F32, placements, seed: 1 }
        };
        let deepseek_v3 = Gate::sigmoid(8).groups(8, 4, GroupScore::BestTwo).renormalize().scale(2.5);
        vec![
            ("no_tokens", case(0, 4, Gate::softmax(2), false)),
            ("qwen3", case(3000, 128, Gate::softmax(8).renormalize(), false)),
            (
                "deepseek_v2",
                case(100, 160, Gate::softmax(6).groups(8, 3, GroupScore::Best).scale(16.0), false),
            ),
            ("deepseek_v3", case(100, 256, deepseek_v3, true)),
            ("deepseek_v4", case(100, 256, Gate::sqrt_softplus(6).renormalize().scale(1.5), true)),
            (
                "deepseek_v4_many_tokens",
                case(2203, 70, Gate::sqrt_softplus(6).renormalize().scale(1.5), true),
            ),
            (
                "deepseek_v4_non_finite",
                Self { hostile: true, ..case(200, 37, Gate::sqrt_softplus(5), false) },
            ),
            ("many_tokens_biased", case(2203, 70, Gate::sigmoid(12).renormalize(), true)),
            ("many_tokens_with_ties", Self { hostile: true, ..case(2203, 37, Gate::softmax(5), false) }),
            ("every_expert", case(9, 70, Gate::softmax(70).renormalize(), false)),
            ("many_experts", case(3, 20_000, Gate::softmax(40), false)),
            ("many_groups", case(5, 1200, Gate::sigmoid(9).groups(200, 70, GroupScore::BestTwo), true)),
            (
                "ties_and_non_finite",
                Self { hostile: true, ..case(500, 37, Gate::softmax(5).renormalize(), false) },
            ),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let groups =
            (1..9usize, 2..40usize).prop_flat_map(|(count, size)| (Just(count), Just(size), 1..=count));
        let choice = groups
            .prop_flat_map(|(count, size, keep)| (Just([count, size, keep]), 1..=(keep * size).min(40)));
        let grouping = select(&[None, None, Some(GroupScore::Best), Some(GroupScore::BestTwo)]);
        (
            extent(40),
            choice,
            grouping,
            (select(&GATES), any::<[bool; 4]>()),
            select(&WIDE_FLOATS),
            Placement::strategy(),
            any::<u64>(),
        )
            .prop_map(
                |(tokens, ([count, size, keep], top_k), grouping, flags, dtype, placements, seed)| {
                    let (gate, [renormalize, scaled, biased, hostile]) = flags;
                    let mut gate = gate(top_k);
                    gate = if renormalize { gate.renormalize() } else { gate };
                    gate = grouping.map_or(gate, |score| gate.groups(count, keep, score));
                    gate = gate.scale(if scaled { 2.5 } else { 1.0 });
                    Self { tokens, experts: count * size, gate, biased, hostile, dtype, placements, seed }
                },
            )
    }
}

impl TopK {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let (mut random, rule) = (Random::new(self.seed), self.gate.rule(self.experts)?);
        let mut logits = random.array(self.dtype, (self.tokens, self.experts), 1.5);
        if self.hostile {
            let values = [0.0, -0.0, 1.0, 1.0, -2.0, -2.0, 0.5, f64::NEG_INFINITY, f64::NAN, f64::INFINITY];
            for mut row in logits.rows_mut() {
                let kinds = 1 + random.below(values.len());
                row.map_inplace(|logit| *logit = values[random.below(kinds)]);
            }
        }
        let bias = self.biased.then(|| random.array(DType::F32, self.experts, 0.2));

        let [at_logits, at_ids, at_weights] = self.placements;
        let placed_logits = Placed::input(device, self.dtype, &logits, at_logits)?;
        let placed_bias = Placed::optional(device, DType::F32, bias.as_ref(), at_logits)?;
        let shape = [self.tokens, rule.top_k];
        let outputs = [(DType::I32, &shape[..], at_ids), (DType::F32, &shape[..], at_weights)];
        let [ids, weights] = run_twice(device, outputs, |[ids, weights]| {
            let gate: BiasedGate<'_, B> = placed_bias
                .as_ref()
                .map_or(self.gate.into(), |bias| self.gate.with_selection_bias(bias.view()));
            top_k_into(device, ids, weights, placed_logits.view(), gate)
        })?;

        let (mut expected_ids, mut expected_weights) =
            reference::top_k(logits.view(), self.gate, bias.as_ref().map(|bias| bias.view()))?;
        if self.biased || rule.groups.is_some_and(|groups| groups.score == GroupScore::BestTwo) {
            self.excuse_near_ties(&logits, bias, &ids, &mut expected_ids, &mut expected_weights)?;
        }
        expect_equal("experts", &ids, &expected_ids.mapv(|id| id as f64))?;
        let slack =
            expected_weights.mapv(|weight| weight.abs() * (2.0 * FUNCTION_ERROR + sum_error(self.experts)));
        expect_close("weights", DType::F32, &weights, &expected_weights, &slack)
    }

    /// Sums of scores are rounded, so a near tie may go either way. A token's choice stands if the reference
    /// makes it too, once the chosen experts are favoured by a few f32 steps.
    fn excuse_near_ties(
        &self,
        logits: &Array2<f64>,
        bias: Option<Array1<f64>>,
        ids: &ArrayD<f64>,
        expected_ids: &mut Array2<i64>,
        expected_weights: &mut Array2<f64>,
    ) -> Outcome {
        let ids = ids.view().into_dimensionality::<Ix2>()?.mapv(|id| id as i64);
        for (token, chosen) in ids.rows().into_iter().enumerate() {
            if chosen == expected_ids.row(token) {
                continue;
            }
            let mut favour = bias.clone().unwrap_or_else(|| Array1::zeros(self.experts));
            for (place, &expert) in chosen.iter().enumerate() {
                if let Some(favour) = favour.get_mut(expert as usize) {
                    *favour += 4.0 * F32_STEP * (chosen.len() - place) as f64;
                }
            }
            let (ids, weights) =
                reference::top_k(logits.slice(s![token..=token, ..]), self.gate, Some(favour.view()))?;
            if ids.row(0) == chosen {
                expected_ids.row_mut(token).assign(&chosen);
                expected_weights.row_mut(token).assign(&weights.row(0));
            }
        }
        Ok(())
    }
}
