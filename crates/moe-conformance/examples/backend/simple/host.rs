//! Views as arrays, and back.

use std::ops::Range;

use moe_core::contract::{Device, SCALE_BLOCK};
use moe_core::*;
use moe_cpu::{Cpu, array};
use ndarray::Array2;

/// Any device whose memory the host can read.
pub trait Host: Device<Memory = [u8]> {}

impl<B: Device<Memory = [u8]>> Host for B {}

/// What a back end answers to a variant that was added after it was written.
pub fn unsupported(op: &'static str, what: &str) -> Error {
    Error::new(ErrorKind::Unsupported, op, format!("this back end does not know {what}"))
}

pub fn on_cpu<B: Host>(view: View<'_, B>) -> View<'_, Cpu> {
    View::new(view.memory(), *view.layout()).expect("the layout already fits this memory")
}

pub fn on_cpu_mut<B: Host>(view: ViewMut<'_, B>) -> ViewMut<'_, Cpu> {
    let layout = *view.layout();
    ViewMut::new(view.into_memory(), layout).expect("the layout already fits this memory")
}

/// A matrix of any float dtype.
pub fn floats<B: Host>(view: View<'_, B>) -> Array2<f32> {
    let values = convert(&Cpu::new(), on_cpu(view), DType::F32).and_then(|copy| copy.to_vec());
    matrix(view, values.expect("the core has checked that these are floats"))
}

/// The values that a matrix and its FP8 scales stand for.
pub fn real_values<B: Host>(x: Scaled<'_, B>) -> Array2<f32> {
    let mut values = floats(x.values);
    if let Some(scales) = x.scales.map(floats) {
        values
            .indexed_iter_mut()
            .for_each(|((row, column), value)| *value *= scales[[row, column / SCALE_BLOCK]]);
    }
    values
}

/// The elements in row-major order. A float gives its bits.
pub fn integers<B: Host>(view: View<'_, B>) -> Vec<i64> {
    fn read<T: Element + Into<i64>>(memory: &[u8], like: &Layout) -> Result<Vec<i64>> {
        let layout = Layout::strided(T::DTYPE, like.shape(), like.strides(), like.byte_offset())?;
        Ok(array::as_array::<T>(View::new(memory, layout)?)?.iter().map(|&value| value.into()).collect())
    }
    let read = [read::<u8>, read::<i16>, read::<i32>, read::<i64>][view.dtype().size().ilog2() as usize];
    read(view.memory(), view.layout()).expect("elements of the same size fit the same memory")
}

pub fn integer_matrix<B: Host>(view: View<'_, B>) -> Array2<i64> {
    matrix(view, integers(view))
}

fn matrix<B: Host, T>(like: View<'_, B>, values: Vec<T>) -> Array2<T> {
    Array2::from_shape_vec((like.shape()[0], like.shape()[1]), values).expect("the view is a matrix")
}

/// The rows of each group.
pub fn ranges<B: Host>(groups: &Groups<B>) -> Vec<Range<usize>> {
    let extents = integers(groups.starts()).into_iter().zip(integers(groups.lengths()));
    extents.map(|(start, length)| start as usize..(start + length) as usize).collect()
}

/// The inverse of [`integers`]. Values past the end of `out` are left out.
pub fn store_integers<B: Host>(
    out: &mut ViewMut<'_, B>,
    values: impl IntoIterator<Item = i64>,
) -> Result<()> {
    let (dtype, count) = (out.dtype(), out.layout().element_count());
    let bytes =
        values.into_iter().take(count).flat_map(|value| value.to_le_bytes().into_iter().take(dtype.size()));
    let tensor = Tensor::from_bytes(&Cpu::new(), dtype, &bytes.collect::<Vec<_>>(), out.shape())?;
    convert_into(&Cpu::new(), on_cpu_mut(out.view_mut()), &tensor)
}

/// Rounds `values` to the dtype of `out`.
pub fn store<B: Host>(out: &mut ViewMut<'_, B>, values: &Array2<f32>) -> Result<()> {
    convert_into(&Cpu::new(), on_cpu_mut(out.view_mut()), array::view(values)?)
}

/// The inverse of [`real_values`].
pub fn store_scaled<B: Host>(out: &mut ScaledMut<'_, B>, mut values: Array2<f32>) -> Result<()> {
    if let Some(scales) = out.scales.map(floats) {
        values
            .indexed_iter_mut()
            .for_each(|((row, column), value)| *value /= scales[[row, column / SCALE_BLOCK]]);
    }
    store(&mut out.values, &values)
}
