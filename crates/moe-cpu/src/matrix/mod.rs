//! Strided matrices of any dtype, read a part of a row at a time.

mod contiguous;
mod slice;
mod write;

use std::marker::PhantomData;

use moe_core::internal::{ElementType, WideFloat};
use moe_core::{DType, Layout, View, f16};

pub(crate) use contiguous::{elements, elements_mut, indices, indices_mut, row_ranges};
pub(crate) use slice::VectorSlice;
pub(crate) use write::MatrixMut;

use crate::Cpu;
use crate::simd::floats::{E4M3, E5M2, decode_bf16};
use crate::simd::{Simd, outlined};

/// The first matrix of a view; a vector is a single row. Its methods check their indices against its fields, which is
/// why those are private.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    data: *const u8,
    dtype: DType,
    rows: usize,
    columns: usize,
    /// In elements.
    row_stride: usize,
    column_stride: usize,
    memory: PhantomData<&'a [u8]>,
}

// SAFETY: a matrix is a borrow of plain bytes. Writes are `unsafe`, and leave races to their callers.
unsafe impl Send for Matrix<'_> {}
// SAFETY: as above.
unsafe impl Sync for Matrix<'_> {}

impl<'a> Matrix<'a> {
    pub fn new(view: View<'a, Cpu>) -> Self {
        Self::over(view.memory().as_ptr(), view.layout())
    }

    /// The last two axes of `layout`, or its only one as a row.
    fn over(memory: *const u8, layout: &Layout) -> Self {
        let ([rows, columns], [row_stride, column_stride]) = match (layout.shape(), layout.strides()) {
            (&[columns], &[stride]) => ([1, columns], [0, stride]),
            (&[ref leading @ .., rows, columns], &[.., row_stride, column_stride]) => {
                // A view of no matrices has no memory behind its first one.
                ([if leading.contains(&0) { 0 } else { rows }, columns], [row_stride, column_stride])
            }
            _ => unreachable!("the core checks ranks"),
        };
        let (data, dtype) = (memory.wrapping_add(layout.byte_offset()), layout.dtype());
        let column_stride = if columns > 1 { column_stride } else { 1 };
        Self { data, dtype, rows, columns, row_stride, column_stride, memory: PhantomData }
    }

