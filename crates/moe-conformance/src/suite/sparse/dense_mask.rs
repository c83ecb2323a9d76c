use moe_core::DType;
use moe_sparse::{SparseBackend, dense_masked_matmul, dense_masked_matmul_backward};
use ndarray::{Array2, Array3, Zip};
use proptest::prelude::*;
use proptest::sample::select;

use super::oracle::{Expected, turned};
use super::patterns::Sparsity;
use crate::random::Random;
use crate::suite::compare::F32_STEP;
use crate::suite::data::{WIDE_FLOATS, dtypes, extent};
use crate::suite::placed::{Placed, Placement, download};
use crate::suite::{Case, Outcome};

/// A product under a dense mask, judged as one on a full pattern.
#[derive(Clone, Copy, Debug)]
pub struct DenseMask {
    full: Sparsity,
    inputs: usize,
    mask: DType,
    /// Whether one matrix of the mask serves all.
    shared: bool,
    /// Of `a`, the transpose of `b`, and the gradient, like the placements.
    dtypes: [DType; 3],
    placements: [Placement; 3],
}

impl Case for DenseMask {
    const OP: &'static str = "sparse_dense_mask";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |sparsity, mask| Self {
            full: Sparsity { density: 1.0, ..sparsity },
            inputs: 32,
            mask,
            shared: false,
            dtypes: [DType::F32; 3],
            placements: [Placement::Packed; 3],
        };
        let mut all = Sparsity::xformers(1.0).map(|(name, own)| (name, case(own, DType::U8))).to_vec();
        all.push(("additive", Self { shared: true, ..case(Sparsity::blocks(16, 3, [1, 2]), DType::F32) }));
        all
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let full = prop_oneof![
            3 => (0..4usize, [extent(40), extent(40)]).prop_map(|(batch, grid)| Sparsity::csr(batch, grid, 1.0)),
            1 => (1..4usize).prop_map(|heads| Sparsity { density: 1.0, ..Sparsity::blocks(16, heads, [2, 1]) }),
        ];
        let masks = select(&[DType::U8, DType::U8, DType::F32, DType::BF16]);
        (full, extent(40), masks, any::<bool>(), dtypes(&WIDE_FLOATS), Placement::strategy()).prop_map(
            |(full, inputs, mask, shared, dtypes, placements)| Self {
                full,
                inputs,
                mask,
                shared,
                dtypes,
                placements,
            },
        )
    }
}

impl DenseMask {
    pub fn check<B: SparseBackend>(&self, device: &B) -> Outcome {
        let (Self { dtypes, placements, .. }, mut random) = (*self, Random::new(self.inputs as u64));
        let (oracle, is_boolean) = (self.full.build(device)?.1, self.mask == DType::U8);
        let [left, right] =
            [0, 1].map(|axis| oracle.random_dense(&mut random, dtypes[axis], axis, self.inputs));
        let mut gradient = oracle.random_dense(&mut random, dtypes[2], 0, oracle.shape[1]);
        let mut mask = random.array(self.mask, gradient.dim(), 3.0);
        mask.mapv_inplace(|value| match (is_boolean, random.below(3)) {
            (true, flag) => flag as f64,
            (false, 0) => f64::NEG_INFINITY,
            _ => value,
        });
        let placed_mask = if self.shared {
            let rows = oracle.shape[0];
            let one = Array2::from_shape_fn(oracle.shape, |(row, column)| {
                mask.get([0, row, column]).copied().unwrap_or(0.0)
            });
            mask = Array3::from_shape_fn(mask.dim(), |(_, row, column)| one[[row % rows, column]]);
            Placed::input(device, self.mask, &one, placements[2])?
        } else {
            oracle.place_dense(device, self.mask, &mask, placements[2])?
        };
        let is_hidden = |mask: f64| is_boolean && mask == 0.0;
        let placed_left = oracle.place_dense(device, dtypes[0], &left, placements[0])?;
        let placed_right = oracle.place_dense(device, dtypes[1], &right, placements[1])?;
        let (a, b) = (placed_left.view(), turned(placed_right.view())?);

        let product = oracle.sampled(&left, &right)?;
        let values = Zip::from(&oracle.to_dense(&product.values)).and(&mask).map_collect(|&value, &mask| {
            match is_boolean {
                true if mask == 0.0 => f64::NEG_INFINITY,
                true => value,
                false => value + mask,
            }
        });
        let slack = oracle.to_dense(&product.slack)
            + values.mapv(|value| if value.is_finite() { value.abs() * F32_STEP } else { 0.0 });
        let results = download(device, &dense_masked_matmul(device, a, b, placed_mask.view())?)?;
        Expected { values, slack }.check("the result", dtypes[0], &results)?;

        let kept = Expected::exactly(Array2::from_shape_fn(product.values.dim(), |(batch, element)| {
            let index = oracle.dense_index(batch, element);
            if is_hidden(mask[index]) { 0.0 } else { gradient[index] }
        }));
        gradient.zip_mut_with(&mask, |gradient, &mask| {
            *gradient = if is_hidden(mask) { f64::NAN } else { *gradient }
        });
        let placed = oracle.place_dense(device, dtypes[2], &gradient, placements[2])?;
        let (grad_a, grad_b) = dense_masked_matmul_backward(device, placed.view(), a, b, placed_mask.view())?;
        oracle.product(&kept, &right)?.check("the gradient of a", dtypes[0], &download(device, &grad_a)?)?;
        let expected = oracle.transposed_if(true).product(&kept, &left)?;
        expected.check("the gradient of b", dtypes[1], &download(device, turned(grad_b.view())?)?)
    }
}
