//! The checks of operands against a pattern.

use moe_core::contract::Device;
pub(crate) use moe_core::internal::check::{Axis, Check};
use moe_core::{Error, ErrorKind, Layout, Result, View, ViewMut};

use crate::{Format, Pattern};

impl<B: Device> Pattern<B> {
    /// Checks values for this pattern, and gives them the four axes of a request.
    pub(crate) fn check_values<V: AnyView>(
        &self,
        check: Check,
        name: &str,
        view: V,
        batch: Option<usize>,
    ) -> Result<V> {
        let (entries, block) = (self.entries(), self.format().block());
        let axes =
            [("batch", batch), ("entries", Some(entries)), ("block", Some(block)), ("block", Some(block))];
        check.floats(name, view.layout(), &axes[..if self.format() == Format::Csr { 2 } else { 4 }])?;
        let batch = view.layout().shape()[0];
        view.reshape(&[batch, entries, block, block])
    }

    /// Checks a dense operand, and gives it the four axes of a request.
    pub(crate) fn check_dense<V: AnyView>(
        &self,
        check: Check,
        name: &str,
        view: V,
        batch: Option<usize>,
        [rows, columns]: [Axis; 2],
    ) -> Result<V> {
        if self.format() != Format::Csr {
            let heads = ("heads", Some(self.heads()));
            check.floats(name, view.layout(), &[("batch", batch), heads, rows, columns])?;
            return Ok(view);
        }
        check.floats(name, view.layout(), &[("batch", batch), rows, columns])?;
        let shape = view.layout().shape();
        let shape = [shape[0], 1, shape[1], shape[2]];
        view.reshape(&shape)
    }
}

/// A [`View`] or a [`ViewMut`].
pub(crate) trait AnyView: Sized {
    fn layout(&self) -> &Layout;
    fn reshape(self, shape: &[usize]) -> Result<Self>;
    fn transpose(self, first: usize, second: usize) -> Result<Self>;

    /// With the last two axes swapped. It must have two.
    fn transposed(self) -> Result<Self> {
        let last = self.layout().shape().len() - 1;
        self.transpose(last - 1, last)
    }

    fn is_empty(&self) -> bool {
        self.layout().element_count() == 0
    }
}

macro_rules! any_view {
    ($($view:ident),*) => {$(
        impl<B: Device> AnyView for $view<'_, B> {
            fn layout(&self) -> &Layout {
                $view::layout(self)
            }

            fn reshape(self, shape: &[usize]) -> Result<Self> {
                $view::reshape(self, shape)
            }

            fn transpose(self, first: usize, second: usize) -> Result<Self> {
                $view::transpose(self, first, second)
            }
        }
    )*};
}

any_view!(View, ViewMut);

/// `length` zeros, or an error where `vec!` would abort.
pub(crate) fn zeros<T: bytemuck::Zeroable>(length: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(length).map_err(|()| {
        let bytes = length.saturating_mul(size_of::<T>());
        Error::new(ErrorKind::OutOfMemory, "sparse", format!("cannot allocate {bytes} bytes on the host"))
    })
}
