//! The passes over a run of CSR's rows, a vector of entries at a time.
//!
//! The streamed rows are copied as f32, with their two sides adjacent. As in CSR's products, the rows of a run walk
//! through them together, band by band. The bands do not change which entries share a vector, so neither do the bits.

use std::ops::Range;

use moe_core::Result;

use super::{KEY_SIDE, Pass, Problem, Statistics, VALUE_SIDE, gradient_weights, powers};
use crate::Cpu;
use crate::memory::CacheLine;
use crate::parallel::for_each_task;
use crate::simd::{MAX_LANES, Simd, with_simd};
use crate::sparse::dense_rows::{Rows, TASK_ROWS, add_rows, band_ends, dot_rows};
use crate::sparse::panels::Panels;

/// Where each side lies in a row of floats. Each is padded with zeros to whole cache lines.
type Sides = [Range<usize>; 2];

pub(super) fn run(cpu: &Cpu, problem: &Problem<'_>) -> Result<()> {
    let [first, second] = [KEY_SIDE, VALUE_SIDE].map(|side| problem.width(side).next_multiple_of(MAX_LANES));
    let (sides, runs) = ([0..first, first..first + second], problem.lines.runs(TASK_ROWS));
    // A copy has the streamed matrices of one head of keys, and serves that head's own matrices.
    let (sources, rows) = (problem.sources(0).len(), problem.streamed[KEY_SIDE].nth(0).rows());
    let (matrices, owners) = (problem.streamed[KEY_SIDE].count() / sources, problem.group / sources);
    let panels = Panels { matrices, parts: sources * rows, part_length: first + second };
    let pack = |matrix: usize, part: usize, floats: &mut [f32]| {
        with_simd!(cpu, |simd| for (stack, place) in problem.streamed.iter().zip(&sides) {
            let source = stack.nth(matrix * sources + part / rows);
            source.read(simd, part % rows, 0, &mut floats[place.start..][..source.columns()]);
        });
    };
    panels.for_each_round(pack, |matrices, floats| {
        for_each_task(matrices.len() * owners * runs.len(), |task| {
            let (own, run) = (task / runs.len(), runs[task % runs.len()].clone());
            let copy = &floats[own / owners * panels.length()..][..panels.length()];
            let own = matrices.start * owners + own;
            // SAFETY: each run of each own matrix has one task.
            with_simd!(cpu, |simd| unsafe { compute(simd, problem, own, run, &sides, copy) });
        });
    })
}

/// One own row.
struct Row<'a> {
    own: &'a mut [f32],
    accumulators: &'a mut [f32],
    /// In the forward pass, its largest score so far, and its sum of exponentials relative to that.
    largest: f32,
    total: f32,
}

/// # Safety
/// No other thread may use the rows `run` of the results for the matrix `own`.
#[inline(always)]
unsafe fn compute<S: Simd>(
    simd: S,
    problem: &Problem<'_>,
    own: usize,
    run: Range<usize>,
    sides: &Sides,
    copy: &[f32],
) {
    let (pitch, sources) = (sides[VALUE_SIDE].end, problem.sources(own));
    let (mut buffer, mut rows) = (CacheLine::zeros(2 * run.len() * pitch), Vec::with_capacity(run.len()));
    for (index, floats) in run.clone().zip(bytemuck::cast_slice_mut(&mut buffer).chunks_exact_mut(2 * pitch))
    {
        for (stack, place) in problem.own.iter().zip(sides).take(problem.own_sides()) {
            let matrix = stack.nth(own);
            matrix.read(simd, index, 0, &mut floats[place.start..][..matrix.columns()]);
        }
        let (own, accumulators) = floats.split_at_mut(pitch);
        rows.push(Row { own, accumulators, largest: f32::MIN, total: 0.0 });
    }

    for (source, floats) in sources.clone().zip(copy.chunks_exact(copy.len() / sources.len())) {
        let streamed = sides.each_ref().map(|place| Rows { floats: &floats[place.start..], pitch });
        let statistics = problem.statistics(own, source);
        let mut remaining = Vec::from_iter(run.clone().map(|index| problem.columns(own, source, index)));
        problem.lines.prefetch_columns(&run);
        for end in band_ends(&problem.lines, &run, streamed[KEY_SIDE], pitch) {
            for ((index, row), rest) in run.clone().zip(&mut rows).zip(&mut remaining) {
                while rest.first().is_some_and(|&column| column < end) {
                    let columns;
                    (columns, *rest) = rest.split_at(rest.len().min(S::LANES));
                    let step = Step { problem, sides, streamed, columns };
                    match problem.pass {
                        Pass::Forward(_) => step.forward(simd, row),
                        _ => step.backward(simd, row, index, statistics),
                    }
                }
            }
        }
    }

    for (index, row) in run.zip(rows) {
        for (side, results) in problem.results.iter().enumerate() {
            let Some(results) = results else { continue };
            let mut factor = problem.gradient_factor(side);
            if let Pass::Forward(log_sum_exp) = problem.pass {
                let logarithm;
                [factor, logarithm] = problem.normalize(row.largest, row.total);
                // SAFETY: the caller's promise.
                unsafe { log_sum_exp.write_raw(own, index, &[logarithm], |value| value) };
            }
            let results = results.nth(own);
            let sums = &mut row.accumulators[sides[side].start..][..results.columns()];
            sums.iter_mut().for_each(|sum| *sum *= factor);
            // SAFETY: the caller's promise.
            unsafe { results.write(simd, index, 0, sums) };
        }
    }
}

