//! The two block-sparse products, on the GEMM's micro-kernel.
//!
//! The right operand is packed once, a block of its rows at a time, with the result's columns along the lanes. Rows of the left one, which is a
//! stored block or a row of blocks of a dense matrix, are broadcast from where they lie.

#[cfg(target_arch = "x86_64")]
mod amx;

use std::cell::RefCell;
use std::ops::Range;

use moe_core::Result;
use moe_sparse::contract::{SampledMatmulRequest, SparseMatmulRequest};

use super::operands::{Lines, Stack};
use super::panels::Panels;
use crate::Cpu;
use crate::gemm::micro_kernel::{Operands, Prefetcher, hold_amx, lines_per_call, multiply};
use crate::gemm::operand::Operand;
use crate::gemm::pack::{BLOCK_WORDS, STAGING, lines_of, pack};
use crate::matrix::{Matrix, MatrixMut, indices};
use crate::memory::CacheLine;
use crate::parallel::for_each_task;
use crate::simd::{Simd, outlined, with_simd};

/// The most rows, and columns, of a tile of results. It is the largest block.
const TILE: usize = 128;
/// From one row of accumulators to the next. The extra cache line keeps them out of each other's cache sets.
const PITCH: usize = TILE + 16;
/// With fewer runs of lines than this for each thread, threads idle at the end.
const RUNS_PER_THREAD: usize = 16;

thread_local! {
    /// Converted rows, and a tile of accumulators.
    static BUFFER: RefCell<Vec<CacheLine>> = RefCell::new(CacheLine::zeros(STAGING + TILE * PITCH));
}

fn with_buffer(body: impl FnOnce(&mut [f32])) {
    BUFFER.with_borrow_mut(|lines| body(bytemuck::cast_slice_mut(lines)));
}

/// One thread's accumulators: `[block][PITCH]`.
struct Tile<'a, S> {
    simd: S,
    bf16_dot: bool,
    block: usize,
    /// Floats from one vector of the packed operand to the next, and from one of its blocks to the next.
    pitch: usize,
    block_pitch: usize,
    staging: &'a mut [f32],
    accumulators: &'a mut [f32],
    prefetcher: Prefetcher,
}

impl<S: Simd> Tile<'_, S> {
    /// `accumulators` gets, or with `add` also gets, the `block` rows of `left` from `row` on, times the start of
    /// `packed`.
    #[inline(always)]
    fn multiply(&mut self, left: Matrix<'_>, row: usize, packed: &[f32], columns: usize, add: bool) {
        if S::HAS_BF16_DOT && self.bf16_dot {
            self.multiply_words::<true>(left, row, packed, columns.div_ceil(S::LANES), add);
        } else {
            self.multiply_words::<false>(left, row, packed, columns.div_ceil(S::LANES), add);
        }
    }

    #[inline(always)]
    fn multiply_words<const BF16_DOT: bool>(
        &mut self,
        left: Matrix<'_>,
        row: usize,
        packed: &[f32],
        vectors: usize,
        add: bool,
    ) {
        let (words, left) = (left.columns().div_ceil(1 + usize::from(BF16_DOT)), Operand::rows(left, None));
        let accumulators = &mut self.accumulators[..self.block * PITCH];
        assert!(self.block.is_multiple_of(S::LANES) && (1..=TILE / S::LANES).contains(&vectors));
        assert!(packed.len() >= (vectors - 1) * self.pitch + words * S::LANES);
        let height = lines_per_call::<S, BF16_DOT>(self.simd).min(self.block);
        for start in (0..words.max(1)).step_by(BLOCK_WORDS) {
            let span = start..words.min(start + BLOCK_WORDS);
            for first in (0..self.block).step_by(height) {
                let lines = row + first..row + first + height;
                let lines = lines_of::<S, BF16_DOT>(self.simd, &left, lines, span.clone(), self.staging);
                let operands = Operands {
                    words: span.len(),
                    panel: packed[start * S::LANES..].as_ptr(),
                    panel_stride: self.pitch,
                    vectors,
                    accumulators: accumulators[first * PITCH..].as_mut_ptr(),
                    accumulator_strides: [PITCH, S::LANES],
                    accumulate: add || start > 0,
                };
                // SAFETY: `packed` and `accumulators` were checked to hold all the vectors, the rows have the span's
                // words, and the height divides the block.
                unsafe {
                    multiply::<S, BF16_DOT>(self.simd, (&lines, height), operands, &mut self.prefetcher)
                };
            }
        }
    }

    /// # Safety
    /// No other thread may use these `columns` of the `block` rows of `out` from `row` on.
    #[inline(always)]
    unsafe fn store(&self, out: MatrixMut<'_>, row: usize, columns: Range<usize>) {
        for (offset, accumulators) in self.accumulators.chunks_exact(PITCH).take(self.block).enumerate() {
            // SAFETY: the caller's promise.
            unsafe { out.write(self.simd, row + offset, columns.start, &accumulators[..columns.len()]) };
        }
    }
}

