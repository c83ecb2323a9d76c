//! Low-rank adapters, defined by the merged weights that they stand for.

use moe_core::Result;
use ndarray::{Array3, ArrayView3};
use num_traits::Float;

use super::expect_shape;

/// See [`moe_core::Adapter`]. Adapted experts are [`Experts`](super::Experts) with [`merged`](Self::merged) weights.
#[derive(Clone, Copy, Debug)]
pub struct Adapter<'a, F> {
    a: ArrayView3<'a, F>,
    b: ArrayView3<'a, F>,
}

impl<'a, F: Float + 'static> Adapter<'a, F> {
    /// `a` is `[E, R, inputs]` and `b` is `[E, outputs, R]`.
    pub fn new(a: ArrayView3<'a, F>, b: ArrayView3<'a, F>) -> Self {
        Self { a, b }
    }

    /// `weights + b * a`, for each expert.
    pub fn merged(&self, weights: ArrayView3<'_, F>) -> Result<Array3<F>> {
        self.check(weights)?;
        Ok(products(self.b, self.a) + weights)
    }

    /// The gradients of `a` and `b`, from that of the merged weights.
    pub fn gradients(&self, grad_merged: ArrayView3<'_, F>) -> Result<[Array3<F>; 2]> {
        self.check(grad_merged)?;
        let [a, b] = [self.a, self.b].map(|factor| factor.permuted_axes([0, 2, 1]));
        Ok([products(b, grad_merged), products(grad_merged, a)])
    }

    fn check(&self, weights: ArrayView3<'_, F>) -> Result<()> {
        let ((experts, outputs, inputs), rank) = (weights.dim(), self.a.dim().1);
        expect_shape("lora", "a", self.a.shape(), &[experts, rank, inputs])?;
        expect_shape("lora", "b", self.b.shape(), &[experts, outputs, rank])
    }
}

fn products<F: Float + 'static>(left: ArrayView3<'_, F>, right: ArrayView3<'_, F>) -> Array3<F> {
    let mut out = Array3::zeros((left.dim().0, left.dim().1, right.dim().2));
    for ((mut out, left), right) in out.outer_iter_mut().zip(left.outer_iter()).zip(right.outer_iter()) {
        out.assign(&left.dot(&right));
    }
    out
}
