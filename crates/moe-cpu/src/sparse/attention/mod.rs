//! Fused attention.
//!
//! Every pass gives a line of the pattern to one thread. That keeps its *own* rows, and *streams* the rows that the
//! line's entries name. Each comes as two *sides*, one as wide as the keys and one as wide as the values:
//!
//! | Pass | Pattern | Own | Streamed | Results |
//! |---|---|---|---|---|
//! | `Forward` | as it is | queries | keys, values | -, out |
//! | `GradQueries` | as it is | queries, grad_out | keys, values | grad_queries, - |
//! | `GradKeysAndValues` | transposed | keys, values | queries, grad_out | grad_keys, grad_values |

mod blocks;
mod csr;
mod tile;

use std::ops::Range;

use moe_core::{DType, Layout, Result};
use moe_sparse::contract::{
    AttentionBackwardRequest, AttentionInputs, AttentionLines, AttentionRequest, AttentionShape,
    MAX_ATTENTION_WIDTH,
};
use rayon::prelude::*;

use super::operands::{Lines, Stack};
use crate::Cpu;
use crate::matrix::{Matrix, MatrixMut, elements, elements_mut, indices};
use crate::simd::floats::sum;
use crate::simd::{Simd, with_simd};

const KEY_SIDE: usize = 0;
const VALUE_SIDE: usize = 1;
/// The queries whose statistics are worth a task.
const STATISTICS_TASK: usize = 256;

/// What the backward pass needs of a query: minus its log-sum-exp, and minus the probabilities' mean of their gradients.
type Statistics = [f32; 2];

