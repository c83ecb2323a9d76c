//! The reference on a whole batch, with bounds on each result's error.
//!
//! Values are `[B, elements]`. Dense tensors are `[B, heads * rows, width]`: each head's rows follow those before.

use moe_core::DType;
use moe_core::contract::Device;
use moe_cpu::reference::sparse;
use moe_sparse::{Format, SparseTensor};
use ndarray::{Array, Array2, Array3, ArrayD, Dimension, Ix2, Ix3, RemoveAxis};

use super::patterns::Sparsity;
use crate::random::Random;
use crate::suite::Outcome;
use crate::suite::compare::{F32_STEP, FUNCTION_ERROR, expect_close, sum_error};
use crate::suite::placed::{Placed, Placement, upload};

#[derive(Clone)]
pub struct Oracle {
    format: Format,
    pub batch: usize,
    heads: usize,
    /// Of one head, in elements.
    pub shape: [usize; 2],
    /// Of each stored element, with the heads along a diagonal.
    pub places: Vec<[usize; 2]>,
}

/// What a result should be, and how far from that it may lie before it is rounded.
pub struct Expected<D> {
    pub values: Array<f64, D>,
    pub slack: Array<f64, D>,
}

impl<D: Dimension> Expected<D> {
    pub fn exactly(values: Array<f64, D>) -> Self {
        Self { slack: Array::zeros(values.raw_dim()), values }
    }

    /// No looser than xformers' tests in f32, if `wanted`.
    pub fn capped(mut self, wanted: bool) -> Self {
        let cap = |slack: &mut f64, value: &f64| *slack = slack.min(1e-5 * (1.0 + value.abs()));
        wanted.then(|| self.slack.zip_mut_with(&self.values, cap));
        self
    }

    /// `results` has the same elements in the same order, in any shape.
    pub fn check(&self, name: &str, dtype: DType, results: &ArrayD<f64>) -> Outcome {
        let results = results.to_shape(self.values.shape())?.into_owned();
        expect_close(name, dtype, &results, &self.values, &self.slack)
    }
}

impl Oracle {
    pub fn new(sparsity: &Sparsity, lines: &[Vec<usize>]) -> Self {
        let Sparsity { format, batch, heads, grid: [rows, columns], .. } = *sparsity;
        let (block, mut places) = (format.block(), Vec::new());
        for (line, own) in lines.iter().enumerate() {
            for column in own.iter().map(|column| line / rows * columns + column) {
                places.extend(
                    (0..block * block)
                        .map(|index| [line * block + index / block, column * block + index % block]),
                );
            }
        }
        Self { format, batch, heads, shape: [rows * block, columns * block], places }
    }

    /// The same values, in the same order, if `wanted` as the transposed matrix.
    pub fn transposed_if(&self, wanted: bool) -> Self {
        let swap = |[row, column]: [usize; 2]| if wanted { [column, row] } else { [row, column] };
        Self { shape: swap(self.shape), places: self.places.iter().copied().map(swap).collect(), ..*self }
    }

    pub fn dense_shape(&self, [rows, columns]: [usize; 2]) -> Vec<usize> {
        match self.format {
            Format::Csr => vec![self.batch, rows, columns],
            _ => vec![self.batch, self.heads, rows, columns],
        }
    }

    pub fn values_shape(&self) -> Vec<usize> {
        match self.format.block() {
            1 => vec![self.batch, self.places.len()],
            block => vec![self.batch, self.places.len() / block / block, block, block],
        }
    }

    pub fn random_values(&self, random: &mut Random, dtype: DType, spread: f64) -> Array2<f64> {
        random.array(dtype, (self.batch, self.places.len()), spread)
    }

    /// With a row for each of the matrix's rows (`axis` 0) or columns (1).
    pub fn random_dense(&self, random: &mut Random, dtype: DType, axis: usize, width: usize) -> Array3<f64> {
        random.array(dtype, (self.batch, self.heads * self.shape[axis], width), 1.0)
    }

    pub fn place_values<B: Device>(
        &self,
        device: &B,
        dtype: DType,
        values: &Array2<f64>,
        placement: Placement,
    ) -> Outcome<Placed<B>> {
        Placed::input(device, dtype, &values.to_shape(self.values_shape())?.into_owned(), placement)
    }

    pub fn place_dense<B: Device>(
        &self,
        device: &B,
        dtype: DType,
        dense: &Array3<f64>,
        placement: Placement,
    ) -> Outcome<Placed<B>> {
        let shape = self.dense_shape([dense.dim().1 / self.heads, dense.dim().2]);
        Placed::input(device, dtype, &dense.to_shape(shape)?.into_owned(), placement)
    }

    pub fn tensor<B: Device>(
        &self,
        pattern: &moe_sparse::Pattern<B>,
        dtype: DType,
        values: &Array2<f64>,
    ) -> Outcome<SparseTensor<B>> {
        Ok(SparseTensor::new(pattern, upload(pattern.device(), dtype, values, &self.values_shape())?)?)
    }

    /// Where a stored element lies in a dense tensor.
    pub fn dense_index(&self, batch: usize, element: usize) -> [usize; 3] {
        [batch, self.places[element][0], self.places[element][1] % self.shape[1]]
    }

