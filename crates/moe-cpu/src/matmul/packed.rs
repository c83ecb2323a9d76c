//! Decoding quantised weights to vectors of f32.

use std::array::from_fn;
use std::ops::Range;

use moe_core::{Packed, Packing, Result};

use crate::matrix::Matrix;
use crate::simd::Simd;
use crate::{Cpu, unsupported};

/// Every format decodes this many weights with the same scales, or half as many.
pub(super) const RUN: usize = 32;

/// Each i8, by its bits. A broadcast from here is cheaper than a conversion.
static SIGNED: [f32; 256] = {
    let (mut values, mut bits) = ([0.0; 256], 0);
    while bits < 256 {
        values[bits] = bits as i8 as f32;
        bits += 1;
    }
    values
};

/// One expert's matrix, as it is stored.
#[derive(Clone, Copy)]
pub(crate) struct PackedMatrix<'a> {
    pub packing: Packing,
    pub codes: Matrix<'a>,
    scales: Matrix<'a>,
    rows_per_scale_log2: u32,
    pub columns: usize,
    pub is_transposed: bool,
}

/// The bytes of one block.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub codes: *const u8,
    pub scales: *const u8,
}

/// Evaluates `$body` with `$constant` as a constant of this value, so that each format gets its own loop.
macro_rules! for_packing {
    ($packing:expr, |$constant:ident| $body:expr) => {
        for_packing!(@ $packing, $constant, $body, Fp8, Mxfp4, Q8_0, Q4K, Q6K)
    };
    (@ $packing:expr, $constant:ident, $body:expr, $($name:ident),*) => {
        match $packing {
            $(Packing::$name => {
                const $constant: Packing = Packing::$name;
                $body
            })*
            _ => unreachable!("`PackedMatrix::new` refuses any other"),
        }
    };
}

impl<'a> PackedMatrix<'a> {
    pub fn new(packed: Packed<'a, Cpu>, expert: usize) -> Result<Self> {
        use Packing::*;
        if !matches!(packed.packing(), Fp8 | Mxfp4 | Q8_0 | Q4K | Q6K) {
            return Err(unsupported("grouped_matmul", "this packing"));
        }
        Ok(Self {
            packing: packed.packing(),
            codes: Matrix::new(packed.codes().select(expert)?),
            scales: Matrix::new(packed.scales().select(expert)?),
            rows_per_scale_log2: packed.rows_per_scale().ilog2(),
            columns: packed.stored_shape()[2],
            is_transposed: packed.is_transposed(),
        })
    }

    #[inline(always)]
    pub(super) fn first_block(&self, row: usize) -> Block {
        Block {
            codes: self.codes.run(row, 0, 0),
            scales: self.scales.run(row >> self.rows_per_scale_log2, 0, 0),
        }
    }

