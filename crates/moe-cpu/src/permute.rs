//! Moving rows: convert, gather and combine.

use std::ops::Range;

use moe_core::contract::{
    ConvertRequest, PairDotRequest, PermuteOps, PermuteRequest, SCALE_BLOCK, ScalesRequest,
};
use moe_core::{Result, Routing, Scaled, ScaledMut, View};

use crate::Cpu;
use crate::matrix::{Matrix, MatrixMut, indices};
use crate::parallel::for_each_range;
use crate::simd::{Simd, finish_streaming, with_simd};

/// The columns summed at a time: few enough for L1, and a multiple of the scales' block.
const CHUNK: usize = 16 * SCALE_BLOCK;

/// A row of the input, and its factor in a row of the output.
type Term = (usize, f32);

struct Transfer<'a> {
    out: MatrixMut<'a>,
    out_scales: Option<Matrix<'a>>,
    x: Matrix<'a>,
    x_scales: Option<Matrix<'a>>,
    /// Whether sums start from the output's old values.
    add: bool,
}

impl<'a> Transfer<'a> {
    fn new(out: ScaledMut<'a, Cpu>, x: Scaled<'a, Cpu>) -> Self {
        let (out_scales, x_scales) = (out.scales.map(Matrix::new), x.scales.map(Matrix::new));
        Self { out: MatrixMut::new(out.values), out_scales, x: Matrix::new(x.values), x_scales, add: false }
    }

    fn row_bytes(&self) -> usize {
        self.x.columns * self.x.dtype.size()
    }

    fn keeps_bits(&self) -> bool {
        self.x.dtype == self.out.dtype() && self.x_scales.is_none() && self.out_scales.is_none()
    }

    /// Copies each token to its rows. Reading in order is faster than writing in order: only loads are waited for.
    fn spread_tokens(&self, cpu: &Cpu, routing: &Routing<Cpu>) {
        let (row_of_pair, top_k) = (indices(routing.row_of_pair()), routing.top_k());
        for_each_range(self.x.rows, self.row_bytes().saturating_mul(top_k), |tokens| {
            with_simd!(cpu, |simd| for token in tokens {
                for &row in row_of_pair[token * top_k..][..top_k].iter().filter(|&&row| row >= 0) {
                    // SAFETY: a row has one pair, and so one token and one thread.
                    unsafe { self.out.copy_row(simd, row as usize, &self.x, token) };
                }
            });
            finish_streaming();
        });
        let pair_of_row = indices(routing.pair_of_row());
        for_each_range(pair_of_row.len(), self.row_bytes(), |rows| {
            // SAFETY: each row is in one range, and so has one thread.
            rows.filter(|&row| pair_of_row[row] < 0).for_each(|row| unsafe { self.out.clear_row(row) });
        });
    }

    /// Sets each row of the output to the one term that `term_of` gives it, or to zero.
    fn move_rows(&self, cpu: &Cpu, weighted: bool, term_of: impl Fn(usize) -> Option<Term> + Sync) {
        if weighted || !self.keeps_bits() {
            return self.sum_rows(cpu, 1, |row| term_of(row).into_iter());
        }
        for_each_range(self.out.rows(), self.row_bytes(), |rows| {
            with_simd!(cpu, |simd| for row in rows.clone() {
                if let Some((next, _)) = term_of((row + 1).min(rows.end - 1)) {
                    self.x.prefetch_row(next);
                }
                // SAFETY: each row is in one range, and so has one thread.
                unsafe {
                    match term_of(row) {
                        Some((source, _)) => self.out.copy_row(simd, row, &self.x, source),
                        None => self.out.clear_row(row),
                    }
                }
            });
            finish_streaming();
        });
    }

    /// Sets each row of the output to the sum of its terms, of which there are about `typical`.
    fn sum_rows<I: Iterator<Item = Term>>(
        &self,
        cpu: &Cpu,
        typical: usize,
        terms_of: impl Fn(usize) -> I + Sync,
    ) {
        for_each_range(self.out.rows(), self.row_bytes().saturating_mul(typical), |rows| {
            with_simd!(cpu, |simd| self.sum_range(simd, rows, &terms_of));
        });
    }

