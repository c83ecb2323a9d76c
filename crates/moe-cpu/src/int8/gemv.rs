//! The int8 kernel for a few tokens, with the groups of a row along the lanes.
//!
//! A *step* is four vectors of codes. Transposed, they give each lane the four words of one group of 16. A *span* is
//! the steps of 256 weights, which are whole blocks of any format. It stays in registers while it meets each token.

use std::ops::Range;

use moe_core::contract::INT8_BLOCK;

use super::tokens::{HALF_SUMS, SCALE, WORDS, rounded_row};
use super::weights::{ROWS, Row, split_rows};
use super::{QUAD, across_rows, add_group, weights_of};
use crate::formats::{
    Decoder, Integers, QuantizedMatrix, SCALE_GROUP, SPAN, Unpacked, block_length, int8_gemv,
    tuned_int8_gemv, unpack_span,
};
use crate::gemm::{BUFFER_FLOATS, CHUNK, MAX_WEIGHT_ROWS, Product, Tile, epilogue};
use crate::gemv::{PREFETCH_DISTANCE, prefetch_step};
use crate::simd::byte_dot::{ByteDot, Vector, terms};
use crate::simd::{MAX_LANES, Simd, outlined};

/// With more rows than this, the GEMM is faster.
const MAX_ROWS: usize = 12;
/// The same for interleaved weights, which the GEMM must first gather. They meet [`MAX_ROWS`] at a time.
const MAX_INTERLEAVED_ROWS: usize = 48;
pub(crate) const MAX_INPUTS: usize = 32 << 10;
const SPAN_GROUPS: usize = SPAN / SCALE_GROUP;
/// A step of a token: four vectors of codes, one of scales, and one of sums.
const STEP_VECTORS: usize = QUAD + 2;
/// The floats of a token's span.
const STAGED_SPAN: usize = SPAN_GROUPS * STEP_VECTORS;
/// With the narrowest vectors.
const MAX_STEPS: usize = SPAN_GROUPS / 4;
const _: () = assert!(
    ROWS * size_of::<Row>() / 4 + MAX_ROWS * (MAX_WEIGHT_ROWS + MAX_INPUTS / SPAN * STAGED_SPAN)
        <= BUFFER_FLOATS
);

const _: () = assert!(SPAN / INT8_BLOCK * across_rows::STAGED_WORDS <= STAGED_SPAN);

pub(super) fn suits(product: &Product<'_>) -> bool {
    let is_interleaved =
        product.all_weights(|weights| weights.quantized.is_some_and(|own| own.is_interleaved()));
    let most = if is_interleaved { MAX_INTERLEAVED_ROWS } else { MAX_ROWS };
    product.rows.len() <= most && product.x.inputs() <= MAX_INPUTS
}

/// For one token and each of `LANES` rows, lanes that add up to their product.
type Partial<D> = [Vector<D>; MAX_LANES];

