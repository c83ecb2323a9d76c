//! The passes over a line of blocks, a step of streamed blocks at a time.

use super::tile::{TILE, Tile};
use super::{KEY_SIDE, Pass, Problem, Statistics, VALUE_SIDE, gradient_weights, powers};
use crate::Cpu;
use crate::gemm::operand::Operand;
use crate::matrix::Matrix;
use crate::parallel::for_each_task;
use crate::simd::{Simd, outlined, with_simd};

pub(super) fn run(cpu: &Cpu, problem: &Problem<'_>) {
    with_simd!(cpu, |simd| run_on(simd, problem));
}

fn run_on<S: Simd>(simd: S, problem: &Problem<'_>) {
    let suits_bf16_dot = |matrix| {
        Operand::rows(matrix, None).suits_bf16_dot() && Operand::columns(matrix, None).suits_bf16_dot()
    };
    let bf16_dot = S::HAS_BF16_DOT
        && problem.own.iter().chain(&problem.streamed).all(|stack| suits_bf16_dot(stack.nth(0)));
    let (order, rows) = (problem.order, problem.lines.rows);
    for_each_task(problem.own[KEY_SIDE].count() * rows, |task| {
        let line = task - task % order.len() + order[task % order.len()] as usize;
        Tile::with(simd, bf16_dot, problem.lines.block, |tile| {
            let (largest, totals) = ([f32::MIN; TILE], [0.0; TILE]);
            let mut line = Line { problem, tile, own: line / rows, row: line % rows, largest, totals };
            line.compute();
            // SAFETY: `order` has each line once, so no two tasks have the same one.
            unsafe { line.store() };
        });
    });
}

struct Line<'a, 'b, S> {
    problem: &'a Problem<'a>,
    tile: &'a mut Tile<'b, S>,
    /// The own matrix, and its row of blocks.
    own: usize,
    row: usize,
    /// Of each query in the forward pass: its largest score so far. From -inf, a score of -inf would give NaN.
    largest: [f32; TILE],
    /// Its sum of exponentials, relative to that score.
    totals: [f32; TILE],
}

/// Blocks of one streamed matrix.
#[derive(Clone, Copy)]
struct Step<'a> {
    sides: [Matrix<'a>; 2],
    columns: &'a [i32],
    /// Set if it is the one block that the causal rule cuts.
    is_diagonal: bool,
    /// The first block of the next step.
    upcoming: Option<i32>,
}

impl<S: Simd> Line<'_, '_, S> {
    fn compute(&mut self) {
        let (problem, per_step) = (self.problem, TILE / self.problem.lines.block);
        for side in 0..problem.own_sides() {
            self.tile.load(side, problem.own[side].nth(self.own), self.row);
        }
        let diagonal = problem.causal.then_some(self.row as i32);
        let is_diagonal = |column| Some(column) == diagonal;
        for source in problem.sources(self.own) {
            let sides = problem.streamed.map(|stack| stack.nth(source));
            let whole = problem.columns(self.own, source, self.row);
            let runs = whole.chunk_by(|&a, &b| !is_diagonal(a) && !is_diagonal(b));
            let steps = runs.flat_map(|run| run.chunks(per_step)).scan(0, |taken, columns| {
                *taken += columns.len();
                let upcoming = whole.get(*taken).copied();
                Some(Step { sides, columns, is_diagonal: is_diagonal(columns[0]), upcoming })
            });
            for step in steps {
                self.take(step, problem.statistics(self.own, source));
            }
        }
    }

    /// Takes a step for each slice of the own rows.
    fn take(&mut self, step: Step<'_>, statistics: &[Statistics]) {
        let (problem, mut is_safe) = (self.problem, [false; 2]);
        for side in [KEY_SIDE, VALUE_SIDE] {
            match (step.upcoming, &problem.results[side]) {
                (Some(column), _) => self.tile.prefetch(side, step.sides[side], column as usize),
                (None, Some(results)) => {
                    self.tile.prefetch(side, *results.nth(self.own).as_matrix(), self.row)
                }
                (None, None) => {}
            }
            is_safe[side] = problem.results[side].is_some() && self.is_safe(side, step);
            if is_safe[side] {
                self.tile.stream(side, step.sides[side], step.columns);
            }
        }
        for slice in self.tile.slices() {
            self.tile.slice = slice;
            match problem.pass {
                Pass::Forward(_) => self.forward(step, is_safe[VALUE_SIDE]),
                _ => self.backward(step, is_safe, statistics),
            }
        }
        self.tile.is_zero = [false; 2];
    }

