//! `ndarray` arrays as moekit views, and back, without a copy.
//!
//! A view borrows one run of bytes, so an array must fill the memory between its first and last element:
//! any order of axes, a range of rows, and a broadcast all do. For a range of columns, view the whole
//! array and [`narrow`](View::narrow) that.

use moe_core::{Element, Error, ErrorKind, Layout, Result, View, ViewMut};
use ndarray::{
    ArrayView, ArrayViewD, ArrayViewMut, ArrayViewMutD, Axis, Dimension, IxDyn, ShapeBuilder, StrideShape,
};

use crate::Cpu;

/// A view of the elements of `array`.
pub fn view<'a, T: Element, D: Dimension>(array: impl Into<ArrayView<'a, T, D>>) -> Result<View<'a, Cpu>> {
    let mut array = array.into();
    let layout = layout_of::<T>(array.shape(), array.strides())?;
    for axis in (0..array.ndim()).map(Axis) {
        if array.stride_of(axis) == 0 && array.len_of(axis) > 1 {
            array.collapse_axis(axis, 0);
        }
    }
    let elements =
        if array.is_empty() { &[] } else { array.to_slice_memory_order().ok_or_else(|| has_gaps(layout))? };
    View::new(bytemuck::cast_slice(elements), layout)
}

/// A writable view of the elements of `array`.
pub fn view_mut<'a, T: Element, D: Dimension>(
    array: impl Into<ArrayViewMut<'a, T, D>>,
) -> Result<ViewMut<'a, Cpu>> {
    let array = array.into();
    let layout = layout_of::<T>(array.shape(), array.strides())?;
    let elements = if array.is_empty() {
        &mut []
    } else {
        array.into_slice_memory_order().ok_or_else(|| has_gaps(layout))?
    };
    ViewMut::new(bytemuck::cast_slice_mut(elements), layout)
}

/// The elements of a tensor or a view as an array. `T` must be their dtype.
pub fn as_array<'a, T: Element>(view: impl Into<View<'a, Cpu>>) -> Result<ArrayViewD<'a, T>> {
    let view = view.into();
    let shape = shape_of::<T>(view.layout())?;
    let bytes = &view.memory()[view.layout().byte_offset()..];
    let elements =
        bytemuck::try_cast_slice(&bytes[..bytes.len() - bytes.len() % size_of::<T>()]).unwrap_or_default();
    ArrayView::from_shape(shape, elements).map_err(|error| invalid(error.to_string()))
}

/// The elements of a tensor or a view as a writable array. `T` must be their dtype.
pub fn as_array_mut<'a, T: Element>(view: impl Into<ViewMut<'a, Cpu>>) -> Result<ArrayViewMutD<'a, T>> {
    let view = view.into();
    let (shape, offset) = (shape_of::<T>(view.layout())?, view.layout().byte_offset());
    let bytes = &mut view.into_memory()[offset..];
    let whole = bytes.len() - bytes.len() % size_of::<T>();
    let elements = bytemuck::try_cast_slice_mut(&mut bytes[..whole]).unwrap_or_default();
    ArrayViewMut::from_shape(shape, elements).map_err(|error| invalid(error.to_string()))
}

fn layout_of<T: Element>(shape: &[usize], strides: &[isize]) -> Result<Layout> {
    if !shape.contains(&0) && shape.iter().zip(strides).any(|(&extent, &stride)| extent > 1 && stride < 0) {
        return Err(invalid(format!(
            "`array` has the strides {strides:?}, and an axis cannot run backwards"
        )));
    }
    let strides: Vec<usize> = strides.iter().map(|stride| stride.unsigned_abs()).collect();
    Layout::strided(T::DTYPE, shape, &strides, 0)
}

fn shape_of<T: Element>(layout: &Layout) -> Result<StrideShape<IxDyn>> {
    if T::DTYPE != layout.dtype() {
        return Err(invalid(format!("`view` is {}, not {}", layout.dtype(), T::DTYPE)));
    }
    let shape = IxDyn(layout.shape());
    Ok(if layout.element_count() == 0 { shape.into() } else { shape.strides(IxDyn(layout.strides())) })
}

fn has_gaps(layout: Layout) -> Error {
    invalid(format!(
        "`array`, {layout:?}, has gaps between its elements; view the whole array and `narrow` that"
    ))
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, "array", message)
}

#[cfg(test)]
mod tests {
    use ndarray::{Array2, s};

    use super::*;

    fn numbers() -> Array2<f32> {
        Array2::from_shape_fn((4, 3), |(row, column)| (10 * row + column) as f32)
    }

    #[test]
    fn arrays_go_in_and_out_without_a_copy() {
        let (array, row) = (numbers(), ndarray::arr1(&[1.0, 2.0]));
        for case in [array.view(), array.t(), array.slice(s![1..3, ..]), row.broadcast((5, 2)).unwrap()] {
            let back = as_array::<f32>(view(case).unwrap()).unwrap();
            assert_eq!(back, case.into_dyn());
            assert_eq!(back.as_ptr(), case.as_ptr());
        }
        assert_eq!(as_array::<f32>(view(array.slice(s![..0, ..2])).unwrap()).unwrap().shape(), [0, 2]);
    }

    #[test]
    fn writes_reach_the_array() {
        let mut array = numbers();
        as_array_mut::<f32>(view_mut(&mut array).unwrap().narrow(1, 1, 1).unwrap()).unwrap().fill(-1.0);
        assert_eq!(array.row(2).to_vec(), [20.0, -1.0, 22.0]);
    }

    #[test]
    fn what_a_view_cannot_express_is_refused() {
        let array = numbers();
        assert!(view(array.slice(s![.., ..2])).unwrap_err().to_string().contains("narrow"));
        assert!(view(array.slice(s![..;-1, ..])).unwrap_err().to_string().contains("backwards"));
        assert!(as_array::<i32>(view(&array).unwrap()).unwrap_err().to_string().contains("f32, not i32"));
    }
}
