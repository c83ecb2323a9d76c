//! Tensors that own their memory.

use std::fmt;

use crate::contract::{Device, HostBytes};
use crate::{DType, Element, Error, ErrorKind, Layout, Result, View, ViewMut};

/// Row-major elements owned on the device of back end `B`. It keeps that device alive.
pub struct Tensor<B: Device> {
    buffer: B::Buffer,
    layout: Layout,
    device: B,
}

impl<B: Device> Tensor<B> {
    /// A tensor of zeros.
    pub fn zeros(device: &B, dtype: DType, shape: &[usize]) -> Result<Self> {
        let layout = Layout::contiguous(dtype, shape)?;
        Self::own(device, device.allocate_zeroed(layout.byte_end())?, layout)
    }

    /// A tensor with arbitrary contents, to be an op's destination.
    pub fn empty(device: &B, dtype: DType, shape: &[usize]) -> Result<Self> {
        let layout = Layout::contiguous(dtype, shape)?;
        Self::own(device, device.allocate(layout.byte_end())?, layout)
    }

    /// A copy of `values` on the device.
    pub fn from_slice<T: Element>(device: &B, values: &[T], shape: &[usize]) -> Result<Self> {
        Self::from_bytes(device, T::DTYPE, bytemuck::cast_slice(values), shape)
    }

    /// A copy on the device of elements given as bytes, at any alignment.
    pub fn from_bytes(device: &B, dtype: DType, bytes: &[u8], shape: &[usize]) -> Result<Self> {
        let layout = layout_of_bytes(dtype, bytes, shape)?;
        let mut buffer = device.allocate(bytes.len())?;
        device.write(&mut buffer, 0, bytes)?;
        Self::own(device, buffer, layout)
    }

    /// Like [`from_bytes`](Self::from_bytes), but a back end that works in host memory keeps `bytes`,
    /// a mapped file for example, and copies nothing if they are aligned.
    pub fn adopt(device: &B, dtype: DType, bytes: impl HostBytes, shape: &[usize]) -> Result<Self> {
        let layout = layout_of_bytes(dtype, &bytes, shape)?;
        if !bytes.as_ptr().addr().is_multiple_of(dtype.size()) {
            return Self::from_bytes(device, dtype, &bytes, shape);
        }
        Self::own(device, device.adopt(Box::new(bytes))?, layout)
    }

    /// A row-major tensor in `buffer`, which must be large enough and aligned for `dtype`.
    pub fn from_buffer(device: &B, dtype: DType, buffer: B::Buffer, shape: &[usize]) -> Result<Self> {
        device.check_memory("tensor", "buffer", &buffer)?;
        Self::own(device, buffer, Layout::contiguous(dtype, shape)?)
    }

    fn own(device: &B, buffer: B::Buffer, layout: Layout) -> Result<Self> {
        View::<B>::new(&buffer, layout)?;
        Ok(Self { buffer, layout, device: device.clone() })
    }

    /// This tensor as indices that kernels trust: see [`Device::protect`].
    pub(crate) fn protected(mut self) -> Self {
        self.device.protect(&mut self.buffer);
        self
    }

    /// The device that holds the elements.
    pub fn device(&self) -> &B {
        &self.device
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.layout.dtype()
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// All the elements, read-only.
    pub fn view(&self) -> View<'_, B> {
        View::<B>::trusted(&self.buffer, self.layout)
    }

    /// All the elements, writable.
    pub fn view_mut(&mut self) -> ViewMut<'_, B> {
        ViewMut::<B>::trusted(&mut self.buffer, self.layout)
    }

    /// The same elements under another shape.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        Ok(Self { layout: self.layout.reshape(shape)?, ..self })
    }

    /// Waits for the device and reads the elements. `T` must be the tensor's dtype.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if T::DTYPE != self.dtype() {
            let message = format!("the tensor is {}, not {}; convert it first", self.dtype(), T::DTYPE);
            return Err(Error::invalid("to_vec", message));
        }
        self.read()
    }

    /// Waits for the device and reads the elements as bytes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.read()
    }

    /// A copy on `device`, which may be of another back end. It goes through the host, and waits for both devices.
    pub fn to_device<C: Device>(&self, device: &C) -> Result<Tensor<C>> {
        // In pieces, so that the host need not hold a whole stack of experts.
        const PIECE: usize = 16 << 20;
        let (mut out, bytes) = (Tensor::empty(device, self.dtype(), self.shape())?, self.layout.byte_end());
        let mut buffer = vec![0; bytes.min(PIECE)];
        for start in (0..bytes).step_by(PIECE) {
            let piece = &mut buffer[..PIECE.min(bytes - start)];
            self.device.read(&self.buffer, start, piece)?;
            device.write(&mut out.buffer, start, piece)?;
        }
        Ok(out)
    }

    fn read<T: Element>(&self) -> Result<Vec<T>> {
        let bytes = self.layout.byte_end();
        let mut values = bytemuck::allocation::try_zeroed_vec(bytes / size_of::<T>()).map_err(|()| {
            Error::new(ErrorKind::OutOfMemory, "read", format!("cannot allocate {bytes} bytes on the host"))
        })?;
        self.device.read(&self.buffer, 0, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }
}

pub(super) fn layout_of_bytes(dtype: DType, bytes: &[u8], shape: &[usize]) -> Result<Layout> {
    let layout = Layout::contiguous(dtype, shape)?;
    if layout.byte_end() != bytes.len() {
        let (given, needed) = (bytes.len(), layout.byte_end());
        return Err(Error::invalid(
            "tensor",
            format!("the data has {given} bytes, but {layout:?} has {needed}"),
        ));
    }
    Ok(layout)
}

impl<'a, B: Device> From<&'a Tensor<B>> for View<'a, B> {
    fn from(tensor: &'a Tensor<B>) -> Self {
        tensor.view()
    }
}

impl<'a, B: Device> From<&'a mut Tensor<B>> for ViewMut<'a, B> {
    fn from(tensor: &'a mut Tensor<B>) -> Self {
        tensor.view_mut()
    }
}

impl<B: Device> fmt::Debug for Tensor<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Tensor({:?})", self.layout)
    }
}
