//! One expert's quantised matrix, and reading its rows as floats or as integers.

use std::ops::Range;

use moe_core::internal::{Format, GgufOrder};
use moe_core::{Packed, Repacked, Result, View, Weights};

use super::interleaved::{GATHERED_WEIGHTS, Gathered, PANEL, Plane};
use super::{
    Blocks, Decoder, Integers, MAX_BLOCK, MAX_CODE_BYTES, Strip, Unpacked, block_bytes, block_length,
    dequantizer, integers, unpacker,
};
use crate::matrix::{Matrix, elements};
use crate::memory::CACHE_LINE;
use crate::simd::{Simd, prefetch};
use crate::{Cpu, unsupported};

/// One expert's matrix, as it is stored: in two planes, in GGUF's blocks, or [interleaved](super::interleaved).
#[derive(Clone, Copy)]
pub(crate) struct QuantizedMatrix<'a> {
    format: Format,
    /// With GGUF's blocks, both are the whole matrix.
    codes: Matrix<'a>,
    scales: Matrix<'a>,
    /// The bytes in a row before the codes and the scales of its first block.
    starts: [usize; 2],
    /// See [`Blocks::strides`].
    strides: [usize; 2],
    block_log2: u32,
    rows_per_scale_log2: u32,
    columns: usize,
    has_row_factor: bool,
    splits_nibbles: bool,
    is_transposed: bool,
    /// The bytes of both planes, if they are interleaved. A row of `codes` or `scales` is then only that row's share of
    /// its panel, which is good for prefetching.
    interleaved: Option<&'a [u8]>,
}

impl<'a> QuantizedMatrix<'a> {
    pub fn new(weights: Weights<'a, Cpu>, expert: usize) -> Result<Self> {
        match weights {
            Weights::Packed(packed) => Self::in_planes(packed, expert),
            Weights::Blocks(blocks) => Self::in_gguf(blocks, expert),
            Weights::Repacked(repacked) => Self::in_panels(repacked, expert),
            _ => Err(unsupported("grouped_matmul", "these weights")),
        }
    }

    fn in_planes(packed: Packed<'a, Cpu>, expert: usize) -> Result<Self> {
        let format = Format::of(packed.packing());
        Ok(Self {
            format,
            codes: Matrix::new(packed.codes().select(expert)?),
            scales: Matrix::new(packed.scales().select(expert)?),
            starts: [0, format.scale_header_bytes()],
            strides: block_bytes(format),
            block_log2: block_length(format).ilog2(),
            rows_per_scale_log2: packed.rows_per_scale().ilog2(),
            columns: packed.stored_shape()[2],
            has_row_factor: format.row().row_factor.is_some(),
            splits_nibbles: false,
            is_transposed: packed.is_transposed(),
            interleaved: None,
        })
    }

    fn in_gguf(blocks: moe_core::Blocks<'a, Cpu>, expert: usize) -> Result<Self> {
        let (format, bytes) = (Format::of(blocks.packing()), Matrix::new(blocks.bytes().select(expert)?));
        let order = format.row().gguf.expect("the core checks that GGUF has the format").order;
        assert_eq!(format.block(), block_length(format));
        Ok(Self {
            format,
            codes: bytes,
            scales: bytes,
            starts: match order {
                GgufOrder::ScalesFirst | GgufOrder::SplitNibbles => [format.scale_bytes(), 0],
                GgufOrder::ScalesLast => [0, format.code_bytes()],
            },
            strides: [format.block_bytes(); 2],
            block_log2: format.block().ilog2(),
            rows_per_scale_log2: 0,
            columns: blocks.stored_shape()[2],
            has_row_factor: false,
            splits_nibbles: order == GgufOrder::SplitNibbles,
            is_transposed: blocks.is_transposed(),
            interleaved: None,
        })
    }