/// What one product does with the packed operand.
trait Product: Sync {
    /// Whether the pattern's columns are the right operand's inputs. If not, they are columns of the result.
    const HAS_BLOCKS_OF_INPUTS: bool;

    /// Any matrix of the left operand.
    fn left(&self) -> Option<Matrix<'_>>;

    /// The tasks that share a line.
    fn parts(&self) -> usize;

    /// # Safety
    /// No other thread may be given the same `batch`, `line` and `part`.
    unsafe fn compute<S: Simd>(&self, tile: &mut Tile<'_, S>, place: [usize; 3], packed: &[f32]);
}

/// `right` is `[B, heads, result columns, inputs]`.
fn run(cpu: &Cpu, lines: &Lines<'_>, right: Stack<Matrix<'_>>, product: &impl Product) -> Result<()> {
    with_simd!(cpu, |simd| run_on(simd, lines, right, product))
}

fn run_on<S: Simd, P: Product>(
    simd: S,
    lines: &Lines<'_>,
    right: Stack<Matrix<'_>>,
    product: &P,
) -> Result<()> {
    let suits_bf16_dot = |matrix| Operand::rows(matrix, None).suits_bf16_dot();
    let (first, parts, block) = (right.nth(0), product.parts(), lines.block);
    let bf16_dot = S::HAS_BF16_DOT && suits_bf16_dot(first) && product.left().is_some_and(suits_bf16_dot);
    let (blocks, [rows, inputs]) = match P::HAS_BLOCKS_OF_INPUTS {
        true => (first.columns() / block, [first.rows(), block]),
        false => (first.rows() / block, [block, first.columns()]),
    };
    let words = inputs.div_ceil(1 + usize::from(bf16_dot));
    // The extra word keeps the vectors' streams out of each other's cache sets.
    let pitch = (words + 1) * S::LANES;
    let block_pitch = rows.div_ceil(S::LANES) * pitch;
    let panels = Panels { matrices: right.count(), parts: blocks, part_length: block_pitch };
    let pack = |matrix, index: usize, floats: &mut [f32]| {
        let [row, word] = if P::HAS_BLOCKS_OF_INPUTS { [0, index * words] } else { [index * rows, 0] };
        let (matrix, ranges) = (right.nth(matrix), [row..row + rows, word..word + words]);
        with_buffer(|staging| match S::HAS_BF16_DOT && bf16_dot {
            true => pack_block::<S, true>(simd, matrix, ranges, (floats, pitch), staging),
            false => pack_block::<S, false>(simd, matrix, ranges, (floats, pitch), staging),
        });
    };
    // Each line of a matrix is `parts` tasks.
    let compute = |matrix: usize, tasks: Range<usize>, packed: &[f32]| {
        let _amx = hold_amx(simd, bf16_dot);
        with_buffer(|buffer| {
            let ((staging, accumulators), prefetcher) = (buffer.split_at_mut(STAGING), Prefetcher::NONE);
            let mut tile =
                Tile { simd, bf16_dot, block, pitch, block_pitch, staging, accumulators, prefetcher };
            for task in tasks {
                let place =
                    [matrix / lines.heads, matrix % lines.heads * lines.rows + task / parts, task % parts];
                // SAFETY: each task of each matrix has one thread, and a place of its own.
                outlined!(simd, unsafe { product.compute(&mut tile, place, packed) });
            }
        });
    };
    let tasks = lines.rows * parts;
    if panels.suit_one_thread_each() {
        return panels.for_each_matrix(pack, |matrix, packed| compute(matrix, 0..tasks, packed));
    }
    panels.for_each_round(pack, |matrices, floats| {
        // A line prefetches the start of the next, so a thread takes several.
        let step = (matrices.len() * tasks / (RUNS_PER_THREAD * rayon::current_num_threads())).max(1);
        let runs = tasks.div_ceil(step);
        for_each_task(matrices.len() * runs, |index| {
            let (own, first) = (index / runs, index % runs * step);
            let packed = &floats[own * panels.length()..][..panels.length()];
            compute(matrices.start + own, first..tasks.min(first + step), packed);
        });
    })
}

/// `floats[vector * pitch + word * LANES + lane]` gets these `words` of these `rows` of `matrix`.
fn pack_block<S: Simd, const BF16_DOT: bool>(
    simd: S,
    matrix: Matrix<'_>,
    [rows, words]: [Range<usize>; 2],
    (floats, pitch): (&mut [f32], usize),
    staging: &mut [f32],
) {
    for start in words.clone().step_by(BLOCK_WORDS) {
        let span = start..words.end.min(start + BLOCK_WORDS);
        let panel = (&mut floats[(start - words.start) * S::LANES..], pitch);
        pack::<S, BF16_DOT>(simd, &Operand::rows(matrix, None), rows.clone(), span, panel, staging);
    }
}

struct SparseTimesDense<'a> {
    out: Stack<MatrixMut<'a>>,
    lines: Lines<'a>,
    values: Stack<Matrix<'a>>,
    sources: Option<&'a [i32]>,
}