    fn forward(&mut self, step: Step<'_>, is_safe: bool) {
        self.tile.dot([KEY_SIDE, VALUE_SIDE], step.sides[KEY_SIDE], step.columns);
        if step.is_diagonal {
            self.hide(VALUE_SIDE, f32::NEG_INFINITY);
        }
        self.online_softmax(step.columns.len() * self.problem.lines.block, is_safe && self.tile.bf16_dot);
        self.accumulate(VALUE_SIDE, step, is_safe);
    }

    /// Turns the scores of `rows` keys into weights, perhaps `in_pairs` of bf16, and brings the earlier sums to the
    /// new largest score.
    fn online_softmax(&mut self, rows: usize, in_pairs: bool) {
        let (simd, scale, mut corrections) = (self.tile.simd, self.problem.scale, [0.0f32; TILE]);
        // SAFETY: each load and store is of a chunk that is one vector long, or of one of the `rows` of `scores`,
        // which are even.
        outlined!(simd, unsafe {
            let [largest, totals] =
                [&mut self.largest, &mut self.totals].map(|all| &mut all[self.tile.slice.clone()]);
            let states = largest.chunks_exact_mut(S::LANES).zip(totals.chunks_exact_mut(S::LANES));
            let states = states.zip(corrections.chunks_exact_mut(S::LANES));
            for ([_, scores], ((largest, total), correction)) in self.tile.weights(rows).zip(states) {
                let old = simd.load(largest.as_ptr());
                // Two chains, since one would outlast its loads.
                let mut new = [old; 2];
                for pair in scores.chunks_exact(2 * S::LANES) {
                    new[0] = simd.maximum(simd.load(pair.as_ptr()), new[0]);
                    new[1] = simd.maximum(simd.load(pair[S::LANES..].as_ptr()), new[1]);
                }
                let new = simd.maximum(new[0], new[1]);
                let factor = powers(simd, old, new, scale);
                let mut sum = simd.multiply(simd.load(total.as_ptr()), factor);
                let scores = scores.as_mut_ptr();
                for word in 0..rows / 2 {
                    let (low, high) =
                        (scores.add(2 * word * S::LANES), scores.add((2 * word + 1) * S::LANES));
                    let weights =
                        [powers(simd, simd.load(low), new, scale), powers(simd, simd.load(high), new, scale)];
                    sum = simd.add(sum, simd.add(weights[0], weights[1]));
                    if S::HAS_BF16_DOT && in_pairs {
                        simd.store(scores.add(word * S::LANES), simd.pair_bf16(weights[0], weights[1]));
                    } else {
                        simd.store(low, weights[0]);
                        simd.store(high, weights[1]);
                    }
                }
                simd.store(largest.as_mut_ptr(), new);
                simd.store(total.as_mut_ptr(), sum);
                simd.store(correction.as_mut_ptr(), factor);
            }
            if self.tile.is_zero[VALUE_SIDE] {
                return;
            }
            let all = self.tile.accumulators(VALUE_SIDE, self.problem.width(VALUE_SIDE));
            for (sums, correction) in all.zip(corrections.chunks_exact(S::LANES)) {
                let factor = simd.load(correction.as_ptr());
                for sums in sums.chunks_exact_mut(S::LANES) {
                    simd.store(sums.as_mut_ptr(), simd.multiply(simd.load(sums.as_ptr()), factor));
                }
            }
        });
    }

    fn backward(&mut self, step: Step<'_>, is_safe: [bool; 2], statistics: &[Statistics]) {
        for side in [KEY_SIDE, VALUE_SIDE] {
            self.tile.dot([side; 2], step.sides[side], step.columns);
        }
        self.weigh_gradients(step.columns, statistics);
        for side in [KEY_SIDE, VALUE_SIDE] {
            if self.problem.results[side].is_some() {
                if step.is_diagonal {
                    self.hide(side, 0.0);
                }
                if S::HAS_BF16_DOT && self.tile.bf16_dot && is_safe[side] {
                    self.tile.pair_weights(side, step.columns.len() * self.problem.lines.block);
                }
                self.accumulate(side, step, is_safe[side]);
            }
        }
    }

