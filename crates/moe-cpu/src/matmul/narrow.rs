//! The tile for decoding: a few tokens, whose dot products are taken as each row of weights streams past.
//!
//! Inputs lie along the lanes, so none is idle. Packed weights go from their bytes straight into the sums.

use std::ops::Range;

use moe_core::DType;

use super::Product;
use super::packed::RUN;
use super::tile::{CHUNK, Tile, finish};
use crate::memory::CACHE_LINE;
use crate::simd::{Simd, prefetch};

/// With more rows than this, tokens along the lanes are faster.
const MAX_ROWS: usize = 8;
/// So many rows of this length fit a thread's buffer.
const MAX_INPUTS: usize = 20 << 10;
/// The tokens that share one pass over a row.
const MAX_TOKENS: usize = 4;
/// How far ahead weights are asked for, in bytes.
const LOOKAHEAD: usize = 2048;

impl Product<'_> {
    pub(super) fn is_narrow(&self) -> bool {
        let inputs = self.x.inputs();
        let is_plain = self.x.has_stored_lines() && self.weights.has_stored_lines();
        self.rows.len() <= MAX_ROWS && inputs <= MAX_INPUTS && inputs.is_multiple_of(RUN) && is_plain
    }
}

/// Computes `tile` of a narrow `product`.
///
/// # Safety
/// No other thread may use the tile's part of the output.
#[inline(always)]
pub(super) unsafe fn compute<S: Simd>(simd: S, product: &Product<'_>, tile: &Tile, buffer: &mut [f32]) {
    let Product { x, weights, .. } = product;
    let has_pairs = S::HAS_PAIRS && [x.matrix.dtype, weights.matrix.dtype] == [DType::BF16; 2];
    let (inputs, count, halves) = (x.inputs(), tile.rows.len(), product.halves());
    let mut tokens = [std::ptr::null(); MAX_ROWS];
    // The extra line keeps the tokens out of each other's cache sets.
    for ((token, row), staging) in
        tokens.iter_mut().zip(tile.rows.clone()).zip(buffer.chunks_mut(inputs + 16))
    {
        if has_pairs {
            x.matrix.merge_raw(
                x.stored_line(row),
                0,
                &mut bytemuck::cast_slice_mut(staging)[..inputs],
                |_, bits: u16| bits,
            );
        } else {
            x.matrix.read(simd, x.stored_line(row), 0, &mut staging[..inputs]);
        }
        *token = staging.as_ptr();
    }

    let mut lines = [[[0.0; CHUNK]; 2]; MAX_ROWS];
    for first in tile.outputs.clone().step_by(CHUNK) {
        let outputs = first..tile.outputs.end.min(first + CHUNK);
        for (half, start) in
            (0..halves).flat_map(|half| (0..count).step_by(MAX_TOKENS).map(move |start| (half, start)))
        {
            let top = half * product.out.columns();
            let pass = Pass {
                product,
                rows: top + outputs.start..top + outputs.end,
                tokens: &tokens[start..count],
                has_pairs,
            };
            let store = |token: usize, output: usize, sum| lines[start + token][half][output] = sum;
            match count - start {
                1 => pass.run::<S, 1, 4>(simd, store),
                2 => pass.run::<S, 2, 2>(simd, store),
                3 => pass.run::<S, 3, 2>(simd, store),
                _ => pass.run::<S, MAX_TOKENS, 2>(simd, store),
            }
        }
        for (lines, row) in lines.iter_mut().zip(tile.rows.clone()) {
            // SAFETY: the caller's promise.
            unsafe { finish(simd, product, &mut lines[..halves], row, outputs.clone()) };
        }
    }
}

/// Some rows of weights, times the first few of `tokens`.
struct Pass<'a> {
    product: &'a Product<'a>,
    rows: Range<usize>,
    /// Each has all the inputs, as f32 or as pairs.
    tokens: &'a [*const f32],
    has_pairs: bool,
}

impl Pass<'_> {
    /// Each token has `CHAINS` sums that take turns, to hide the latency of an addition.
    #[inline(always)]
    fn run<S: Simd, const TOKENS: usize, const CHAINS: usize>(
        &self,
        simd: S,
        mut store: impl FnMut(usize, usize, f32),
    ) {
        simd.run(
            #[inline(always)]
            || {
                let tokens: [_; TOKENS] = std::array::from_fn(|token| self.tokens[token]);
                for (output, row) in self.rows.clone().enumerate() {
                    let mut sums = [[simd.splat(0.0); CHAINS]; TOKENS];
                    self.for_each_vector(
                        simd,
                        row,
                        #[inline(always)]
                        |word, weights, has_pairs| {
                            for (chains, token) in sums.iter_mut().zip(tokens) {
                                // SAFETY: a token has as many words as a row.
                                let inputs = unsafe { simd.load(token.add(word)) };
                                let sum = if has_pairs {
                                    simd.dot_pairs(inputs, weights, chains[0])
                                } else {
                                    simd.multiply_add(inputs, weights, chains[0])
                                };
                                for chain in 1..CHAINS {
                                    chains[chain - 1] = chains[chain];
                                }
                                chains[CHAINS - 1] = sum;
                            }
                        },
                    );
                    for (token, chains) in sums.iter().enumerate() {
                        let mut total = chains[0];
                        for &chain in &chains[1..] {
                            total = simd.multiply_add(chain, simd.splat(1.0), total);
                        }
                        store(token, output, simd.sum(total));
                    }
                }
            },
        );
    }

    /// Calls `visit(word, weights, has_pairs)` for each vector of a row.
    #[inline(always)]
    fn for_each_vector<S: Simd>(&self, simd: S, row: usize, mut visit: impl FnMut(usize, S::Vector, bool)) {
        let (matrix, inputs) = (&self.product.weights.matrix, self.product.x.inputs());
        let from = matrix.run(row, 0, matrix.columns);
        if let Some(packed) = &self.product.weights.packed {
            (0..matrix.columns)
                .step_by(CACHE_LINE)
                .for_each(|byte| prefetch(from.wrapping_add(byte + LOOKAHEAD)));
            return packed.for_each_vector(
                simd,
                row,
                0..inputs,
                #[inline(always)]
                |column, weights| visit(column, weights, false),
            );
        }
        macro_rules! each {
            ($element:ty, $load:ident, $has_pairs:literal) => {{
                const WORDS: usize = if $has_pairs { RUN / 2 } else { RUN };
                for start in (0..inputs / RUN).map(|run| run * WORDS) {
                    let from = from.cast::<$element>().wrapping_add(start);
                    prefetch(from.wrapping_byte_add(LOOKAHEAD).cast());
                    for word in (0..WORDS / S::LANES).map(|vector| vector * S::LANES) {
                        // SAFETY: the row is contiguous, and has whole runs of this dtype.
                        visit(start + word, unsafe { simd.$load(from.add(word)) }, $has_pairs);
                    }
                }
            }};
        }
        match matrix.dtype {
            DType::BF16 if S::HAS_PAIRS && self.has_pairs => each!(f32, load, true),
            DType::BF16 => each!(u16, load_bf16, false),
            DType::F16 => each!(u16, load_f16, false),
            _ => each!(f32, load, false),
        }
    }
}
