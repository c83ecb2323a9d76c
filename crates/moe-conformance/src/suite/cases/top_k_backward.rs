use moe_core::{Backend, DType, Gate, top_k_backward_into};
use moe_cpu::reference;
use ndarray::{Array2, Axis, Ix2};
use proptest::prelude::*;
use proptest::sample::select;

use crate::random::Random;
use crate::suite::bounded::Bounded;
use crate::suite::compare::{FUNCTION_ERROR, expect_close, sum_error};
use crate::suite::data::{GATES, WIDE_FLOATS, dtypes, extent};
use crate::suite::placed::{Placed, Placement, run_twice};
use crate::suite::{Case, Outcome};

#[derive(Clone, Debug)]
pub struct TopKBackward {
    tokens: usize,
    experts: usize,
    gate: Gate,
    /// Whether some ids are invalid or repeated, some logits are -inf, and the first token's are NaN.
    hostile: bool,
    /// Of the logits, the weights' gradient and the output, like the placements.
    dtypes: [DType; 3],
    placements: [Placement; 3],
    seed: u64,
}

/// The gradient of the `logits`, if `gradient` is that of the weights of `ids`.
pub fn through_top_k(
    gradient: &Bounded,
    logits: &Array2<f64>,
    ids: &Array2<i64>,
    gate: Gate,
) -> Outcome<Bounded> {
    let backward =
        |gradient: &Array2<f64>| reference::top_k_backward(gradient.view(), logits.view(), ids.view(), gate);
    let relative = 4.0 * FUNCTION_ERROR + sum_error(2 * logits.ncols());
    let through_each_choice = |doubts: Array2<f64>, power: i32| {
        let mut sums = Array2::zeros(logits.dim());
        for choice in 0..ids.ncols() {
            let alone = Array2::from_shape_fn(ids.dim(), |pair| doubts[pair] * f64::from(pair.1 == choice));
            sums += &backward(&alone)?.abs().powi(power);
        }
        Outcome::Ok(sums)
    };
    let own = gradient.magnitudes() * relative;
    let mut errors = through_each_choice(&own + &gradient.errors, 1)?;
    let mut squares = through_each_choice(&own + gradient.squares.sqrt(), 2)?;
    // At a chosen expert, terms as large as the gradients cancel.
    let cancelled = own.sum_axis(Axis(1)) * f64::from(gate.rule(logits.ncols())?.scale);
    for ((token, _), &id) in ids.indexed_iter().filter(|&(_, &id)| (id as usize) < logits.ncols()) {
        errors[[token, id as usize]] += cancelled[token];
        squares[[token, id as usize]] += cancelled[token].powi(2);
    }
    Ok(Bounded { values: backward(&gradient.values)?, errors, squares })
}

impl Case for TopKBackward {
    const OP: &'static str = "top_k_backward";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |tokens, experts, gate| Self {
            tokens,
            experts,
            gate,
            hostile: false,
            dtypes: [DType::F32; 3],
            placements: [Placement::Packed; 3],
            seed: 1,
        };
        vec![
            ("no_tokens", case(0, 4, Gate::softmax(2))),
            ("olmoe", case(2203, 64, Gate::softmax(8))),
            ("many_tokens", case(2203, 37, Gate::sigmoid(12).renormalize())),
            ("deepseek_v3", case(100, 256, Gate::sigmoid(8).renormalize().scale(2.5))),
            ("deepseek_v4", case(100, 256, Gate::sqrt_softplus(6).renormalize().scale(1.5))),
            ("deepseek_v4_hostile", Self { hostile: true, ..case(2203, 37, Gate::sqrt_softplus(6)) }),
            ("every_expert", case(9, 70, Gate::softmax(70).renormalize())),
            ("many_experts", case(2, 5000, Gate::softmax(40))),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let choice = (1..150usize).prop_flat_map(|experts| (Just(experts), 1..=experts.min(40)));
        (
            extent(20),
            choice,
            (select(&GATES), any::<[bool; 3]>()),
            dtypes(&WIDE_FLOATS),
            Placement::strategy(),
            any::<u64>(),
        )
            .prop_map(
                |(
                    tokens,
                    (experts, top_k),
                    (gate, [renormalize, scaled, hostile]),
                    dtypes,
                    placements,
                    seed,
                )| {
                    let gate = gate(top_k);
                    let gate = if renormalize { gate.renormalize() } else { gate }.scale(if scaled {
                        2.5
                    } else {
                        1.0
                    });
                    Self { tokens, experts, gate, hostile, dtypes, placements, seed }
                },
            )
    }
}

impl TopKBackward {
    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let ([logits_dtype, gradient_dtype, out_dtype], [at_logits, at_gradient, at_out]) =
            (self.dtypes, self.placements);
        let mut random = Random::new(self.seed);
        let mut logits = random.array(logits_dtype, (self.tokens, self.experts), 1.5);
        let mut ids = reference::top_k(logits.view(), self.gate, None)?.0;
        let spoiled = usize::from(self.hostile).min(self.tokens);
        if self.hostile {
            let strays = [-1, self.experts as i64, 0, 0];
            ids.map_inplace(|id| *id = strays.get(random.below(12)).copied().unwrap_or(*id));
            logits.iter_mut().filter(|_| random.below(4) == 0).for_each(|logit| *logit = f64::NEG_INFINITY);
            logits.iter_mut().take(self.experts).for_each(|logit| *logit = f64::NAN);
        }
        let gradient = random.array(gradient_dtype, ids.dim(), 1.0);

        let placed_logits = Placed::input(device, logits_dtype, &logits, at_logits)?;
        let placed_ids = Placed::input(device, DType::I32, &ids.mapv(|id| id as f64), at_logits)?;
        let placed_gradient = Placed::input(device, gradient_dtype, &gradient, at_gradient)?;
        let [out] = run_twice(device, [(out_dtype, logits.shape(), at_out)], |[out]| {
            top_k_backward_into(
                device,
                out,
                placed_gradient.view(),
                placed_logits.view(),
                placed_ids.view(),
                self.gate,
            )
        })?;
        let Bounded { values, errors, .. } =
            through_top_k(&Bounded::exact(&gradient), &logits, &ids, self.gate)?;
        // The token of NaN must not touch another's gradient. Its own is checked in `non_finite`.
        let others = |matrix: Array2<f64>| matrix.slice_move(ndarray::s![spoiled.., ..]);
        expect_close(
            "out",
            out_dtype,
            &others(out.into_dimensionality::<Ix2>()?).into_dyn(),
            &others(values),
            &others(errors),
        )
    }
}
