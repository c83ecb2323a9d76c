//! Bytes that a back end in host memory uses where they lie, and that nothing can write.

use std::fmt;

use super::owned::layout_of_bytes;
use crate::contract::{Device, ReadOnlyBytes};
use crate::{DType, Layout, Result, Tensor, View};

/// A u8 tensor with no writable view.
pub(crate) enum ReadOnlyTensor<B: Device> {
    Lent {
        device: B,
        bytes: Box<dyn ReadOnlyBytes>,
        layout: Layout,
    },
    /// On a device with memory of its own.
    Copied(Tensor<B>),
}

impl<B: Device> ReadOnlyTensor<B> {
    pub fn new(device: &B, bytes: impl ReadOnlyBytes, shape: &[usize]) -> Result<Self> {
        let layout = layout_of_bytes(DType::U8, &bytes, shape)?;
        match device.borrow_host(&bytes) {
            Some(_) => Ok(Self::Lent { device: device.clone(), bytes: Box::new(bytes), layout }),
            None => Tensor::from_bytes(device, DType::U8, &bytes, shape).map(Self::Copied),
        }
    }

    pub fn device(&self) -> &B {
        match self {
            Self::Lent { device, .. } => device,
            Self::Copied(tensor) => tensor.device(),
        }
    }

    pub fn view(&self) -> View<'_, B> {
        match self {
            // Checked each time, since kernels trust a view and the caller's `Deref` could answer differently.
            Self::Lent { device, bytes, layout } => {
                let view = device.borrow_host(bytes).and_then(|memory| View::new(memory, *layout).ok());
                view.expect("the bytes keep their length")
            }
            Self::Copied(tensor) => tensor.view(),
        }
    }
}

impl<B: Device> fmt::Debug for ReadOnlyTensor<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(formatter)
    }
}