    fn in_panels(repacked: Repacked<'a, Cpu>, expert: usize) -> Result<Self> {
        let (format, [_, rows, columns]) = (Format::of(repacked.packing()), repacked.stored_shape());
        let [codes, scales] = Plane::if_suited(format, [rows, columns])
            .ok_or_else(|| unsupported("grouped_matmul", "these weights"))?
            .map(|plane| plane.row_bytes);
        let bytes = repacked.bytes().select(expert)?;
        let plane = |start, length| bytes.narrow(0, start, rows * length)?.reshape(&[rows, length]);
        Ok(Self {
            format,
            codes: Matrix::new(plane(0, codes)?),
            scales: Matrix::new(plane(rows * codes, scales)?),
            starts: [0; 2],
            strides: block_bytes(format),
            block_log2: block_length(format).ilog2(),
            rows_per_scale_log2: 0,
            columns,
            has_row_factor: false,
            splits_nibbles: false,
            is_transposed: repacked.is_transposed(),
            interleaved: Some(elements(bytes)),
        })
    }

    /// FP8 weights with every scale one, which makes them exact in bf16. Those of another format stay as they are.
    pub fn without_fp8_scales(self) -> Self {
        if self.format != Format::Fp8 {
            return self;
        }
        let one = View::from_slice(&[1.0f32], &[1, 1]).expect("the shape has one element");
        // Every row and block then reads that one scale.
        Self {
            scales: Matrix::new(one),
            strides: [self.strides[0], 0],
            rows_per_scale_log2: usize::BITS - 1,
            ..self
        }
    }

    /// The scale of a block of FP8 weights, and otherwise one.
    #[inline(always)]
    pub fn fp8_scale(&self, row: usize, block: usize) -> f32 {
        let mut scale = [1.0];
        if self.format == Format::Fp8 && block < self.scales.columns() {
            self.scales.merge_raw(row >> self.rows_per_scale_log2, block, &mut scale, |_, scale| scale);
        }
        scale[0]
    }

    /// See [`Decoder::SPLITS_NIBBLES`].
    pub fn splits_nibbles(&self) -> bool {
        self.splits_nibbles
    }

    pub fn is_interleaved(&self) -> bool {
        self.interleaved.is_some()
    }

    /// Whether `D` decodes its blocks where they lie.
    pub fn is_for<D: Decoder>(&self) -> bool {
        self.format == D::FORMAT && self.splits_nibbles == D::SPLITS_NIBBLES && !self.is_interleaved()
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

    /// The bytes of codes in a stored row. GGUF's scales lie among them, and count too.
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
        let scales = self.scales.address(row >> self.rows_per_scale_log2, 0, 0);
        let mut row_factor = 1.0;
        if self.has_row_factor {
            // SAFETY: in such a format, the core checks that each row of scales starts with the factor.
            row_factor = unsafe { scales.cast::<f32>().read_unaligned() };
        }
        Blocks {
            codes: self.codes.address(row, 0, 0).wrapping_add(self.starts[0]),
            scales: scales.wrapping_add(self.starts[1]),
            strides: self.strides,
            row_factor,
        }
    }

