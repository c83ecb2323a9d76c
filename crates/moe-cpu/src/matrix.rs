//! Strided matrices of any dtype, read and written a run of a row at a time.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::copy_nonoverlapping;

use moe_core::{DType, Element, Groups, Layout, View, ViewMut, f16};

use crate::Cpu;
use crate::floats::{E4M3, E5M2, decode_bf16, encode_bf16};
use crate::memory::CACHE_LINE;
use crate::run::{Run, copy_streaming};
use crate::simd::{Simd, apart};

/// An output this large will not be found in a cache anyway.
const STREAMED_BYTES: usize = 32 << 20;

/// The first matrix of a view, which must have one; a vector is a single row. Its methods check their indices.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    data: *const u8,
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
    /// In elements.
    row_stride: usize,
    column_stride: usize,
    memory: PhantomData<&'a [u8]>,
}

/// A matrix that many threads write, each its own elements.
#[derive(Clone, Copy)]
pub(crate) struct MatrixMut<'a>(Matrix<'a>);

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
            (&[.., rows, columns], &[.., row_stride, column_stride]) => {
                ([rows, columns], [row_stride, column_stride])
            }
            _ => unreachable!("the core checks ranks"),
        };
        let (data, dtype) = (memory.wrapping_add(layout.byte_offset()), layout.dtype());
        let column_stride = if columns > 1 { column_stride } else { 1 };
        Self { data, dtype, rows, columns, row_stride, column_stride, memory: PhantomData }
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
        let (length, is_packed) =
            (self.rows * self.columns, self.has_contiguous_rows() && self.row_stride == self.columns);
        // SAFETY: they are then the view's own elements, which are in bounds, aligned and borrowed.
        (self.dtype == DType::F32 && is_packed && length > 0)
            .then(|| unsafe { std::slice::from_raw_parts(self.data.cast(), length) })
    }

    /// The address of a run of `length` elements. A view's elements are in bounds and aligned, so these are.
    #[inline(always)]
    pub fn run(&self, row: usize, column: usize, length: usize) -> *const u8 {
        assert!(row < self.rows && column + length <= self.columns);
        self.data.wrapping_add((row * self.row_stride + column * self.column_stride) * self.dtype.size())
    }

    /// The bytes from one row to the next.
    #[inline(always)]
    pub fn pitch(&self) -> usize {
        self.row_stride * self.dtype.size()
    }

    /// `length` elements from `(row, column)` on, if they can be loaded as whole vectors.
    #[inline(always)]
    pub fn vectors<S: Simd>(&self, row: usize, column: usize, length: usize) -> Option<Run<'a>> {
        let is_wide = matches!(self.dtype, DType::F32 | DType::F16 | DType::BF16);
        // SAFETY: `run` checks the range, which is contiguous and borrowed.
        (is_wide && self.has_contiguous_rows() && length.is_multiple_of(S::LANES))
            .then(|| unsafe { Run::new(self.run(row, column, length), self.dtype, length) })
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
        let from = self.run(row, column, values.len()).cast::<T>();
        if self.has_contiguous_rows() {
            for (index, value) in values.iter_mut().enumerate() {
                // SAFETY: `run` checked the range. The separate loop lets this one vectorise.
                *value = merge(*value, unsafe { from.add(index).read() });
            }
        } else {
            for (index, value) in values.iter_mut().enumerate() {
                // SAFETY: `run` checked the range.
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
        match self.dtype {
            DType::F32 => self.merge_raw(row, column, values, merge),
            DType::BF16 => self.merge_raw(row, column, values, |old, bits| merge(old, decode_bf16(bits))),
            _ => {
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
            Some(run) => run.read(simd, values),
            None => self.read_any(simd, row, column, values),
        }
    }

    #[inline(never)]
    fn read_any<S: Simd>(&self, simd: S, row: usize, column: usize, values: &mut [f32]) {
        apart!(simd, {
            let whole = self.vectors::<S>(row, column, values.len() / S::LANES * S::LANES);
            let (head, rest) = values.split_at_mut(whole.map_or(0, |run| run.length()));
            if let Some(run) = whole {
                run.read(simd, head);
            }
            self.read_elements(row, column + head.len(), rest);
        });
    }

    #[inline(always)]
    fn read_elements(&self, row: usize, column: usize, values: &mut [f32]) {
        match self.dtype {
            DType::F32 => self.merge_raw(row, column, values, |_, value| value),
            DType::F8E4M3 => self.merge_raw(row, column, values, |_, bits| E4M3.decode(bits)),
            DType::F8E5M2 => self.merge_raw(row, column, values, |_, bits| E5M2.decode(bits)),
            DType::BF16 => self.merge_raw(row, column, values, |_, bits| decode_bf16(bits)),
            _ => self.merge_raw(row, column, values, |_, bits| f16::from_bits(bits).to_f32()),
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
        match self.dtype.size() {
            1 => self.merge_raw(row, column, values, |_, value: u8| value.into()),
            2 => self.merge_raw(row, column, values, |_, value: i16| value.into()),
            4 => self.merge_raw(row, column, values, |_, value: i32| value.into()),
            _ => self.merge_raw(row, column, values, |_, value: i64| value),
        }
    }
}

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
        let to = self.0.run(row, column, values.len()).cast::<T>().cast_mut();
        if self.0.has_contiguous_rows() {
            for (index, &value) in values.iter().enumerate() {
                // SAFETY: `run` checked the range, the pointer came from a unique borrow, and the caller excludes races.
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
                Some(run) => run.write(simd, values),
                None => self.write_any(simd, row, column, values),
            }
        }
    }

    #[inline(never)]
    unsafe fn write_any<S: Simd>(&self, simd: S, row: usize, column: usize, values: &[f32]) {
        // SAFETY: as in `write`.
        apart!(simd, unsafe {
            let whole = self.0.vectors::<S>(row, column, values.len() / S::LANES * S::LANES);
            let (head, rest) = values.split_at(whole.map_or(0, |run| run.length()));
            if let Some(run) = whole {
                run.write(simd, head);
            }
            let column = column + head.len();
            match self.0.dtype {
                DType::F32 => self.write_raw(row, column, rest, |value| value),
                DType::F8E4M3 => self.write_raw(row, column, rest, |value| E4M3.encode(value)),
                DType::F8E5M2 => self.write_raw(row, column, rest, |value| E5M2.encode(value)),
                DType::BF16 => self.write_raw(row, column, rest, |value| encode_bf16(value) as i16),
                _ => self.write_raw(row, column, rest, f16::from_f32),
            }
        });
    }

    /// [`write`](Self::write), past the caches if the matrix outgrows them. Call `finish_streaming` afterwards.
    #[inline(always)]
    pub unsafe fn stream<S: Simd>(&self, simd: S, row: usize, column: usize, values: &[f32]) {
        // SAFETY: as in `write`.
        unsafe {
            match self.0.vectors::<S>(row, column, values.len()).filter(|_| self.outgrows_caches()) {
                Some(run) => run.stream(simd, values),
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
            match self.0.dtype.size() {
                1 => self.write_raw(row, column, values, |value| bits(value) as u8),
                2 => self.write_raw(row, column, values, |value| bits(value) as i16),
                4 => self.write_raw(row, column, values, |value| bits(value) as i32),
                _ => self.write_raw(row, column, values, bits),
            }
        }
    }

    /// Copies the bits of a row of `source`, which has this dtype and width. Call `finish_streaming` afterwards.
    #[inline(always)]
    pub unsafe fn copy_row(&self, simd: impl Simd, row: usize, source: &Matrix<'_>, source_row: usize) {
        let Matrix { dtype, columns, column_stride, .. } = self.0;
        assert_eq!(dtype, source.dtype);
        let (to, from, size) =
            (self.0.run(row, 0, columns).cast_mut(), source.run(source_row, 0, columns), dtype.size());
        // SAFETY: `run` checked both rows, a shared and a unique borrow cannot overlap, and the caller excludes races.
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
            match size {
                1 => copy_strided::<u8>(to, from, strides, columns),
                2 => copy_strided::<u16>(to, from, strides, columns),
                4 => copy_strided::<u32>(to, from, strides, columns),
                _ => copy_strided::<u64>(to, from, strides, columns),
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
/// Both runs must be valid for `count` elements of `T` at their strides.
unsafe fn copy_strided<T>(to: *mut u8, from: *const u8, [to_stride, from_stride]: [usize; 2], count: usize) {
    for index in 0..count {
        // SAFETY: the caller's promise.
        unsafe {
            to.cast::<T>().add(index * to_stride).write(from.cast::<T>().add(index * from_stride).read())
        };
    }
}

/// The elements of one of the core's contiguous tensors.
pub(crate) fn elements<T: Element>(view: View<'_, Cpu>) -> &[T] {
    let bytes =
        &view.memory()[view.layout().byte_offset()..][..size_of::<T>() * view.layout().element_count()];
    if bytes.is_empty() { &[] } else { bytemuck::cast_slice(bytes) }
}

/// See [`elements`].
pub(crate) fn elements_mut<T: Element>(view: ViewMut<'_, Cpu>) -> &mut [T] {
    let layout = *view.layout();
    let bytes = &mut view.into_memory()[layout.byte_offset()..][..size_of::<T>() * layout.element_count()];
    if bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(bytes) }
}

pub(crate) fn indices(view: View<'_, Cpu>) -> &[i32] {
    elements(view)
}

pub(crate) fn indices_mut(view: ViewMut<'_, Cpu>) -> &mut [i32] {
    elements_mut(view)
}

/// Each group's rows.
pub(crate) fn row_ranges(groups: &Groups<Cpu>) -> Vec<Range<usize>> {
    let extents = indices(groups.starts()).iter().zip(indices(groups.lengths()));
    extents.map(|(&start, &length)| start as usize..(start + length) as usize).collect()
}
