//! Memory for an op's intermediate results.

use crate::contract::Device;
use crate::{Backend, DType, Error, Experts, Layout, Result, Tensor, ViewMut};

/// Buffers that an op overwrites and the caller keeps between calls. They never grow or move.
#[derive(Debug)]
pub struct Scratch<B: Device> {
    buffers: Vec<Tensor<B>>,
}

impl<B: Backend> Scratch<B> {
    /// Room for [`experts_into`](crate::experts_into) on up to `rows` rows, with tokens of `dtype`.
    ///
    /// Quantised activations also need room for each token. If a routing has fewer rows than tokens, as one with a tight
    /// capacity may, pass the number of tokens as `rows`.
    pub fn for_experts(device: &B, experts: &Experts<'_, B>, rows: usize, dtype: DType) -> Result<Self> {
        Self::allocate(device, &[experts.forward_scratch(device, experts.shape(rows, rows, dtype))?])
    }

    /// Room for both passes of an [`ExpertsPass`](crate::ExpertsPass) on up to `rows` rows, with tokens of `dtype`.
    /// For quantised activations, see [`for_experts`](Self::for_experts).
    pub fn for_training(device: &B, experts: &Experts<'_, B>, rows: usize, dtype: DType) -> Result<Self> {
        let shape = experts.shape(rows, rows, dtype);
        Self::allocate(
            device,
            &[experts.forward_scratch(device, shape)?, experts.backward_scratch(device, shape)?],
        )
    }

    /// Room for [`sort_into`](crate::sort_into) on up to `length` keys of `dtype`.
    pub fn for_sort(device: &B, length: usize, dtype: DType) -> Result<Self> {
        Self::allocate(device, &[device.sort_scratch(dtype, length)?])
    }

    /// Buffers that are large enough for each of `uses`, one at a time.
    pub(crate) fn allocate(device: &B, uses: &[Vec<Layout>]) -> Result<Self> {
        let buffers = Self::buffer_sizes(uses).map(|bytes| Tensor::empty(device, DType::U8, &[bytes]));
        Ok(Self { buffers: buffers.collect::<Result<_>>()? })
    }

    /// The bytes of each buffer of [`allocate`](Self::allocate).
    pub(crate) fn buffer_sizes(uses: &[Vec<Layout>]) -> impl Iterator<Item = usize> {
        (0..uses.iter().map(Vec::len).max().unwrap_or(0)).map(|index| {
            uses.iter().filter_map(|layouts| layouts.get(index)).map(Layout::byte_end).max().unwrap_or(0)
        })
    }
}

impl<B: Device> Scratch<B> {
    /// The bytes held on the device.
    pub fn byte_count(&self) -> usize {
        self.buffers.iter().map(|buffer| buffer.shape()[0]).sum()
    }

    /// A view for each layout, or an error if its buffer is too small.
    pub(crate) fn views(
        &mut self,
        device: &B,
        op: &'static str,
        layouts: Vec<Layout>,
    ) -> Result<Vec<ViewMut<'_, B>>> {
        self.buffers().split(device, op, layouts).map(|(views, _)| views)
    }

    pub(crate) fn buffers(&mut self) -> Buffers<'_, B> {
        Buffers(&mut self.buffers)
    }
}

/// The buffers of a [`Scratch`] that are not in use.
pub(crate) struct Buffers<'a, B: Device>(&'a mut [Tensor<B>]);

impl<'a, B: Device> Buffers<'a, B> {
    /// The same buffers for a shorter time.
    pub fn reborrow(&mut self) -> Buffers<'_, B> {
        Buffers(self.0)
    }

    /// [`Scratch::views`], and the buffers that are left.
    pub fn split(
        self,
        device: &B,
        op: &'static str,
        layouts: Vec<Layout>,
    ) -> Result<(Vec<ViewMut<'a, B>>, Self)> {
        self.0.iter().try_for_each(|buffer| device.check_memory(op, "scratch", buffer.view().memory()))?;
        let fits = |(buffer, layout): (&Tensor<B>, &Layout)| layout.byte_end() <= buffer.shape()[0];
        if self.0.len() < layouts.len() || !self.0.iter().zip(&layouts).all(fits) {
            let present: Vec<_> = self.0.iter().map(|buffer| buffer.shape()[0]).collect();
            let needed: Vec<_> = layouts.iter().map(Layout::byte_end).collect();
            let message =
                format!("`scratch` has buffers of {present:?} bytes, but this call needs {needed:?}");
            return Err(Error::invalid(op, message));
        }
        let (used, rest) = self.0.split_at_mut(layouts.len());
        let views = used
            .iter_mut()
            .zip(layouts)
            .map(|(bytes, layout)| ViewMut::new(bytes.view_mut().into_memory(), layout));
        Ok((views.collect::<Result<_>>()?, Self(rest)))
    }
}

/// Each buffer of `scratch` as bytes, for the conformance suite to fill with NaN.
pub fn scratch_buffers<B: Device>(scratch: &mut Scratch<B>) -> impl Iterator<Item = ViewMut<'_, B>> {
    scratch.buffers.iter_mut().map(Tensor::view_mut)
}

/// Scratch for an op of another crate, large enough for each of `uses`.
pub fn allocate_scratch<B: Backend>(device: &B, uses: &[Vec<Layout>]) -> Result<Scratch<B>> {
    Scratch::allocate(device, uses)
}

/// A view of `scratch` for each layout, or an error from `op` if its buffer is too small.
pub fn scratch_views<'a, B: Device>(
    scratch: &'a mut Scratch<B>,
    device: &B,
    op: &'static str,
    layouts: Vec<Layout>,
) -> Result<Vec<ViewMut<'a, B>>> {
    scratch.views(device, op, layouts)
}