    pub fn to_dense(&self, values: &Array2<f64>) -> Array3<f64> {
        let mut dense = Array3::zeros((self.batch, self.heads * self.shape[0], self.shape[1]));
        values
            .indexed_iter()
            .for_each(|((batch, element), &value)| dense[self.dense_index(batch, element)] = value);
        dense
    }

    /// Stacks what `one` gives for each matrix of the batch.
    fn each<D: RemoveAxis>(
        &self,
        shape: D,
        one: impl Fn(usize) -> moe_core::Result<Array<f64, D::Smaller>>,
    ) -> Outcome<Array<f64, D>> {
        let mut all = Array::zeros(shape);
        for (batch, mut own) in all.outer_iter_mut().enumerate() {
            own.assign(&one(batch)?);
        }
        Ok(all)
    }

    /// The number of stored elements in each row.
    fn lengths(&self) -> Vec<usize> {
        let mut lengths = vec![0; self.heads * self.shape[0]];
        self.places.iter().for_each(|[row, _]| lengths[*row] += 1);
        lengths
    }

    /// `left * transpose(right)` on the pattern.
    pub fn sampled(&self, left: &Array3<f64>, right: &Array3<f64>) -> Outcome<Expected<Ix2>> {
        let product = |left: &Array3<f64>, right: &Array3<f64>| {
            let one =
                |batch| sparse::masked_matmul(matrix(left, batch), matrix(right, batch).t(), &self.places);
            self.each(Ix2(self.batch, self.places.len()), one)
        };
        Ok(Expected {
            values: product(left, right)?,
            slack: product(&left.abs(), &right.abs())? * sum_error(left.dim().2),
        })
    }

    /// `matrix * x`, for values that may each be off by their slack.
    pub fn product(&self, values: &Expected<Ix2>, x: &Array3<f64>) -> Outcome<Expected<Ix3>> {
        let (rows, lengths) = (self.heads * self.shape[0], self.lengths());
        let product = |values: &Array2<f64>, x: &Array3<f64>| {
            let one = |batch| sparse::matmul(values.row(batch), &self.places, rows, matrix(x, batch));
            self.each(Ix3(self.batch, rows, x.dim().2), one)
        };
        let errors = Array2::from_shape_fn(values.values.dim(), |index| {
            let (value, slack) = (values.values[index].abs(), values.slack[index]);
            slack + (value + slack) * sum_error(lengths[self.places[index.1][0]])
        });
        Ok(Expected { values: product(&values.values, x)?, slack: product(&errors, &x.abs())? })
    }

    /// For exponents that may each be off by `error`.
    pub fn softmax(&self, x: &Array2<f64>, scale: f32, causal: bool, error: f64) -> Outcome<Expected<Ix2>> {
        let exponents = Array2::from_shape_fn(x.dim(), |(batch, element)| {
            let [row, column] = self.places[element];
            let is_hidden = causal && column % self.shape[1] > row % self.shape[0];
            if is_hidden { f64::NEG_INFINITY } else { x[[batch, element]] * f64::from(scale) }
        });
        let values = self.each(x.raw_dim(), |batch| sparse::softmax(exponents.row(batch), &self.places))?;
        let lengths = self.lengths();
        // An exponent is rounded a few times, and is at most the logarithm of its result.
        let slack = Array2::from_shape_fn(x.dim(), |index| {
            let (value, length) = (values[index], lengths[self.places[index.1][0]]);
            let exponent = -value.max(f64::MIN_POSITIVE).ln();
            value * (FUNCTION_ERROR + 3.0 * exponent * F32_STEP + sum_error(length) + (2.0 * error).exp_m1())
        });
        Ok(Expected { values, slack })
    }

    pub fn softmax_backward(
        &self,
        gradient: &Expected<Ix2>,
        shares: &Array2<f64>,
        scale: f32,
    ) -> Outcome<Expected<Ix2>> {
        let one =
            |batch| sparse::softmax_backward(gradient.values.row(batch), shares.row(batch), &self.places);
        let (values, lengths) = (self.each(shares.raw_dim(), one)? * f64::from(scale), self.lengths());
        let errors = Array2::from_shape_fn(shares.dim(), |index| {
            let step = sum_error(lengths[self.places[index.1][0]] + 2);
            if shares[index] == 0.0 {
                0.0
            } else {
                gradient.slack[index] + gradient.values[index].abs() * step
            }
        });
        let mut mean_errors = Array2::<f64>::zeros((self.batch, lengths.len()));
        errors.indexed_iter().for_each(|(index, error)| {
            mean_errors[[index.0, self.places[index.1][0]]] += shares[index] * error
        });
        let slack = Array2::from_shape_fn(shares.dim(), |index| {
            f64::from(scale)
                * shares[index]
                * (errors[index] + mean_errors[[index.0, self.places[index.1][0]]])
        });
        Ok(Expected { values, slack })
    }
}

fn matrix(all: &Array3<f64>, batch: usize) -> ndarray::ArrayView2<'_, f64> {
    all.index_axis(ndarray::Axis(0), batch)
}

/// A view with its last two axes swapped.
pub fn turned<B: Device>(view: moe_core::View<'_, B>) -> moe_core::Result<moe_core::View<'_, B>> {
    let last = view.shape().len() - 1;
    view.transpose(last - 1, last)
}
