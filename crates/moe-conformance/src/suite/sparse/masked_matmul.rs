use moe_core::DType;
use moe_sparse::{SparseBackend, SparseView, masked_matmul, masked_matmul_backward, masked_matmul_into};
use proptest::prelude::*;

use super::oracle::{Expected, turned};
use super::patterns::Sparsity;
use crate::random::Random;
use crate::suite::data::{WIDE_FLOATS, dtypes, extent};
use crate::suite::placed::{Placement, download, run_twice};
use crate::suite::{Case, Outcome};

/// SDDMM, and its gradients.
#[derive(Clone, Copy, Debug)]
pub struct MaskedMatmul {
    sparsity: Sparsity,
    inputs: usize,
    /// Of `a`, the transpose of `b`, and the result, like the placements.
    dtypes: [DType; 3],
    placements: [Placement; 3],
    capped: bool,
}

impl Case for MaskedMatmul {
    const OP: &'static str = "sparse_masked_matmul";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |sparsity, inputs, dtype| Self {
            sparsity,
            inputs,
            dtypes: [dtype; 3],
            placements: [Placement::Packed; 3],
            capped: false,
        };
        let mut all = vec![
            ("no_inputs", case(Sparsity::csr(1, [5, 5], 0.5), 0, DType::F32)),
            ("blocks_of_no_inputs", case(Sparsity::blocks(16, 1, [2, 2]), 0, DType::BF16)),
            ("many_inputs", case(Sparsity::blocks(32, 1, [2, 2]), 1100, DType::BF16)),
            ("several_bands", case(Sparsity::csr(1, [140, 1500], 0.1), 136, DType::F32)),
        ];
        all.extend(
            Sparsity::xformers(0.3)
                .map(|(name, own)| (name, Self { capped: true, ..case(own, 32, DType::F32) })),
        );
        all.extend(
            Sparsity::awkward()
                .map(|(name, own)| (name, case(own, if own.batch > 9 { 2 } else { 72 }, DType::BF16))),
        );
        all
    }

    fn strategy() -> impl Strategy<Value = Self> {
        (Sparsity::strategy(), extent(100), dtypes(&WIDE_FLOATS), Placement::strategy()).prop_map(
            |(sparsity, inputs, dtypes, placements)| Self {
                sparsity,
                inputs,
                dtypes,
                placements,
                capped: false,
            },
        )
    }
}

impl MaskedMatmul {
    pub fn check<B: SparseBackend>(&self, device: &B) -> Outcome {
        let (Self { dtypes, placements, capped, .. }, mut random) =
            (*self, Random::new(self.sparsity.seed ^ 2));
        let (pattern, oracle) = self.sparsity.build(device)?;
        let [left, right] =
            [0, 1].map(|axis| oracle.random_dense(&mut random, dtypes[axis], axis, self.inputs));
        let placed_left = oracle.place_dense(device, dtypes[0], &left, placements[0])?;
        let placed_right = oracle.place_dense(device, dtypes[1], &right, placements[1])?;
        let (a, b) = (placed_left.view(), turned(placed_right.view())?);

        let expected = oracle.sampled(&left, &right)?.capped(capped);
        let out = (dtypes[2], &oracle.values_shape()[..], placements[2]);
        let [results] = run_twice(device, [out], |[out]| masked_matmul_into(device, out, a, b, &pattern))?;
        expected.check("out", dtypes[2], &results)?;
        expected.check(
            "the result",
            dtypes[0],
            &download(device, masked_matmul(device, a, b, &pattern)?.values())?,
        )?;

        let gradient = oracle.random_values(&mut random, dtypes[2], 1.0);
        let placed = oracle.place_values(device, dtypes[2], &gradient, placements[2])?;
        let (grad_a, grad_b) =
            masked_matmul_backward(device, SparseView::new(&pattern, placed.view())?, a, b)?;
        let gradient = Expected::exactly(gradient);
        oracle.product(&gradient, &right)?.capped(capped).check(
            "the gradient of a",
            dtypes[0],
            &download(device, &grad_a)?,
        )?;
        let expected = oracle.transposed_if(true).product(&gradient, &left)?.capped(capped);
        expected.check("the gradient of b", dtypes[1], &download(device, turned(grad_b.view())?)?)
    }
}
