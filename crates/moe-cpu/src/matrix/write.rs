//! Writing a strided matrix from many threads.

use std::ops::Range;
use std::ptr::copy_nonoverlapping;

use moe_core::internal::ElementType;
use moe_core::{DType, Element, ViewMut, f16};

use super::slice::copy_streaming;
use super::{Matrix, not_a_float};
use crate::Cpu;
use crate::memory::CACHE_LINE;
use crate::simd::floats::{E4M3, E5M2, encode_bf16};
use crate::simd::{Simd, outlined};

/// An output this large will not be found in a cache anyway.
const STREAMED_BYTES: usize = 32 << 20;

/// A matrix that many threads write, each its own elements.
#[derive(Clone, Copy)]
pub(crate) struct MatrixMut<'a>(Matrix<'a>);

/// The methods that write share one safety rule: no other thread may use the elements that they write.
impl<'a> MatrixMut<'a> {
    pub fn new(view: ViewMut<'a, Cpu>) -> Self {
        let layout = *view.layout();
        Self(Matrix::over(view.into_memory().as_mut_ptr(), &layout))
    }

    /// Each matrix of a view of three axes.
    pub fn stack(view: ViewMut<'a, Cpu>) -> impl Iterator<Item = Self> {
        let layout = *view.layout();
        let first = Self::new(view);
        // SAFETY: these are the view's own matrices.
        (0..layout.shape()[0]).map(move |index| unsafe { first.shifted(index * layout.strides()[0]) })
    }

