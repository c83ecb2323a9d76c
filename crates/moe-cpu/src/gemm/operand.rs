//! The two sides of a product, however they are stored.

use moe_core::contract::SCALE_BLOCK;
use moe_core::{DType, Result, Weights};

use super::rows::Tokens;
use crate::Cpu;
use crate::formats::QuantizedMatrix;
use crate::matrix::Matrix;
use crate::simd::Simd;
use crate::simd::floats::E4M3;

/// One side of a product: lines of inputs.
#[derive(Clone, Copy)]
pub(crate) struct Operand<'a> {
    /// `[lines, inputs]`, but for the axis that is gathered.
    pub matrix: Matrix<'a>,
    /// Set for quantised weights. `matrix` is then their codes.
    pub quantized: Option<QuantizedMatrix<'a>>,
    /// Set for FP8 rows: `[lines, blocks of 128]`, stored as `matrix` is. That is then their E4M3 codes.
    pub scales: Option<Matrix<'a>>,
    line_tokens: Option<Tokens<'a>>,
    input_tokens: Option<Tokens<'a>>,
}

impl<'a> Operand<'a> {
    /// Each row of `matrix` is a line; or with `tokens`, each of their rows.
    pub fn rows(matrix: Matrix<'a>, tokens: Option<Tokens<'a>>) -> Self {
        Self { matrix, quantized: None, scales: None, line_tokens: tokens, input_tokens: None }
    }

    /// Each row of `matrix` is an input; or with `tokens`, each of their rows.
    pub fn columns(matrix: Matrix<'a>, tokens: Option<Tokens<'a>>) -> Self {
        Self {
            matrix: matrix.transposed(),
            quantized: None,
            scales: None,
            line_tokens: None,
            input_tokens: tokens,
        }
    }

    /// One expert's matrix. The weights may not be composite.
    pub fn weights(weights: Weights<'a, Cpu>, expert: usize) -> Result<Self> {
        if let Weights::Dense(view) = weights {
            return Ok(Self::rows(Matrix::new(view.select(expert)?), None));
        }
        let quantized = QuantizedMatrix::new(weights, expert)?;
        Ok(Self { quantized: Some(quantized), ..Self::rows(quantized.codes(), None) })
    }

    /// Its blocks, if they are transposed: their rows are inputs, and each block spans many lines.
    pub fn transposed_blocks(&self) -> Option<&QuantizedMatrix<'a>> {
        self.quantized.as_ref().filter(|quantized| quantized.is_transposed())
    }

    /// Whether one GEMV kernel reads both this and `other`.
    pub fn is_stored_like(&self, other: &Self) -> bool {
        let encoding = |operand: &Self| {
            (
                operand.matrix.dtype(),
                operand.quantized.map(|quantized| {
                    (quantized.format(), quantized.splits_nibbles(), quantized.is_interleaved())
                }),
            )
        };
        encoding(self) == encoding(other)
    }

    /// Whether each line is a contiguous row.
    pub fn has_stored_lines(&self) -> bool {
        self.input_tokens.is_none()
            && self.matrix.has_contiguous_rows()
            && self.quantized.is_none_or(|quantized| !quantized.is_transposed())
    }

    pub fn inputs(&self) -> usize {
        self.input_tokens.map_or(self.matrix.columns(), |tokens| tokens.pair_of_row.len())
    }

    /// Whether its lines are gathered.
    pub fn has_scattered_lines(&self) -> bool {
        self.line_tokens.is_some()
    }

    /// Whether its inputs are gathered.
    pub fn has_scattered_inputs(&self) -> bool {
        self.input_tokens.is_some()
    }

    pub fn source(&self, bf16_dot: bool) -> Source {
        if let Some(quantized) = &self.quantized {
            return if quantized.is_transposed() { Source::Columns } else { Source::Dequantized };
        }
        if self.scales.is_some() {
            return Source::Converted;
        }
        let matrix = &self.matrix;
        let holds_words = if bf16_dot {
            matrix.dtype() == DType::BF16 && matrix.columns().is_multiple_of(2)
        } else {
            matrix.dtype() == DType::F32
        };
        let is_column_major = !matrix.has_contiguous_rows() && matrix.transposed().has_contiguous_rows();
        if self.input_tokens.is_some() || (is_column_major && self.line_tokens.is_none()) {
            Source::Columns
        } else if matrix.has_contiguous_rows() && holds_words {
            Source::InPlace
        } else {
            Source::Converted
        }
    }

    /// Whether it can be multiplied by the BF16 dot product.
    pub fn suits_bf16_dot(&self) -> bool {
        match &self.quantized {
            Some(quantized) => quantized.is_transposed() || quantized.columns().is_multiple_of(2),
            None if self.scales.is_some() => self.matrix.columns().is_multiple_of(2),
            None => self.matrix.dtype() == DType::BF16 && self.source(true) != Source::Converted,
        }
    }

    /// Fills `values` from input `start` of `line` on. It may not be quantised weights, or have scattered inputs.
    #[inline(always)]
    pub fn read<S: Simd>(&self, simd: S, line: usize, start: usize, values: &mut [f32]) {
        let row = self.stored_line(line);
        self.matrix.read(simd, row, start, values);
        let Some(scales) = &self.scales else { return };
        let (head, rest) = values.split_at_mut(values.len().min(start.next_multiple_of(SCALE_BLOCK) - start));
        let blocks = [head].into_iter().filter(|head| !head.is_empty()).chain(rest.chunks_mut(SCALE_BLOCK));
        for (values, block) in blocks.zip(start / SCALE_BLOCK..) {
            let scale = scales.float(row, block);
            values.iter_mut().for_each(|value| *value *= scale);
        }
    }

    /// [`read`](Self::read) for the codes of FP8 rows, without their scales, as the bits of bf16.
    #[inline(always)]
    pub fn read_codes(&self, line: usize, start: usize, codes: &mut [u16]) {
        self.matrix.merge_raw(self.stored_line(line), start, codes, |_, code| {
            (E4M3.decode(code).to_bits() >> 16) as u16
        });
    }

    /// See [`QuantizedMatrix::without_fp8_scales`].
    pub fn without_fp8_scales(&self) -> Self {
        Self { quantized: self.quantized.map(QuantizedMatrix::without_fp8_scales), ..*self }
    }

    /// What [`without_fp8_scales`](Self::without_fp8_scales) leaves out of this `block` of 128 inputs of `line`.
    #[inline(always)]
    pub fn fp8_scale(&self, line: usize, block: usize) -> f32 {
        self.quantized.as_ref().map_or(1.0, |quantized| quantized.fp8_scale(line, block))
    }

    #[inline(always)]
    pub fn stored_line(&self, line: usize) -> usize {
        self.line_tokens.map_or(line, |tokens| tokens.of(line))
    }

    #[inline(always)]
    pub fn stored_input(&self, input: usize) -> usize {
        self.input_tokens.map_or(input, |tokens| tokens.of(input))
    }
}

/// Where the lines of an operand come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    /// The matrix holds them as words.
    InPlace,
    /// It is column-major, so adjacent lines are read together.
    Columns,
    /// Each is converted to f32. For the BF16 dot product, only FP8 rows are converted: to their bare codes.
    Converted,
    /// Each is dequantised from a row of blocks.
    Dequantized,
}
