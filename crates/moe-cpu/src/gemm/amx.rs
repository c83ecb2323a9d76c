//! The micro-kernel on AMX: 16 lines times up to four vectors of a panel.
//!
//! A panel of bf16 already has the layout that AMX wants. The lines are first copied into squares of one tile register
//! each, because they may be gathered or unaligned, and rows that lie 4 KiB apart do not fit L1 together.

use std::mem::MaybeUninit;

use super::micro_kernel::{Operands, Prefetcher};
use super::pack::{BLOCK_WORDS, Lines};
use crate::simd::amx::{Amx, SIDE};
use crate::simd::{MAX_LANES, Simd, outlined};

/// Accumulators are in the registers from 0 on. A load waits for its register's last reader, so operands alternate
/// between two.
const MAX_VECTORS: usize = 4;
const LEFT: [u8; 2] = [4, 5];
const RIGHT: [u8; 2] = [6, 7];

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Square([[f32; SIDE]; SIDE]);

impl Square {
    const ZERO: Self = Self([[0.0; SIDE]; SIDE]);

    fn as_ptr(&self) -> *const f32 {
        self.0.as_ptr().cast()
    }
}

/// Repeats `$body` for each vector below `$count`, with its registers as constants.
macro_rules! each_vector {
    ($count:expr, |$accumulators:ident| $body:expr) => {
        each_vector!($count, |$accumulators| $body; 0 1 2 3)
    };
    ($count:expr, |$accumulators:ident| $body:expr; $($vector:literal)*) => {{$(
        if (0..$count).contains(&$vector) {
            const $accumulators: u8 = $vector;
            $body
        }
    )*}};
}

/// [`micro_kernel::multiply`](super::micro_kernel::multiply) for bf16, and always for all the lines.
///
/// # Safety
/// As there, and `simd` must have AMX.
#[inline(never)]
pub(super) unsafe fn multiply<S: Simd>(
    simd: S,
    lines: &Lines,
    operands: &Operands,
    prefetcher: &mut Prefetcher,
) {
    let Operands { words, panel_stride, accumulator_strides, vectors, accumulate, .. } = *operands;
    let mut squares = [MaybeUninit::uninit(); BLOCK_WORDS / SIDE];
    // Spread over all the arithmetic, so that no burst of misses holds it up.
    let (mut upcoming, pace) = (*prefetcher, SIDE.div_ceil(vectors.div_ceil(MAX_VECTORS).max(1)));
    // SAFETY: the caller's promise covers AMX, the accumulators, and the `words` of each line and vector.
    outlined!(simd, unsafe {
        let squares = copy_lines(simd, lines, words, &mut squares[..words.div_ceil(SIDE)]);
        let amx = Amx::configure();
        for first in (0..vectors).step_by(MAX_VECTORS) {
            let (count, panel) = (vectors - first, operands.panel.add(first * panel_stride));
            let accumulators = |vector: u8| {
                operands.accumulators.add((first + usize::from(vector)) * accumulator_strides[1])
            };
            each_vector!(count, |ACCUMULATOR| match accumulate {
                true => amx.load::<ACCUMULATOR>(accumulators(ACCUMULATOR), accumulator_strides[0]),
                false => amx.clear::<ACCUMULATOR>(),
            });
            for (step, left) in squares[..words / SIDE].iter().enumerate() {
                let right = (panel.add(step * SIDE * SIDE), panel_stride);
                match step % 2 {
                    0 => add_products::<{ LEFT[0] }>(&amx, left, right, count),
                    _ => add_products::<{ LEFT[1] }>(&amx, left, right, count),
                }
                upcoming.advance(pace);
            }
            if let Some(left) = squares.get(words / SIDE) {
                // Whatever follows a panel's last word may be NaN, or not ours to read.
                let mut ends = [Square::ZERO; MAX_VECTORS];
                for (vector, end) in ends.iter_mut().enumerate().take(count) {
                    for (row, word) in end.0.iter_mut().zip(words / SIDE * SIDE..words) {
                        simd.store(
                            row.as_mut_ptr(),
                            simd.load(panel.add(vector * panel_stride + word * SIDE)),
                        );
                    }
                }
                add_products::<{ LEFT[1] }>(&amx, left, (ends.as_ptr().cast(), SIDE * SIDE), count);
            }
            each_vector!(count, |ACCUMULATOR| amx
                .store::<ACCUMULATOR>(accumulators(ACCUMULATOR), accumulator_strides[0]));
        }
    });
    *prefetcher = upcoming;
}

/// Multiplies `left` by the first few of `count` squares that lie `stride` words apart.
///
/// # Safety
/// Those must be readable.
#[inline(always)]
unsafe fn add_products<const REGISTER: u8>(
    amx: &Amx,
    left: &Square,
    (right, stride): (*const f32, usize),
    count: usize,
) {
    // SAFETY: `left` is a whole square, and the caller proves the others.
    unsafe {
        amx.load::<REGISTER>(left.as_ptr(), SIDE);
        each_vector!(count, |ACCUMULATOR| {
            const OTHER: u8 = RIGHT[ACCUMULATOR as usize % 2];
            amx.load_passing::<OTHER>(right.add(usize::from(ACCUMULATOR) * stride), SIDE);
            amx.multiply::<ACCUMULATOR, REGISTER, OTHER>();
        });
    }
}

/// Fills `squares`, `[word / SIDE][line][word % SIDE]`, with zeros after the last word.
///
/// # Safety
/// Each line must have `words` words, and `S` have `SIDE` lanes.
#[inline(always)]
unsafe fn copy_lines<'a, S: Simd>(
    simd: S,
    lines: &Lines,
    words: usize,
    squares: &'a mut [MaybeUninit<Square>],
) -> &'a [Square] {
    // SAFETY: only words below `words` are read, and each square is written whole.
    unsafe {
        for (square, first) in squares.iter_mut().zip((0..).step_by(SIDE)) {
            let (mut rows, count) = ([simd.splat(0.0); MAX_LANES], SIDE.min(words - first));
            if lines.step != 1 {
                for (word, row) in rows.iter_mut().enumerate().filter(|&(word, _)| word < count) {
                    *row = simd.load(lines.starts[0].add((first + word) * lines.step));
                }
                simd.transpose(&mut rows);
            } else if count == SIDE {
                for (row, start) in rows.iter_mut().zip(&lines.starts) {
                    *row = simd.load(start.add(first));
                }
            } else {
                for (row, start) in rows.iter_mut().zip(&lines.starts) {
                    let mut end = [0.0f32; SIDE];
                    start.add(first).cast::<u8>().copy_to(end.as_mut_ptr().cast(), count * size_of::<f32>());
                    *row = simd.load(end.as_ptr());
                }
            }
            for (line, &row) in rows.iter().enumerate() {
                simd.store(square.as_mut_ptr().cast::<f32>().add(line * SIDE), row);
            }
        }
        squares.assume_init_ref()
    }
}
