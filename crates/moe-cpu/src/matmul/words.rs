//! Bringing operands to the micro-kernel's form: lines of words, and panels of words by lanes.

use std::ops::Range;

use moe_core::DType;

use super::operand::{Operand, Source};
use crate::memory::CACHE_LINE;
use crate::simd::{MAX_LANES, Simd, apart, prefetch};

/// The most inputs taken at a time, in words.
pub(crate) const BLOCK_WORDS: usize = 512;
/// The floats that [`lines_of`] and [`pack`] may use.
pub(crate) const STAGING: usize = MAX_LANES * BLOCK_WORDS;
/// How many rows ahead a column-major operand is asked for. The hardware cannot follow such short runs.
const ROWS_AHEAD: usize = 8;

/// `LANES` lines for the micro-kernel to broadcast.
pub(crate) struct Lines {
    /// At any alignment.
    pub starts: [*const f32; MAX_LANES],
    /// From one word to the next: 1, or else the lines lie along the lanes of a panel.
    pub step: usize,
}

impl Lines {
    /// Those of the first vector of `panel`.
    #[inline(always)]
    pub fn in_panel<S: Simd>(panel: &[f32]) -> Self {
        Self { starts: std::array::from_fn(|lane| panel.as_ptr().wrapping_add(lane)), step: S::LANES }
    }
}

/// The words `span` of up to `LANES` `lines`. Spare ones hold some numbers. Unless they are in place, they are in
/// `staging`.
#[inline(never)]
pub(crate) fn lines_of<S: Simd, const PAIRS: bool>(
    simd: S,
    operand: &Operand<'_>,
    lines: Range<usize>,
    span: Range<usize>,
    staging: &mut [f32],
) -> Lines {
    let (matrix, source) = (&operand.matrix, operand.source(PAIRS));
    if source == Source::Columns {
        pack_columns::<S, PAIRS>(simd, operand, lines, span, staging, STAGING);
        return Lines::in_panel::<S>(staging);
    }
    let inputs = span.start << u8::from(PAIRS)..span.end << u8::from(PAIRS);
    let mut starts = [std::ptr::null(); MAX_LANES];
    for (lane, staging) in staging.chunks_exact_mut(BLOCK_WORDS).take(S::LANES).enumerate() {
        starts[lane] = if lane >= lines.len() {
            starts[lane - 1]
        } else if source == Source::InPlace {
            matrix.run(operand.stored_line(lines.start + lane), inputs.start, inputs.len()).cast()
        } else {
            let line = operand.stored_line(lines.start + lane);
            apart!(
                simd,
                match &operand.packed {
                    Some(packed) => packed.read::<S, PAIRS>(simd, line, inputs.clone(), staging),
                    None => matrix.read(simd, line, span.start, &mut staging[..span.len()]),
                }
            );
            staging.as_ptr()
        };
    }
    Lines { starts, step: 1 }
}

/// `panel[vector * stride + word * LANES + lane]` gets that word of `span` of that line of `lines`. Spare lanes hold
/// some numbers.
#[inline(never)]
pub(crate) fn pack<S: Simd, const PAIRS: bool>(
    simd: S,
    operand: &Operand<'_>,
    lines: Range<usize>,
    span: Range<usize>,
    (panel, stride): (&mut [f32], usize),
    staging: &mut [f32],
) {
    if operand.source(PAIRS) == Source::Columns {
        return pack_columns::<S, PAIRS>(simd, operand, lines, span, panel, stride);
    }
    for (vector, first) in lines.clone().step_by(S::LANES).enumerate() {
        let own = first..lines.end.min(first + S::LANES);
        let Lines { starts, .. } = lines_of::<S, PAIRS>(simd, operand, own, span.clone(), staging);
        let (packed, whole) = (&mut panel[vector * stride..][..span.len() * S::LANES], span.len() / S::LANES);
        // SAFETY: each line has the span's words, and all writes are inside `packed` as it was just cut.
        apart!(simd, unsafe {
            for word in (0..whole).map(|square| square * S::LANES) {
                let mut square = [simd.splat(0.0); MAX_LANES];
                for lane in 0..S::LANES {
                    square[lane] = simd.load(starts[lane].add(word));
                }
                simd.transpose(&mut square);
                for (offset, &vector) in square[..S::LANES].iter().enumerate() {
                    simd.store(packed.as_mut_ptr().add((word + offset) * S::LANES), vector);
                }
            }
            for (index, slot) in packed.iter_mut().enumerate().skip(whole * S::LANES * S::LANES) {
                *slot = starts[index % S::LANES].add(index / S::LANES).read_unaligned();
            }
        });
    }
}