    /// These `columns` of these stored `rows`. It checks that the matrix has them, in the format of `D`, and that they
    /// start with a block. If rows share their scales, all of these must.
    #[inline]
    pub fn strip<D: Decoder>(&'a self, rows: Range<usize>, columns: Range<usize>) -> Strip<'a> {
        assert!(self.is_for::<D>() && rows.end <= self.rows() && columns.end <= self.columns);
        assert!(columns.start.is_multiple_of(1 << self.block_log2));
        assert!(
            self.rows_per_scale_log2 == 0 || (rows.start ^ (rows.end - 1)) >> self.rows_per_scale_log2 == 0
        );
        Strip {
            matrix: self,
            top: rows.start,
            first: self.blocks(rows.start).skip(columns.start >> self.block_log2),
            pitches: self.pitches(),
        }
    }

    /// The bytes from one row's codes and scales to the next row's.
    #[inline(always)]
    pub fn pitches(&self) -> [usize; 2] {
        [self.codes.pitch(), if self.rows_per_scale_log2 > 0 { 0 } else { self.scales.pitch() }]
    }

    /// Where these `rows` of an interleaved matrix start. It checks that they lie in one panel, in the format of `D`.
    #[inline]
    pub fn interleaved_blocks<D: Decoder>(&self, rows: Range<usize>) -> Blocks {
        assert!(
            self.format == D::FORMAT && rows.end <= self.rows() && rows.start % PANEL + rows.len() <= PANEL
        );
        let [codes, scales] =
            self.planes().map(|(plane, bytes)| bytes[plane.offset(rows.start, 0)..].as_ptr());
        Blocks { codes, scales, strides: self.strides, row_factor: 1.0 }
    }

    /// The codes and the scales of an interleaved matrix.
    #[inline(always)]
    fn planes(&self) -> [(Plane, &'a [u8]); 2] {
        let ([codes, scales], bytes) =
            (Plane::both(self.format, self.columns), self.interleaved.expect("the matrix is interleaved"));
        [(codes, bytes), (scales, &bytes[self.rows() * codes.row_bytes..])]
    }

    /// Lends `count` blocks of a stored row, from the `first` on. Of an interleaved matrix they are a copy, which holds
    /// up to [`GATHERED_WEIGHTS`].
    #[inline(always)]
    fn with_blocks(&self, row: usize, [first, count]: [usize; 2], mut visit: impl FnMut(Blocks)) {
        match self.is_interleaved() {
            true => self.with_gathered(row, [first, count], &mut visit),
            false => visit(self.blocks(row).skip(first)),
        }
    }

    #[inline(never)]
    fn with_gathered(&self, row: usize, blocks: [usize; 2], visit: &mut dyn FnMut(Blocks)) {
        assert!(row < self.rows());
        visit(Gathered::new(self.format, self.planes(), row, blocks).blocks());
    }

    /// The stored rows.
    pub fn rows(&self) -> usize {
        self.codes.rows()
    }

    /// Prefetches these `columns` of a stored row, if there is such a row. The hardware cannot follow short pieces of
    /// many rows.
    #[inline(always)]
    pub fn prefetch(&self, row: usize, columns: &Range<usize>) {
        if row < self.rows() {
            let blocks = self.blocks(row).skip(columns.start >> self.block_log2);
            let bytes =
                ((columns.len() * self.strides[0]) >> self.block_log2) + blocks.codes.addr() % CACHE_LINE;
            (0..bytes.div_ceil(CACHE_LINE))
                .for_each(|line| prefetch(blocks.codes.wrapping_add(line * CACHE_LINE)));
            prefetch(blocks.scales);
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
        let (size, block_log2) = (weight_size(BF16), self.block_log2);
        let out = &mut bytemuck::cast_slice_mut::<_, u8>(words)[..columns.len() * size];
        let mut column = columns.start;
        while column < columns.end {
            let (index, rest) = (column >> block_log2, &mut out[(column - columns.start) * size..]);
            let whole = if index << block_log2 == column { (columns.end - column) >> block_log2 } else { 0 };
            let whole = if self.is_interleaved() { whole.min(GATHERED_WEIGHTS >> block_log2) } else { whole };
            column += if whole > 0 {
                // SAFETY: these blocks lie within `columns`, which both the row and `rest` were checked to hold.
                self.with_blocks(row, [index, whole], |blocks| unsafe {
                    self.dequantize::<S, BF16>(simd, blocks, whole, rest.as_mut_ptr());
                });
                whole << block_log2
            } else {
                self.read_within_block::<S, BF16>(simd, row, column, rest)
            };
        }
    }

    pub fn integers(&self) -> Integers {
        integers(self.format)
    }

    /// Unpacks these `columns` of a stored row as integers. They start with a block, and end with one or with the row.
    /// They are at most [`GATHERED_WEIGHTS`].
    ///
    /// # Safety
    /// `to` must have room for them, rounded up to whole blocks.
    #[inline(always)]
    pub unsafe fn unpack<S: Simd>(&self, simd: S, row: usize, columns: Range<usize>, to: &Unpacked) {
        assert!(columns.end <= self.columns && columns.start.is_multiple_of(1 << self.block_log2));
        let whole = columns.len() >> self.block_log2;
        // SAFETY: the row has these blocks, and the caller promises the room.
        self.with_blocks(row, [columns.start >> self.block_log2, whole], |blocks| unsafe {
            unpacker(self)(simd, &blocks, whole, to);
        });
        let done = whole << self.block_log2;
        if done < columns.len() {
            let to = &to.skip(done, self.integers());
            // SAFETY: as above, for the row's short last block.
            self.with_padded_block(row, columns.end - 1, |padded| unsafe {
                unpacker(self)(simd, &padded, 1, to)
            });
        }
    }

    /// Lends the block that holds this `column`. A row's last block may be short, so its codes are a padded copy.
    fn with_padded_block(&self, row: usize, column: usize, mut visit: impl FnMut(Blocks)) {
        assert!(column < self.columns);
        let (index, block) = (column >> self.block_log2, 1 << self.block_log2);
        let present = block.min(self.columns - index * block) * block_bytes(self.format)[0] / block;
        self.with_blocks(row, [index, 1], |stored| {
            let mut codes = [0; MAX_CODE_BYTES];
            // SAFETY: the row has `present` bytes of this block's codes, and the buffer holds any block's.
            unsafe { stored.codes.copy_to_nonoverlapping(codes.as_mut_ptr(), present) };
            visit(Blocks { codes: codes.as_ptr(), ..stored });
        });
    }

    /// See [`dequantize`](super::dequantize), also for safety. The blocks must be in this matrix's format.
    #[inline(always)]
    unsafe fn dequantize<S: Simd, const BF16: bool>(
        &self,
        simd: S,
        blocks: Blocks,
        count: usize,
        to: *mut u8,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            if BF16 {
                dequantizer::<S, true>(self)(simd, blocks, count, to);
            } else {
                dequantizer::<S::Base, false>(self)(simd.base(), blocks, count, to);
            }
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
        let (size, block, mut weights) = (weight_size(BF16), 1 << self.block_log2, [0.0f32; MAX_BLOCK]);
        // SAFETY: the row has this block's scales, and `weights` holds any block.
        self.with_padded_block(row, column, |padded| unsafe {
            self.dequantize::<S, BF16>(simd, padded, 1, weights.as_mut_ptr().cast());
        });
        let within = column % block;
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
        let [(code_dtype, codes), (scale_dtype, _)] = format.packing().parts();
        // FP8 alone may end in a short block.
        let missing = if format == Format::Fp8 { 37 } else { 0 };
        let plane = |dtype: moe_core::DType, length: usize, byte: &dyn Fn(usize) -> usize| {
            let bytes: Vec<u8> = (0..2 * length * dtype.size()).map(|index| byte(index) as u8).collect();
            Tensor::from_bytes(&Cpu::new(), dtype, &bytes, &[1, 2, length])
        };
        // NVFP4's row factor gets few bits, so that its product with a scale is exact.
        let scales = format.scale_row_length(3 * format.block());
        let is_cleared = |index: usize| format == Format::Nvfp4 && index % (scales * scale_dtype.size()) < 2;
        Ok([
            plane(code_dtype, 3 * codes - missing, &|index| index * 89 % 127 + index / 3 % 2 * 128)?,
            plane(scale_dtype, scales, &|index| if is_cleared(index) { 0 } else { 50 + index * 7 % 20 })?,
        ])
    }

    #[test]
    fn any_columns_are_read_and_nothing_else_is_written() -> Result<()> {
        const GUARD: f32 = 12345.0;
        for &format in Format::ALL {
            let [codes, scales] = planes(format)?;
            let packed = Packed::new(format.packing(), &codes, &scales)?;
            let (matrix, expected) =
                (QuantizedMatrix::new(packed.into(), 0)?, reference::unpack::<f32>(packed)?);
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
