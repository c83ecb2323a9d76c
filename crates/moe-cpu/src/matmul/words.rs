//! Bringing operands to the micro-kernel's form: runs of words, and for tokens words by lanes.

use std::ops::Range;

use moe_core::DType;

use super::packed::PackedMatrix;
use super::rows::Tokens;
use crate::matrix::Matrix;
use crate::memory::CACHE_LINE;
use crate::simd::{MAX_LANES, Simd, prefetch};

/// The inputs taken at a time, in words.
pub(crate) const BLOCK_WORDS: usize = 512;

/// One side of a product: lines of inputs.
#[derive(Clone, Copy)]
pub(crate) struct Operand<'a> {
    /// `[lines, inputs]`, but for the axis that is gathered.
    pub matrix: Matrix<'a>,
    /// Set for quantised weights. `matrix` is then their codes.
    pub packed: Option<PackedMatrix<'a>>,
    line_tokens: Option<Tokens<'a>>,
    input_tokens: Option<Tokens<'a>>,
}

impl<'a> Operand<'a> {
    /// Each row of `matrix` is a line; or with `tokens`, each of their rows.
    pub fn rows(matrix: Matrix<'a>, tokens: Option<Tokens<'a>>) -> Self {
        Self { matrix, packed: None, line_tokens: tokens, input_tokens: None }
    }

    /// Each row of `matrix` is an input; or with `tokens`, each of their rows.
    pub fn columns(matrix: Matrix<'a>, tokens: Option<Tokens<'a>>) -> Self {
        Self { matrix: matrix.transposed(), packed: None, line_tokens: None, input_tokens: tokens }
    }

    pub fn packed(packed: PackedMatrix<'a>) -> Self {
        Self { packed: Some(packed), ..Self::rows(packed.codes, None) }
    }

    /// Whether each line is a contiguous row.
    pub fn has_stored_lines(&self) -> bool {
        self.input_tokens.is_none()
            && self.matrix.has_contiguous_rows()
            && self.packed.is_none_or(|packed| !packed.is_transposed)
    }

    pub fn inputs(&self) -> usize {
        self.input_tokens.map_or(self.matrix.columns, |tokens| tokens.pair_of_row.len())
    }

    pub fn source(&self, pairs: bool) -> Source {
        if let Some(packed) = &self.packed {
            return if packed.is_transposed { Source::Columns } else { Source::Decoded };
        }
        let matrix = &self.matrix;
        let holds_words = if pairs { matrix.columns.is_multiple_of(2) } else { matrix.dtype == DType::F32 };
        let is_column_major = !matrix.has_contiguous_rows() && matrix.transposed().has_contiguous_rows();
        if self.input_tokens.is_some() || (is_column_major && self.line_tokens.is_none()) {
            Source::Columns
        } else if matrix.has_contiguous_rows() && holds_words {
            Source::InPlace
        } else {
            Source::Converted
        }
    }

    /// Whether it can be taken as pairs of bf16.
    pub fn gives_pairs(&self) -> bool {
        match &self.packed {
            Some(packed) => !packed.is_transposed && packed.columns.is_multiple_of(2),
            None => self.matrix.dtype == DType::BF16 && self.source(true) != Source::Converted,
        }
    }

    #[inline(always)]
    pub fn stored_line(&self, line: usize) -> usize {
        self.line_tokens.map_or(line, |tokens| tokens.of(line))
    }

    #[inline(always)]
    fn stored_input(&self, input: usize) -> usize {
        self.input_tokens.map_or(input, |tokens| tokens.of(input))
    }
}

/// Where the lines of an operand come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    /// The matrix holds them as words.
    InPlace,
    /// It is column-major, so adjacent lines are read together and transposed.
    Columns,
    /// Each is converted to f32. This cannot give pairs.
    Converted,
    /// Each is decoded from a packed row.
    Decoded,
}