/// An instance of [`multiply_spans`].
pub(crate) type SpansKernel<D> = fn(D, &QuantizedMatrix<'_>, Range<usize>, &[f32], &mut [Partial<D>]);

/// # Safety
/// No other thread may use the tile's part of the output.
pub(super) unsafe fn compute<D: ByteDot>(dot: D, product: &Product<'_>, tile: &Tile, buffer: &mut [f32]) {
    let step = tile.rows.len().div_ceil(tile.rows.len().div_ceil(MAX_ROWS).max(1)).max(1);
    for first in tile.rows.clone().step_by(step) {
        let part = Tile { rows: first..tile.rows.end.min(first + step), outputs: tile.outputs.clone() };
        // SAFETY: the caller's promise.
        unsafe { compute_few(dot, product, &part, buffer) };
    }
}

/// [`compute`] for up to [`MAX_ROWS`]. Safety as there.
unsafe fn compute_few<D: ByteDot>(dot: D, product: &Product<'_>, tile: &Tile, buffer: &mut [f32]) {
    let (simd, lanes, count) = (dot.simd(), D::Simd::LANES, tile.rows.len());
    let (unpacked, buffer) = split_rows(buffer);
    let (results, staged) = buffer.split_at_mut(MAX_ROWS * MAX_WEIGHT_ROWS);
    let results = &mut results.as_chunks_mut::<MAX_WEIGHT_ROWS>().0[..count];
    let staged = &mut staged[..product.x.inputs().div_ceil(SPAN) * count * STAGED_SPAN];
    // A tuned kernel takes whole vectors of rows. The rule is one for the product, so that its tiles do not matter.
    let tuned = |half| {
        tuned_int8_gemv::<D>(weights_of(product, half).0)
            .filter(|_| product.out.columns().is_multiple_of(lanes))
    };
    let order = |half| tuned(half).map(|tuned| tuned.takes_even_first);
    // Each token's results have whole chunks for each half.
    let (outputs, width) = (&tile.outputs, tile.outputs.len().next_multiple_of(CHUNK));
    outlined!(simd, {
        let mut all = [[simd.splat(0.0); MAX_LANES]; MAX_ROWS];
        for half in 0..product.halves() {
            match order(half) {
                _ if half > 0 && order(half) == order(0) => {}
                Some(even_first) => across_rows::stage(simd, product, tile.rows.clone(), even_first, staged),
                None => stage::<D::Simd>(product, tile.rows.clone(), staged),
            }
            let (weights, top) = weights_of(product, half);
            let (kernel, tuned) = (int8_gemv::<D>(weights), tuned(half));
            for (start, result) in outputs.clone().step_by(lanes).zip((half * width..).step_by(lanes)) {
                let (rows, partial) = (top + start..top + outputs.end.min(start + lanes), &mut all[..count]);
                let mut sums = [simd.splat(0.0); MAX_ROWS];
                if let Some(tuned) = tuned {
                    (tuned.multiply)(dot, weights, rows, staged, &mut sums[..count]);
                } else {
                    partial.iter_mut().for_each(|square| square[..lanes].fill(simd.splat(0.0)));
                    kernel(dot, weights, rows.clone(), staged, partial);
                    if !weights.columns().is_multiple_of(SPAN) {
                        multiply_rest(dot, weights, rows, unpacked, staged, partial);
                    }
                    for (sum, square) in sums.iter_mut().zip(partial) {
                        *sum = simd.sum_each(square);
                    }
                }
                for (results, &sum) in results.iter_mut().zip(&sums) {
                    // SAFETY: the results were cut to a vector.
                    unsafe { simd.store(results[result..][..lanes].as_mut_ptr(), sum) };
                }
            }
        }
    });
    for (results, row) in results.iter_mut().zip(tile.rows.clone()) {
        // SAFETY: the caller's promise.
        unsafe { epilogue(simd, product, results.as_chunks_mut().0, row, outputs.clone()) };
    }
}

/// Puts these `rows` of the tokens in the order of the lanes, padded with zeros. Each span has all of them in turn.
fn stage<S: Simd>(product: &Product<'_>, rows: Range<usize>, staged: &mut [f32]) {
    let (lanes, count) = (S::LANES, rows.len());
    for (token, row) in rows.enumerate() {
        for (span, words) in rounded_row(&product.x, row).chunks(SPAN).enumerate() {
            let own = &mut staged[(span * count + token) * STAGED_SPAN..][..STAGED_SPAN];
            if words.len() < SPAN {
                own.fill(0.0);
            }
            for (index, block) in words.chunks(INT8_BLOCK).enumerate() {
                let (block, step) = (
                    &block[..WORDS],
                    &mut own[2 * index / lanes * STEP_VECTORS * lanes..][..STEP_VECTORS * lanes],
                );
                for half in 0..2 {
                    let group = (2 * index + half) % lanes;
                    let lane = group % (lanes / 4) * 4 + group / (lanes / 4);
                    for quad in 0..QUAD {
                        step[quad * lanes + lane] = block[QUAD * half + quad];
                    }
                    (step[QUAD * lanes + lane], step[(QUAD + 1) * lanes + lane]) =
                        (block[SCALE], block[HALF_SUMS + half]);
                }
            }
        }
    }
}

/// Adds the products of the whole spans of up to `LANES` rows with the `staged` tokens to each token's `partial`.
pub(crate) fn multiply_spans<D: ByteDot, F: Decoder>(
    dot: D,
    weights: &QuantizedMatrix<'_>,
    rows: Range<usize>,
    staged: &[f32],
    partial: &mut [Partial<D>],
) {
    let (strip, spans) = (weights.strip::<F>(rows.clone(), 0..weights.columns()), weights.columns() / SPAN);
    assert!(rows.len() <= MAX_LANES && spans * partial.len() * STAGED_SPAN <= staged.len());
    let rows_ahead = PREFETCH_DISTANCE.div_ceil(weights.row_bytes().max(1));
    outlined!(dot.simd(), {
        // Copies are known to outlast the stores, so they stay in registers.
        let (strip, spans, rows_ahead, staged, partial) = (strip, spans, rows_ahead, staged, &mut *partial);
        let count = const { SPAN / block_length(F::FORMAT) };
        if partial.is_empty() {
            return;
        }
        for lane in 0..rows.len().min(MAX_LANES) {
            let (mut blocks, mut tokens) = (strip.blocks::<F>(lane), staged.as_ptr());
            for _ in 0..spans {
                prefetch_step::<F>(strip.below(blocks, rows_ahead), SPAN);
                // The compiler keeps these in registers.
                let (mut codes, mut scales, mut offsets) =
                    ([0.0; SPAN / QUAD], [0.0; 2 * SPAN_GROUPS], [0.0; 2 * SPAN_GROUPS]);
                let to = Unpacked::new::<D>(&mut codes, &mut scales, &mut offsets);
                // SAFETY: the row has this span, the arrays have room for it, and each token has it staged.
                unsafe {
                    unpack_span::<_, F>(dot.unpacking(), blocks, to);
                    tokens =
                        multiply_span(dot, F::INTEGERS, [&codes, &scales, &offsets], tokens, partial, lane);
                }
                blocks = blocks.skip(count);
            }
        }
    });
}

/// [`multiply_spans`] for the rows' last span, if that is short. All formats share it.
#[inline(never)]
fn multiply_rest<D: ByteDot>(
    dot: D,
    weights: &QuantizedMatrix<'_>,
    rows: Range<usize>,
    unpacked: &mut [Row],
    staged: &[f32],
    partial: &mut [Partial<D>],
) {
    let columns = weights.columns() / SPAN * SPAN..weights.columns();
    let tokens = staged[staged.len() - partial.len() * STAGED_SPAN..].as_ptr();
    // The widest kernel takes any codes.
    let integers = Integers { group: weights.integers().group, ..Integers::within(-128, 127) };
    outlined!(
        dot.simd(),
        for first in rows.clone().step_by(ROWS) {
            let unpacked = &mut unpacked[..ROWS.min(rows.end - first)];
            for (row, to) in (first..).zip(&mut *unpacked) {
                to.fill(dot, weights, row, columns.clone(), SPAN);
            }
            for (lane, row) in (first - rows.start..).zip(&*unpacked) {
                // SAFETY: a row holds several spans, and `tokens` was cut to one of each token.
                unsafe {
                    multiply_span(
                        dot,
                        integers,
                        [&row.codes, &row.scales, &row.offsets],
                        tokens,
                        partial,
                        lane,
                    )
                };
            }
        }
    );
}

/// Adds the products of one span to this `lane` of each token's `partial`, and returns the end of their `tokens`.
///
/// # Safety
/// There must be a span of codes, [`SPAN_GROUPS`] scales and offsets and a vector more, and a span of each token.
#[inline(always)]
unsafe fn multiply_span<D: ByteDot>(
    dot: D,
    integers: Integers,
    [codes, scales, offsets]: [&[f32]; 3],
    mut tokens: *const f32,
    partial: &mut [Partial<D>],
    lane: usize,
) -> *const f32 {
    let (simd, lanes, bits, in_pairs) =
        (dot.simd(), D::Simd::LANES, integers.bits(), integers.group > SCALE_GROUP);
    let (zero, terms) = (simd.splat(0.0), terms::<D>(bits).min(QUAD));
    let mut all = [([zero; QUAD], zero, zero); MAX_STEPS];
    let steps = &mut all[..SPAN_GROUPS / lanes];
    // SAFETY: the caller's promise.
    unsafe {
        for (index, step) in steps.iter_mut().enumerate() {
            let (mut vectors, group) = ([zero; QUAD], (index * lanes) >> u8::from(in_pairs));
            for (quad, vector) in vectors.iter_mut().enumerate() {
                *vector = simd.load(codes.as_ptr().add((QUAD * index + quad) * lanes));
            }
            *step = (
                dot.transpose_fours(vectors),
                dot.load_transposed(scales.as_ptr().add(group), in_pairs),
                dot.load_transposed(offsets.as_ptr().add(group), in_pairs),
            );
        }
        for partial in partial {
            let mut accumulator = partial[lane];
            for &(codes, scales, offsets) in &*steps {
                let mut total = zero;
                for first in 0..QUAD / terms {
                    let mut sum = zero;
                    for (quad, &codes) in (first * terms..).zip(&codes[first * terms..][..terms]) {
                        sum = dot.add_products(bits, codes, simd.load(tokens.add(quad * lanes)), sum);
                    }
                    total = dot.add_partial(bits, sum, total);
                }
                let (token_scales, token_sums) =
                    (simd.load(tokens.add(QUAD * lanes)), simd.load(tokens.add((QUAD + 1) * lanes)));
                accumulator =
                    add_group(dot, total, [scales, token_scales], [offsets, token_sums], accumulator);
                tokens = tokens.add(STEP_VECTORS * lanes);
            }
            partial[lane] = accumulator;
        }
    }
    tokens
}
