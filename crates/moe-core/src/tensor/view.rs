//! Borrowed, strided windows on a back end's memory.

use std::fmt;

use crate::contract::{Device, Memory};
use crate::{DType, Element, Error, Layout, Result};

/// Read-only elements in the memory of back end `B`. Every element is in bounds and aligned.
///
/// ```
/// # use moe_cpu as moekit;
/// use moekit::{Cpu, View};
///
/// let device = Cpu::new();
/// let matrix = View::from_slice(&[1, 2, 3, 4, 5, 6], &[2, 3])?;
/// let turned = matrix.narrow(1, 1, 2)?.transpose(0, 1)?;
/// assert_eq!(turned.to_vec::<i32>(&device)?, [2, 5, 3, 6]);
/// # Ok::<(), moekit::Error>(())
/// ```
pub struct View<'a, B: Device> {
    memory: &'a B::Memory,
    layout: Layout,
}

/// Writable elements in the memory of back end `B`. Every element is in bounds, aligned, and distinct.
pub struct ViewMut<'a, B: Device> {
    memory: &'a mut B::Memory,
    layout: Layout,
}

fn check_fit(memory: &(impl Memory + ?Sized), layout: &Layout) -> Result<()> {
    let (needed, present) = (layout.byte_end(), memory.byte_count());
    if needed > present {
        return Err(Error::invalid(
            "view",
            format!("{layout:?} needs {needed} bytes, but `memory` has {present}"),
        ));
    }
    let size = layout.dtype().size();
    if needed > 0 && !(memory.address() % size + layout.byte_offset()).is_multiple_of(size) {
        return Err(Error::invalid("view", format!("{layout:?} is not aligned to {size} bytes in `memory`")));
    }
    Ok(())
}

fn slice_layout<T: Element>(values: &[T], shape: &[usize]) -> Result<Layout> {
    let layout = Layout::contiguous(T::DTYPE, shape)?;
    if layout.element_count() != values.len() {
        let (given, needed) = (values.len(), layout.element_count());
        return Err(Error::invalid(
            "view",
            format!("`values` has {given} elements, but {shape:?} has {needed}"),
        ));
    }
    Ok(layout)
}

/// The methods that read or change the layout alone, which both kinds of view share.
macro_rules! layout_methods {
    () => {
        /// The dtype, shape, strides and offset.
        pub fn layout(&self) -> &Layout {
            &self.layout
        }

        /// The type of the elements.
        pub fn dtype(&self) -> DType {
            self.layout.dtype()
        }

        /// The extent of each axis.
        pub fn shape(&self) -> &[usize] {
            self.layout.shape()
        }

        /// Swaps two axes.
        pub fn transpose(self, first: usize, second: usize) -> Result<Self> {
            Ok(Self { layout: self.layout.transpose(first, second)?, ..self })
        }

        /// Keeps `length` entries of `axis`, from `start`.
        pub fn narrow(self, axis: usize, start: usize, length: usize) -> Result<Self> {
            Ok(Self { layout: self.layout.narrow(axis, start, length)?, ..self })
        }

        /// The slice at `index` of the first axis, without that axis.
        pub fn select(self, index: usize) -> Result<Self> {
            Ok(Self { layout: self.layout.select(index)?, ..self })
        }

        /// The same elements under another shape. Fails where that would need a copy.
        pub fn reshape(self, shape: &[usize]) -> Result<Self> {
            Ok(Self { layout: self.layout.reshape(shape)?, ..self })
        }

        pub(crate) fn flatten_rows(self) -> Result<Self> {
            Ok(Self { layout: self.layout.flatten_rows()?, ..self })
        }
    };
}

impl<'a, B: Device> View<'a, B> {
    /// Checks that `layout` lies inside `memory` and is aligned.
    pub fn new(memory: &'a B::Memory, layout: Layout) -> Result<Self> {
        check_fit(memory, &layout)?;
        Ok(Self { memory, layout })
    }

    /// For a layout that is known to fit.
    pub(crate) fn trusted(memory: &'a B::Memory, layout: Layout) -> Self {
        Self { memory, layout }
    }

    /// The whole memory that the view points into.
    pub fn memory(&self) -> &'a B::Memory {
        self.memory
    }

    /// Ids of experts as back ends take them. A u32 that turns negative names no expert either way.
    pub(crate) fn signed_ids(self) -> Self {
        Self { layout: self.layout.signed(), ..self }
    }

    /// Repeats axes of extent 1, and adds leading axes, to reach `shape` without a copy.
    pub fn broadcast(self, shape: &[usize]) -> Result<Self> {
        Ok(Self { layout: self.layout.broadcast(shape)?, ..self })
    }

    layout_methods!();
}

impl<'a, B: Device> ViewMut<'a, B> {
    /// Checks that `layout` lies inside `memory`, is aligned, and names no element twice.
    pub fn new(memory: &'a mut B::Memory, layout: Layout) -> Result<Self> {
        check_fit(memory, &layout)?;
        if !layout.is_disjoint() {
            return Err(Error::invalid(
                "view",
                format!("{layout:?} overlaps itself, so it cannot be written"),
            ));
        }
        Ok(Self { memory, layout })
    }

    /// For a layout that is known to fit and to be disjoint.
    pub(crate) fn trusted(memory: &'a mut B::Memory, layout: Layout) -> Self {
        Self { memory, layout }
    }

    /// The whole memory that the view points into.
    pub fn into_memory(self) -> &'a mut B::Memory {
        self.memory
    }

    /// The same elements, read-only.
    pub fn view(&self) -> View<'_, B> {
        View { memory: self.memory, layout: self.layout }
    }

    /// The same elements for a shorter time, so that this view can be used again afterwards.
    pub fn view_mut(&mut self) -> ViewMut<'_, B> {
        ViewMut { memory: self.memory, layout: self.layout }
    }

    layout_methods!();
}

impl<'a, B: Device<Memory = [u8]>> View<'a, B> {
    /// A row-major view of `values`, for a back end that works in host memory.
    pub fn from_slice<T: Element>(values: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::new(bytemuck::cast_slice(values), slice_layout(values, shape)?)
    }
}

impl<'a, B: Device<Memory = [u8]>> ViewMut<'a, B> {
    /// A row-major view of `values`, for a back end that works in host memory.
    pub fn from_slice<T: Element>(values: &'a mut [T], shape: &[usize]) -> Result<Self> {
        let layout = slice_layout(values, shape)?;
        Self::new(bytemuck::cast_slice_mut(values), layout)
    }
}

impl<B: Device> Clone for View<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Device> Copy for View<'_, B> {}

impl<'a, B: Device> From<&View<'a, B>> for View<'a, B> {
    fn from(view: &View<'a, B>) -> Self {
        *view
    }
}

impl<'a, B: Device> From<&'a mut ViewMut<'_, B>> for ViewMut<'a, B> {
    fn from(view: &'a mut ViewMut<'_, B>) -> Self {
        view.view_mut()
    }
}

impl<B: Device> fmt::Debug for View<'_, B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "View({:?})", self.layout)
    }
}

impl<B: Device> fmt::Debug for ViewMut<'_, B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "ViewMut({:?})", self.layout)
    }
}
