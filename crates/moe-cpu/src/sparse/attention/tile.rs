//! One thread's buffers for a line of blocks, and the products between them, on the GEMM's micro-kernel.
//!
//! Own rows lie along the lanes of every buffer. So a softmax needs no sum across lanes, streamed rows are broadcast
//! from where they lie, and their scores come out as the panel of the next product.
//!
//! AMX would wait for scores that do not fit L1. There a step is taken for one *slice* of the own rows after another.

use std::cell::RefCell;
use std::ops::Range;

use moe_sparse::contract::MAX_ATTENTION_WIDTH;

use crate::gemm::micro_kernel::{Operands, Prefetcher, hold_amx, lines_per_call, multiply};
use crate::gemm::operand::Operand;
use crate::gemm::pack::{Lines, STAGING, lines_of, pack, transpose_columns};
use crate::matrix::{Matrix, MatrixMut};
use crate::memory::CacheLine;
use crate::simd::{MAX_LANES, Simd, outlined};

/// The most own rows, and the most streamed rows of a step. It is the largest block.
pub(super) const TILE: usize = 128;
/// The vectors of a buffer for each `LANES` own rows: one for each column, or for each streamed row. The extra one
/// keeps them out of each other's cache sets.
const WIDE: usize = MAX_ATTENTION_WIDTH + 1;
const TALL: usize = TILE + 1;
/// From one of AMX's lines to the next: a step in pairs, and a cache line that keeps them out of each other's sets.
const LINE_PITCH: usize = TILE / 2 + 16;
/// The own rows of a slice on AMX.
const SLICE: usize = 4 * MAX_LANES;
const LENGTHS: [usize; 9] = [
    TILE * WIDE,
    TILE * WIDE,
    TILE * TALL,
    TILE * TALL,
    TILE * WIDE,
    TILE * WIDE,
    MAX_ATTENTION_WIDTH * TALL,
    MAX_ATTENTION_WIDTH * TALL,
    STAGING,
];

thread_local! {
    static BUFFER: RefCell<Vec<CacheLine>> = RefCell::new(CacheLine::zeros(LENGTHS.iter().sum()));
}

