//! Grouped matmul, cut into tiles so that one expert with every token still fills every thread.

pub(crate) mod kernel;
mod tile;
mod words;

use std::ops::Range;

use moe_core::contract::{ActivateRequest, MatmulOps, MatmulRequest, WeightGradientRequest};
use moe_core::{Activation, OutputMode, Result, Routing, View, Weights};

use crate::floats::swiglu;
use crate::matrix::{Matrix, MatrixMut, indices, row_ranges};
use crate::parallel::{for_each_range, for_each_task};
use crate::simd::{MAX_LANES, with_simd};
use crate::{Cpu, unsupported};
use tile::{CHUNK, MAX_ROWS, MAX_WEIGHT_ROWS, Tile};

/// With fewer tiles than this for each thread, threads idle at the end.
const TILES_PER_THREAD: usize = 8;

/// One group's product: `out[r] = weights * x[r]` for each of `rows`.
#[derive(Clone)]
pub(crate) struct Product<'a> {
    out: MatrixMut<'a>,
    x: Matrix<'a>,
    weights: Matrix<'a>,
    rows: Range<usize>,
    /// One row, added to each result.
    bias: Option<Matrix<'a>>,
    /// Whether results are added to the output.
    add: bool,
    /// Each row's pair, and the pairs of a token. If set, rows are gathered from their tokens in `x`, the
    /// weights have gate and up halves, and the results go through SwiGLU.
    tokens: Option<(&'a [i32], usize)>,
}

impl<'a> Product<'a> {
    fn new(out: MatrixMut<'a>, x: Matrix<'a>, weights: Matrix<'a>, rows: Range<usize>) -> Self {
        Self { out, x, weights, rows, bias: None, add: false, tokens: None }
    }

    /// One for each matrix of `weights`, on its range of rows.
    pub fn for_groups(
        out: MatrixMut<'a>,
        x: View<'a, Cpu>,
        weights: Weights<'a, Cpu>,
        ranges: &[Range<usize>],
    ) -> Result<Vec<Self>> {
        let Weights::Dense(weights) = weights else {
            return Err(unsupported("grouped_matmul", "these weights"));
        };
        let product = |(group, rows): (usize, &Range<usize>)| {
            Ok(Self::new(out, Matrix::new(x), Matrix::new(weights.select(group)?), rows.clone()))
        };
        ranges.iter().enumerate().map(product).collect()
    }

    pub fn fuse(&mut self, routing: &'a Routing<Cpu>) {
        self.tokens = Some((indices(routing.pair_of_row()), routing.top_k()));
    }

    #[inline(always)]
    fn source_row(&self, row: usize) -> usize {
        self.tokens.map_or(row, |(pair_of_row, top_k)| pair_of_row[row] as usize / top_k)
    }
}

/// Computes `products`, which have as many outputs each.
///
/// # Safety
/// No two of them may write the same element.
pub(crate) unsafe fn compute(cpu: &Cpu, products: &[Product<'_>]) {
    let Some(first) = products.first() else { return };
    let (outputs, wanted) = (first.out.columns(), TILES_PER_THREAD * rayon::current_num_threads());

    // Large tiles pack and load the least. They narrow, and then shorten, only to feed every thread.
    let (mut height, mut width) = (MAX_ROWS, MAX_WEIGHT_ROWS >> u8::from(first.tokens.is_some()));
    let row_blocks =
        |height: usize| products.iter().map(|product| product.rows.len().div_ceil(height)).sum::<usize>();
    while row_blocks(height) * outputs.div_ceil(width) < wanted && height > 3 * MAX_LANES {
        if width > CHUNK { width /= 2 } else { height /= 2 }
    }
    let mut blocks = Vec::new();
    for product in products.iter().filter(|product| !product.rows.is_empty() && outputs > 0) {
        let rows = &product.rows;
        let step = rows.len().div_ceil(rows.len().div_ceil(height)).next_multiple_of(MAX_LANES);
        blocks.extend(rows.clone().step_by(step).map(|start| (product, start..rows.end.min(start + step))));
    }

    let across = outputs.div_ceil(width);
    for_each_task(blocks.len() * across, |index| {
        let ((product, rows), first) = (blocks[index / across].clone(), index % across * width);
        let tile = Tile { rows, outputs: first..outputs.min(first + width) };
        tile::with_buffer(|buffer| {
            // SAFETY: products do not overlap, so neither do tiles, and each has one thread.
            with_simd!(cpu, |simd| unsafe { tile::compute(simd, product, &tile, buffer) })
        });
    });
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
        let MatmulRequest { out, x, weights, groups, local, bias, mode, .. } = request;
        if !matches!(mode, OutputMode::Replace | OutputMode::ReplaceLocal | OutputMode::Add) {
            return Err(unsupported("grouped_matmul", "this output mode"));
        }
        let out = MatrixMut::new(out);
        let ranges = &groups.map_or_else(|| std::iter::once(0..out.rows()).collect(), row_ranges)[local];
        let mut products = Product::for_groups(out, x, weights, ranges)?;
        for (group, product) in products.iter_mut().enumerate() {
            product.bias = bias.map(|bias| bias.select(group)).transpose()?.map(Matrix::new);
            product.add = mode == OutputMode::Add;
        }
        // SAFETY: groups do not overlap.
        unsafe { compute(self, &products) };
        if mode == OutputMode::Replace {
            clear_gaps(out, ranges);
        }
        Ok(())
    }

    fn weight_gradient(&self, request: WeightGradientRequest<'_, Self>) -> Result<()> {
        let WeightGradientRequest { out, gradient, x, groups, local, add, .. } = request;
        // Transposed, a group's rows are the inputs of an ordinary product.
        let mut products = Vec::new();
        for (out, rows) in MatrixMut::stack(out).zip(&row_ranges(groups)[local]) {
            let [left, right] =
                [gradient, x].map(|view| view.narrow(0, rows.start, rows.len()).map(Matrix::new));
            products.push(Product {
                add,
                ..Product::new(out, left?.transposed(), right?.transposed(), 0..out.rows())
            });
        }
        // SAFETY: the matrices of a writable view do not overlap.
        unsafe { compute(self, &products) };
        Ok(())
    }

    fn activate(&self, request: ActivateRequest<'_, Self>) -> Result<()> {
        if request.activation != Activation::SwiGlu {
            return Err(unsupported("activate", "this activation"));
        }
        const STEP: usize = 1024;
        let (out, x) = (MatrixMut::new(request.out), Matrix::new(request.x));
        for_each_range(x.rows, 4 * x.columns, |rows| {
            let (mut gates, mut ups) = ([0.0; STEP], [0.0; STEP]);
            with_simd!(self, |simd| for row in rows {
                for start in (0..out.columns()).step_by(STEP) {
                    let length = STEP.min(out.columns() - start);
                    x.read(simd, row, start, &mut gates[..length]);
                    x.read(simd, row, out.columns() + start, &mut ups[..length]);
                    swiglu(simd, &mut gates[..length], &ups);
                    // SAFETY: each row is in one range, and so has one thread.
                    unsafe { out.write(simd, row, start, &gates[..length]) };
                }
            });
        });
        Ok(())
    }
}
