use moe_core::{DType, View};
use moe_sparse::*;
use proptest::prelude::*;

use super::oracle::{Expected, turned};
use super::patterns::Sparsity;
use crate::random::Random;
use crate::suite::compare::expect;
use crate::suite::data::{WIDE_FLOATS, dtypes, extent};
use crate::suite::placed::{Placement, download, run_twice};
use crate::suite::{Case, Outcome};

/// SpMM from either side, and its gradients.
#[derive(Clone, Copy, Debug)]
pub struct Matmul {
    sparsity: Sparsity,
    width: usize,
    /// Whether the sparse operand is a transposed view.
    transposed: bool,
    /// Whether the dense operand comes first. Dense tensors are then the transposes of those drawn.
    dense_first: bool,
    /// Of the values, the dense operand and the result, like the placements.
    dtypes: [DType; 3],
    placements: [Placement; 3],
    capped: bool,
}

impl Case for Matmul {
    const OP: &'static str = "sparse_matmul";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |sparsity, width, dtype| Self {
            sparsity,
            width,
            transposed: false,
            dense_first: false,
            dtypes: [dtype; 3],
            placements: [Placement::Packed; 3],
            capped: false,
        };
        let long_rows = Sparsity::csr(1, [20, 3000], 0.01).skewed();
        let mut all = vec![
            ("no_width", case(Sparsity::csr(1, [5, 5], 0.5), 0, DType::F32)),
            ("wide_blocks", case(Sparsity::blocks(32, 2, [2, 3]), 328, DType::F16)),
            ("several_bands", case(Sparsity::csr(1, [140, 1500], 0.1), 248, DType::F32)),
            ("long_rows_of_odd_width", case(long_rows, 37, DType::F32)),
            (
                "long_rows_from_the_left",
                Self { dense_first: true, transposed: true, ..case(long_rows, 24, DType::F32) },
            ),
            ("several_rounds", case(Sparsity::csr(5, [3, 3000], 0.01), 64, DType::F32)),
            (
                "several_rounds_of_blocks",
                case(Sparsity { density: 0.1, ..Sparsity::blocks(16, 3, [1, 100]) }, 80, DType::F32),
            ),
        ];
        all.extend(
            Sparsity::xformers(0.2)
                .map(|(name, own)| (name, Self { capped: true, ..case(own, 32, DType::F32) })),
        );
        all.extend(
            Sparsity::awkward()
                .map(|(name, own)| (name, case(own, if own.batch > 9 { 2 } else { 72 }, DType::BF16))),
        );
        all
    }

    fn strategy() -> impl Strategy<Value = Self> {
        (Sparsity::strategy(), extent(150), any::<[bool; 2]>(), dtypes(&WIDE_FLOATS), Placement::strategy())
            .prop_map(|(sparsity, width, [transposed, dense_first], dtypes, placements)| Self {
                sparsity,
                width,
                transposed,
                dense_first,
                dtypes,
                placements,
                capped: false,
            })
    }
}

impl Matmul {
    pub fn check<B: SparseBackend>(&self, device: &B) -> Outcome {
        let Self { width, dense_first, dtypes, placements, capped, .. } = *self;
        let ((pattern, stored), mut random) =
            (self.sparsity.build(device)?, Random::new(self.sparsity.seed ^ 2));
        let oracle = stored.transposed_if(self.transposed != dense_first);
        let values = oracle.random_values(&mut random, dtypes[0], 1.0);
        let x = oracle.random_dense(&mut random, dtypes[1], 1, width);
        let gradient = oracle.random_dense(&mut random, dtypes[2], 0, width);
        let placed_values = oracle.place_values(device, dtypes[0], &values, placements[0])?;
        let placed_x = oracle.place_dense(device, dtypes[1], &x, placements[1])?;
        let placed_gradient = oracle.place_dense(device, dtypes[2], &gradient, placements[2])?;
        let sparse = SparseView::new(&pattern, placed_values.view())?;
        let sparse = if self.transposed { sparse.transpose()? } else { sparse };
        let (dense, upstream) = (self.oriented(placed_x.view())?, self.oriented(placed_gradient.view())?);

        let shape = oracle.dense_shape([oracle.shape[0], width]);
        let [results] = run_twice(device, [(dtypes[2], &shape, placements[2])], |[out]| match dense_first {
            true => dense_sparse_matmul_into(
                device,
                out.transpose(shape.len() - 2, shape.len() - 1)?,
                dense,
                &sparse,
            ),
            false => sparse_dense_matmul_into(device, out, &sparse, dense),
        })?;
        let (result, (grad_sparse, grad_dense)) = if dense_first {
            let (grad_dense, grad_sparse) = dense_sparse_matmul_backward(device, upstream, dense, &sparse)?;
            (dense_sparse_matmul(device, dense, &sparse)?, (grad_sparse, grad_dense))
        } else {
            (
                sparse_dense_matmul(device, &sparse, dense)?,
                sparse_dense_matmul_backward(device, upstream, &sparse, dense)?,
            )
        };

        let values = Expected::exactly(values);
        let expected = oracle.product(&values, &x)?.capped(capped);
        expected.check("out", dtypes[2], &results)?;
        expected.check("the result", dtypes[1], &download(device, self.oriented(result.view())?)?)?;
        expect(
            grad_sparse.pattern() == &pattern && grad_dense.shape() == dense.shape(),
            "gradients are like their inputs",
        )?;
        let expected = oracle.sampled(&gradient, &x)?.capped(capped);
        expected.check("the gradient of the values", dtypes[0], &download(device, grad_sparse.values())?)?;
        let expected = oracle.transposed_if(true).product(&values, &gradient)?.capped(capped);
        expected.check("the dense gradient", dtypes[1], &download(device, self.oriented(grad_dense.view())?)?)
    }

    fn oriented<'a, B: SparseBackend>(&self, view: View<'a, B>) -> moe_core::Result<View<'a, B>> {
        if self.dense_first { turned(view) } else { Ok(view) }
    }
}