    /// See [`Matrix::shifted`].
    #[inline(always)]
    pub unsafe fn shifted(self, elements: usize) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { self.0.shifted(elements) })
    }

    /// Adds the elements from `(row, column)` on to `values`. No other thread may write them.
    #[inline(always)]
    pub unsafe fn add_to(&self, simd: impl Simd, row: usize, column: usize, values: &mut [f32]) {
        self.0.merge(simd, row, column, values, |value, old| value + old);
    }

    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    pub fn rows(&self) -> usize {
        self.0.rows
    }

    pub fn columns(&self) -> usize {
        self.0.columns
    }

    /// Stores `encode(values[i])` at `(row, column + i)`.
    #[inline(always)]
    pub unsafe fn write_raw<T: Element, V: Copy>(
        &self,
        row: usize,
        column: usize,
        values: &[V],
        encode: impl Fn(V) -> T,
    ) {
        assert_eq!(size_of::<T>(), self.0.dtype.size());
        let to = self.0.address(row, column, values.len()).cast::<T>().cast_mut();
        if self.0.has_contiguous_rows() {
            for (index, &value) in values.iter().enumerate() {
                // SAFETY: `address` checked the range, the pointer came from a unique borrow, and the caller excludes races.
                unsafe { to.add(index).write(encode(value)) };
            }
        } else {
            for (index, &value) in values.iter().enumerate() {
                // SAFETY: as above.
                unsafe { to.add(index * self.0.column_stride).write(encode(value)) };
            }
        }
    }

    /// Rounds `values` to a float dtype, and stores them from `(row, column)` on.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(&self, simd: S, row: usize, column: usize, values: &[f32]) {
        // SAFETY: the pointer came from a unique borrow, and the caller excludes races.
        unsafe {
            match self.0.vectors::<S>(row, column, values.len()) {
                Some(slice) => slice.write(simd, values),
                None => self.write_any(simd, row, column, values),
            }
        }
    }

    #[inline(never)]
    unsafe fn write_any<S: Simd>(&self, simd: S, row: usize, column: usize, values: &[f32]) {
        // SAFETY: as in `write`.
        outlined!(simd, unsafe {
            let whole = self.0.vectors::<S>(row, column, values.len() / S::LANES * S::LANES);
            let (head, rest) = values.split_at(whole.map_or(0, |slice| slice.length()));
            if let Some(slice) = whole {
                slice.write(simd, head);
            }
            let column = column + head.len();
            match ElementType::of(self.0.dtype) {
                ElementType::F32 => self.write_raw(row, column, rest, |value| value),
                ElementType::F8E4M3 => self.write_raw(row, column, rest, |value| E4M3.encode(value)),
                ElementType::F8E5M2 => self.write_raw(row, column, rest, |value| E5M2.encode(value)),
                ElementType::BF16 => self.write_raw(row, column, rest, |value| encode_bf16(value) as i16),
                ElementType::F16 => self.write_raw(row, column, rest, f16::from_f32),
                ElementType::U8 | ElementType::I16 | ElementType::I32 | ElementType::I64 => {
                    not_a_float(self.0.dtype)
                }
            }
        });
    }

    /// [`write`](Self::write), past the caches if the matrix outgrows them. Call `finish_streaming` afterwards.
    #[inline(always)]
    pub unsafe fn stream<S: Simd>(&self, simd: S, row: usize, column: usize, values: &[f32]) {
        // SAFETY: as in `write`.
        unsafe {
            match self.0.vectors::<S>(row, column, values.len()).filter(|_| self.outgrows_caches()) {
                Some(slice) => slice.stream(simd, values),
                None => self.write_any(simd, row, column, values),
            }
        }
    }

    #[inline(always)]
    fn outgrows_caches(&self) -> bool {
        let bytes = self.0.columns * self.0.dtype.size();
        self.0.rows * bytes >= STREAMED_BYTES && bytes >= 4 * CACHE_LINE
    }

    /// The same elements. Whoever reads them must exclude races too.
    pub fn as_matrix(&self) -> &Matrix<'a> {
        &self.0
    }

    /// Stores the low bits of `values` from `(row, column)` on.
    #[inline(always)]
    pub unsafe fn write_integers(&self, row: usize, column: usize, values: &[i64]) {
        // SAFETY: the caller excludes races.
        unsafe { self.write_bits(row, column, values, |value| value) }
    }

    /// Stores the low bits of `value` in these columns.
    pub unsafe fn fill(&self, row: usize, columns: Range<usize>, value: i64) {
        // SAFETY: the caller excludes races. A vector of nothing takes no memory.
        unsafe { self.write_bits(row, columns.start, &vec![(); columns.len()], |()| value) }
    }

    #[inline(always)]
    unsafe fn write_bits<V: Copy>(&self, row: usize, column: usize, values: &[V], bits: impl Fn(V) -> i64) {
        // SAFETY: the caller excludes races.
        unsafe {
            match ElementType::of(self.0.dtype) {
                ElementType::U8 | ElementType::F8E4M3 | ElementType::F8E5M2 => {
                    self.write_raw(row, column, values, |value| bits(value) as u8)
                }
                ElementType::I16 | ElementType::F16 | ElementType::BF16 => {
                    self.write_raw(row, column, values, |value| bits(value) as i16)
                }
                ElementType::I32 | ElementType::F32 => {
                    self.write_raw(row, column, values, |value| bits(value) as i32)
                }
                ElementType::I64 => self.write_raw(row, column, values, bits),
            }
        }
    }

    /// Copies the bits of a row of `source`, which has this dtype and width. Call `finish_streaming` afterwards.
    #[inline(always)]
    pub unsafe fn copy_row(&self, simd: impl Simd, row: usize, source: &Matrix<'_>, source_row: usize) {
        let Matrix { dtype, columns, column_stride, .. } = self.0;
        assert_eq!(dtype, source.dtype);
        let (to, from, size) = (
            self.0.address(row, 0, columns).cast_mut(),
            source.address(source_row, 0, columns),
            dtype.size(),
        );
        // SAFETY: `address` checked both rows, a shared and a unique borrow cannot overlap, and the caller excludes races.
        unsafe {
            if self.0.has_contiguous_rows() && source.has_contiguous_rows() {
                let bytes = columns * size;
                return if self.outgrows_caches() {
                    copy_streaming(simd, to, from, bytes)
                } else {
                    copy_nonoverlapping(from, to, bytes)
                };
            }
            let strides = [column_stride, source.column_stride];
            match ElementType::of(dtype) {
                ElementType::U8 | ElementType::F8E4M3 | ElementType::F8E5M2 => {
                    copy_strided::<u8>(to, from, strides, columns)
                }
                ElementType::I16 | ElementType::F16 | ElementType::BF16 => {
                    copy_strided::<u16>(to, from, strides, columns)
                }
                ElementType::I32 | ElementType::F32 => copy_strided::<u32>(to, from, strides, columns),
                ElementType::I64 => copy_strided::<u64>(to, from, strides, columns),
            }
        }
    }

    /// Sets a row to zero.
    #[inline]
    pub unsafe fn clear_row(&self, row: usize) {
        // SAFETY: the caller excludes races.
        unsafe { self.fill(row, 0..self.0.columns, 0) }
    }
}

/// # Safety
/// Both rows must be valid for `count` elements of `T` at their strides.
unsafe fn copy_strided<T>(to: *mut u8, from: *const u8, [to_stride, from_stride]: [usize; 2], count: usize) {
    for index in 0..count {
        // SAFETY: the caller's promise.
        unsafe {
            to.cast::<T>().add(index * to_stride).write(from.cast::<T>().add(index * from_stride).read())
        };
    }
}
