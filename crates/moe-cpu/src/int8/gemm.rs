//! The int8 kernel for many tokens, which lie along the lanes. Each word of four weights is broadcast.

use std::ops::Range;

use moe_core::contract::INT8_BLOCK;

use super::tokens::{HALF_SUMS, SCALE, SUM, WORDS, rounded_row};
use super::weights::{COLUMNS, ROWS, Row, split_rows};
use super::{QUAD, add_group, weights_of};
use crate::formats::SCALE_GROUP;
use crate::gemm::micro_kernel::Prefetcher;
use crate::gemm::{
    BUFFER_FLOATS, CHUNK, MAX_ROWS, MAX_WEIGHT_ROWS, Product, Tile, destinations, store_lanes,
};
use crate::memory::CACHE_LINE;
use crate::simd::byte_dot::{ByteDot, terms};
use crate::simd::{MAX_LANES, Simd, outlined};

/// A panel holds `LANES` tokens, with a vector for each word of each block. The last keeps panels out of each other's
/// cache sets.
pub(super) const PANEL_VECTORS: usize = COLUMNS / INT8_BLOCK * WORDS + 1;
/// The rows of weights that the micro-kernel broadcasts.
const MR: usize = 4;
const _: () =
    assert!(ROWS * size_of::<Row>() / 4 + MAX_ROWS * (PANEL_VECTORS + MAX_WEIGHT_ROWS) <= BUFFER_FLOATS);

/// # Safety
/// No other thread may use the tile's part of the output.
pub(super) unsafe fn compute<D: ByteDot>(dot: D, product: &Product<'_>, tile: &Tile, buffer: &mut [f32]) {
    let (simd, lanes, inputs) = (dot.simd(), D::Simd::LANES, product.x.inputs());
    let (vectors, halves) = (tile.rows.len().div_ceil(lanes), product.halves());
    let (pieces, stride) = (inputs.div_ceil(COLUMNS).max(1), halves * CHUNK * lanes);
    let (unpacked, buffer) = split_rows(buffer);
    let (panels, all_accumulators) = buffer.split_at_mut(vectors * PANEL_VECTORS * lanes);
    let lines_per_row = (tile.rows.len() * product.out.dtype().size()).div_ceil(halves * CACHE_LINE);
    let is_on_amx =
        dot.has_amx() && (0..halves).any(|half| weights_of(product, half).0.integers().group == INT8_BLOCK);
    // The rows that are unpacked together, and that a kernel takes. The vector kernels leave more of L1 to the panels.
    let (height, multiple) = if is_on_amx { (ROWS, ROWS) } else { (ROWS / 2, MR) };
    #[cfg(target_arch = "x86_64")]
    // SAFETY: `dot` proves AMX, and the kernels end before this function does.
    let _amx = is_on_amx.then(|| unsafe { crate::simd::amx::Amx::configure(super::amx::DEPTH) });

    for piece in 0..pieces {
        let columns = piece * COLUMNS..inputs.min((piece + 1) * COLUMNS);
        pack(simd, product, tile.rows.clone(), columns.clone(), panels);
        for (chunk, first) in tile.outputs.clone().step_by(CHUNK).enumerate() {
            let outputs = first..tile.outputs.end.min(first + CHUNK);
            // With one piece, accumulators need not outlive their chunk, and stay in a nearer cache.
            let accumulators = &mut all_accumulators[if pieces > 1 { chunk * vectors * stride } else { 0 }..]
                [..vectors * stride];
            if piece == 0 {
                accumulators.fill(0.0);
            }
            let mut stores = if piece + 1 == pieces {
                destinations(product, &tile.rows, &outputs)
            } else {
                [Prefetcher::NONE; 3]
            };
            for (half, start) in
                (0..halves).flat_map(|half| outputs.clone().step_by(height).map(move |start| (half, start)))
            {
                let ((weights, top), count) = (weights_of(product, half), height.min(outputs.end - start));
                let integers = weights.integers();
                for (row, to) in (top + start..).zip(&mut unpacked[..count]) {
                    weights.prefetch(row + height, &columns);
                    stores.iter_mut().for_each(|stores| stores.advance(lines_per_row));
                    to.fill(dot, weights, row, columns.clone(), INT8_BLOCK);
                }
                let operands = Operands {
                    rows: &unpacked[..count.next_multiple_of(multiple)],
                    blocks: columns.len().div_ceil(INT8_BLOCK),
                    panels,
                    accumulators: &mut accumulators[(half * CHUNK + start - first) * lanes..],
                    stride,
                };
                // Other pairs of bits and groups take the next wider kernel.
                match (integers.bits(), integers.group) {
                    #[cfg(target_arch = "x86_64")]
                    // SAFETY: just checked.
                    (_, INT8_BLOCK) if is_on_amx => unsafe { super::amx::multiply(dot, operands) },
                    (..=4, INT8_BLOCK) if D::HAS_SHORT_SUMS => multiply::<D, 4, INT8_BLOCK>(dot, operands),
                    (..=5, INT8_BLOCK) if D::HAS_SHORT_SUMS => multiply::<D, 5, INT8_BLOCK>(dot, operands),
                    (..=5, _) if D::HAS_SHORT_SUMS => multiply::<D, 5, SCALE_GROUP>(dot, operands),
                    (6, SCALE_GROUP) if D::HAS_SHORT_SUMS => multiply::<D, 6, SCALE_GROUP>(dot, operands),
                    (_, INT8_BLOCK) => multiply::<D, 8, INT8_BLOCK>(dot, operands),
                    _ => multiply::<D, 8, SCALE_GROUP>(dot, operands),
                }
            }
            if piece + 1 == pieces {
                for (accumulators, row) in
                    accumulators.chunks_exact_mut(stride).zip(tile.rows.clone().step_by(lanes))
                {
                    let rows = row..tile.rows.end.min(row + lanes);
                    // SAFETY: the caller's promise.
                    unsafe { store_lanes(simd, product, accumulators, rows, outputs.clone()) };
                }
            }
        }
    }
}

