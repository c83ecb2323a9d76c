//! Packing operands for the micro-kernel: lines of words, and panels of words by lanes.

use std::ops::Range;

use moe_core::internal::WideFloat;

use super::operand::{Operand, Source};
use super::tile::MAX_WEIGHT_ROWS;
use crate::formats::QuantizedMatrix;
use crate::memory::CACHE_LINE;
use crate::simd::{MAX_LANES, Simd, outlined, prefetch};

/// The longest block of the reduction, in words: BLIS's KC.
pub(crate) const BLOCK_WORDS: usize = 512;
/// The most lines that a micro-kernel takes at a time.
pub(crate) const MAX_LINES: usize = 2 * MAX_LANES;
/// From one staged line to the next. The extra cache line keeps them out of each other's cache sets.
const STAGING_PITCH: usize = BLOCK_WORDS + 16;
/// The floats that [`lines_of`] and [`pack`] may use.
pub(crate) const STAGING: usize = MAX_LINES * STAGING_PITCH;
/// How many rows ahead a column-major operand is prefetched. The hardware cannot follow such short pieces of rows.
pub(crate) const ROWS_AHEAD: usize = 8;

/// Lines for the micro-kernel to broadcast: `LANES` of them, or twice as many.
pub(crate) struct Lines {
    /// At any alignment.
    pub starts: [*const f32; MAX_LINES],
    /// From one word to the next: 1, or else the lines lie along the lanes of a panel.
    pub step: usize,
    /// The words from one line to the next, if they are contiguous and evenly spaced.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only AMX needs it"))]
    pub pitch: Option<usize>,
}

impl Lines {
    /// Those of the first two vectors of `panel`, which lie `stride` apart.
    #[inline(always)]
    pub fn in_panel<S: Simd>(panel: &[f32], stride: usize) -> Self {
        let start = |line| panel.as_ptr().wrapping_add(line / S::LANES * stride + line % S::LANES);
        Self { starts: std::array::from_fn(start), step: S::LANES, pitch: None }
    }

    /// Contiguous lines that lie `pitch` words apart.
    #[inline(always)]
    pub fn evenly_spaced(first: *const f32, pitch: usize) -> Self {
        Self {
            starts: std::array::from_fn(|line| first.wrapping_add(line * pitch)),
            step: 1,
            pitch: Some(pitch),
        }
    }
}

/// The words `span` of up to twice `LANES` `lines`. Spare ones, up to a multiple of `LANES`, hold some numbers. Unless
/// they are in place, they are in `staging`.
#[inline(never)]
pub(crate) fn lines_of<S: Simd, const BF16_DOT: bool>(
    simd: S,
    operand: &Operand<'_>,
    lines: Range<usize>,
    span: Range<usize>,
    staging: &mut [f32],
) -> Lines {
    let (matrix, source) = (&operand.matrix, operand.source(BF16_DOT));
    if source == Source::Columns {
        pack_columns::<S, BF16_DOT>(simd, operand, lines, span, staging, STAGING / 2);
        return Lines::in_panel::<S>(staging, STAGING / 2);
    }
    let inputs = span.start << u8::from(BF16_DOT)..span.end << u8::from(BF16_DOT);
    let (mut starts, count) = ([std::ptr::null(); MAX_LINES], lines.len().next_multiple_of(S::LANES));
    let is_whole = lines.len() == count;
    if source == Source::InPlace
        && is_whole
        && !operand.has_scattered_lines()
        && matrix.pitch().is_multiple_of(size_of::<f32>())
    {
        let [first, _] =
            [lines.start, lines.end - 1].map(|line| matrix.address(line, inputs.start, inputs.len()));
        return Lines::evenly_spaced(first.cast(), matrix.pitch() / size_of::<f32>());
    }
    for (lane, staging) in staging[..STAGING].chunks_exact_mut(STAGING_PITCH).take(count).enumerate() {
        starts[lane] = if lane >= lines.len() {
            starts[lane - 1]
        } else if source == Source::InPlace {
            matrix.address(operand.stored_line(lines.start + lane), inputs.start, inputs.len()).cast()
        } else {
            let line = lines.start + lane;
            match &operand.quantized {
                Some(quantized) => quantized.read::<S, BF16_DOT>(simd, line, inputs.clone(), staging),
                None if BF16_DOT => {
                    let codes = bytemuck::cast_slice_mut(&mut staging[..span.len()]);
                    outlined!(simd, operand.read_codes(line, inputs.start, codes));
                }
                None => outlined!(simd, operand.read(simd, line, span.start, &mut staging[..span.len()])),
            }
            staging.as_ptr()
        };
    }
    Lines { starts, step: 1, pitch: (source != Source::InPlace && is_whole).then_some(STAGING_PITCH) }
}

