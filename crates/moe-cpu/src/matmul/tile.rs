//! One thread's unit of a matmul: gather and pack some rows, multiply, activate, and store.

use std::cell::RefCell;
use std::ops::Range;

use moe_core::DType;

use super::Product;
use super::kernel::{MAX_STRIP, Operands, multiply};
use crate::floats::swiglu;
use crate::matrix::Matrix;
use crate::simd::{MAX_LANES, Simd};

/// With `BLOCK_WORDS`, this keeps the packed tokens within half of a 1 MiB L2.
pub(super) const MAX_ROWS: usize = 192;
/// The inputs taken at a time, in words.
const BLOCK_WORDS: usize = 512;
/// The outputs that are finished and stored together.
pub(super) const CHUNK: usize = 64;
/// Weight rows in a tile. Packing its tokens costs about as much as multiplying them by 8.
pub(super) const MAX_WEIGHT_ROWS: usize = 512;

pub(super) struct Tile<'a> {
    pub weights: Matrix<'a>,
    pub rows: Range<usize>,
    pub outputs: Range<usize>,
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f32; 16]);

thread_local! {
    /// Under 1 MiB, and kept so that no call pays for page faults.
    static BUFFER: RefCell<Vec<CacheLine>> = const { RefCell::new(Vec::new()) };
}

/// Calls `body` with this thread's buffer: converted rows, packed tokens and sums for the largest tile.
pub(super) fn with_buffer(body: impl FnOnce(&mut [f32])) {
    const LENGTH: usize = MAX_LANES * BLOCK_WORDS + MAX_ROWS * (BLOCK_WORDS + 1 + MAX_WEIGHT_ROWS) + 16;
    BUFFER.with_borrow_mut(|lines| {
        lines.resize(LENGTH / 16, CacheLine([0.0; 16]));
        body(bytemuck::cast_slice_mut(lines));
    });
}

/// Computes `tile` of `product`.
///
/// # Safety
/// No other thread may use the tile's part of the output.
#[inline(always)]
pub(super) unsafe fn compute<S: Simd>(simd: S, product: &Product<'_>, tile: &Tile<'_>, buffer: &mut [f32]) {
    let pairs = |matrix: &Matrix<'_>| matrix.dtype == DType::BF16 && matrix.has_contiguous_rows();
    // SAFETY: the caller's promise.
    unsafe {
        if S::HAS_PAIRS && pairs(&product.x) && pairs(&tile.weights) && product.x.columns.is_multiple_of(2) {
            compute_in_words::<S, true>(simd, product, tile, buffer);
        } else {
            compute_in_words::<S, false>(simd, product, tile, buffer);
        }
    }
}

#[inline(always)]
unsafe fn compute_in_words<S: Simd, const PAIRS: bool>(
    simd: S,
    product: &Product<'_>,
    tile: &Tile<'_>,
    buffer: &mut [f32],
) {
    let words = product.x.columns >> u8::from(PAIRS);
    let blocks = words.div_ceil(BLOCK_WORDS).max(1);
    let (vectors, halves) = (tile.rows.len().div_ceil(S::LANES), 1 + usize::from(product.tokens.is_some()));
    // The extra word keeps the vectors' streams out of each other's cache sets.
    let (tokens_stride, sums_stride) = ((BLOCK_WORDS + 1) * S::LANES, halves * CHUNK * S::LANES);
    let (staging, buffer) = buffer.split_at_mut(MAX_LANES * BLOCK_WORDS);
    let (packed, all_sums) = buffer.split_at_mut((vectors * tokens_stride).next_multiple_of(16));

    for block in 0..blocks {
        let span = block * BLOCK_WORDS..words.min((block + 1) * BLOCK_WORDS);
        for (vector, packed) in packed.chunks_exact_mut(tokens_stride).take(vectors).enumerate() {
            let mut sources = [std::ptr::null(); MAX_LANES];
            for (lane, staging) in staging.chunks_exact_mut(BLOCK_WORDS).take(S::LANES).enumerate() {
                // Spare lanes repeat the last row, and their results are dropped.
                let row = (tile.rows.start + vector * S::LANES + lane).min(tile.rows.end - 1);
                sources[lane] =
                    words_of::<S, PAIRS>(simd, &product.x, product.source_row(row), span.clone(), staging);
            }
            // SAFETY: each source has the span's words.
            unsafe { pack(simd, &sources, span.len(), packed) };
        }

        for (chunk, first) in tile.outputs.clone().step_by(CHUNK).enumerate() {
            let outputs = first..tile.outputs.end.min(first + CHUNK);
            // With one block, sums need not outlive their chunk, and stay in a nearer cache.
            let sums = &mut all_sums[if blocks > 1 { chunk * vectors * sums_stride } else { 0 }..]
                [..vectors * sums_stride];
            for strip in outputs.clone().step_by(S::STRIP) {
                for half in 0..halves {
                    let row_of =
                        |output: usize| half * product.out.columns() + output.min(tile.outputs.end - 1);
                    let mut weights = [std::ptr::null(); MAX_STRIP];
                    for (line, staging) in staging.chunks_exact_mut(BLOCK_WORDS).take(S::STRIP).enumerate() {
                        weights[line] = words_of::<S, PAIRS>(
                            simd,
                            &tile.weights,
                            row_of(strip + line),
                            span.clone(),
                            staging,
                        );
                    }
                    let address = |output| tile.weights.run(row_of(output), 0, 0).addr();
                    let in_place = is_words::<PAIRS>(&tile.weights);
                    let operands = Operands {
                        weights,
                        lookahead: if in_place {
                            address(strip + S::STRIP).wrapping_sub(address(strip)) as isize
                        } else {
                            0
                        },
                        words: span.len(),
                        tokens: packed.as_ptr(),
                        tokens_stride,
                        sums: sums[(half * CHUNK + strip - first) * S::LANES..].as_mut_ptr(),
                        sums_stride,
                        accumulate: block > 0,
                    };
                    // SAFETY: the weights and the packed tokens have the span's words, and a strip divides a chunk.
                    unsafe { multiply::<S, PAIRS>(simd, operands, vectors) };
                }
            }
            if block + 1 == blocks {
                for (sums, row) in sums.chunks_exact_mut(sums_stride).zip(tile.rows.clone().step_by(S::LANES))
                {
                    // SAFETY: the caller's promise.
                    unsafe {
                        store(simd, product, sums, row..tile.rows.end.min(row + S::LANES), outputs.clone())
                    };
                }
            }
        }
    }
}