/// Transposes these `columns` of these `rows` of the tokens into `panels`. Spare lanes repeat the last token.
fn pack<S: Simd>(
    simd: S,
    product: &Product<'_>,
    rows: Range<usize>,
    columns: Range<usize>,
    panels: &mut [f32],
) {
    assert!(columns.len().is_multiple_of(MAX_LANES));
    outlined!(
        simd,
        for (panel, first) in
            panels.chunks_exact_mut(PANEL_VECTORS * S::LANES).zip(rows.clone().step_by(S::LANES))
        {
            let mut tokens = [std::ptr::null(); MAX_LANES];
            for (token, row) in tokens[..S::LANES].iter_mut().zip(first..) {
                *token = rounded_row(&product.x, row.min(rows.end - 1))[columns.clone()].as_ptr();
            }
            for (block, column) in
                panel.chunks_exact_mut(WORDS * S::LANES).zip((0..columns.len()).step_by(INT8_BLOCK))
            {
                for (square, word) in block.chunks_mut(S::LANES * S::LANES).zip((column..).step_by(S::LANES))
                {
                    let mut vectors = [simd.splat(0.0); MAX_LANES];
                    for (vector, token) in vectors.iter_mut().zip(&tokens[..S::LANES]) {
                        // SAFETY: this vector lies in the block's first `MAX_LANES` words, which even a short one has.
                        *vector = unsafe { simd.load(token.add(word)) };
                    }
                    simd.transpose(&mut vectors);
                    for (to, &vector) in square.chunks_exact_mut(S::LANES).zip(&vectors) {
                        // SAFETY: the chunk is a vector.
                        unsafe { simd.store(to.as_mut_ptr(), vector) };
                    }
                }
            }
        }
    );
}

pub(super) struct Operands<'a> {
    /// A multiple of the kernel's rows. Those past the weights' last hold anything, and so will their accumulators.
    pub rows: &'a [Row],
    pub blocks: usize,
    pub panels: &'a [f32],
    /// For each panel, a vector for each row.
    pub accumulators: &'a mut [f32],
    /// From one panel's accumulators to the next's.
    pub stride: usize,
}

