//! The tile for decoding: a few tokens, whose dot products are taken as each row of weights streams past.
//!
//! Inputs lie along the lanes, so none is idle. Packed weights go from their bytes straight into the sums.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod in_place;
#[cfg(target_arch = "x86_64")]
mod looked_up;
mod plain;

use std::ops::Range;

use super::Product;
use super::packed::RUN;
use super::tile::{CHUNK, Tile, finish};
use crate::Cpu;
use crate::simd::{MAX_LANES, Simd, apart, with_simd};

/// With more rows than this, tokens along the lanes are faster.
const MAX_ROWS: usize = 8;
/// So many rows of this length fit a thread's buffer.
const MAX_INPUTS: usize = 20 << 10;
/// The tokens that share one pass over a row.
const MAX_TOKENS: usize = 4;
/// How far ahead weights are asked for, in bytes.
const LOOKAHEAD: usize = 4096;

impl Product<'_> {
    pub(super) fn is_narrow(&self) -> bool {
        let inputs = self.x.inputs();
        let is_plain = self.x.has_stored_lines() && self.weights.has_stored_lines();
        self.rows.len() <= MAX_ROWS && inputs <= MAX_INPUTS && inputs.is_multiple_of(RUN) && is_plain
    }
}

/// One way to multiply a product's rows of weights by its tokens.
trait Method<S: Simd>: Copy {
    /// Puts this `row` of the tokens into `staging`, in the form that `multiply` reads. There is room for it as f32, in
    /// whole blocks of any packing, and for a cache line more in each 256 inputs.
    fn stage(self, simd: S, row: usize, staging: &mut [f32]);

    /// For each token, lanes that add up to its dot product with this `row` of weights.
    ///
    /// # Safety
    /// Each token must have been staged.
    unsafe fn multiply<const TOKENS: usize>(
        self,
        simd: S,
        row: usize,
        tokens: [*const f32; TOKENS],
    ) -> [S::Vector; TOKENS];
}

/// Computes `tile` of a narrow `product`.
///
/// # Safety
/// No other thread may use the tile's part of the output.
pub(super) unsafe fn compute(cpu: &Cpu, product: &Product<'_>, tile: &Tile, buffer: &mut [f32]) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller's promise.
    if unsafe { looked_up::try_compute(cpu, product, tile, buffer) } {
        return;
    }
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: as above.
    if unsafe { in_place::try_compute(cpu, product, tile, buffer) } {
        return;
    }
    // SAFETY: as above.
    with_simd!(cpu, |simd| unsafe {
        compute_by(simd, plain::Plain::new(simd, product), product, tile, buffer)
    });
}

/// As [`compute`].
#[inline(always)]
unsafe fn compute_by<S: Simd>(
    simd: S,
    method: impl Method<S>,
    product: &Product<'_>,
    tile: &Tile,
    buffer: &mut [f32],
) {
    // The extra line keeps the tokens out of each other's cache sets.
    let (count, pitch) = (tile.rows.len(), product.x.inputs().div_ceil(256) * (256 + 16) + 16);
    for (row, staging) in tile.rows.clone().zip(buffer[..count * pitch].chunks_exact_mut(pitch)) {
        method.stage(simd, row, staging);
    }
    // Passes take as many tokens each, so the last may be repeated.
    let tokens: [_; MAX_ROWS] = std::array::from_fn(|token| buffer[token.min(count - 1) * pitch..].as_ptr());
    let each = count.div_ceil(count.div_ceil(MAX_TOKENS));
    let (tokens, halves) = (&tokens[..count.next_multiple_of(each)], product.halves());

    let (mut lines, mut partial) = ([[[0.0; CHUNK]; 2]; MAX_ROWS], [[simd.splat(0.0); MAX_LANES]; MAX_ROWS]);
    for first in tile.outputs.clone().step_by(CHUNK) {
        let outputs = first..tile.outputs.end.min(first + CHUNK);
        for half in 0..halves {
            for start in outputs.clone().step_by(S::LANES) {
                let top = half * product.out.columns();
                let rows = top + start..top + outputs.end.min(start + S::LANES);
                // SAFETY: the tokens were staged.
                unsafe {
                    match each {
                        1 => multiply_rows::<S, 1>(simd, method, rows, tokens, &mut partial),
                        2 => multiply_rows::<S, 2>(simd, method, rows, tokens, &mut partial),
                        3 => multiply_rows::<S, 3>(simd, method, rows, tokens, &mut partial),
                        _ => multiply_rows::<S, MAX_TOKENS>(simd, method, rows, tokens, &mut partial),
                    }
                }
                for (lines, square) in lines.iter_mut().zip(&mut partial[..count]) {
                    let sums = &mut lines[half][start - first..][..S::LANES];
                    // SAFETY: `sums` was cut to a vector.
                    unsafe { simd.store(sums.as_mut_ptr(), simd.sum_each(square)) };
                }
            }
        }
        for (lines, row) in lines.iter_mut().zip(tile.rows.clone()) {
            // SAFETY: the caller's promise.
            unsafe { finish(simd, product, lines, row, outputs.clone()) };
        }
    }
}

/// Fills `partial[token][row]`. A row's passes follow each other, so that memory is never left idle for long.
///
/// # Safety
/// Each token must have been staged.
#[inline(never)]
unsafe fn multiply_rows<S: Simd, const TOKENS: usize>(
    simd: S,
    method: impl Method<S>,
    rows: Range<usize>,
    tokens: &[*const f32],
    partial: &mut [[S::Vector; MAX_LANES]; MAX_ROWS],
) {
    apart!(
        simd,
        for (lane, row) in rows.enumerate() {
            for (&tokens, partial) in
                tokens.as_chunks::<TOKENS>().0.iter().zip(partial.as_chunks_mut::<TOKENS>().0)
            {
                // SAFETY: the caller's promise.
                let sums = unsafe { method.multiply(simd, row, tokens) };
                (0..TOKENS).for_each(|token| partial[token][lane] = sums[token]);
            }
        }
    );
}

/// Two sums that take turns, to hide the latency of an addition.
#[derive(Clone, Copy)]
struct Chains<S: Simd>([S::Vector; 2]);

impl<S: Simd> Chains<S> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        Self([simd.splat(0.0); 2])
    }

    /// The sum whose turn it is. Give the result to [`push`](Self::push).
    #[inline(always)]
    fn next(&self) -> S::Vector {
        self.0[0]
    }

    #[inline(always)]
    fn push(&mut self, sum: S::Vector) {
        self.0 = [self.0[1], sum];
    }

    #[inline(always)]
    fn totals<const TOKENS: usize>(simd: S, all: [Self; TOKENS]) -> [S::Vector; TOKENS] {
        let mut totals = [simd.splat(0.0); TOKENS];
        for (total, Self([first, second])) in totals.iter_mut().zip(all) {
            *total = simd.add(first, second);
        }
        totals
    }
}
