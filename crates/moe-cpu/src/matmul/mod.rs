//! Grouped matmul and its gradients, as one product for each group.

mod bias_gradient;
mod column_major;
pub(crate) mod kernel;
#[cfg(target_arch = "x86_64")]
mod matrix_unit;
mod narrow;
pub(crate) mod operand;
mod packed;
mod row_major;
mod rows;
mod schedule;
mod tile;
pub(crate) mod words;

use std::ops::Range;

use moe_core::contract::{BiasGradientRequest, MatmulOps, MatmulRequest, WeightGradientRequest};
use moe_core::{OutputMode, Result, View, Weights};

use crate::activation::Function;
use crate::matrix::{Matrix, MatrixMut};
use crate::parallel::for_each_range;
use crate::{Cpu, unsupported};
use operand::Operand;
use packed::PackedMatrix;
pub(crate) use rows::Rows;
use rows::Tokens;
pub(crate) use schedule::compute;

/// One group's product: `out[r] = weights * x[r]` for each of `rows`.
#[derive(Clone)]
pub(crate) struct Product<'a> {
    out: MatrixMut<'a>,
    x: Operand<'a>,
    weights: Operand<'a>,
    rows: Range<usize>,
    /// One row, added to each result.
    bias: Option<Matrix<'a>>,
    /// Whether results are added to the output.
    add: bool,
    pub fusion: Option<Fusion<'a>>,
}

/// An activation that results go through on their way out. If it is gated, the weights have gate and up halves.
#[derive(Clone, Copy)]
pub(crate) struct Fusion<'a> {
    pub function: Function,
    /// Gets the results as they were before it.
    pub kept: Option<MatrixMut<'a>>,
}

impl<'a> Product<'a> {
    fn new(out: MatrixMut<'a>, x: Operand<'a>, weights: Operand<'a>, rows: Range<usize>) -> Self {
        Self { out, x, weights, rows, bias: None, add: false, fusion: None }
    }

    /// One for each matrix of `weights` whose group of `rows` has any.
    pub fn for_groups(
        out: MatrixMut<'a>,
        x: Matrix<'a>,
        weights: Weights<'a, Cpu>,
        bias: Option<View<'a, Cpu>>,
        rows: &Rows<'a>,
    ) -> Result<Vec<Self>> {
        let x = Operand::rows(x, rows.tokens);
        let product = |(group, range): (usize, &Range<usize>)| {
            let weights = match weights {
                Weights::Dense(weights) => Operand::rows(Matrix::new(weights.select(group)?), None),
                Weights::Packed(packed) => Operand::packed(PackedMatrix::new(packed, group)?),
                _ => return Err(unsupported("grouped_matmul", "these weights")),
            };
            let bias = bias.map(|bias| bias.select(group)).transpose()?.map(Matrix::new);
            Ok(Self { bias, ..Self::new(out, x, weights, range.clone()) })
        };
        rows.ranges.iter().enumerate().filter(|(_, range)| !range.is_empty()).map(product).collect()
    }

    /// The weight rows behind each output.
    fn halves(&self) -> usize {
        self.fusion.map_or(1, |fusion| fusion.function.operands())
    }
}

/// Zeroes the rows outside `ranges`, which are in order.
fn clear_gaps(out: MatrixMut<'_>, ranges: &[Range<usize>]) {
    let mut end = 0;
    for rows in ranges.iter().chain([&(out.rows()..out.rows())]) {
        for_each_range(rows.start - end, out.columns(), |gap| {
            // SAFETY: each row is in one range, and so has one thread.
            gap.for_each(|offset| unsafe { out.clear_row(end + offset) });
        });
        end = rows.end;
    }
}

impl MatmulOps for Cpu {
    fn grouped_matmul(&self, request: MatmulRequest<'_, Self>) -> Result<()> {
        let MatmulRequest { out, x, weights, runs, local, bias, mode, .. } = request;
        if !matches!(mode, OutputMode::Replace | OutputMode::ReplaceLocal | OutputMode::Add) {
            return Err(unsupported("grouped_matmul", "this output mode"));
        }
        let (out, rows) = (MatrixMut::new(out), Rows::new(runs, local));
        let mut products = Product::for_groups(out, Matrix::new(x), weights, bias, &rows)?;
        products.iter_mut().for_each(|product| product.add = mode == OutputMode::Add);
        // SAFETY: groups do not overlap.
        unsafe { compute(self, [&products]) };
        if mode == OutputMode::Replace {
            clear_gaps(out, &rows.ranges);
        }
        Ok(())
    }

    fn weight_gradient(&self, request: WeightGradientRequest<'_, Self>) -> Result<()> {
        let WeightGradientRequest { out, gradient, x, runs, local, add, .. } = request;
        // Results are stored along rows, so a transposed output is taken as the product in the other order.
        let swaps = matches!(*out.layout().strides(), [_, 1, stride] if stride != 1);
        let (out, rows) = (if swaps { out.transpose(1, 2)? } else { out }, Rows::new(runs, local));
        let mut products = Vec::new();
        for (out, range) in MatrixMut::stack(out).zip(rows.ranges) {
            // Transposed, a group's rows are the inputs of an ordinary product.
            let own = |view| {
                View::narrow(view, 0, range.start, range.len())
                    .map(|rows| Operand::columns(Matrix::new(rows), None))
            };
            let left = match rows.tokens {
                Some(tokens) => Operand::columns(
                    Matrix::new(gradient),
                    Some(Tokens { pair_of_row: &tokens.pair_of_row[range.clone()], ..tokens }),
                ),
                None => own(gradient)?,
            };
            let (left, right) = if swaps { (own(x)?, left) } else { (left, own(x)?) };
            products.push(Product { add, ..Product::new(out, left, right, 0..out.rows()) });
        }
        // SAFETY: the matrices of a writable view do not overlap.
        unsafe { compute(self, [&products]) };
        Ok(())
    }

    fn bias_gradient(&self, request: BiasGradientRequest<'_, Self>) -> Result<()> {
        bias_gradient::bias_gradient(self, request);
        Ok(())
    }
}