    /// Applies [`gradient_weights`] to a step.
    fn weigh_gradients(&mut self, columns: &[i32], statistics: &[Statistics]) {
        let (simd, scale, block) = (self.tile.simd, self.problem.scale, self.problem.lines.block);
        let (is_transposed, own) = (self.problem.is_transposed(), [self.row as i32]);
        let queries = if is_transposed { columns } else { &own };
        let queries = queries.iter().flat_map(|&first| &statistics[first as usize * block..][..block]);
        let [mut offsets, mut means] = [[0.0; TILE]; 2];
        queries
            .enumerate()
            .for_each(|(query, &[offset, mean])| (offsets[query], means[query]) = (offset, mean));
        // SAFETY: each load and store is of a slice that is one vector long.
        outlined!(simd, unsafe {
            for (own, [first, second]) in
                self.tile.slice.clone().step_by(S::LANES).zip(self.tile.weights(columns.len() * block))
            {
                let lanes = own..own + S::LANES;
                let of_lanes = [simd.load(offsets[lanes.clone()].as_ptr()), simd.load(means[lanes].as_ptr())];
                let rows = first.chunks_exact_mut(S::LANES).zip(second.chunks_exact_mut(S::LANES));
                for ((first, second), (&offset, &mean)) in rows.zip(offsets.iter().zip(&means)) {
                    let statistics =
                        if is_transposed { [simd.splat(offset), simd.splat(mean)] } else { of_lanes };
                    let dots = [simd.load(first.as_ptr()), simd.load(second.as_ptr())];
                    let weights = gradient_weights(simd, dots, statistics, scale);
                    simd.store(first.as_mut_ptr(), weights[KEY_SIDE]);
                    simd.store(second.as_mut_ptr(), weights[VALUE_SIDE]);
                }
            }
        });
    }

    /// Whether an `[own row, streamed row]` of a diagonal block has its key past its query.
    #[inline(always)]
    fn causal_rule(&self) -> impl Fn([usize; 2]) -> bool + use<S> {
        let is_transposed = self.problem.is_transposed();
        move |[own, streamed]| if is_transposed { own > streamed } else { streamed > own }
    }

    /// Sets a side's hidden weights of a diagonal block.
    fn hide(&mut self, side: usize, value: f32) {
        let is_hidden = self.causal_rule();
        outlined!(self.tile.simd, {
            for (own, both) in
                self.tile.slice.clone().step_by(S::LANES).zip(self.tile.weights(self.problem.lines.block))
            {
                for (row, weights) in both[side].chunks_exact_mut(S::LANES).enumerate() {
                    for (lane, weight) in weights.iter_mut().enumerate() {
                        *weight = if is_hidden([own + lane, row]) { value } else { *weight };
                    }
                }
            }
        });
    }

    /// Whether weights of zero are enough to leave out a side's hidden rows.
    fn is_safe(&mut self, side: usize, step: Step<'_>) -> bool {
        !step.is_diagonal || self.tile.is_finite(step.sides[side], self.row)
    }

    fn accumulate(&mut self, side: usize, step: Step<'_>, is_safe: bool) {
        let (matrix, is_hidden) = (step.sides[side], self.causal_rule());
        if !is_safe {
            return self.tile.accumulate_visible(side, matrix, self.row, is_hidden);
        }
        self.tile.accumulate(side, step.columns.len() * self.problem.lines.block, matrix.columns());
    }

    /// # Safety
    /// No other thread may have the same `own` and `row`.
    unsafe fn store(&mut self) {
        let (problem, block) = (self.problem, self.problem.lines.block);
        for (side, results) in problem.results.iter().enumerate() {
            let Some(results) = results else { continue };
            let mut factors = [problem.gradient_factor(side); TILE];
            if let Pass::Forward(log_sum_exp) = problem.pass {
                let mut logarithms = [0.0; TILE];
                for query in 0..block {
                    [factors[query], logarithms[query]] =
                        problem.normalize(self.largest[query], self.totals[query]);
                }
                // SAFETY: the caller's promise.
                unsafe {
                    log_sum_exp.write_raw(self.own, self.row * block, &logarithms[..block], |value| value)
                };
            }
            // SAFETY: the caller's promise.
            unsafe { self.tile.store(side, &factors, results.nth(self.own), self.row) };
        }
    }
}
