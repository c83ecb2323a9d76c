//! The simple back end's views as arrays, and back.

use std::ops::Range;

use moe_core::contract::SCALE_BLOCK;
use moe_core::*;
use moe_cpu::{Cpu, array};
use ndarray::Array2;

use crate::naive::Naive;

pub fn on_cpu(view: View<'_, Naive>) -> View<'_, Cpu> {
    View::new(view.memory(), *view.layout()).unwrap()
}

pub fn on_cpu_mut(view: ViewMut<'_, Naive>) -> ViewMut<'_, Cpu> {
    let layout = *view.layout();
    ViewMut::new(view.into_memory(), layout).unwrap()
}

pub fn floats(view: View<'_, Naive>) -> Array2<f32> {
    let values = convert(&Cpu::new(), on_cpu(view), DType::F32).unwrap().to_vec().unwrap();
    Array2::from_shape_vec((view.shape()[0], view.shape()[1]), values).unwrap()
}

/// The same memory as integers of the same size.
fn as_integers(layout: &Layout) -> Layout {
    let dtype = [DType::U8, DType::I16, DType::I32, DType::I64][layout.dtype().size().ilog2() as usize];
    Layout::strided(dtype, layout.shape(), layout.strides(), layout.byte_offset()).unwrap()
}

pub fn integers(view: View<'_, Naive>) -> Vec<i64> {
    fn read<T: Element + Into<i64>>(view: View<'_, Cpu>) -> Vec<i64> {
        array::as_array::<T>(view).unwrap().iter().map(|&value| value.into()).collect()
    }
    let read = [read::<u8>, read::<i16>, read::<i32>, read::<i64>][view.dtype().size().ilog2() as usize];
    read(View::new(view.memory(), as_integers(view.layout())).unwrap())
}

pub fn integer_matrix(view: View<'_, Naive>) -> Array2<i64> {
    Array2::from_shape_vec((view.shape()[0], view.shape()[1]), integers(view)).unwrap()
}

pub fn ranges(groups: &Groups<Naive>) -> Vec<Range<usize>> {
    let extents = integers(groups.starts()).into_iter().zip(integers(groups.lengths()));
    extents.map(|(start, length)| start as usize..(start + length) as usize).collect()
}

pub fn store_integers(out: ViewMut<'_, Naive>, values: impl IntoIterator<Item = i64>) {
    let (dtype, count) = (out.dtype(), out.layout().element_count());
    let bytes =
        values.into_iter().take(count).flat_map(|value| value.to_le_bytes().into_iter().take(dtype.size()));
    let packed = Tensor::from_bytes(&Cpu::new(), dtype, &bytes.collect::<Vec<_>>(), out.shape()).unwrap();
    convert_into(&Cpu::new(), on_cpu_mut(out), &packed).unwrap();
}

pub fn store(out: ViewMut<'_, Naive>, values: &Array2<f32>) -> Result<()> {
    convert_into(&Cpu::new(), on_cpu_mut(out), array::view(values)?)
}

pub fn store_scaled(out: ScaledMut<'_, Naive>, mut values: Array2<f32>) -> Result<()> {
    if let Some(scales) = out.scales.map(floats) {
        values
            .indexed_iter_mut()
            .for_each(|((row, column), value)| *value /= scales[[row, column / SCALE_BLOCK]]);
    }
    store(out.values, &values)
}
