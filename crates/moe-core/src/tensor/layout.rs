//! Where a tensor's elements lie in its memory.

use std::fmt;

use crate::contract::SCALE_BLOCK;
use crate::{DType, Error, Result};

const MAX_RANK: usize = 6;

/// A dtype, a byte offset, and a shape with strides in elements. The rank is at most 6.
///
/// A layout's element count and last address always fit an `isize`, so arithmetic on them cannot overflow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    dtype: DType,
    rank: usize,
    offset: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
}

impl Layout {
    /// The same elements as i32, if they are u32.
    pub(crate) fn signed(self) -> Self {
        if self.dtype == DType::U32 { Self { dtype: DType::I32, ..self } } else { self }
    }

    /// Row-major elements from the start of the memory.
    pub fn contiguous(dtype: DType, shape: &[usize]) -> Result<Self> {
        let mut strides = [0; MAX_RANK];
        let rank = checked_rank(shape)?;
        let mut step = 1usize;
        for axis in (0..rank).rev() {
            strides[axis] = step;
            step = step.saturating_mul(shape[axis].max(1));
        }
        Self::strided(dtype, shape, &strides[..rank], 0)
    }

    /// Any arrangement. A stride of zero repeats an element, which only read-only views allow.
    pub fn strided(dtype: DType, shape: &[usize], strides: &[usize], byte_offset: usize) -> Result<Self> {
        let rank = checked_rank(shape)?;
        if strides.len() != rank {
            let message = format!("`strides` {strides:?} and `shape` {shape:?} differ in length");
            return Err(Error::invalid("layout", message));
        }
        let bytes = shape.iter().try_fold(dtype.size(), |bytes, &extent| bytes.checked_mul(extent.max(1)));
        let end = shape.iter().zip(strides).try_fold(byte_offset, |end, (&extent, &stride)| {
            end.checked_add(extent.max(1).checked_mul(stride)?.checked_mul(dtype.size())?)
        });
        if [bytes, end].iter().any(|size| size.is_none_or(|size| size > isize::MAX as usize - 8)) {
            let message = format!("`shape` {shape:?} with strides {strides:?} exceeds the address space");
            return Err(Error::invalid("layout", message));
        }
        let mut layout =
            Self { dtype, rank, offset: byte_offset, shape: [0; MAX_RANK], strides: [0; MAX_RANK] };
        layout.shape[..rank].copy_from_slice(shape);
        layout.strides[..rank].copy_from_slice(strides);
        Ok(layout)
    }

    /// A matrix whose rows start on 16 bytes whatever their width, as fast kernels need.
    pub(crate) fn padded(dtype: DType, rows: usize, columns: usize) -> Result<Self> {
        Self::strided(dtype, &[rows, columns], &[columns.next_multiple_of(16 / dtype.size()), 1], 0)
    }

    /// The padded codes of an E4M3 matrix, and its scales.
    pub(crate) fn fp8(rows: usize, columns: usize) -> Result<[Self; 2]> {
        let scales = Self::contiguous(DType::F32, &[rows, columns.div_ceil(SCALE_BLOCK)])?;
        Ok([Self::padded(DType::F8E4M3, rows, columns)?, scales])
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    /// The step along each axis, in elements.
    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    /// Bytes from the start of the memory to the first element. Zero when there is none.
    pub fn byte_offset(&self) -> usize {
        if self.element_count() == 0 { 0 } else { self.offset }
    }

    /// The product of the shape.
    pub fn element_count(&self) -> usize {
        self.shape().iter().product()
    }

    /// Whether the elements are row-major with no gaps.
    pub fn is_contiguous(&self) -> bool {
        let mut step = 1;
        let packed = self.axes().rev().all(|(extent, stride)| {
            let expected = step;
            step *= extent;
            extent == 1 || stride == expected
        });
        packed || self.element_count() == 0
    }

    fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + '_ {
        self.shape().iter().copied().zip(self.strides().iter().copied())
    }

    /// The bytes that the memory must have.
    pub(crate) fn byte_end(&self) -> usize {
        if self.element_count() == 0 {
            return 0;
        }
        let last: usize = self.axes().map(|(extent, stride)| (extent - 1) * stride).sum();
        self.offset + (last + 1) * self.dtype.size()
    }

    /// True only if no two indices share an address: each axis must step over all the finer ones.
    pub(crate) fn is_disjoint(&self) -> bool {
        let mut order = [0, 1, 2, 3, 4, 5];
        order.sort_unstable_by_key(|&axis| self.strides[axis]);
        let mut span = 1;
        let nested = order.iter().filter(|&&axis| self.shape[axis] > 1).all(|&axis| {
            let steps_over = self.strides[axis] >= span;
            span += (self.shape[axis] - 1) * self.strides[axis];
            steps_over
        });
        nested || self.element_count() == 0
    }

    fn check_axis(&self, op: &'static str, axis: usize) -> Result<()> {
        if axis < self.rank {
            return Ok(());
        }
        Err(Error::invalid(op, format!("`axis` is {axis}, but the shape is {:?}", self.shape())))
    }

    pub(crate) fn transpose(mut self, first: usize, second: usize) -> Result<Self> {
        self.check_axis("transpose", first.max(second))?;
        self.shape.swap(first, second);
        self.strides.swap(first, second);
        Ok(self)
    }

    pub(crate) fn narrow(mut self, axis: usize, start: usize, length: usize) -> Result<Self> {
        self.check_axis("narrow", axis)?;
        if start.checked_add(length).is_none_or(|end| end > self.shape[axis]) {
            let shape = self.shape();
            let message =
                format!("`start` {start} and `length` {length} pass the end of axis {axis} of {shape:?}");
            return Err(Error::invalid("narrow", message));
        }
        if length > 0 {
            self.offset += start * self.strides[axis] * self.dtype.size();
        }
        self.shape[axis] = length;
        Ok(self)
    }

