//! A framework's array, as an address and a layout.

use std::fmt;

use moe_core::Layout;

/// The device that holds an array.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    /// The host.
    Cpu,
    /// The GPU of this number.
    Cuda(usize),
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => write!(formatter, "cpu"),
            Self::Cuda(ordinal) => write!(formatter, "cuda:{ordinal}"),
        }
    }
}

/// An argument or a result of the current call, whose caller keeps it alive.
#[non_exhaustive]
pub struct Array {
    /// Its device.
    pub place: Place,
    /// Where its first element is.
    pub address: usize,
    /// The distance from there to the end of its last element.
    pub bytes: usize,
    /// Its dtype, shape and strides.
    pub layout: Layout,
}

impl Array {
    /// The elements of `layout`, from `address` on.
    ///
    /// # Safety
    /// They must be memory of `place` that outlives the result and every [`Lent`](crate::Lent) of it. On a GPU, they may
    /// be reused only in the order of the call's stream. An output must overlap no other array of its call. The fields
    /// must stay as they are.
    pub unsafe fn new(place: Place, address: usize, layout: Layout) -> Self {
        let axes = layout.shape().iter().zip(layout.strides());
        let last = || axes.map(|(extent, stride)| (extent - 1) * stride).sum::<usize>();
        let bytes = if layout.element_count() == 0 { 0 } else { (last() + 1) * layout.dtype().size() };
        Self { place, address, bytes, layout }
    }
}
