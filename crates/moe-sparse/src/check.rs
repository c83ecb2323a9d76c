//! The checks that sparse ops make on their arguments, and the wording of their errors.

use moe_core::contract::{Device, MAX_EXTENT};
use moe_core::{DType, Error, ErrorKind, Layout, Result, View, ViewMut};

use crate::{Format, Pattern};

/// An axis of an expected shape: its name, and its extent unless the argument is free to set it.
pub(crate) type Axis = (&'static str, Option<usize>);

/// Checks on behalf of the op with this name.
#[derive(Clone, Copy)]
pub(crate) struct Check(pub &'static str);

impl Check {
    pub fn error(self, message: impl Into<String>) -> Error {
        Error::new(ErrorKind::InvalidArgument, self.0, message)
    }

    pub fn that(self, condition: bool, message: impl FnOnce() -> String) -> Result<()> {
        if condition { Ok(()) } else { Err(self.error(message())) }
    }

    /// `extent` is `None` if working it out overflowed.
    pub fn extent(self, name: &str, extent: Option<usize>) -> Result<usize> {
        let refuse = || self.error(format!("{name} is above the limit of {MAX_EXTENT}"));
        extent.filter(|&extent| extent <= MAX_EXTENT).ok_or_else(refuse)
    }

    pub fn shape(self, name: &str, shape: &[usize], expected: &[Axis]) -> Result<()> {
        let matches = |(&extent, (_, wanted)): (&usize, &Axis)| wanted.is_none_or(|wanted| wanted == extent);
        self.that(shape.len() == expected.len() && shape.iter().zip(expected).all(matches), || {
            let describe =
                |&(axis, extent): &Axis| extent.map_or(axis.into(), |extent| format!("{axis} = {extent}"));
            let axes: Vec<String> = expected.iter().map(describe).collect();
            format!("`{name}` has shape {shape:?}, expected [{}]", axes.join(", "))
        })?;
        self.that(shape.iter().all(|&extent| extent <= MAX_EXTENT), || {
            format!("`{name}` has shape {shape:?}, with an axis above the limit of {MAX_EXTENT}")
        })
    }

    pub fn floats(self, name: &str, layout: &Layout, expected: &[Axis]) -> Result<()> {
        let dtype = layout.dtype();
        self.that(matches!(dtype, DType::F32 | DType::F16 | DType::BF16), || {
            format!("`{name}` is {dtype}, expected f32 or f16 or bf16")
        })?;
        self.shape(name, layout.shape(), expected)
    }

    /// Checks values for `pattern`, and gives them the four axes of a request.
    pub fn values<B: Device, V: AnyView>(
        self,
        name: &str,
        view: V,
        pattern: &Pattern<B>,
        batch: Option<usize>,
    ) -> Result<V> {
        let (entries, block) = (pattern.entries(), pattern.format().block());
        let axes =
            [("batch", batch), ("entries", Some(entries)), ("block", Some(block)), ("block", Some(block))];
        self.floats(name, view.layout(), &axes[..if pattern.format() == Format::Csr { 2 } else { 4 }])?;
        let batch = view.layout().shape()[0];
        view.reshape(&[batch, entries, block, block])
    }

    /// Checks a dense operand for `pattern`, and gives it the four axes of a request.
    pub fn dense<B: Device, V: AnyView>(
        self,
        name: &str,
        view: V,
        pattern: &Pattern<B>,
        batch: Option<usize>,
        [rows, columns]: [Axis; 2],
    ) -> Result<V> {
        if pattern.format() != Format::Csr {
            let heads = ("heads", Some(pattern.heads()));
            self.floats(name, view.layout(), &[("batch", batch), heads, rows, columns])?;
            return Ok(view);
        }
        self.floats(name, view.layout(), &[("batch", batch), rows, columns])?;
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