#[derive(Clone, Copy)]
enum Pass<'a> {
    /// With the log-sum-exp, `[B * heads, M]`.
    Forward(MatrixMut<'a>),
    GradQueries(&'a [Statistics]),
    GradKeysAndValues(&'a [Statistics]),
}

struct Problem<'a> {
    pass: Pass<'a>,
    lines: Lines<'a>,
    /// The lines of the own heads, or of one that stands for all, in the order to take them.
    order: &'a [i32],
    /// The forward pass has the queries twice.
    own: [Stack<Matrix<'a>>; 2],
    streamed: [Stack<Matrix<'a>>; 2],
    results: [Option<Stack<MatrixMut<'a>>>; 2],
    /// The heads of the queries that share one of the keys.
    group: usize,
    scale: f32,
    causal: bool,
}

/// Own and streamed matrices are counted through the batch and the heads, as [`Stack::nth`] does.
impl<'a> Problem<'a> {
    fn new(
        pass: Pass<'a>,
        inputs: &AttentionInputs<'a, Cpu>,
        lines: AttentionLines<'a, Cpu>,
        [own, streamed]: [[Stack<Matrix<'a>>; 2]; 2],
        results: [Option<Stack<MatrixMut<'a>>>; 2],
    ) -> Self {
        let (order, group) = (indices(lines.by_head), inputs.queries.shape()[1] / inputs.keys.shape()[1]);
        let AttentionInputs { scale, causal, .. } = *inputs;
        Self { pass, lines: Lines::new(lines.index), order, own, streamed, results, group, scale, causal }
    }

    fn run(&self, cpu: &Cpu) -> Result<()> {
        if self.lines.block == 1 {
            return csr::run(cpu, self);
        }
        blocks::run(cpu, self);
        Ok(())
    }

    fn is_transposed(&self) -> bool {
        matches!(self.pass, Pass::GradKeysAndValues(_))
    }

    fn own_sides(&self) -> usize {
        if matches!(self.pass, Pass::Forward(_)) { 1 } else { 2 }
    }

    fn width(&self, side: usize) -> usize {
        self.streamed[side].nth(0).columns()
    }

    /// The streamed matrices that meet this own one.
    fn sources(&self, own: usize) -> Range<usize> {
        match self.is_transposed() {
            true => own * self.group..(own + 1) * self.group,
            false => own / self.group..own / self.group + 1,
        }
    }

    /// The streamed blocks of `source` that this `row` of blocks meets, without those that the causal rule hides.
    fn columns(&self, own: usize, source: usize, row: usize) -> &'a [i32] {
        let head = if self.is_transposed() { source } else { own } % self.lines.heads;
        let all = &self.lines.columns[self.lines.entries(head * self.lines.rows + row)];
        match (self.causal, self.is_transposed()) {
            (false, _) => all,
            (true, false) => &all[..all.partition_point(|&column| column as usize <= row)],
            (true, true) => &all[all.partition_point(|&column| (column as usize) < row)..],
        }
    }

    /// Those of the queries among these two matrices. The forward pass has none.
    fn statistics(&self, own: usize, source: usize) -> &'a [Statistics] {
        let (all, matrix, queries) = match self.pass {
            Pass::Forward(_) => return &[],
            Pass::GradQueries(all) => (all, own, &self.own),
            Pass::GradKeysAndValues(all) => (all, source, &self.streamed),
        };
        let rows = queries[KEY_SIDE].nth(0).rows();
        &all[matrix * rows..][..rows]
    }

    /// From a query's largest score and its sum of exponentials: the factor of its output, and its log-sum-exp.
    fn normalize(&self, largest: f32, total: f32) -> [f32; 2] {
        if total == 0.0 {
            [0.0, f32::NEG_INFINITY]
        } else {
            [total.recip(), largest * self.scale + total.ln()]
        }
    }

    /// The factor of a side's result in the backward pass.
    fn gradient_factor(&self, side: usize) -> f32 {
        if side == KEY_SIDE { self.scale } else { 1.0 }
    }
}

/// `e^(scale * (scores - largest))`.
#[inline(always)]
fn powers<S: Simd>(simd: S, scores: S::Vector, largest: S::Vector, scale: f32) -> S::Vector {
    let below = simd.multiply_add(largest, simd.splat(-1.0), scores);
    simd.exp_nonpositive(simd.multiply(below, simd.splat(scale)))
}

/// From the dot products of both sides, the weights of both: the scores' gradients before the scale, and the
/// probabilities.
#[inline(always)]
fn gradient_weights<S: Simd>(
    simd: S,
    [scores, grad_probabilities]: [S::Vector; 2],
    [offset, minus_mean]: [S::Vector; 2],
    scale: f32,
) -> [S::Vector; 2] {
    // The product is rounded as it was for the log-sum-exp, so that however large it is, it does not exceed that.
    let probabilities = simd.exp_nonpositive(simd.add(simd.multiply(scores, simd.splat(scale)), offset));
    [simd.multiply(probabilities, simd.add(grad_probabilities, minus_mean)), probabilities]
}

pub(super) fn scratch(shape: AttentionShape<'_, Cpu>) -> Result<Vec<Layout>> {
    let queries = shape.lines.index.rows * shape.lines.index.block;
    let statistics = |_| Layout::contiguous(DType::F32, &[shape.batch, shape.heads, queries, 2]);
    shape.transposed.map(statistics).into_iter().collect()
}

pub(super) fn forward(cpu: &Cpu, request: AttentionRequest<'_, Cpu>) -> Result<()> {
    let AttentionRequest { out, log_sum_exp, inputs, .. } = request;
    let shape = [out.shape()[0] * out.shape()[1], out.shape()[2]];
    let pass = Pass::Forward(MatrixMut::new(log_sum_exp.reshape(&shape)?));
    let operands = [[inputs.queries.into(); 2], [inputs.keys.into(), inputs.values.into()]];
    Problem::new(pass, &inputs, inputs.lines, operands, [None, Some(out.into())]).run(cpu)
}

pub(super) fn backward(cpu: &Cpu, mut request: AttentionBackwardRequest<'_, Cpu>) -> Result<()> {
    let AttentionBackwardRequest { inputs, grad_out, out, log_sum_exp, transposed, .. } = request;
    let statistics = elements_mut::<f32>(request.scratch.remove(0)).as_chunks_mut().0;
    fill_statistics(cpu, statistics, [grad_out.into(), out.into()], elements(log_sum_exp));

    let (queries, keys) =
        ([inputs.queries.into(), grad_out.into()], [inputs.keys.into(), inputs.values.into()]);
    let results = [Some(request.grad_queries.into()), None];
    Problem::new(Pass::GradQueries(statistics), &inputs, inputs.lines, [queries, keys], results).run(cpu)?;
    let results = [Some(request.grad_keys.into()), Some(request.grad_values.into())];
    Problem::new(Pass::GradKeysAndValues(statistics), &inputs, transposed, [keys, queries], results).run(cpu)
}

/// The mean gradient of a query's probabilities equals the dot product of `out` and `grad_out`.
fn fill_statistics(
    cpu: &Cpu,
    statistics: &mut [Statistics],
    [grad_out, out]: [Stack<Matrix<'_>>; 2],
    log_sum_exp: &[f32],
) {
    let (rows, width) = (out.nth(0).rows(), out.nth(0).columns());
    statistics.par_chunks_mut(STATISTICS_TASK).enumerate().for_each(|(task, own)| {
        with_simd!(cpu, |simd| for (query, slot) in (task * STATISTICS_TASK..).zip(own) {
            let (matrix, row, mut products) = (query / rows, query % rows, [0.0; MAX_ATTENTION_WIDTH]);
            out.nth(matrix).read(simd, row, 0, &mut products[..width]);
            grad_out.nth(matrix).merge(simd, row, 0, &mut products[..width], |out, gradient| out * gradient);
            // A row of -inf gets probabilities of zero.
            let is_empty = log_sum_exp[query] == f32::NEG_INFINITY;
            *slot = [if is_empty { f32::NEG_INFINITY } else { -log_sum_exp[query] }, -sum(&mut products)];
        });
    });
}
