//! A view as a shader takes it: the pages that are bound, and where its elements lie in them.

use std::num::NonZeroU64;
use std::ops::Range;

use moe_core::contract::Device;
use moe_core::{DType, Layout, Result, View};

use crate::shader::{ABSENT, ShaderEnum, ViewUniform};
use crate::{Wgpu, unsupported};

/// No device needs a binding to start on more than this.
pub(crate) const BINDING_ALIGNMENT: usize = 256;
/// Shaders count in 32 bits, and this leaves room to round up to a workgroup.
pub(crate) const MAX_COUNT: usize = (u32::MAX - (1 << 20)) as usize;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    /// An element is read, if at all, only to compute itself. So the pages can be written in separate dispatches.
    Write,
    Update,
}

pub(crate) struct Operand<'a> {
    /// In the shader.
    pub name: &'static str,
    /// In an error.
    pub argument: &'static str,
    pub view: Option<View<'a, Wgpu>>,
    pub access: Access,
    /// Set if it is taken in quads of this dtype, rather than by element.
    pub quads: Option<DType>,
}

/// The bytes of a buffer that hold a view, cut into bindings.
#[derive(Clone, Default)]
pub(crate) struct Pages {
    bytes: Range<usize>,
    /// Set if they are more than one binding.
    pub page_bytes: Option<usize>,
    /// Those that a dispatch binds.
    pub bound: Range<usize>,
}

/// Whether the last axis is made of whole, aligned quads: four consecutive elements each.
pub(crate) fn has_quads(view: View<'_, Wgpu>) -> bool {
    let (layout, size) = (view.layout(), view.dtype().size());
    let mut axes = layout.shape().iter().zip(layout.strides()).rev();
    size <= 4
        && layout.byte_offset().is_multiple_of(4 * size)
        && axes.next().is_some_and(|(extent, &stride)| stride == 1 && extent.is_multiple_of(4))
        && axes.all(|(&extent, stride)| extent <= 1 || stride.is_multiple_of(4))
}

fn byte_end(layout: &Layout) -> usize {
    let last: usize =
        layout.shape().iter().zip(layout.strides()).map(|(extent, stride)| (extent - 1) * stride).sum();
    layout.byte_offset() + (last + 1) * layout.dtype().size()
}

impl Operand<'_> {
    /// Refuses a view that the shader cannot reach. One without elements has no pages.
    pub fn pages(&self, wgpu: &Wgpu, op: &'static str) -> Result<Pages> {
        let Some(view) = self.view else { return Ok(Pages::default()) };
        wgpu.check_memory(op, self.argument, view.memory())?;
        let layout = view.layout();
        if layout.element_count() == 0 {
            return Ok(Pages::default());
        }
        let bytes = layout.byte_offset() / BINDING_ALIGNMENT * BINDING_ALIGNMENT
            ..byte_end(layout).next_multiple_of(4);
        if bytes.len() / view.dtype().size().min(4) > MAX_COUNT {
            return Err(unsupported(
                op,
                &format!("`{}`, {layout:?}, which spans 2^32 elements", self.argument),
            ));
        }
        // A binding's own size is counted in 32 bits too.
        let limit = wgpu.context.limits.max_storage_buffer_binding_size.min(u32::MAX.into()) as usize;
        let page_bytes = (bytes.len() > limit).then(|| 1 << limit.ilog2());
        Ok(Pages { bound: 0..page_bytes.map_or(1, |page| bytes.len().div_ceil(page)), bytes, page_bytes })
    }

    /// Where the shader finds the elements in `pages`.
    pub fn uniform(&self, pages: &Pages) -> ViewUniform {
        let Some(view) = self.view else {
            return ViewUniform { dtype: ABSENT, size_log2: 2, ..Default::default() };
        };
        let (layout, size, mut strides) = (view.layout(), view.dtype().size(), [0; 4]);
        // Only the stride of an axis with one element can pass 32 bits, and it is never used.
        strides
            .iter_mut()
            .rev()
            .zip(layout.strides().iter().rev())
            .for_each(|(word, &stride)| *word = stride as u32);
        ViewUniform {
            strides,
            offset: ((layout.byte_offset() - pages.bytes.start) / size) as u32,
            dtype: view.dtype().code(),
            size_log2: size.ilog2(),
            first_page: pages.bound.start as u32,
        }
    }

    /// A binding for each bound page. A view without elements may get the placeholder of its `slot` instead.
    pub fn bindings<'a>(
        &'a self,
        wgpu: &'a Wgpu,
        pages: &Pages,
        slot: usize,
    ) -> Vec<wgpu::BufferBinding<'a>> {
        let binding = |buffer, bytes: Range<usize>| wgpu::BufferBinding {
            buffer,
            offset: bytes.start as u64,
            size: NonZeroU64::new(bytes.len() as u64),
        };
        let page = |page: usize| match self.view.filter(|_| !pages.bytes.is_empty()) {
            Some(view) => {
                let size = pages.page_bytes.unwrap_or(pages.bytes.len());
                let start = pages.bytes.start + page * size;
                binding(&view.memory().buffer, start..pages.bytes.end.min(start + size))
            }
            None => {
                let placeholder = &wgpu.context.placeholders[usize::from(self.access != Access::Read)];
                binding(placeholder, slot * BINDING_ALIGNMENT..(slot + 1) * BINDING_ALIGNMENT)
            }
        };
        pages.bound.clone().map(page).collect()
    }
}
