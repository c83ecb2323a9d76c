//! The micro-kernel on AMX: up to 32 lines times two vectors of a panel, in four tile registers.
//!
//! Each operand's register then serves two products, which is as few loads as eight registers allow. A panel of bf16
//! already has the layout that AMX wants. Lines are read where they lie, or are first copied into squares of one
//! register each.

use std::mem::MaybeUninit;

use super::micro_kernel::{Operands, Prefetcher};
use super::pack::{BLOCK_WORDS, Lines, MAX_LINES};
use crate::simd::amx::{Amx, LEFT, RIGHT, SIDE};
use crate::simd::{MAX_LANES, Simd, outlined};

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Square([[f32; SIDE]; SIDE]);

const SQUARE: usize = SIDE * SIDE;
/// The cache lines that can be prefetched with each step at little cost.
const LEAST_PACE: usize = 4;

/// Where an operand's squares lie. All distances are in words.
#[derive(Clone, Copy)]
pub(crate) struct Squares {
    pub start: *const f32,
    /// From one row of a square to the next.
    pub pitch: usize,
    /// From the square of the first 16 lines, or of the first vector, to that of the second.
    pub second: usize,
    /// To the squares of the next `SIDE` words of the reduction.
    pub step: usize,
}

impl Squares {
    /// Those of lines that lie `pitch` apart.
    pub fn of_lines(start: *const f32, pitch: usize) -> Self {
        Self { start, pitch, second: SIDE * pitch, step: SIDE }
    }

    /// Those of a panel whose vectors lie `stride` apart.
    pub fn of_panel(start: *const f32, stride: usize) -> Self {
        Self { start, pitch: SIDE, second: stride, step: SQUARE }
    }

    fn of_pairs(start: *const Square) -> Self {
        Self { start: start.cast(), pitch: SIDE, second: SQUARE, step: 2 * SQUARE }
    }
}

/// The accumulators in the tile registers: one square, or two in either direction.
#[derive(Clone, Copy)]
pub(crate) struct Accumulators<'a> {
    pub amx: &'a Amx,
    /// Whether there are 32 lines, and whether there are two vectors.
    pub is_tall: bool,
    pub is_wide: bool,
    /// Where they are kept in memory, and the distances to the next line and to the next vector.
    pub home: *mut f32,
    pub strides: [usize; 2],
}

/// Repeats `$body` for each register of `$accumulators`, with its place in memory.
macro_rules! each_square {
    ($accumulators:expr, |$register:ident, $place:ident| $body:expr) => {
        each_square!($accumulators, |$register, $place| $body; 0 1 2 3)
    };
    ($accumulators:expr, |$register:ident, $place:ident| $body:expr; $($number:literal)*) => {{$({
        const $register: u8 = $number;
        let Accumulators { is_tall, is_wide, home, strides, .. } = $accumulators;
        let (line, vector) = (usize::from($register / 2) * SIDE, usize::from($register % 2));
        if (is_tall || line == 0) && (is_wide || vector == 0) {
            let $place = home.wrapping_add(line * strides[0] + vector * strides[1]);
            $body
        }
    })*}};
}

impl Accumulators<'_> {
    /// Starts from what their home holds, or else from zero.
    ///
    /// # Safety
    /// With `accumulate`, their home must be readable.
    #[inline(always)]
    pub unsafe fn start(self, accumulate: bool) {
        each_square!(self, |REGISTER, place| match accumulate {
            // SAFETY: the caller's promise.
            true => unsafe { self.amx.load::<REGISTER>(place, self.strides[0]) },
            false => self.amx.clear::<REGISTER>(),
        });
    }

    /// Adds the products of this many `steps` of `SIDE` words, and prefetches `pace` cache lines with each.
    ///
    /// # Safety
    /// Both operands must have those steps, for as many lines and vectors as there are accumulators.
    #[inline(always)]
    pub unsafe fn add(
        self,
        [left, right]: [Squares; 2],
        steps: usize,
        (upcoming, pace): (&mut Prefetcher, usize),
    ) {
        let Self { amx, is_tall, is_wide, .. } = self;
        for step in 0..steps {
            // SAFETY: the caller's promise.
            unsafe {
                let (lines, panel) = (left.start.add(step * left.step), right.start.add(step * right.step));
                // Registers are not renamed, so each load follows its register's last reader as closely as it can.
                amx.load::<{ LEFT[0] }>(lines, left.pitch);
                amx.load_passing::<{ RIGHT[0] }>(panel, right.pitch);
                amx.multiply::<0, { LEFT[0] }, { RIGHT[0] }>();
                if is_tall {
                    amx.load::<{ LEFT[1] }>(lines.add(left.second), left.pitch);
                    amx.multiply::<2, { LEFT[1] }, { RIGHT[0] }>();
                }
                if is_wide {
                    amx.load_passing::<{ RIGHT[1] }>(panel.add(right.second), right.pitch);
                    amx.multiply::<1, { LEFT[0] }, { RIGHT[1] }>();
                    if is_tall {
                        amx.multiply::<3, { LEFT[1] }, { RIGHT[1] }>();
                    }
                }
            }
            upcoming.advance_across_pages(pace);
        }
    }

    /// # Safety
    /// Their home must be writable.
    #[inline(always)]
    pub unsafe fn store(self) {
        // SAFETY: the caller's promise.
        each_square!(self, |REGISTER, place| unsafe { self.amx.store::<REGISTER>(place, self.strides[0]) });
    }
}

