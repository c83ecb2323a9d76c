//! Small inputs that have broken other libraries, with answers worked out on paper rather than by the reference.

mod matmul;
mod permute;
mod routing;
mod training;

use moe_core::DType::F32;
use moe_core::{Backend, DType, Tensor, View};
use ndarray::{Array1, ArrayD};

use super::compare::expect_close;
use super::placed::{download, upload};
use super::{Outcome, Scenario};

const INFINITY: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

pub fn all<B: Backend>() -> Vec<Scenario<B>> {
    [routing::all(), permute::all(), matmul::all(), training::all()].concat()
}

/// `values` as a matrix of this many rows.
pub fn matrix<B: Backend>(device: &B, dtype: DType, rows: usize, values: &[f64]) -> Outcome<Tensor<B>> {
    upload(device, dtype, values, &[rows, values.len() / rows])
}

/// The elements of `view`, in order, must be `expected` to six digits.
pub fn expect<'a, B: Backend>(device: &B, view: impl Into<View<'a, B>>, expected: &[f64]) -> Outcome {
    let (values, expected) = (download(device, view)?, Array1::from(expected.to_vec()));
    let flat = ArrayD::from_shape_vec(&[values.len()][..], values.into_iter().collect())?;
    expect_close("result", F32, &flat, &expected, &(expected.abs() * 1e-6 + 1e-30))
}