/// `panel[vector * stride + word * LANES + lane]` gets that word of `span` of that line of `lines`. Spare lanes hold
/// some numbers.
#[inline(never)]
pub(crate) fn pack<S: Simd, const BF16_DOT: bool>(
    simd: S,
    operand: &Operand<'_>,
    lines: Range<usize>,
    span: Range<usize>,
    (panel, stride): (&mut [f32], usize),
    staging: &mut [f32],
) {
    if operand.source(BF16_DOT) == Source::Columns {
        return pack_columns::<S, BF16_DOT>(simd, operand, lines, span, panel, stride);
    }
    for (vector, first) in lines.clone().step_by(S::LANES).enumerate() {
        let own = first..lines.end.min(first + S::LANES);
        let Lines { starts, .. } = lines_of::<S, BF16_DOT>(simd, operand, own, span.clone(), staging);
        let (packed, whole) = (&mut panel[vector * stride..][..span.len() * S::LANES], span.len() / S::LANES);
        // SAFETY: each line has the span's words, and all writes are inside `packed` as it was just cut.
        outlined!(simd, unsafe {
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

/// `lines[line * pitch + word]` gets that word of `span` of each line of a column-major operand in bf16. It may also
/// write the lines and the words up to a multiple of `LANES`.
#[inline(never)]
pub(crate) fn transpose_columns<S: Simd>(
    simd: S,
    operand: &Operand<'_>,
    span: Range<usize>,
    (lines, pitch): (&mut [f32], usize),
    staging: &mut [f32],
) {
    let (count, size) = (operand.matrix.rows(), S::LANES * S::LANES);
    assert!(count.div_ceil(S::LANES) * size <= staging.len());
    for first in span.clone().step_by(S::LANES) {
        pack_columns::<S, true>(
            simd,
            operand,
            0..count,
            first..span.end.min(first + S::LANES),
            staging,
            size,
        );
        // SAFETY: each load and store is of a slice that was cut to a vector.
        outlined!(simd, unsafe {
            for (packed, line) in staging.chunks_exact(size).zip((0..count).step_by(S::LANES)) {
                let mut square = [simd.splat(0.0); MAX_LANES];
                for (vector, from) in square.iter_mut().zip(packed.chunks_exact(S::LANES)) {
                    *vector = simd.load(from.as_ptr());
                }
                simd.transpose(&mut square);
                let to = lines[line * pitch + first - span.start..][..(S::LANES - 1) * pitch + S::LANES]
                    .as_mut_ptr();
                for (offset, &vector) in square[..S::LANES].iter().enumerate() {
                    simd.store(to.add(offset * pitch), vector);
                }
            }
        });
    }
}

/// [`pack`] for a column-major operand, which needs no transposes.
#[inline(never)]
fn pack_columns<S: Simd, const BF16_DOT: bool>(
    simd: S,
    operand: &Operand<'_>,
    lines: Range<usize>,
    span: Range<usize>,
    panel: &mut [f32],
    stride: usize,
) {
    if let Some(quantized) = &operand.quantized {
        return pack_quantized_columns::<S, BF16_DOT>(simd, quantized, lines, span, panel, stride);
    }
    let (stored, inputs, vectors) =
        (operand.matrix.transposed(), operand.inputs(), lines.len().div_ceil(S::LANES));
    assert!(vectors == 0 || (vectors - 1) * stride + span.len() * S::LANES <= panel.len());
    // Set if whole vectors can be loaded from the rows.
    let dtype = WideFloat::of(stored.dtype()).filter(|_| stored.has_contiguous_rows());
    // A closure here is not inlined.
    macro_rules! row_of {
        ($input:expr) => {
            stored.address(operand.stored_input($input.min(inputs - 1)), lines.start, lines.len())
        };
    }
    outlined!(
        simd,
        for word in span.clone() {
            let (input, to) =
                (word << u8::from(BF16_DOT), panel[(word - span.start) * S::LANES..].as_mut_ptr());
            let whole = if dtype.is_some() && input + usize::from(BF16_DOT) < inputs {
                lines.len() / S::LANES
            } else {
                0
            };
            macro_rules! each {
            ($element:ty, |$low:ident, $high:pat_param| $vector:expr) => {{
                let rows = [input, input + usize::from(BF16_DOT)];
                let own = [row_of!(rows[0]), row_of!(rows[1])];
                let upcoming = [row_of!(rows[0] + ROWS_AHEAD), row_of!(rows[1] + ROWS_AHEAD)];
                for vector in 0..whole {
                    let offset = vector * S::LANES * size_of::<$element>();
                    if offset.is_multiple_of(CACHE_LINE) {
                        upcoming[..=usize::from(BF16_DOT)].iter().for_each(|row| prefetch(row.wrapping_add(offset)));
                    }
                    let [$low, $high] = own.map(|row| row.wrapping_add(offset).cast::<$element>());
                    // SAFETY: `address` checked that both rows have the lines, and the panel's size was asserted.
                    unsafe { simd.store(to.add(vector * stride), $vector) };
                }
            }};
        }
            match dtype.filter(|_| whole > 0) {
                None => {}
                Some(WideFloat::BF16) if BF16_DOT => each!(u16, |low, high| simd.interleave_bf16(low, high)),
                Some(WideFloat::F16 | WideFloat::F32) if BF16_DOT => {
                    unreachable!("callers check `suits_bf16_dot`")
                }
                Some(WideFloat::BF16) => each!(u16, |row, _| simd.load_bf16(row)),
                Some(WideFloat::F16) => each!(u16, |row, _| simd.load_f16(row)),
                Some(WideFloat::F32) => each!(f32, |row, _| simd.load(row)),
            }
            for vector in whole..vectors {
                let first = lines.start + vector * S::LANES;
                let words =
                    read_word::<S, BF16_DOT>(simd, operand, input, first..lines.end.min(first + S::LANES));
                // SAFETY: the panel's size was asserted.
                unsafe { simd.store(to.add(vector * stride), words) };
            }
        }
    );
}

/// [`pack_columns`] for transposed quantised weights. Each stored row is an input, and is dequantised once for all
/// lines.
fn pack_quantized_columns<S: Simd, const BF16_DOT: bool>(
    simd: S,
    weights: &QuantizedMatrix<'_>,
    lines: Range<usize>,
    span: Range<usize>,
    panel: &mut [f32],
    stride: usize,
) {
    let (mut rows, vectors) = ([[0.0; MAX_WEIGHT_ROWS]; 2], lines.len().div_ceil(S::LANES));
    let inputs_per_word = 1 + usize::from(BF16_DOT);
    assert!(vectors * S::LANES <= MAX_WEIGHT_ROWS);
    assert!(vectors == 0 || (vectors - 1) * stride + span.len() * S::LANES <= panel.len());
    outlined!(
        simd,
        for word in span.clone() {
            for (input, row) in (word * inputs_per_word..).zip(&mut rows[..inputs_per_word]) {
                weights.prefetch(input + ROWS_AHEAD, &lines);
                if input < weights.rows() {
                    weights.read::<S, BF16_DOT>(simd, input, lines.clone(), row);
                } else {
                    // An odd last input is paired with zero.
                    row.fill(0.0);
                }
            }
            let (low, high, to) = (rows[0].as_ptr(), rows[1].as_ptr(), panel.as_mut_ptr());
            for vector in 0..vectors {
                let line = vector * S::LANES;
                // SAFETY: the sizes of the rows and of the panel were asserted.
                unsafe {
                    let words = match BF16_DOT {
                        true => {
                            simd.interleave_bf16(low.cast::<u16>().add(line), high.cast::<u16>().add(line))
                        }
                        false => simd.load(low.add(line)),
                    };
                    simd.store(to.add(vector * stride + (word - span.start) * S::LANES), words);
                }
            }
        }
    );
}

/// The word that starts at `input`, for up to `LANES` `lines`. An odd last input is paired with zero.
#[inline(always)]
fn read_word<S: Simd, const BF16_DOT: bool>(
    simd: S,
    operand: &Operand<'_>,
    input: usize,
    lines: Range<usize>,
) -> S::Vector {
    let (stored, row, mut all) =
        (operand.matrix.transposed(), operand.stored_input(input), [0.0f32; MAX_LANES]);
    let lanes = &mut all[..lines.len()];
    if BF16_DOT {
        stored.merge_raw(row, lines.start, lanes, |_, low: u16| f32::from_bits(low.into()));
    } else {
        stored.read(simd, row, lines.start, lanes);
    }
    if BF16_DOT && input + 1 < operand.inputs() {
        let join = |low: f32, high: u16| f32::from_bits(low.to_bits() | u32::from(high) << 16);
        stored.merge_raw(operand.stored_input(input + 1), lines.start, lanes, join);
    }
    // SAFETY: `all` holds a vector.
    unsafe { simd.load(all.as_ptr()) }
}
