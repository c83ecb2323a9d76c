//! One expert's quantised matrix, and reading its rows as floats.

use std::ops::Range;

use moe_core::internal::Format;
use moe_core::{Packed, Result};

use super::{Blocks, MAX_BLOCK, MAX_CODE_BYTES, dequantizer};
use crate::Cpu;
use crate::matrix::Matrix;
use crate::simd::Simd;

/// One expert's matrix, as it is stored.
#[derive(Clone, Copy)]
pub(crate) struct QuantizedMatrix<'a> {
    format: Format,
    codes: Matrix<'a>,
    scales: Matrix<'a>,
    rows_per_scale_log2: u32,
    columns: usize,
    is_transposed: bool,
}

impl<'a> QuantizedMatrix<'a> {
    pub fn new(packed: Packed<'a, Cpu>, expert: usize) -> Result<Self> {
        Ok(Self {
            format: Format::of(packed.packing()),
            codes: Matrix::new(packed.codes().select(expert)?),
            scales: Matrix::new(packed.scales().select(expert)?),
            rows_per_scale_log2: packed.rows_per_scale().ilog2(),
            columns: packed.stored_shape()[2],
            is_transposed: packed.is_transposed(),
        })
    }

    pub fn format(&self) -> Format {
        self.format
    }

    pub fn codes(&self) -> Matrix<'a> {
        self.codes
    }

    /// The weights in a stored row.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The bytes of codes in a stored row.
    pub fn row_bytes(&self) -> usize {
        self.codes.columns() * self.codes.dtype().size()
    }

    /// Whether the stored rows are inputs rather than outputs.
    pub fn is_transposed(&self) -> bool {
        self.is_transposed
    }

    /// The blocks of a stored row.
    #[inline(always)]
    pub fn blocks(&self, row: usize) -> Blocks {
        Blocks {
            codes: self.codes.address(row, 0, 0),
            scales: self.scales.address(row >> self.rows_per_scale_log2, 0, 0),
        }
    }

    /// Fills the start of `words` with any `columns` of a stored row: as f32, or with `BF16` rounded to that.
    #[inline(always)]
    pub fn read<S: Simd, const BF16: bool>(
        &self,
        simd: S,
        row: usize,
        columns: Range<usize>,
        words: &mut [f32],
    ) {
        assert!(columns.end <= self.columns);
        let (size, block_log2) = (weight_size(BF16), self.format.block().trailing_zeros());
        let out = &mut bytemuck::cast_slice_mut::<_, u8>(words)[..columns.len() * size];
        let mut column = columns.start;
        while column < columns.end {
            let (index, rest) = (column >> block_log2, &mut out[(column - columns.start) * size..]);
            let whole = if index << block_log2 == column { (columns.end - column) >> block_log2 } else { 0 };
            column += if whole > 0 {
                let blocks = self.blocks(row).skip_in(self.format, index);
                // SAFETY: these blocks lie within `columns`, which both the row and `rest` were checked to hold.
                unsafe { dequantizer::<S, BF16>(self.format)(simd, blocks, whole, rest.as_mut_ptr()) };
                whole << block_log2
            } else {
                self.read_within_block::<S, BF16>(simd, row, column, rest)
            };
        }
    }

    /// Reads from `column` to the end of its block or of `out`, and returns the number of weights.
    #[inline(never)]
    fn read_within_block<S: Simd, const BF16: bool>(
        &self,
        simd: S,
        row: usize,
        column: usize,
        out: &mut [u8],
    ) -> usize {
        assert!(column < self.columns);
        let (size, block, code_bytes) = (weight_size(BF16), self.format.block(), self.format.code_bytes());
        let (index, within) = (column / block, column % block);
        let stored = self.blocks(row).skip_in(self.format, index);
        // A row's last block may be short, so the decoder gets a padded copy of the codes.
        let (mut codes, mut weights) = ([0; MAX_CODE_BYTES], [0.0f32; MAX_BLOCK]);
        let present = code_bytes.min(self.row_bytes() - index * code_bytes);
        // SAFETY: the row has this block's scales and `present` bytes of its codes. Both buffers hold any block.
        unsafe {
            stored.codes.copy_to_nonoverlapping(codes.as_mut_ptr(), present);
            let padded = Blocks { codes: codes.as_ptr(), ..stored };
            dequantizer::<S, BF16>(self.format)(simd, padded, 1, weights.as_mut_ptr().cast());
        }
        let bytes = out.len().min((block - within) * size);
        out[..bytes].copy_from_slice(&bytemuck::cast_slice(&weights)[within * size..][..bytes]);
        bytes / size
    }
}

const fn weight_size(is_bf16: bool) -> usize {
    if is_bf16 { size_of::<u16>() } else { size_of::<f32>() }
}

#[cfg(test)]
mod tests {
    use moe_core::{Tensor, bf16};

    use super::*;
    use crate::reference;
    use crate::simd::Portable;

    /// Two rows of arbitrary bytes. Those of the scales are small, which keeps every format's weights finite.
    fn planes(format: Format) -> Result<[Tensor<Cpu>; 2]> {
        let [(code_dtype, codes), (scale_dtype, scales)] = format.packing().parts();
        // FP8 alone may end in a short block.
        let missing = if format == Format::Fp8 { 37 } else { 0 };
        let plane = |dtype: moe_core::DType, length: usize, byte: fn(usize) -> usize| {
            let bytes: Vec<u8> = (0..2 * length * dtype.size()).map(|index| byte(index) as u8).collect();
            Tensor::from_bytes(&Cpu::new(), dtype, &bytes, &[1, 2, length])
        };
        Ok([
            plane(code_dtype, 3 * codes - missing, |index| index * 89 % 127 + index / 3 % 2 * 128)?,
            plane(scale_dtype, 3 * scales, |index| 50 + index * 7 % 20)?,
        ])
    }

    #[test]
    fn any_columns_are_read_and_nothing_else_is_written() -> Result<()> {
        const GUARD: f32 = 12345.0;
        for &format in Format::ALL {
            let [codes, scales] = planes(format)?;
            let packed = Packed::new(format.packing(), &codes, &scales)?;
            let (matrix, expected) = (QuantizedMatrix::new(packed, 0)?, reference::unpack::<f32>(packed)?);
            let (block, end) = (format.block(), matrix.columns());
            for columns in [0..end, 2..end, block..2 * block, block / 2..end - 5, 3..9, end - 1..end, 7..7] {
                let wanted: Vec<f32> = columns.clone().map(|column| expected[[0, 1, column]]).collect();
                let mut words = vec![GUARD; end + block];
                matrix.read::<_, false>(Portable, 1, columns.clone(), &mut words[block..][..columns.len()]);
                assert_eq!(words[block..][..columns.len()], wanted, "{format:?} {columns:?}");
                assert!(
                    words[..block].iter().chain(&words[block + columns.len()..]).all(|&word| word == GUARD)
                );

                matrix.read::<_, true>(Portable, 1, columns.clone(), &mut words);
                let rounded: Vec<bf16> = wanted.into_iter().map(bf16::from_f32).collect();
                assert_eq!(
                    bytemuck::cast_slice::<_, bf16>(&words)[..columns.len()],
                    rounded,
                    "{format:?} {columns:?}"
                );
            }
        }
        Ok(())
    }
}