impl Product for SparseTimesDense<'_> {
    const HAS_BLOCKS_OF_INPUTS: bool = true;

    fn left(&self) -> Option<Matrix<'_>> {
        (self.values.count() > 0).then(|| self.values.nth(0))
    }

    fn parts(&self) -> usize {
        self.out.nth(0).columns().div_ceil(TILE)
    }

    #[inline(always)]
    unsafe fn compute<S: Simd>(
        &self,
        tile: &mut Tile<'_, S>,
        [batch, line, part]: [usize; 3],
        packed: &[f32],
    ) {
        let (out, entries) = (self.out.at(batch, line / self.lines.rows), self.lines.entries(line));
        let columns = part * TILE..out.columns().min((part + 1) * TILE);
        let block_of = |entry: usize| {
            self.values.at(batch, self.sources.map_or(entry, |sources| sources[entry] as usize))
        };
        if entries.is_empty() {
            tile.accumulators[..tile.block * PITCH].fill(0.0);
        }
        let packed = &packed[(columns.start / S::LANES * tile.pitch).min(packed.len())..];
        #[cfg(target_arch = "x86_64")]
        let entries = self.multiply_on_amx(tile, batch, entries, packed, columns.len());
        for entry in entries.clone() {
            let block = block_of(entry);
            if entry + 1 < self.lines.columns.len() {
                tile.prefetcher = Prefetcher::new(&block_of(entry + 1), [0, tile.block], [0, tile.block]);
            }
            let packed = &packed[self.lines.columns[entry] as usize * tile.block_pitch..];
            tile.multiply(block, 0, packed, columns.len(), entry > entries.start);
        }
        // SAFETY: the caller's promise.
        unsafe { tile.store(out, line % self.lines.rows * tile.block, columns) };
    }
}

pub(super) fn sparse_matmul(cpu: &Cpu, request: SparseMatmulRequest<'_, Cpu>) -> Result<()> {
    let SparseMatmulRequest { out, index, values, sources, x, .. } = request;
    let lines = Lines::new(index);
    let product =
        SparseTimesDense { out: out.into(), lines, values: values.into(), sources: sources.map(indices) };
    run(cpu, &lines, x.transpose(2, 3)?.into(), &product)
}

struct Sampled<'a> {
    out: Stack<MatrixMut<'a>>,
    lines: Lines<'a>,
    left: Stack<Matrix<'a>>,
    parts: usize,
}

impl Product for Sampled<'_> {
    const HAS_BLOCKS_OF_INPUTS: bool = false;

    fn left(&self) -> Option<Matrix<'_>> {
        Some(self.left.nth(0))
    }

    fn parts(&self) -> usize {
        self.parts
    }

    #[inline(always)]
    unsafe fn compute<S: Simd>(
        &self,
        tile: &mut Tile<'_, S>,
        [batch, line, part]: [usize; 3],
        packed: &[f32],
    ) {
        let (left, block) = (self.left.at(batch, line / self.lines.rows), tile.block);
        for entry in self.lines.entries(line).skip(part).step_by(self.parts) {
            let packed = &packed[self.lines.columns[entry] as usize * tile.block_pitch..];
            let out = self.out.at(batch, entry);
            let upcoming = self.out.at(batch, (entry + self.parts).min(self.lines.columns.len() - 1));
            tile.prefetcher = Prefetcher::new(upcoming.as_matrix(), [0, block], [0, block]);
            tile.multiply(left, line % self.lines.rows * block, packed, block, false);
            // SAFETY: each entry belongs to one part of one line.
            unsafe { tile.store(out, 0, 0..block) };
        }
    }
}

pub(super) fn sampled_matmul(cpu: &Cpu, request: SampledMatmulRequest<'_, Cpu>) -> Result<()> {
    let SampledMatmulRequest { out, index, left, right, .. } = request;
    let lines = Lines::new(index);
    // More than one only if there are too few lines for the threads.
    let parts = (4 * rayon::current_num_threads()).div_ceil(lines.rows);
    run(cpu, &lines, right.into(), &Sampled { out: out.into(), lines, left: left.into(), parts })
}
