use moe_core::{Backend, DType, Gate, RouterLosses};
use moe_cpu::reference;
use ndarray::{Array1, Array2, Axis, arr1, s};
use proptest::prelude::*;
use proptest::sample::select;

use crate::random::Random;
use crate::suite::compare::{FUNCTION_ERROR, expect_close, expect_equal, sum_error};
use crate::suite::data::{GATES, WIDE_FLOATS, dtypes, extent};
use crate::suite::placed::{Placed, Placement, download, run_twice};
use crate::suite::{Case, Outcome};

const BALANCE_FACTOR: f32 = 0.75;
const Z_FACTOR: f32 = 0.125;

/// The balance loss and the z-loss, and their gradient.
#[derive(Clone, Debug)]
pub struct Losses {
    tokens: usize,
    experts: usize,
    gate: Gate,
    /// The percentage of tokens that are padding, if there is a mask.
    padding: Option<usize>,
    /// Whether the tokens come in two calls.
    pooled: bool,
    /// Of the logits and their gradient, like the placements.
    dtypes: [DType; 2],
    placements: [Placement; 2],
    index: DType,
    seed: u64,
}

impl Case for Losses {
    const OP: &'static str = "losses";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |tokens, experts, top_k, padding| Self {
            tokens,
            experts,
            gate: Gate::softmax(top_k),
            padding,
            pooled: false,
            dtypes: [DType::F32; 2],
            placements: [Placement::Packed; 2],
            index: DType::I32,
            seed: 1,
        };
        vec![
            ("no_tokens", case(0, 4, 2, None)),
            ("all_padding", case(9, 4, 2, Some(100))),
            ("many_tokens", case(20_001, 16, 4, Some(10))),
            (
                "deepseek_v4",
                Self { gate: Gate::sqrt_softplus(6).renormalize().scale(1.5), ..case(70, 40, 6, Some(10)) },
            ),
            ("many_experts", case(40, 5000, 8, None)),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let choice = (1..150usize).prop_flat_map(|experts| (Just(experts), 1..=experts.min(8)));
        let memory = (dtypes(&WIDE_FLOATS), Placement::strategy(), select(&[DType::I32, DType::I64]));
        (
            extent(200),
            choice,
            (select(&GATES), any::<bool>()),
            prop::option::of(0..100usize),
            memory,
            any::<u64>(),
        )
            .prop_map(
                |(tokens, (experts, top_k), (gate, pooled), padding, (dtypes, placements, index), seed)| {
                    let gate = gate(top_k);
                    Self { tokens, experts, gate, padding, pooled, dtypes, placements, index, seed }
                },
            )
    }
}

impl Losses {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let (Self { tokens, experts, gate, .. }, mut random) = (self.clone(), Random::new(self.seed));
        let ([logits_dtype, out_dtype], [at_logits, at_out]) = (self.dtypes, self.placements);
        let mask = Array1::from_shape_simple_fn(tokens, || random.below(100) >= self.padding.unwrap_or(0));
        let nan_if_masked = mask.mapv(|counted| if counted { 1.0 } else { f64::NAN }).insert_axis(Axis(1));
        let logits = random.array(logits_dtype, (tokens, experts), 1.5) * nan_if_masked;
        let ids =
            Array2::from_shape_simple_fn((tokens, gate.top_k()), || random.below(experts + 2) as i64 - 1);

        let placed_logits = Placed::input(device, logits_dtype, &logits, at_logits)?;
        let placed_ids = Placed::input(device, self.index, &ids.mapv(|id| id as f64), at_logits)?;
        let bytes = self.padding.map(|_| mask.mapv(|counted| 3.0 * f64::from(counted)));
        let placed_mask = Placed::optional(device, DType::U8, bytes.as_ref(), at_out)?;
        let (all_logits, all_ids, all_mask) =
            (placed_logits.view(), placed_ids.view(), placed_mask.as_ref().map(Placed::view));
        let mut losses = RouterLosses::new(device, experts, gate)?;
        // The second run must forget the first.
        let [gradient] = run_twice(device, [(out_dtype, logits.shape(), at_out)], |[out]| {
            let first = if self.pooled { tokens / 3 } else { tokens };
            let mask_of = |start, length| all_mask.map(|mask| mask.narrow(0, start, length)).transpose();
            losses.measure(
                all_logits.narrow(0, 0, first)?,
                all_ids.narrow(0, 0, first)?,
                mask_of(0, first)?,
            )?;
            if self.pooled {
                let rest = tokens - first;
                losses.pool(
                    all_logits.narrow(0, first, rest)?,
                    all_ids.narrow(0, first, rest)?,
                    mask_of(first, rest)?,
                )?;
            }
            losses.gradient_into(out, all_logits, all_mask, BALANCE_FACTOR, Z_FACTOR)
        })?;

        let expected = reference::router_losses(logits.view(), ids.view(), mask.view(), gate)?;
        let counted = mask.iter().filter(|&&counted| counted).count() as f64;
        expect_equal(
            "counts",
            &download(device, losses.counts())?,
            &expected.counts.mapv(|count| count as f64),
        )?;
        expect_equal("tokens", &download(device, losses.tokens())?, &arr1(&[counted]))?;
        let token_error = 4.0 * FUNCTION_ERROR + sum_error(2 * experts);
        // A logarithm's error is absolute, hence the z-loss's one.
        for (name, view, values, floor) in [
            ("probability_sums", losses.probability_sums(), expected.probability_sums, 0.0),
            ("balance_loss", losses.balance_loss(), arr1(&[expected.balance_loss]), 0.0),
            ("z_loss", losses.z_loss(), arr1(&[expected.z_loss]), 1.0),
        ] {
            let slack = (&values + floor) * (token_error + sum_error(tokens));
            expect_close(name, DType::F32, &download(device, view)?, &values, &slack)?;
        }

        // Each loss's gradient is a probability times a factor, whose terms may cancel.
        let busiest = expected.counts.iter().copied().max().unwrap_or(0) * experts;
        let mut slack = Array2::zeros(logits.dim());
        for token in (0..tokens).filter(|&token| mask[token]) {
            let row = s![token..=token, ..];
            let alone = |gate| {
                reference::router_losses(logits.slice(row), ids.slice(row), arr1(&[true]).view(), gate)
            };
            let (own, softmax) = (alone(gate)?, alone(Gate::softmax(1))?);
            let magnitudes = own.probability_sums * (2.0 * busiest as f64 / counted)
                + softmax.probability_sums * (softmax.z_loss.sqrt() + 1.0);
            slack.row_mut(token).assign(&(magnitudes * token_error / counted));
        }
        let values =
            expected.balance_gradient * f64::from(BALANCE_FACTOR) + expected.z_gradient * f64::from(Z_FACTOR);
        expect_close("the logits' gradient", out_dtype, &gradient, &values, &slack)
    }
}