    #[inline(always)]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.rows
    }

    #[inline(always)]
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// This matrix, `elements` further on.
    ///
    /// # Safety
    /// The result must lie inside the same view.
    #[inline(always)]
    pub unsafe fn shifted(self, elements: usize) -> Self {
        Self { data: self.data.wrapping_add(elements * self.dtype.size()), ..self }
    }

    pub fn transposed(self) -> Self {
        let column_stride = if self.rows > 1 { self.row_stride } else { 1 };
        Self { rows: self.columns, columns: self.rows, row_stride: self.column_stride, column_stride, ..self }
    }

    pub fn has_contiguous_rows(&self) -> bool {
        self.column_stride == 1
    }

    /// All its elements, if they are f32 and row-major with no gaps.
    pub fn as_floats(&self) -> Option<&'a [f32]> {
        let (length, is_dense) =
            (self.rows * self.columns, self.has_contiguous_rows() && self.row_stride == self.columns);
        // SAFETY: they are then the view's own elements, which are in bounds, aligned and borrowed.
        (self.dtype == DType::F32 && is_dense && length > 0)
            .then(|| unsafe { std::slice::from_raw_parts(self.data.cast(), length) })
    }

    /// The address of `length` elements from `(row, column)` on. A view's elements are in bounds and aligned, so these are.
    #[inline(always)]
    pub fn address(&self, row: usize, column: usize, length: usize) -> *const u8 {
        assert!(row < self.rows && column.saturating_add(length) <= self.columns);
        self.data.wrapping_add((row * self.row_stride + column * self.column_stride) * self.dtype.size())
    }

    /// The bytes of a `row`, which must be contiguous.
    pub fn row_bytes(&self, row: usize) -> &'a [u8] {
        assert!(self.has_contiguous_rows());
        // SAFETY: `address` checked that they are the view's own elements, which are borrowed.
        unsafe {
            std::slice::from_raw_parts(self.address(row, 0, self.columns), self.columns * self.dtype.size())
        }
    }

    /// The bytes from one row to the next.
    #[inline(always)]
    pub fn pitch(&self) -> usize {
        self.row_stride * self.dtype.size()
    }

    /// `length` elements from `(row, column)` on, if they can be loaded as whole vectors.
    #[inline(always)]
    pub fn vectors<S: Simd>(&self, row: usize, column: usize, length: usize) -> Option<VectorSlice<'a>> {
        let dtype = WideFloat::of(self.dtype)?;
        // SAFETY: `address` checks the range, which is contiguous and borrowed.
        (self.has_contiguous_rows() && length.is_multiple_of(S::LANES))
            .then(|| unsafe { VectorSlice::new(self.address(row, column, length), dtype, length) })
    }

    /// `values[i] = merge(values[i], element (row, column + i))`, for elements stored as `T`.
    #[inline(always)]
    pub fn merge_raw<T: bytemuck::Pod, V: Copy>(
        &self,
        row: usize,
        column: usize,
        values: &mut [V],
        merge: impl Fn(V, T) -> V,
    ) {
        assert_eq!(size_of::<T>(), self.dtype.size());
        let from = self.address(row, column, values.len()).cast::<T>();
        if self.has_contiguous_rows() {
            for (index, value) in values.iter_mut().enumerate() {
                // SAFETY: `address` checked the range. The separate loop lets this one vectorise.
                *value = merge(*value, unsafe { from.add(index).read() });
            }
        } else {
            for (index, value) in values.iter_mut().enumerate() {
                // SAFETY: `address` checked the range.
                *value = merge(*value, unsafe { from.add(index * self.column_stride).read() });
            }
        }
    }

    /// `values[i] = merge(values[i], element (row, column + i))`, for a float dtype.
    #[inline(always)]
    pub fn merge<S: Simd>(
        &self,
        simd: S,
        row: usize,
        column: usize,
        values: &mut [f32],
        merge: impl Fn(f32, f32) -> f32,
    ) {
        match WideFloat::of(self.dtype) {
            Some(WideFloat::F32) => self.merge_raw(row, column, values, merge),
            Some(WideFloat::BF16) => {
                self.merge_raw(row, column, values, |old, bits| merge(old, decode_bf16(bits)))
            }
            Some(WideFloat::F16) | None => {
                // Widening first leaves a plain loop, which the compiler vectorises.
                let mut buffer = [0.0; 128];
                for (index, chunk) in values.chunks_mut(buffer.len()).enumerate() {
                    let (start, wide) = (column + index * buffer.len(), &mut buffer[..chunk.len()]);
                    self.read_any(simd, row, start, wide);
                    chunk.iter_mut().zip(wide).for_each(|(value, wide)| *value = merge(*value, *wide));
                }
            }
        }
    }

    /// Fills `values` from `(row, column)` on, for a float dtype.
    #[inline(always)]
    pub fn read<S: Simd>(&self, simd: S, row: usize, column: usize, values: &mut [f32]) {
        match self.vectors::<S>(row, column, values.len()) {
            Some(slice) => slice.read(simd, values),
            None => self.read_any(simd, row, column, values),
        }
    }

    #[inline(never)]
    fn read_any<S: Simd>(&self, simd: S, row: usize, column: usize, values: &mut [f32]) {
        outlined!(simd, {
            let whole = self.vectors::<S>(row, column, values.len() / S::LANES * S::LANES);
            let (head, rest) = values.split_at_mut(whole.map_or(0, |slice| slice.length()));
            if let Some(slice) = whole {
                slice.read(simd, head);
            }
            self.read_elements(row, column + head.len(), rest);
        });
    }

    #[inline(always)]
    fn read_elements(&self, row: usize, column: usize, values: &mut [f32]) {
        match ElementType::of(self.dtype) {
            ElementType::F32 => self.merge_raw(row, column, values, |_, value| value),
            ElementType::F8E4M3 => self.merge_raw(row, column, values, |_, bits| E4M3.decode(bits)),
            ElementType::F8E5M2 => self.merge_raw(row, column, values, |_, bits| E5M2.decode(bits)),
            ElementType::BF16 => self.merge_raw(row, column, values, |_, bits| decode_bf16(bits)),
            ElementType::F16 => self.merge_raw(row, column, values, |_, bits| f16::from_bits(bits).to_f32()),
            ElementType::U8 | ElementType::I16 | ElementType::I32 | ElementType::I64 => {
                not_a_float(self.dtype)
            }
        }
    }

    /// One element of a float dtype.
    #[inline]
    pub fn float(&self, row: usize, column: usize) -> f32 {
        let mut value = [0.0];
        self.read_elements(row, column, &mut value);
        value[0]
    }

    /// One element, as [`read_integers`](Self::read_integers) gives it.
    #[inline]
    pub fn integer(&self, row: usize, column: usize) -> i64 {
        let mut value = [0];
        self.read_integers(row, column, &mut value);
        value[0]
    }

    /// Fills `values` from `(row, column)` on. Floats give their bits, which `write_integers` puts back.
    #[inline(always)]
    pub fn read_integers(&self, row: usize, column: usize, values: &mut [i64]) {
        match ElementType::of(self.dtype) {
            ElementType::U8 | ElementType::F8E4M3 | ElementType::F8E5M2 => {
                self.merge_raw(row, column, values, |_, value: u8| value.into())
            }
            ElementType::I16 | ElementType::F16 | ElementType::BF16 => {
                self.merge_raw(row, column, values, |_, value: i16| value.into())
            }
            ElementType::I32 | ElementType::F32 => {
                self.merge_raw(row, column, values, |_, value: i32| value.into())
            }
            ElementType::I64 => self.merge_raw(row, column, values, |_, value: i64| value),
        }
    }
}

#[cold]
fn not_a_float(dtype: DType) -> ! {
    unreachable!("the core let {dtype} through where a float belongs")
}