/// [`micro_kernel::multiply`](super::micro_kernel::multiply) for bf16.
///
/// # Safety
/// As there, and `simd` must have AMX.
#[inline(never)]
pub(super) unsafe fn multiply<S: Simd>(
    simd: S,
    (lines, count): (&Lines, usize),
    operands: &Operands,
    prefetcher: &mut Prefetcher,
) {
    // SAFETY: the caller's promise.
    unsafe {
        match lines.pitch.filter(|_| operands.words.is_multiple_of(SIDE)) {
            Some(pitch) => multiply_squares(
                Squares::of_lines(lines.starts[0], pitch),
                count,
                operands,
                prefetcher,
                |_, _| (),
            ),
            None => multiply_copies(simd, (lines, count), operands, prefetcher),
        }
    }
}

/// [`multiply`] for lines that are not evenly spaced, or that end within a square. Safety as there.
#[inline(never)]
unsafe fn multiply_copies<S: Simd>(
    simd: S,
    (lines, count): (&Lines, usize),
    operands: &Operands,
    prefetcher: &mut Prefetcher,
) {
    let (Operands { words, panel_stride, .. }, steps) = (*operands, operands.words / SIDE);
    let mut copies = [MaybeUninit::<Square>::uninit(); MAX_LINES * BLOCK_WORDS / SQUARE];
    // SAFETY: the caller's promise covers AMX, the accumulators, and the `words` of each line and vector.
    outlined!(simd, unsafe {
        let copies = copies.as_mut_ptr().cast::<Square>();
        for step in if lines.pitch.is_some() { steps } else { 0 }..words.div_ceil(SIDE) {
            for group in 0..count.div_ceil(SIDE) {
                copy_square(simd, lines, [group * SIDE, step * SIDE], words, copies.add(2 * step + group));
            }
        }
        let left =
            lines.pitch.map_or(Squares::of_pairs(copies), |pitch| Squares::of_lines(lines.starts[0], pitch));
        // Whatever follows a panel's last word may be NaN, or not ours to read.
        let mut ends = [Square([[0.0; SIDE]; SIDE]); 2];
        multiply_squares(
            left,
            count,
            operands,
            prefetcher,
            #[inline(always)]
            |accumulators, panel| {
                if steps * SIDE == words {
                    return;
                }
                for (vector, end) in ends[..=usize::from(accumulators.is_wide)].iter_mut().enumerate() {
                    for (row, word) in end.0.iter_mut().zip(steps * SIDE..words) {
                        simd.store(
                            row.as_mut_ptr(),
                            simd.load(panel.add(vector * panel_stride + word * SIDE)),
                        );
                    }
                }
                let ends = [copies.add(2 * steps).cast_const(), ends.as_ptr()].map(Squares::of_pairs);
                accumulators.add(ends, 1, (&mut { Prefetcher::NONE }, 0));
            },
        );
    });
}

/// Multiplies the whole squares of `count` lines by each two vectors of the panel. `finish` gets their accumulators
/// and those vectors, for any words that are left.
///
/// # Safety
/// As for [`multiply`], and `left` must have those squares.
#[inline(always)]
unsafe fn multiply_squares(
    left: Squares,
    count: usize,
    operands: &Operands,
    prefetcher: &mut Prefetcher,
    mut finish: impl FnMut(Accumulators<'_>, *const f32),
) {
    let Operands { words, panel_stride, accumulator_strides: strides, vectors, accumulate, .. } = *operands;
    // At least as many bytes as the lines have, spread over all the arithmetic so that no burst of misses holds it up.
    let passes = vectors.div_ceil(2).max(1) * prefetcher.passes;
    let (mut upcoming, pace) = (*prefetcher, count.next_multiple_of(SIDE).div_ceil(passes).max(LEAST_PACE));
    // SAFETY: the caller's promise.
    unsafe {
        let amx = &Amx::configure(SIDE);
        for first in (0..vectors).step_by(2) {
            let (panel, home) =
                (operands.panel.add(first * panel_stride), operands.accumulators.add(first * strides[1]));
            let accumulators =
                Accumulators { amx, is_tall: count > SIDE, is_wide: first + 1 < vectors, home, strides };
            accumulators.start(accumulate);
            accumulators.add(
                [left, Squares::of_panel(panel, panel_stride)],
                words / SIDE,
                (&mut upcoming, pace),
            );
            finish(accumulators, panel);
            accumulators.store();
        }
    }
    *prefetcher = upcoming;
}

/// Copies the square from this `line` and `word` on, with zeros after the lines' last word.
///
/// # Safety
/// Each of those lines must have `words` words, `to` must be writable, and `S` have `SIDE` lanes.
#[inline(always)]
unsafe fn copy_square<S: Simd>(
    simd: S,
    lines: &Lines,
    [line, word]: [usize; 2],
    words: usize,
    to: *mut Square,
) {
    let (mut rows, count) = ([simd.splat(0.0); MAX_LANES], SIDE.min(words - word));
    let starts = &lines.starts[line..][..SIDE];
    // SAFETY: only words below `words` are read.
    unsafe {
        if lines.step != 1 {
            for (offset, row) in rows.iter_mut().enumerate().filter(|&(offset, _)| offset < count) {
                *row = simd.load(starts[0].add((word + offset) * lines.step));
            }
            simd.transpose(&mut rows);
        } else if count == SIDE {
            for (row, start) in rows.iter_mut().zip(starts) {
                *row = simd.load(start.add(word));
            }
        } else {
            for (row, start) in rows.iter_mut().zip(starts) {
                let mut end = [0.0f32; SIDE];
                start.add(word).cast::<u8>().copy_to(end.as_mut_ptr().cast(), count * size_of::<f32>());
                *row = simd.load(end.as_ptr());
            }
        }
        for (line, &row) in rows.iter().enumerate() {
            simd.store(to.cast::<f32>().add(line * SIDE), row);
        }
    }
}
