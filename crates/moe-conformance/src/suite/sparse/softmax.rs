use moe_core::DType;
use moe_sparse::{SoftmaxOptions, SparseBackend, SparseView, softmax_backward_into, softmax_into};
use proptest::prelude::*;
use proptest::sample::select;

use super::oracle::Expected;
use super::patterns::Sparsity;
use crate::random::Random;
use crate::suite::data::{WIDE_FLOATS, dtypes, round};
use crate::suite::placed::{Placement, run_twice};
use crate::suite::{Case, Outcome};

#[derive(Clone, Copy, Debug)]
pub struct Softmax {
    sparsity: Sparsity,
    scale: f32,
    causal: bool,
    /// Whether rows lie far apart, and some hold infinities or NaN.
    hostile: bool,
    /// Of the input, the probabilities and their gradient, like the placements.
    dtypes: [DType; 3],
    placements: [Placement; 3],
}

impl Case for Softmax {
    const OP: &'static str = "sparse_softmax";

    fn examples() -> Vec<(&'static str, Self)> {
        let placements = [Placement::Packed; 3];
        let case = |sparsity, dtype| Self {
            sparsity,
            scale: 1.0,
            causal: false,
            hostile: false,
            dtypes: [dtype; 3],
            placements,
        };
        let hostile = |sparsity| Self { causal: true, hostile: true, ..case(sparsity, DType::F32) };
        let mut all = vec![
            ("causal_long_rows", hostile(Sparsity::csr(1, [1200, 1200], 0.9))),
            ("causal_blocks", hostile(Sparsity::blocks(32, 2, [3, 4]))),
            (
                "very_long_block_rows",
                case(Sparsity { density: 0.9, ..Sparsity::blocks(16, 1, [1, 500]) }, DType::F16),
            ),
        ];
        all.extend(Sparsity::xformers(0.2).map(|(name, own)| (name, case(own, DType::F32))));
        all.extend(Sparsity::awkward().map(|(name, own)| (name, case(own, DType::BF16))));
        all
    }

    fn strategy() -> impl Strategy<Value = Self> {
        (
            Sparsity::strategy(),
            select(&[1.0, 0.3, 7.0]),
            any::<[bool; 2]>(),
            dtypes(&WIDE_FLOATS),
            Placement::strategy(),
        )
            .prop_map(|(sparsity, scale, [causal, hostile], dtypes, placements)| Self {
                sparsity,
                scale,
                causal,
                hostile,
                dtypes,
                placements,
            })
    }
}

impl Softmax {
    pub fn check<B: SparseBackend>(&self, device: &B) -> Outcome {
        let Self { scale, causal, dtypes, placements, .. } = *self;
        let ((pattern, oracle), mut random) =
            (self.sparsity.build(device)?, Random::new(self.sparsity.seed ^ 2));
        let (mut x, shape) = (oracle.random_values(&mut random, dtypes[0], 2.0), oracle.values_shape());
        for ((_, element), value) in x.indexed_iter_mut().filter(|_| self.hostile) {
            *value = match (oracle.places[element][0] % 8, random.below(8)) {
                (0, _) | (1 | 2, 0..4) => f64::NEG_INFINITY,
                (2, 4) => f64::NAN,
                (3, 0) => f64::INFINITY,
                (4, _) => round(dtypes[0], *value + 3000.0),
                (5, _) => round(dtypes[0], *value - 3000.0),
                (6, 0..4) => 0.0,
                _ => *value,
            };
        }
        let options = SoftmaxOptions::new().scale(scale);
        let options = if causal { options.causal() } else { options };
        let placed = oracle.place_values(device, dtypes[0], &x, placements[0])?;
        let sparse = SparseView::new(&pattern, placed.view())?;
        let [results] = run_twice(device, [(dtypes[1], &shape, placements[1])], |[out]| {
            softmax_into(device, out, &sparse, options)
        })?;
        oracle.softmax(&x, scale, causal, 0.0)?.check("out", dtypes[1], &results)?;

        let shares = results.into_shape_with_order(x.dim())?;
        let mut gradient = oracle.random_values(&mut random, dtypes[2], 1.0);
        gradient.zip_mut_with(&shares, |gradient, &share| {
            *gradient = if share == 0.0 { f64::NAN } else { *gradient }
        });
        let placed_shares = oracle.place_values(device, dtypes[1], &shares, placements[1])?;
        let placed_gradient = oracle.place_values(device, dtypes[2], &gradient, placements[2])?;
        let [results] = run_twice(device, [(dtypes[0], &shape, placements[0])], |[out]| {
            let on_pattern = |values| SparseView::new(&pattern, values);
            softmax_backward_into(
                device,
                out,
                on_pattern(placed_gradient.view())?,
                on_pattern(placed_shares.view())?,
                options,
            )
        })?;
        oracle.softmax_backward(&Expected::exactly(gradient), &shares, scale)?.check(
            "the gradient",
            dtypes[0],
            &results,
        )
    }
}