#[inline(always)]
fn is_words<const PAIRS: bool>(matrix: &Matrix<'_>) -> bool {
    PAIRS || (matrix.dtype == DType::F32 && matrix.has_contiguous_rows())
}

/// The words `span` of a row: in place if the matrix holds them as such, or else converted into `staging`.
#[inline(always)]
fn words_of<S: Simd, const PAIRS: bool>(
    simd: S,
    matrix: &Matrix<'_>,
    row: usize,
    span: Range<usize>,
    staging: &mut [f32],
) -> *const f32 {
    if is_words::<PAIRS>(matrix) {
        return matrix.run(row, span.start << u8::from(PAIRS), span.len() << u8::from(PAIRS)).cast();
    }
    matrix.read(simd, row, span.start, &mut staging[..span.len()]);
    staging.as_ptr()
}

/// `packed[word][lane] = sources[lane][word]`.
///
/// # Safety
/// The first `LANES` sources must have `words` words each.
#[inline(always)]
unsafe fn pack<S: Simd>(simd: S, sources: &[*const f32; MAX_LANES], words: usize, packed: &mut [f32]) {
    let (packed, whole) = (&mut packed[..words * S::LANES], words / S::LANES * S::LANES);
    // SAFETY: all reads are below `words`, and all writes inside `packed` as it was just cut.
    unsafe {
        for first in (0..whole).step_by(S::LANES) {
            let mut square = [simd.splat(0.0); MAX_LANES];
            for lane in 0..S::LANES {
                square[lane] = simd.load(sources[lane].add(first));
            }
            simd.transpose(&mut square);
            for (word, &vector) in square[..S::LANES].iter().enumerate() {
                simd.store(packed.as_mut_ptr().add((first + word) * S::LANES), vector);
            }
        }
        for (index, slot) in packed.iter_mut().enumerate().skip(whole * S::LANES) {
            *slot = sources[index % S::LANES].add(index / S::LANES).read_unaligned();
        }
    }
}

/// Activates one vector's `sums`, `[halves][CHUNK][LANES]`, turns them back into rows, and stores those.
///
/// # Safety
/// No other thread may use that part of the output.
#[inline(always)]
unsafe fn store<S: Simd>(
    simd: S,
    product: &Product<'_>,
    sums: &mut [f32],
    rows: Range<usize>,
    outputs: Range<usize>,
) {
    let (results, ups) = sums.split_at_mut(CHUNK * S::LANES);
    if product.tokens.is_some() {
        swiglu(simd, &mut results[..outputs.len() * S::LANES], ups);
    }
    let mut lines = [[0.0; CHUNK]; MAX_LANES];
    for first in (0..outputs.len()).step_by(S::LANES) {
        let mut square = [simd.splat(0.0); MAX_LANES];
        // SAFETY: `LANES` divides `CHUNK`, so whole squares lie inside `results` and `lines`.
        unsafe {
            for (output, vector) in square[..S::LANES].iter_mut().enumerate() {
                *vector = simd.load(results.as_ptr().add((first + output) * S::LANES));
            }
            simd.transpose(&mut square);
            for (line, &vector) in lines.iter_mut().zip(&square[..S::LANES]) {
                simd.store(line.as_mut_ptr().add(first), vector);
            }
        }
    }
    for (line, row) in lines.iter().zip(rows) {
        // SAFETY: the caller's promise.
        unsafe { product.out.write(simd, row, outputs.start, &line[..outputs.len()]) };
    }
}