/// Adds the product of each row with each panel to their accumulators. `GROUP` weights share a scale.
#[inline(never)]
fn multiply<D: ByteDot, const BITS: u32, const GROUP: usize>(dot: D, operands: Operands<'_>) {
    let (Operands { rows, blocks, panels, accumulators, stride }, lanes) = (operands, D::Simd::LANES);
    let vectors = panels.len() / (PANEL_VECTORS * lanes);
    assert!(
        blocks * INT8_BLOCK <= COLUMNS && (vectors - 1) * stride + rows.len() * lanes <= accumulators.len()
    );
    outlined!(
        dot.simd(),
        for vector in (0..vectors).step_by(2) {
            for (index, rows) in rows.as_chunks::<MR>().0.iter().enumerate() {
                let panels = panels[vector * PANEL_VECTORS * lanes..].as_ptr();
                let accumulators = accumulators[vector * stride + index * MR * lanes..].as_mut_ptr();
                // SAFETY: the sizes were checked above.
                unsafe {
                    match vectors - vector {
                        1 => {
                            micro_kernel::<D, BITS, GROUP, 1>(dot, rows, blocks, panels, accumulators, stride)
                        }
                        _ => {
                            micro_kernel::<D, BITS, GROUP, 2>(dot, rows, blocks, panels, accumulators, stride)
                        }
                    }
                }
            }
        }
    );
}

/// The integer sums take the registers, so the accumulators stay in L1.
///
/// # Safety
/// There must be `VECTORS` panels of this many `blocks`, and their accumulators for [`MR`] rows.
#[inline(always)]
unsafe fn micro_kernel<D: ByteDot, const BITS: u32, const GROUP: usize, const VECTORS: usize>(
    dot: D,
    rows: &[Row; MR],
    blocks: usize,
    panels: *const f32,
    accumulators: *mut f32,
    stride: usize,
) {
    let (simd, lanes) = (dot.simd(), D::Simd::LANES);
    let (zero, quads, groups) = (simd.splat(0.0), GROUP / QUAD, INT8_BLOCK / GROUP);
    let terms = const { terms::<D>(BITS) }.min(quads);
    for group in 0..blocks * groups {
        // SAFETY: the caller's promise, and a row holds any number of blocks that a panel does.
        unsafe {
            let (block, half) = (panels.add(group / groups * WORDS * lanes), group % groups);
            let mut totals = [[zero; VECTORS]; MR];
            for part in 0..quads / terms {
                let mut sums = [[zero; VECTORS]; MR];
                // The compiler would not unroll a loop of these.
                macro_rules! add_quads {
                    ($($term:literal)*) => {$(
                        if $term < terms {
                            let (quad, mut tokens) = (part * terms + $term, [zero; VECTORS]);
                            for (vector, tokens) in tokens.iter_mut().enumerate() {
                                *tokens = simd.load(block.add((vector * PANEL_VECTORS + half * quads + quad) * lanes));
                            }
                            for (row, sums) in rows.iter().zip(&mut sums) {
                                let weights = simd.splat(*row.codes.get_unchecked(group * quads + quad));
                                for (sum, tokens) in sums.iter_mut().zip(tokens) {
                                    *sum = dot.in_order(dot.add_products(BITS, weights, tokens, *sum));
                                }
                            }
                        }
                    )*};
                }
                add_quads!(0 1 2 3 4 5 6 7);
                for (total, &sum) in totals.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
                    *total = dot.add_partial(BITS, sum, *total);
                }
            }
            let (mut token_scales, mut token_sums) = ([zero; VECTORS], [zero; VECTORS]);
            for vector in 0..VECTORS {
                let own = block.add(vector * PANEL_VECTORS * lanes);
                token_scales[vector] = simd.load(own.add(SCALE * lanes));
                token_sums[vector] =
                    simd.load(own.add(if groups == 1 { SUM } else { HALF_SUMS + half } * lanes));
            }
            for (index, (row, totals)) in rows.iter().zip(totals).enumerate() {
                let scale = simd.splat(*row.scales.get_unchecked(group));
                let offset = simd.splat(*row.offsets.get_unchecked(group));
                for vector in 0..VECTORS {
                    let own = accumulators.add(vector * stride + index * lanes);
                    let (scales, offsets) = ([scale, token_scales[vector]], [offset, token_sums[vector]]);
                    simd.store(own, add_group(dot, totals[vector], scales, offsets, simd.load(own)));
                }
            }
        }
    }
}