    /// Calls `visit(column, weights)` for each vector of these `columns` of a row. They start on a block, and are whole runs.
    #[inline(always)]
    pub fn for_each_vector<S: Simd>(
        &self,
        simd: S,
        row: usize,
        columns: Range<usize>,
        mut visit: impl FnMut(usize, S::Vector),
    ) {
        assert!(columns.end <= self.columns && columns.len().is_multiple_of(RUN));
        let first = self.first_block(row);
        for_packing!(self.packing, |PACKING| {
            const BLOCK: usize = PACKING.block();
            for index in columns.start / BLOCK..columns.end.div_ceil(BLOCK) {
                let block = first.skip(PACKING, index);
                // Written out, so that each run's shifts and masks are constants.
                macro_rules! runs {
                    ($($run:literal)*) => {$(
                        if $run * RUN < BLOCK && (PACKING != Packing::Fp8 || index * BLOCK + $run * RUN < columns.end) {
                            let start = index * BLOCK + $run * RUN;
                            // SAFETY: the run lies within the row, as was asserted.
                            unsafe { block.decode(simd, PACKING, $run, #[inline(always)] |within, weights| visit(start + within, weights)) };
                        }
                    )*};
                }
                runs!(0 1 2 3 4 5 6 7);
            }
        });
    }

    /// The weights of a row from `column`, a multiple of the lanes, on. Those past its end are zero.
    #[inline(always)]
    pub fn vector<S: Simd>(&self, simd: S, row: usize, column: usize) -> S::Vector {
        assert!(column < self.columns && column.is_multiple_of(S::LANES));
        let (first, start, mut wanted) = (self.first_block(row), column / RUN * RUN, simd.splat(0.0));
        let mut keep = |within, weights| wanted = if start + within == column { weights } else { wanted };
        // SAFETY: only FP8 has rows that are not whole runs, and the end of those is copied and padded.
        unsafe {
            if start + RUN <= self.columns {
                for_packing!(self.packing, |PACKING| {
                    const BLOCK: usize = PACKING.block();
                    first.skip(PACKING, column / BLOCK).decode(
                        simd,
                        PACKING,
                        column % BLOCK / RUN,
                        &mut keep,
                    );
                });
            } else {
                let codes: [u8; RUN] =
                    from_fn(
                        |index| {
                            if start + index < self.columns { *first.codes.add(start + index) } else { 0 }
                        },
                    );
                let block = first.skip(Packing::Fp8, column / Packing::Fp8.block());
                Block { codes: codes.as_ptr(), ..block }.decode(simd, Packing::Fp8, 0, keep);
            }
        }
        wanted
    }

    /// Fills `words` with these `columns` of a row, which start on a block: as f32, or with `PAIRS` as bf16.
    #[inline(always)]
    pub fn read<S: Simd, const PAIRS: bool>(
        &self,
        simd: S,
        row: usize,
        columns: Range<usize>,
        words: &mut [f32],
    ) {
        assert!(columns.len().next_multiple_of(S::LANES) <= words.len() << u8::from(PAIRS));
        let (to, first, whole) = (words.as_mut_ptr(), columns.start, columns.end / RUN * RUN);
        self.for_each_vector(
            simd,
            row,
            first..whole,
            #[inline(always)]
            |column, weights| {
                // SAFETY: `words` has room for whole vectors, as was asserted.
                unsafe { store::<S, PAIRS>(simd, to, column - first, weights) }
            },
        );
        for column in (whole..columns.end).step_by(S::LANES) {
            // SAFETY: as above.
            unsafe { store::<S, PAIRS>(simd, to, column - first, self.vector(simd, row, column)) };
        }
    }
}

/// # Safety
/// A vector of elements must be writable from `index` on.
#[inline(always)]
unsafe fn store<S: Simd, const PAIRS: bool>(simd: S, to: *mut f32, index: usize, weights: S::Vector) {
    // SAFETY: the caller's promise.
    unsafe {
        if PAIRS {
            simd.store_bf16(to.cast::<u16>().add(index), weights)
        } else {
            simd.store(to.add(index), weights)
        }
    }
}

impl Block {
    #[inline(always)]
    pub fn skip(self, packing: Packing, blocks: usize) -> Self {
        let [(_, codes), (dtype, scales)] = packing.parts();
        Self {
            codes: self.codes.wrapping_add(blocks * codes),
            scales: self.scales.wrapping_add(blocks * scales * dtype.size()),
        }
    }

    /// Calls `visit(column, weights)` for each vector of this `run`. Work on narrow integers comes first, for the whole
    /// run, since a vector holds more of those.
    ///
    /// # Safety
    /// The block must have these weights.
    #[inline(always)]
    unsafe fn decode<S: Simd>(
        self,
        simd: S,
        packing: Packing,
        run: usize,
        mut visit: impl FnMut(usize, S::Vector),
    ) {
        let Self { codes, scales } = self;
        macro_rules! times {
            ($vector:expr, $factor:expr) => {
                simd.multiply($vector, simd.splat($factor))
            };
        }
        macro_rules! each {
            (|$column:ident| $weights:expr) => {
                for vector in 0..RUN / S::LANES {
                    let $column = vector * S::LANES;
                    visit($column, $weights);
                }
            };
        }
        // SAFETY: the caller's promise, and the layouts that `Packing` describes.
        unsafe {
            let half = |offset: usize| scales.add(offset).cast::<u16>().read_unaligned();
            let bytes = |offset: usize| &*codes.add(offset).cast::<[u8; RUN]>();
            match packing {
                Packing::Fp8 => {
                    let halves = simd.widen_e4m3(bytes(run * RUN));
                    each!(|column| times!(
                        simd.load_f16(halves.as_ptr().add(column)),
                        256.0 * scales.cast::<f32>().read()
                    ));
                }
                Packing::Mxfp4 => {
                    let scale = f32::from_bits((u32::from(*scales) << 23).max(1 << 22));
                    each!(|column| times!(simd.load_e2m1(codes.add(column / 2)), scale));
                }
                Packing::Q8_0 => {
                    each!(|column| simd.multiply(simd.load_signed(codes.add(column)), simd.splat_f16(half(0))))
                }
                Packing::Q4K => {
                    let field = |index: usize| usize::from(*scales.add(4 + index));
                    let [factor, minimum] = match run {
                        0..4 => [field(run) & 63, field(4 + run) & 63],
                        _ => [
                            field(4 + run) & 15 | field(run - 4) >> 6 << 4,
                            field(4 + run) >> 4 | field(run) >> 6 << 4,
                        ],
                    };
                    // A high nibble is masked where it lies, and its place is taken out of the scale.
                    let (mask, place) = if run.is_multiple_of(2) { (0x0f, 1.0) } else { (0xf0, 1.0 / 16.0) };
                    let scale = times!(times!(simd.splat_f16(half(0)), place), SIGNED[factor]);
                    let offset = times!(times!(simd.splat_f16(half(2)), -1.0), SIGNED[minimum]);
                    each!(|column| simd.multiply_add(
                        simd.load_masked(codes.add(run / 2 * RUN + column), mask),
                        scale,
                        offset
                    ));
                }
                _ => {
                    let (low, high, mut whole) =
                        (bytes(run / 4 * 64 + run % 2 * RUN), bytes(128 + run / 4 * RUN), [0; RUN]);
                    for index in 0..RUN {
                        whole[index] = (low[index] >> (run / 2 % 2 * 4) & 15
                            | (high[index] >> (run % 4 * 2) & 3) << 4)
                            .wrapping_sub(32);
                    }
                    each!(|column| {
                        let factor = SIGNED[usize::from(*codes.add(192 + 2 * run + column / 16))];
                        simd.multiply(
                            simd.load_signed(whole.as_ptr().add(column)),
                            times!(simd.splat_f16(half(0)), factor),
                        )
                    });
                }
            }
        }
    }
}