/// Up to `LANES` entries of a row.
struct Step<'a> {
    problem: &'a Problem<'a>,
    sides: &'a Sides,
    streamed: [Rows<'a>; 2],
    columns: &'a [i32],
}

#[inline(always)]
fn vector<S: Simd>(simd: S, lanes: &[f32; MAX_LANES]) -> S::Vector {
    // SAFETY: `lanes` holds a vector of any set.
    unsafe { simd.load(lanes.as_ptr()) }
}

impl Step<'_> {
    #[inline(always)]
    fn dots<S: Simd>(&self, simd: S, row: &Row<'_>, side: usize) -> [f32; MAX_LANES] {
        dot_rows(simd, &row.own[self.sides[side].clone()], self.columns, self.streamed[side])
    }

    #[inline(always)]
    fn accumulate<S: Simd>(&self, simd: S, row: &mut Row<'_>, side: usize, weights: S::Vector) {
        let sums = &mut row.accumulators[self.sides[side].clone()];
        add_rows(simd, sums, self.columns, &simd.lanes(weights), self.streamed[side]);
    }

    #[inline(always)]
    fn forward<S: Simd>(&self, simd: S, row: &mut Row<'_>) {
        let (scale, mut scores) = (self.problem.scale, self.dots(simd, row, KEY_SIDE));
        if self.columns.len() < S::LANES {
            scores[self.columns.len()..].fill(f32::NEG_INFINITY);
        }
        let (scores, old) = (vector(simd, &scores), simd.splat(row.largest));
        let largest = simd.largest(simd.maximum(scores, old));
        if largest > row.largest {
            let factor = simd.lanes(powers(simd, old, simd.splat(largest), scale))[0];
            row.accumulators[self.sides[VALUE_SIDE].clone()].iter_mut().for_each(|sum| *sum *= factor);
            (row.largest, row.total) = (largest, row.total * factor);
        }
        let weights = powers(simd, scores, simd.splat(largest), scale);
        row.total += simd.sum(weights);
        self.accumulate(simd, row, VALUE_SIDE, weights);
    }

    #[inline(always)]
    fn backward<S: Simd>(&self, simd: S, row: &mut Row<'_>, index: usize, statistics: &[Statistics]) {
        let [mut offsets, mut means] = [[0.0; MAX_LANES]; 2];
        for (lane, &column) in self.columns.iter().enumerate() {
            let query = if self.problem.is_transposed() { column as usize } else { index };
            [offsets[lane], means[lane]] = statistics[query];
        }
        let mut dots = [simd.splat(0.0); 2];
        for (side, dots) in dots.iter_mut().enumerate() {
            *dots = vector(simd, &self.dots(simd, row, side));
        }
        let statistics = [vector(simd, &offsets), vector(simd, &means)];
        for (side, weights) in
            gradient_weights(simd, dots, statistics, self.problem.scale).into_iter().enumerate()
        {
            if self.problem.results[side].is_some() {
                self.accumulate(simd, row, side, weights);
            }
        }
    }
}
