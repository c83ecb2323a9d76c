//! Grouped matmul, cut into tiles so that one expert with every token still fills every thread.

pub(crate) mod kernel;
mod tile;

use moe_core::contract::{ActivateRequest, MatmulOps, MatmulRequest};
use moe_core::{Activation, Groups, Result, Routing, View, ViewMut, Weights};

use crate::floats::swiglu;
use crate::matrix::{Matrix, MatrixMut, indices, row_ranges};
use crate::parallel::{for_each_range, for_each_task};
use crate::simd::{MAX_LANES, with_simd};
use crate::{Cpu, unsupported};
use tile::{CHUNK, MAX_ROWS, MAX_WEIGHT_ROWS, Tile};

/// With fewer tiles than this for each thread, threads idle at the end.
const TILES_PER_THREAD: usize = 8;

/// `out[r] = weights[g] * x[r]` for the rows of each group. Other rows are left alone.
pub(crate) struct Product<'a> {
    out: MatrixMut<'a>,
    x: Matrix<'a>,
    /// Each row's pair, and the pairs of a token. If set, rows are gathered from their tokens in `x`, the
    /// weights have gate and up halves, and the results go through SwiGLU.
    tokens: Option<(&'a [i32], usize)>,
}

impl<'a> Product<'a> {
    pub fn plain(out: ViewMut<'a, Cpu>, x: View<'a, Cpu>) -> Self {
        Self { out: MatrixMut::new(out), x: Matrix::new(x), tokens: None }
    }

    pub fn fused(out: ViewMut<'a, Cpu>, x: View<'a, Cpu>, routing: &'a Routing<Cpu>) -> Self {
        Self { tokens: Some((indices(routing.pair_of_row()), routing.top_k())), ..Self::plain(out, x) }
    }

    #[inline(always)]
    fn source_row(&self, row: usize) -> usize {
        self.tokens.map_or(row, |(pair_of_row, top_k)| pair_of_row[row] as usize / top_k)
    }

    /// Without `groups`, one has all the rows.
    pub fn compute(&self, cpu: &Cpu, weights: Weights<'_, Cpu>, groups: Option<&Groups<Cpu>>) -> Result<()> {
        let Weights::Dense(weights) = weights else {
            return Err(unsupported("grouped_matmul", "these weights"));
        };
        let ranges = groups.map_or_else(|| std::iter::once(0..self.out.rows()).collect(), row_ranges);
        let (outputs, wanted) = (self.out.columns(), TILES_PER_THREAD * rayon::current_num_threads());

        // Large tiles pack and load the least. They narrow, and then shorten, only to feed every thread.
        let (mut height, mut width) = (MAX_ROWS, MAX_WEIGHT_ROWS >> u8::from(self.tokens.is_some()));
        let row_blocks = |height: usize| ranges.iter().map(|rows| rows.len().div_ceil(height)).sum::<usize>();
        while row_blocks(height) * outputs.div_ceil(width) < wanted && height > 3 * MAX_LANES {
            if width > CHUNK { width /= 2 } else { height /= 2 }
        }
        let mut blocks = Vec::new();
        for (group, rows) in ranges.iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
            let matrix = Matrix::new(weights.select(group)?);
            let step = rows.len().div_ceil(rows.len().div_ceil(height)).next_multiple_of(MAX_LANES);
            blocks
                .extend(rows.clone().step_by(step).map(|start| (matrix, start..rows.end.min(start + step))));
        }

        let across = outputs.div_ceil(width);
        for_each_task(blocks.len() * across, |index| {
            let ((weights, rows), first) = (blocks[index / across].clone(), index % across * width);
            let tile = Tile { weights, rows, outputs: first..outputs.min(first + width) };
            tile::with_buffer(|buffer| {
                // SAFETY: groups do not overlap, so neither do tiles, and each has one thread.
                with_simd!(cpu, |simd| unsafe { tile::compute(simd, self, &tile, buffer) })
            });
        });
        Ok(())
    }

    /// Zeroes the rows that belong to no group.
    fn clear_gaps(&self, groups: &Groups<Cpu>) {
        let mut end = 0;
        for rows in row_ranges(groups).into_iter().chain(std::iter::once(groups.rows()..groups.rows())) {
            for_each_range(rows.start - end, self.out.columns(), |gap| {
                // SAFETY: each row is in one range, and so has one thread.
                gap.for_each(|offset| unsafe { self.out.clear_row(end + offset) });
            });
            end = rows.end;
        }
    }
}

impl MatmulOps for Cpu {
    fn grouped_matmul(&self, request: MatmulRequest<'_, Self>) -> Result<()> {
        let product = Product::plain(request.out, request.x);
        product.compute(self, request.weights, request.groups)?;
        if let Some(groups) = request.groups {
            product.clear_gaps(groups);
        }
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
