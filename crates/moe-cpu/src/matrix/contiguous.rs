//! The core's own contiguous tensors, as slices.

use std::ops::Range;

use moe_core::{Element, Groups, View, ViewMut};

use crate::Cpu;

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
