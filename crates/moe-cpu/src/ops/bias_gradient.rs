//! The sum of each group's rows.

use moe_core::contract::BiasGradientRequest;

use crate::Cpu;
use crate::gemm::Rows;
use crate::matrix::{Matrix, MatrixMut};
use crate::parallel::for_each_task;
use crate::simd::{Simd, with_simd};

/// The columns of one task.
const CHUNK: usize = 512;

pub(super) fn bias_gradient(cpu: &Cpu, request: BiasGradientRequest<'_, Cpu>) {
    let BiasGradientRequest { out, gradient, weights, runs, local, add, .. } = request;
    let (out, gradient, weights) = (MatrixMut::new(out), Matrix::new(gradient), weights.map(Matrix::new));
    let (Rows { ranges, tokens }, across) = (Rows::new(runs, local), gradient.columns().div_ceil(CHUNK));
    for_each_task(ranges.len() * across, |task| {
        let (group, start, mut buffer) = (task / across, task % across * CHUNK, [0.0; CHUNK]);
        let accumulators = &mut buffer[..CHUNK.min(gradient.columns() - start)];
        with_simd!(cpu, |simd| {
            for row in ranges[group].clone() {
                let source = tokens.map_or(row, |tokens| tokens.of(row));
                let weight = weights.zip(tokens).map_or(1.0, |(weights, tokens)| {
                    weights.float(source, tokens.pair_of_row[row] as usize % tokens.top_k)
                });
                gradient.merge(simd, source, start, accumulators, |sum, value| {
                    simd.multiply_add_one(weight, value, sum)
                });
            }
            // SAFETY: each chunk of each group is one task.
            unsafe {
                if add {
                    out.add_to(simd, group, start, accumulators);
                }
                out.write(simd, group, start, accumulators);
            }
        });
    });
}