    /// The slice at `index` of the first axis, without that axis.
    pub(crate) fn select(self, index: usize) -> Result<Self> {
        let slice = self.narrow(0, index, 1)?;
        Self::strided(self.dtype, &slice.shape()[1..], &slice.strides()[1..], slice.offset)
    }

    /// The same elements under another shape, wherever strides can express that.
    pub(crate) fn reshape(self, shape: &[usize]) -> Result<Self> {
        let mut target = Self::contiguous(self.dtype, shape)?;
        let refuse = |cause: &str| {
            let message =
                format!("`shape` {shape:?} {cause} {:?} with strides {:?}", self.shape(), self.strides());
            Error::invalid("reshape", message)
        };
        if target.element_count() != self.element_count() {
            return Err(refuse("does not have as many elements as"));
        }
        if self.element_count() == 0 {
            return Ok(target);
        }
        // From the finest axis up, cut each new axis out of a run of evenly spaced elements.
        let mut source = self.axes().rev().filter(|&(extent, _)| extent > 1);
        let (mut run, mut step) = (1usize, 1);
        for axis in (0..shape.len()).rev() {
            while !run.is_multiple_of(shape[axis]) {
                match source.next() {
                    Some((extent, stride)) if run == 1 => (run, step) = (extent, stride),
                    Some((extent, stride)) if stride == run * step => run *= extent,
                    _ => return Err(refuse("needs a copy of")),
                }
            }
            target.strides[axis] = step;
            run /= shape[axis];
            step *= shape[axis];
        }
        target.offset = self.offset;
        Ok(target)
    }

    /// Repeats axes of extent 1, and adds leading axes, to reach `shape`.
    pub(crate) fn broadcast(self, shape: &[usize]) -> Result<Self> {
        let rank = checked_rank(shape)?;
        let fits =
            self.shape().iter().rev().zip(shape.iter().rev()).all(|(&from, &to)| from == to || from == 1);
        if rank < self.rank || !fits {
            let message = format!("`shape` {shape:?} cannot be reached from {:?}", self.shape());
            return Err(Error::invalid("broadcast", message));
        }
        let mut strides = [0; MAX_RANK];
        for (slot, (extent, stride)) in strides[rank - self.rank..].iter_mut().zip(self.axes()) {
            *slot = if extent == 1 { 0 } else { stride };
        }
        Self::strided(self.dtype, shape, &strides[..rank], self.offset)
    }

    /// `[..., H]` as `[T, H]`; a scalar is `[1, 1]`.
    pub(crate) fn flatten_rows(self) -> Result<Self> {
        let (&columns, leading) = self.shape().split_last().unwrap_or((&1, &[]));
        self.reshape(&[leading.iter().product(), columns])
    }
}

fn checked_rank(shape: &[usize]) -> Result<usize> {
    if shape.len() > MAX_RANK {
        return Err(Error::invalid("layout", format!("`shape` {shape:?} has more than {MAX_RANK} axes")));
    }
    Ok(shape.len())
}

impl fmt::Debug for Layout {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {:?}", self.dtype, self.shape())?;
        if !self.is_contiguous() || self.offset != 0 {
            write!(formatter, " with strides {:?} at byte {}", self.strides(), self.offset)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout(shape: &[usize], strides: &[usize]) -> Layout {
        Layout::strided(DType::F32, shape, strides, 0).unwrap()
    }

    #[test]
    fn reshape_keeps_addresses_or_refuses() {
        type Axes = &'static [usize];
        let cases: [(Axes, Axes, Axes, Option<Axes>); 6] = [
            (&[2, 3, 4], &[12, 4, 1], &[6, 4], Some(&[4, 1])),
            (&[2, 3, 4], &[30, 10, 2], &[6, 2, 2], Some(&[10, 4, 2])),
            (&[2, 3, 4], &[0, 0, 1], &[6, 4], Some(&[0, 1])),
            (&[2, 3], &[3, 1], &[3, 2], Some(&[2, 1])),
            (&[2, 3], &[4, 1], &[6], None),
            (&[2, 3], &[3, 1], &[7], None),
        ];
        for (shape, strides, target, expected) in cases {
            let reshaped = layout(shape, strides).reshape(target).ok();
            assert_eq!(reshaped.as_ref().map(Layout::strides), expected, "{shape:?} to {target:?}");
        }
    }

    #[test]
    fn overlap_is_detected() {
        assert!(layout(&[3, 4], &[1, 3]).is_disjoint());
        assert!(layout(&[1, 4], &[0, 2]).is_disjoint());
        assert!(!layout(&[3, 4], &[3, 1]).is_disjoint());
        assert!(!layout(&[2, 4], &[0, 1]).is_disjoint());
    }

    #[test]
    fn sizes_past_the_address_space_are_refused() {
        assert!(Layout::contiguous(DType::F32, &[usize::MAX, 2]).is_err());
        assert!(Layout::contiguous(DType::F32, &[usize::MAX, 0, usize::MAX]).is_err());
        assert!(Layout::contiguous(DType::U8, &[0, 1 << 62, 0]).is_err());
        assert!(Layout::strided(DType::U8, &[2], &[usize::MAX], 0).is_err());
        assert!(Layout::strided(DType::U8, &[1], &[1], usize::MAX).is_err());
        assert!(layout(&[4], &[1]).narrow(0, usize::MAX, 2).is_err());
    }
}