/// [`pack`] for a column-major operand, which needs no transposes.
#[inline(never)]
fn pack_columns<S: Simd, const PAIRS: bool>(
    simd: S,
    operand: &Operand<'_>,
    lines: Range<usize>,
    span: Range<usize>,
    panel: &mut [f32],
    stride: usize,
) {
    let (stored, inputs, vectors) =
        (operand.matrix.transposed(), operand.inputs(), lines.len().div_ceil(S::LANES));
    assert!(vectors == 0 || (vectors - 1) * stride + span.len() * S::LANES <= panel.len());
    let is_plain = operand.packed.is_none() && stored.has_contiguous_rows();
    let row_of =
        |input: usize| stored.run(operand.stored_input(input.min(inputs - 1)), lines.start, lines.len());
    apart!(
        simd,
        for word in span.clone() {
            let (input, to) = (word << u8::from(PAIRS), panel[(word - span.start) * S::LANES..].as_mut_ptr());
            let whole =
                if is_plain && input + usize::from(PAIRS) < inputs { lines.len() / S::LANES } else { 0 };
            macro_rules! each {
            ($element:ty, |$low:ident, $high:pat_param| $vector:expr) => {{
                let rows = [input, input + usize::from(PAIRS)];
                let (own, upcoming) = (rows.map(row_of), rows.map(|row| row_of(row + ROWS_AHEAD)));
                for vector in 0..whole {
                    let offset = vector * S::LANES * size_of::<$element>();
                    if offset.is_multiple_of(CACHE_LINE) {
                        upcoming[..=usize::from(PAIRS)].iter().for_each(|row| prefetch(row.wrapping_add(offset)));
                    }
                    let [$low, $high] = own.map(|row| row.wrapping_add(offset).cast::<$element>());
                    // SAFETY: `run` checked that both rows have the lines, and the panel's size was asserted.
                    unsafe { simd.store(to.add(vector * stride), $vector) };
                }
            }};
        }
            match stored.dtype {
                _ if whole == 0 => {}
                _ if PAIRS => each!(u16, |low, high| simd.load_pairs(low, high)),
                DType::BF16 => each!(u16, |row, _| simd.load_bf16(row)),
                DType::F16 => each!(u16, |row, _| simd.load_f16(row)),
                _ => each!(f32, |row, _| simd.load(row)),
            }
            for vector in whole..vectors {
                let first = lines.start + vector * S::LANES;
                let words =
                    read_word::<S, PAIRS>(simd, operand, input, first..lines.end.min(first + S::LANES));
                // SAFETY: the panel's size was asserted.
                unsafe { simd.store(to.add(vector * stride), words) };
            }
        }
    );
}

/// The word that starts at `input`, for up to `LANES` `lines`. An odd last input is paired with zero.
#[inline(always)]
fn read_word<S: Simd, const PAIRS: bool>(
    simd: S,
    operand: &Operand<'_>,
    input: usize,
    lines: Range<usize>,
) -> S::Vector {
    if let Some(packed) = operand.packed.as_ref().filter(|_| !PAIRS) {
        return packed.vector(simd, input, lines.start);
    }
    let (stored, row, mut all) =
        (operand.matrix.transposed(), operand.stored_input(input), [0.0f32; MAX_LANES]);
    let lanes = &mut all[..lines.len()];
    if PAIRS {
        stored.merge_raw(row, lines.start, lanes, |_, low: u16| f32::from_bits(low.into()));
    } else {
        stored.read(simd, row, lines.start, lanes);
    }
    if PAIRS && input + 1 < operand.inputs() {
        let join = |low: f32, high: u16| f32::from_bits(low.to_bits() | u32::from(high) << 16);
        stored.merge_raw(operand.stored_input(input + 1), lines.start, lanes, join);
    }
    // SAFETY: `all` holds a vector.
    unsafe { simd.load(all.as_ptr()) }
}