/// The words `span` of `LANES` lines: each of `lines`, and then the last again. Unless they are in place, they are
/// in `staging`.
#[inline(always)]
pub(crate) fn words_of<S: Simd, const PAIRS: bool>(
    simd: S,
    (operand, source): (&Operand<'_>, Source),
    lines: Range<usize>,
    span: Range<usize>,
    staging: &mut [f32],
) -> [*const f32; MAX_LANES] {
    let matrix = &operand.matrix;
    if source == Source::Columns {
        transpose_columns::<S, PAIRS>(simd, operand, lines.start, lines.len(), span.clone(), staging);
    }
    let mut words = [std::ptr::null(); MAX_LANES];
    for (lane, staging) in staging.chunks_exact_mut(BLOCK_WORDS).take(S::LANES).enumerate() {
        words[lane] = match source {
            _ if lane >= lines.len() => words[lane - 1],
            Source::InPlace => matrix
                .run(
                    operand.stored_line(lines.start + lane),
                    span.start << u8::from(PAIRS),
                    span.len() << u8::from(PAIRS),
                )
                .cast(),
            Source::Columns => staging.as_ptr(),
            Source::Decoded => {
                let (packed, columns) = (
                    operand.packed.as_ref().expect("it is the source"),
                    span.start << u8::from(PAIRS)..span.end << u8::from(PAIRS),
                );
                simd.run(
                    #[inline(always)]
                    || packed.read::<S, PAIRS>(simd, lines.start + lane, columns, staging),
                );
                staging.as_ptr()
            }
            Source::Converted => {
                matrix.read(
                    simd,
                    operand.stored_line(lines.start + lane),
                    span.start,
                    &mut staging[..span.len()],
                );
                staging.as_ptr()
            }
        };
    }
    words
}

/// Row `lane` of `staging` gets the words `span` of line `first + lane`, for `count` lanes.
#[inline(always)]
fn transpose_columns<S: Simd, const PAIRS: bool>(
    simd: S,
    operand: &Operand<'_>,
    first: usize,
    count: usize,
    span: Range<usize>,
    staging: &mut [f32],
) {
    let staging = &mut staging[..S::LANES * BLOCK_WORDS];
    for start in (0..span.len().min(BLOCK_WORDS)).step_by(S::LANES) {
        let mut square = [simd.splat(0.0); MAX_LANES];
        for (vector, word) in square[..S::LANES].iter_mut().zip(span.start + start..span.end) {
            *vector = read_word::<S, PAIRS>(simd, operand, word, first, count);
        }
        simd.transpose(&mut square);
        for (lane, &vector) in square[..S::LANES].iter().enumerate() {
            // SAFETY: `start` is a multiple of `LANES` below `BLOCK_WORDS`, so the vector lies inside its row.
            unsafe { simd.store(staging.as_mut_ptr().add(lane * BLOCK_WORDS + start), vector) };
        }
    }
}

/// One word for each of `count` lines from `first` on. An odd last input is paired with zero.
#[inline(always)]
fn read_word<S: Simd, const PAIRS: bool>(
    simd: S,
    operand: &Operand<'_>,
    word: usize,
    first: usize,
    count: usize,
) -> S::Vector {
    if let Some(packed) = operand.packed.as_ref().filter(|_| !PAIRS) {
        return packed.vector(simd, word, first);
    }
    let (stored, input) = (operand.matrix.transposed(), word << u8::from(PAIRS));
    let has_pair = PAIRS && input + 1 < operand.inputs();
    let run = |input| {
        let start = stored.run(operand.stored_input(input), first, count);
        // The hardware follows too few streams to guess that this row's next lines are wanted.
        prefetch(start.wrapping_add(CACHE_LINE));
        start
    };
    if count == S::LANES && stored.has_contiguous_rows() && has_pair == PAIRS {
        // SAFETY: `run` checked that each row has a vector of elements, and the dtype says of which size.
        unsafe {
            match stored.dtype {
                DType::BF16 if PAIRS => return simd.load_pairs(run(input).cast(), run(input + 1).cast()),
                DType::BF16 => return simd.load_bf16(run(input).cast()),
                DType::F16 => return simd.load_f16(run(input).cast()),
                DType::F32 => return simd.load(run(input).cast()),
                _ => {}
            }
        }
    }
    let mut all = [0.0f32; MAX_LANES];
    let lanes = &mut all[..count];
    if PAIRS {
        stored.merge_raw(operand.stored_input(input), first, lanes, |_, low: u16| f32::from_bits(low.into()));
    } else {
        stored.read(simd, operand.stored_input(input), first, lanes);
    }
    if has_pair {
        let join = |low: f32, high: u16| f32::from_bits(low.to_bits() | u32::from(high) << 16);
        stored.merge_raw(operand.stored_input(input + 1), first, lanes, join);
    }
    // SAFETY: `all` holds a vector.
    unsafe { simd.load(all.as_ptr()) }
}

/// `packed[word][lane] = sources[lane][word]`.
///
/// # Safety
/// The first `LANES` sources must have `words` words each.
#[inline(always)]
pub(crate) unsafe fn pack<S: Simd>(
    simd: S,
    sources: &[*const f32; MAX_LANES],
    words: usize,
    packed: &mut [f32],
) {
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