pub(super) struct Tile<'a, S> {
    pub simd: S,
    pub bf16_dot: bool,
    block: usize,
    /// The own rows that the products are for. The weights are theirs alone.
    pub slice: Range<usize>,
    /// Of each side, `[vector][WIDE][LANES]`: the own rows' words.
    own: [&'a mut [f32]; 2],
    /// Of each side, `[vector][TALL][LANES]`: dot products with the streamed rows, and then those rows' weights.
    weights: [&'a mut [f32]; 2],
    /// Of each side, `[vector][WIDE][LANES]`: the results.
    accumulators: [&'a mut [f32]; 2],
    /// Whether each side's accumulators stand for zeros, whatever they hold.
    pub is_zero: [bool; 2],
    /// Of each side, a step's streamed rows as a panel with their columns along the lanes. For AMX, each column is a
    /// line instead.
    streamed: [&'a mut [f32]; 2],
    staging: &'a mut [f32],
    /// Of each side, what the products that read its streamed rows fetch as they go.
    prefetchers: [Prefetcher; 2],
}

/// Calls the method for words of one f32, or of two bf16.
macro_rules! by_word {
    ($tile:ident.$method:ident($($argument:expr),*)) => {
        match S::HAS_BF16_DOT && $tile.bf16_dot {
            true => $tile.$method::<true>($($argument),*),
            false => $tile.$method::<false>($($argument),*),
        }
    };
}

fn words<const BF16_DOT: bool>(elements: usize) -> usize {
    elements.div_ceil(1 + usize::from(BF16_DOT))
}

/// A `step` lists streamed blocks, with up to [`TILE`] rows in all.
impl<S: Simd> Tile<'_, S> {
    pub fn with(simd: S, bf16_dot: bool, block: usize, body: impl FnOnce(&mut Tile<'_, S>)) {
        assert!(block <= TILE && block.is_multiple_of(S::LANES));
        let _amx = hold_amx(simd, bf16_dot);
        BUFFER.with_borrow_mut(|lines| {
            let mut rest = bytemuck::cast_slice_mut::<_, f32>(lines);
            let [a, b, c, d, e, f, g, h, staging] =
                LENGTHS.map(|length| rest.split_off_mut(..length).expect("the buffer has all the lengths"));
            let (own, weights, accumulators, streamed) = ([a, b], [c, d], [e, f], [g, h]);
            body(&mut Tile {
                simd,
                bf16_dot,
                block,
                slice: 0..block,
                own,
                weights,
                accumulators,
                is_zero: [true; 2],
                streamed,
                staging,
                prefetchers: [Prefetcher::NONE; 2],
            });
        });
    }

    fn is_on_amx(&self) -> bool {
        self.bf16_dot && self.simd.has_amx()
    }

    /// The values that `slice` takes in each step.
    pub fn slices(&self) -> impl ExactSizeIterator<Item = Range<usize>> + use<S> {
        let height = if self.is_on_amx() { SLICE.min(self.block) } else { self.block };
        (0..self.block).step_by(height).map(move |first| first..first + height)
    }

    /// For each vector of the slice, both sides' weights of the first `rows` streamed rows.
    #[inline(always)]
    pub fn weights(&mut self, rows: usize) -> impl Iterator<Item = [&mut [f32]; 2]> {
        let [first, second] = self.weights.each_mut().map(|all| all.chunks_exact_mut(TALL * S::LANES));
        let cut = move |(first, second)| [first, second].map(|own: &mut [f32]| &mut own[..rows * S::LANES]);
        first.zip(second).take(self.slice.len() / S::LANES).map(cut)
    }

    /// For each vector of the slice, a side's first `width` accumulators.
    #[inline(always)]
    pub fn accumulators(&mut self, side: usize, width: usize) -> impl Iterator<Item = &mut [f32]> {
        let all = self.accumulators[side][self.slice.start * WIDE..self.slice.end * WIDE]
            .chunks_exact_mut(WIDE * S::LANES);
        all.map(move |own| &mut own[..width * S::LANES])
    }

    /// Has a side's next products fetch this block of `matrix` as they go.
    pub fn prefetch(&mut self, side: usize, matrix: Matrix<'_>, block: usize) {
        self.prefetchers[side] =
            Prefetcher::new(&matrix, [block * self.block, self.block], [0, matrix.columns()]);
        self.prefetchers[side].passes = self.slices().len();
    }

    /// Takes this `row` of blocks of `matrix` as a side's own rows.
    pub fn load(&mut self, side: usize, matrix: Matrix<'_>, row: usize) {
        by_word!(self.load_words(side, matrix, row));
    }

    fn load_words<const BF16_DOT: bool>(&mut self, side: usize, matrix: Matrix<'_>, row: usize) {
        let (rows, span) = (row * self.block..(row + 1) * self.block, 0..words::<BF16_DOT>(matrix.columns()));
        let panel = (&mut *self.own[side], WIDE * S::LANES);
        pack::<S, BF16_DOT>(self.simd, &Operand::rows(matrix, None), rows, span, panel, self.staging);
    }

    /// The weights of the side `to` get the dot products of the own rows of the side `from` with the step's rows.
    pub fn dot(&mut self, [from, to]: [usize; 2], matrix: Matrix<'_>, step: &[i32]) {
        by_word!(self.dot_words([from, to], matrix, step));
    }

    fn dot_words<const BF16_DOT: bool>(&mut self, [from, to]: [usize; 2], matrix: Matrix<'_>, step: &[i32]) {
        let (simd, block, words) = (self.simd, self.block, words::<BF16_DOT>(matrix.columns()));
        assert!(words < WIDE && step.len() * block <= TILE);
        let operand = Operand::rows(matrix, None);
        let height = lines_per_call::<S, BF16_DOT>(simd).min(block);
        for first in (0..step.len() * block).step_by(height) {
            let row = step[first / block] as usize * block + first % block;
            let lines = lines_of::<S, BF16_DOT>(simd, &operand, row..row + height, 0..words, self.staging);
            let operands = Operands {
                words,
                panel: self.own[from][self.slice.start * WIDE..].as_ptr(),
                panel_stride: WIDE * S::LANES,
                vectors: self.slice.len() / S::LANES,
                accumulators: self.weights[to][first * S::LANES..].as_mut_ptr(),
                accumulator_strides: [S::LANES, TALL * S::LANES],
                accumulate: false,
            };
            // SAFETY: both buffers have the vectors of any block, and the words and rows were asserted to fit them.
            unsafe { multiply::<S, BF16_DOT>(simd, (&lines, height), operands, &mut self.prefetchers[from]) };
        }
    }

    /// Packs the step's rows of `matrix` as a side's streamed ones.
    pub fn stream(&mut self, side: usize, matrix: Matrix<'_>, step: &[i32]) {
        by_word!(self.stream_words(side, matrix, step));
    }

    fn stream_words<const BF16_DOT: bool>(&mut self, side: usize, matrix: Matrix<'_>, step: &[i32]) {
        let (simd, width, words) = (self.simd, matrix.columns(), words::<BF16_DOT>(self.block));
        assert!(width < WIDE && step.len() * self.block <= TILE);
        let (operand, is_on_amx) = (Operand::columns(matrix, None), BF16_DOT && self.is_on_amx());
        for (index, &column) in step.iter().enumerate() {
            let (span, streamed) =
                (column as usize * words..(column as usize + 1) * words, &mut *self.streamed[side]);
            if is_on_amx {
                transpose_columns(
                    simd,
                    &operand,
                    span,
                    (&mut streamed[index * words..], LINE_PITCH),
                    self.staging,
                );
            } else {
                let panel = (&mut streamed[index * words * S::LANES..], TALL * S::LANES);
                pack::<S, BF16_DOT>(simd, &operand, 0..width, span, panel, self.staging);
            }
        }
    }

    /// Adds a side's streamed `rows` of this `width`, times its weights, to its accumulators. With `bf16_dot` the
    /// weights must be in pairs.
    pub fn accumulate(&mut self, side: usize, rows: usize, width: usize) {
        by_word!(self.accumulate_words(side, rows, width));
    }

    fn accumulate_words<const BF16_DOT: bool>(&mut self, side: usize, rows: usize, width: usize) {
        assert!(width < WIDE && rows <= TILE);
        let (simd, words, height) =
            (self.simd, words::<BF16_DOT>(rows), lines_per_call::<S, BF16_DOT>(self.simd));
        for first in (0..width).step_by(height) {
            let streamed = &*self.streamed[side];
            let lines = match self.is_on_amx() {
                true => Lines::evenly_spaced(streamed[first * LINE_PITCH..].as_ptr(), LINE_PITCH),
                false => Lines::in_panel::<S>(&streamed[first * TALL..], TALL * S::LANES),
            };
            let operands = Operands {
                words,
                panel: self.weights[side].as_ptr(),
                panel_stride: TALL * S::LANES,
                vectors: self.slice.len() / S::LANES,
                accumulators: self.accumulators[side][self.slice.start * WIDE + first * S::LANES..]
                    .as_mut_ptr(),
                accumulator_strides: [S::LANES, WIDE * S::LANES],
                accumulate: !self.is_zero[side],
            };
            let lines = (&lines, height.min(width - first));
            // SAFETY: the buffers have the vectors of any block. The rows and the width were asserted to fit them,
            // and the height divides the largest width.
            unsafe { multiply::<S, BF16_DOT>(simd, lines, operands, &mut self.prefetchers[side]) };
        }
    }

    /// Rounds a side's weights to bf16, and joins those of each two streamed rows into words.
    pub fn pair_weights(&mut self, side: usize, rows: usize) {
        let simd = self.simd;
        outlined!(simd, {
            for both in self.weights(rows) {
                let weights = both[side].as_mut_ptr();
                for row in (0..rows).step_by(2) {
                    // SAFETY: the weights were cut to a vector for each of the `rows`, which are even.
                    unsafe {
                        let low = weights.add(row * S::LANES);
                        let words = simd.pair_bf16(simd.load(low), simd.load(low.add(S::LANES)));
                        simd.store(weights.add(row / 2 * S::LANES), words);
                    }
                }
            }
        });
    }

    /// Makes a side's accumulators of the slice hold what they stand for.
    fn write_zeros(&mut self, side: usize, width: usize) {
        if self.is_zero[side] {
            self.accumulators(side, width).for_each(|sums| sums.fill(0.0));
        }
    }

    /// Whether this block of `matrix` has no NaN and no infinity.
    pub fn is_finite(&mut self, matrix: Matrix<'_>, block: usize) -> bool {
        let (simd, mut sums) = (self.simd, [0.0; MAX_ATTENTION_WIDTH]);
        let sums = &mut sums[..matrix.columns()];
        outlined!(simd, {
            for row in block * self.block..(block + 1) * self.block {
                matrix.merge(simd, row, 0, sums, |sum, value| sum + 0.0 * value);
            }
        });
        sums.iter().all(|&sum| sum == 0.0)
    }

    /// [`accumulate`](Self::accumulate) for one block, which leaves out each `[own row, streamed row]` that
    /// `is_hidden`. A weight of zero would not keep a NaN away. The weights are never in pairs.
    #[cold]
    pub fn accumulate_visible(
        &mut self,
        side: usize,
        matrix: Matrix<'_>,
        block: usize,
        is_hidden: impl Fn([usize; 2]) -> bool,
    ) {
        self.write_zeros(side, matrix.columns());
        for row in 0..self.block {
            let values = &mut self.staging[..matrix.columns()];
            matrix.read(self.simd, block * self.block + row, 0, values);
            for own in self.slice.clone().filter(|&own| !is_hidden([own, row])) {
                let (vector, lane) = (own / S::LANES, own % S::LANES);
                let weight =
                    self.weights[side][(vector * TALL + row) * S::LANES + lane - self.slice.start * TALL];
                let sums = self.accumulators[side][vector * WIDE * S::LANES + lane..].iter_mut();
                sums.step_by(S::LANES).zip(&*values).for_each(|(sum, value)| *sum += weight * value);
            }
        }
    }

    /// Writes a side's accumulators, times each own row's factor, to this `row` of blocks of `out`.
    ///
    /// # Safety
    /// No other thread may use those rows of `out`.
    pub unsafe fn store(&mut self, side: usize, factors: &[f32; TILE], out: MatrixMut<'_>, row: usize) {
        let (simd, width) = (self.simd, out.columns());
        self.slice = 0..self.block;
        self.write_zeros(side, width);
        let all = self.accumulators[side].chunks_exact(WIDE * S::LANES).zip(factors.chunks_exact(S::LANES));
        let rows = &mut self.staging[..S::LANES * MAX_ATTENTION_WIDTH];
        // SAFETY: each load and store is of a slice that was cut to a vector. The caller excludes races on `out`.
        outlined!(simd, unsafe {
            for (first, (sums, factors)) in (0..self.block).step_by(S::LANES).zip(all) {
                for column in (0..width).step_by(S::LANES) {
                    let mut square = [simd.load(factors.as_ptr()); MAX_LANES];
                    let sums = sums[column * S::LANES..][..S::LANES * S::LANES].chunks_exact(S::LANES);
                    for (vector, sums) in square.iter_mut().zip(sums) {
                        *vector = simd.multiply(*vector, simd.load(sums.as_ptr()));
                    }
                    simd.transpose(&mut square);
                    for (own, &vector) in rows.chunks_exact_mut(MAX_ATTENTION_WIDTH).zip(&square) {
                        simd.store(own[column..][..S::LANES].as_mut_ptr(), vector);
                    }
                }
                for (lane, own) in rows.chunks_exact(MAX_ATTENTION_WIDTH).enumerate() {
                    out.write(simd, row * self.block + first + lane, 0, &own[..width]);
                }
            }
        });
    }
}
