//! What CSR's kernels do with the dense rows that a line names: dot products, and weighted sums.

use std::ops::Range;

use super::operands::Lines;
use crate::simd::{MAX_LANES, Simd};

/// The rows of the pattern in a task.
pub(super) const TASK_ROWS: usize = 128;
/// The dense rows of a band have about this many floats.
const BAND_FLOATS: usize = 1 << 15;
/// A band is widened until it has about this many entries of each row, to pay for the visit.
const BAND_ENTRIES: usize = 16;
/// The vectors of a row that stay in registers.
pub(super) const VECTORS: usize = 8;

/// A dense operand as rows of f32 that are whole cache lines.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub floats: &'a [f32],
    pub pitch: usize,
}

/// The vectors to take next, of a row with this many floats left: a power of two, which may reach into its padding.
#[inline(always)]
pub(super) fn vectors_for<S: Simd>(floats: usize) -> usize {
    1 << floats.div_ceil(S::LANES).min(VECTORS).ilog2()
}

/// Where the bands of a run of lines end, for dense rows of which `width` floats are read.
pub(super) fn band_ends(
    lines: &Lines<'_>,
    run: &Range<usize>,
    dense: Rows<'_>,
    width: usize,
) -> impl Iterator<Item = i32> {
    let entries = lines.entries_of(run).len();
    let columns = dense.floats.len() / dense.pitch.max(1);
    let bands = (columns * width / BAND_FLOATS).min(entries / (run.len() * BAND_ENTRIES)).max(1);
    (1..=bands).map(move |band| if band == bands { i32::MAX } else { (columns * band / bands) as i32 })
}

/// Adds each factor times its row of `x` to `accumulators`, which are whole cache lines.
#[inline(always)]
pub(super) fn add_rows<S: Simd>(
    simd: S,
    accumulators: &mut [f32],
    rows: &[i32],
    factors: &[f32],
    x: Rows<'_>,
) {
    let (terms, mut column) = ((rows, factors, i32::MAX), 0);
    while column < accumulators.len() {
        let (vectors, rest) = (vectors_for::<S>(accumulators.len() - column), &mut accumulators[column..]);
        add_vectors(simd, vectors, rest, terms, x, column);
        column += vectors * S::LANES;
    }
}

/// [`add_terms`] for a number of `vectors` from [`vectors_for`].
#[inline(always)]
pub(super) fn add_vectors<S: Simd>(
    simd: S,
    vectors: usize,
    accumulators: &mut [f32],
    terms: (&[i32], &[f32], i32),
    x: Rows<'_>,
    column: usize,
) -> usize {
    match vectors {
        1 => add_terms::<S, 1>(simd, accumulators, terms, x, column),
        2 => add_terms::<S, 2>(simd, accumulators, terms, x, column),
        4 => add_terms::<S, 4>(simd, accumulators, terms, x, column),
        _ => add_terms::<S, VECTORS>(simd, accumulators, terms, x, column),
    }
}

/// Adds each factor times its row of `x`, from `column` on, up to the row `end`. Returns how many those were.
#[inline(always)]
fn add_terms<S: Simd, const COUNT: usize>(
    simd: S,
    accumulators: &mut [f32],
    (rows, factors, end): (&[i32], &[f32], i32),
    x: Rows<'_>,
    column: usize,
) -> usize {
    let (accumulators, mut registers, mut taken) =
        (&mut accumulators[..COUNT * S::LANES], [simd.splat(0.0); COUNT], 0);
    // SAFETY: `accumulators` and each `source` were cut to `COUNT` vectors.
    unsafe {
        for (vector, register) in registers.iter_mut().enumerate() {
            *register = simd.load(accumulators.as_ptr().add(vector * S::LANES));
        }
        for (&row, &factor) in rows.iter().zip(factors) {
            if row >= end {
                break;
            }
            let (source, factor) =
                (&x.floats[row as usize * x.pitch + column..][..COUNT * S::LANES], simd.splat(factor));
            for (vector, register) in registers.iter_mut().enumerate() {
                *register =
                    simd.multiply_add(simd.load(source.as_ptr().add(vector * S::LANES)), factor, *register);
            }
            taken += 1;
        }
        for (vector, &register) in registers.iter().enumerate() {
            simd.store(accumulators.as_mut_ptr().add(vector * S::LANES), register);
        }
    }
    taken
}

/// The dot product of `own` with each of up to `LANES` `rows` of `right`.
#[inline(always)]
pub(super) fn dot_rows<S: Simd>(simd: S, own: &[f32], rows: &[i32], right: Rows<'_>) -> [f32; MAX_LANES] {
    let (mut partial, mut column) = ([simd.splat(0.0); MAX_LANES], 0);
    while column < own.len() {
        let vectors = vectors_for::<S>(own.len() - column);
        match vectors {
            1 => add_products::<S, 1>(simd, &mut partial, own, rows, right, column),
            2 => add_products::<S, 2>(simd, &mut partial, own, rows, right, column),
            4 => add_products::<S, 4>(simd, &mut partial, own, rows, right, column),
            _ => add_products::<S, VECTORS>(simd, &mut partial, own, rows, right, column),
        }
        column += vectors * S::LANES;
    }
    simd.lanes(simd.sum_each(&mut partial))
}

/// Adds to each row's `partial` accumulators its products with `own`, from `column` on. A row at a time reads fastest.
#[inline(always)]
fn add_products<S: Simd, const COUNT: usize>(
    simd: S,
    partial: &mut [S::Vector; MAX_LANES],
    own: &[f32],
    rows: &[i32],
    right: Rows<'_>,
    column: usize,
) {
    let (own, mut factors) = (&own[column..][..COUNT * S::LANES], [simd.splat(0.0); COUNT]);
    // SAFETY: `own` and each `source` were cut to `COUNT` vectors.
    unsafe {
        for (vector, factor) in factors.iter_mut().enumerate() {
            *factor = simd.load(own.as_ptr().add(vector * S::LANES));
        }
        // Written out, so that the accumulators stay in registers. Each has two chains, since one would outlast its
        // loads.
        macro_rules! lanes {
            ($($lane:literal)*) => {$(
                if $lane >= rows.len().min(S::LANES) {
                    return;
                }
                let source = &right.floats[rows[$lane] as usize * right.pitch + column..][..COUNT * S::LANES];
                let mut accumulators = [partial[$lane], simd.splat(-0.0)];
                for (vector, &factor) in factors.iter().enumerate() {
                    let values = simd.load(source.as_ptr().add(vector * S::LANES));
                    accumulators[vector % 2] = simd.multiply_add(values, factor, accumulators[vector % 2]);
                }
                partial[$lane] = simd.add(accumulators[0], accumulators[1]);
            )*};
        }
        lanes!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    }
}