    #[inline(always)]
    fn sum_range<I: Iterator<Item = Term>>(
        &self,
        simd: impl Simd,
        rows: Range<usize>,
        terms_of: &impl Fn(usize) -> I,
    ) {
        let mut buffer = [0.0; CHUNK];
        for row in rows {
            if !self.add && terms_of(row).next().is_none() {
                // SAFETY: each row is in one range, and so has one thread.
                unsafe { self.out.clear_row(row) };
                continue;
            }
            for start in (0..self.x.columns).step_by(CHUNK) {
                let sums = &mut buffer[..CHUNK.min(self.x.columns - start)];
                // Adding to -0 changes nothing, not even a zero's sign.
                sums.fill(-0.0);
                if self.add {
                    // SAFETY: each row is in one range, and so has one thread.
                    unsafe { self.out.add_to(simd, row, start, sums) };
                }
                for (source, weight) in terms_of(row) {
                    let length = if self.x_scales.is_some() { SCALE_BLOCK } else { CHUNK };
                    for (block, column) in sums.chunks_mut(length).zip((start..).step_by(length)) {
                        let scale =
                            self.x_scales.map_or(1.0, |scales| scales.float(source, column / SCALE_BLOCK));
                        let add = |sum, value: f32| simd.multiply_add_one(weight, value * scale, sum);
                        self.x.merge(simd, source, column, block, add);
                    }
                }
                if let Some(scales) = self.out_scales {
                    for (block, index) in sums.chunks_mut(SCALE_BLOCK).zip(start / SCALE_BLOCK..) {
                        let scale = scales.float(row, index);
                        block.iter_mut().for_each(|sum| *sum /= scale);
                    }
                }
                // SAFETY: as above.
                unsafe { self.out.write(simd, row, start, sums) };
            }
        }
    }
}

/// [`PermuteOps::combine`], which the experts end with too.
pub(crate) fn combine(
    cpu: &Cpu,
    out: ScaledMut<'_, Cpu>,
    rows: Scaled<'_, Cpu>,
    weights: Option<View<'_, Cpu>>,
    routing: &Routing<Cpu>,
    add: bool,
) {
    let (row_of_pair, top_k, weights) =
        (indices(routing.row_of_pair()), routing.top_k(), weights.map(Matrix::new));
    if top_k == 1 && weights.is_none() && !add {
        let term_of = |token: usize| Some((usize::try_from(row_of_pair[token]).ok()?, 1.0));
        return Transfer::new(out, rows).move_rows(cpu, false, term_of);
    }
    Transfer { add, ..Transfer::new(out, rows) }.sum_rows(cpu, top_k, |token| {
        let choices = row_of_pair[token * top_k..][..top_k].iter().enumerate();
        choices.filter_map(move |(choice, &row)| {
            Some((usize::try_from(row).ok()?, weights.map_or(1.0, |weights| weights.float(token, choice))))
        })
    });
}

impl PermuteOps for Cpu {
    fn convert(&self, request: ConvertRequest<'_, Self>) -> Result<()> {
        Transfer::new(request.out, request.x).move_rows(self, false, |row| Some((row, 1.0)));
        Ok(())
    }

    fn gather(&self, request: PermuteRequest<'_, Self>) -> Result<()> {
        let PermuteRequest { out, x, weights, routing, .. } = request;
        let (pair_of_row, top_k, weights) =
            (indices(routing.pair_of_row()), routing.top_k(), weights.map(Matrix::new));
        let transfer = Transfer::new(out, x);
        if weights.is_none() && transfer.keeps_bits() {
            transfer.spread_tokens(self, routing);
            return Ok(());
        }
        transfer.move_rows(self, weights.is_some(), |row| {
            let pair = usize::try_from(pair_of_row[row]).ok()?;
            Some((pair / top_k, weights.map_or(1.0, |weights| weights.float(pair / top_k, pair % top_k))))
        });
        Ok(())
    }

    fn combine(&self, request: PermuteRequest<'_, Self>) -> Result<()> {
        combine(self, request.out, request.x, request.weights, request.routing, request.add);
        Ok(())
    }

    fn pair_dot(&self, request: PairDotRequest<'_, Self>) -> Result<()> {
        crate::pair_dot::pair_dot(self, request);
        Ok(())
    }

    fn scales(&self, request: ScalesRequest<'_, Self>) -> Result<()> {
        crate::scales::scales(self, request);
        Ok(())
    }
}
