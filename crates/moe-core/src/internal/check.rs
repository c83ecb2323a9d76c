//! The checks that ops make on their arguments, and the wording of their errors.

use crate::contract::MAX_EXTENT;
use crate::{DType, Error, Layout, Result};

/// The types that matmuls, routers and activations take.
pub const WIDE_FLOATS: &[DType] = &[DType::F32, DType::F16, DType::BF16];
pub(crate) const FLOATS: &[DType] = &[DType::F32, DType::F16, DType::BF16, DType::F8E4M3, DType::F8E5M2];
pub(crate) const INTEGERS: &[DType] = &[DType::I16, DType::I32, DType::I64];
pub(crate) const INDICES: &[DType] = &[DType::I32, DType::I64];

/// An axis of an expected shape: its name, and its extent unless the argument is free to set it.
pub type Axis = (&'static str, Option<usize>);

pub(crate) fn any(name: &'static str) -> Axis {
    (name, None)
}

pub(crate) fn is(name: &'static str, extent: usize) -> Axis {
    (name, Some(extent))
}

/// Checks on behalf of the op with this name.
#[derive(Clone, Copy)]
pub struct Check(pub &'static str);

impl Check {
    pub fn error(self, message: impl Into<String>) -> Error {
        Error::invalid(self.0, message)
    }

    pub fn that(self, condition: bool, message: impl FnOnce() -> String) -> Result<()> {
        if condition { Ok(()) } else { Err(self.error(message())) }
    }

    pub fn extent(self, name: &str, extent: usize) -> Result<usize> {
        self.that(extent <= MAX_EXTENT, || format!("{name} is {extent}, above the limit of {MAX_EXTENT}"))?;
        Ok(extent)
    }

    pub fn dtype(self, name: &str, dtype: DType, allowed: &[DType]) -> Result<()> {
        self.that(allowed.contains(&dtype), || {
            let allowed: Vec<_> = allowed.iter().map(DType::to_string).collect();
            format!("`{name}` is {dtype}, expected {}", allowed.join(" or "))
        })
    }

    /// Returns the shape if it matches `expected` and each extent fits a 32-bit index.
    pub fn shape<const N: usize>(
        self,
        name: &str,
        layout: &Layout,
        expected: [Axis; N],
    ) -> Result<[usize; N]> {
        self.extents(name, layout.shape(), expected)
    }

    pub fn extents<const N: usize>(
        self,
        name: &str,
        given: &[usize],
        expected: [Axis; N],
    ) -> Result<[usize; N]> {
        self.axes(name, given, &expected)?;
        Ok(std::array::from_fn(|axis| given[axis]))
    }

    pub fn axes(self, name: &str, shape: &[usize], expected: &[Axis]) -> Result<()> {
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
        self.dtype(name, layout.dtype(), WIDE_FLOATS)?;
        self.axes(name, layout.shape(), expected)
    }

    pub fn same_shape(self, out: &Layout, x: &Layout) -> Result<()> {
        self.that(out.shape() == x.shape(), || {
            format!("`out` has shape {:?}, but `x` has {:?}", out.shape(), x.shape())
        })
    }

    /// For leading axes that cannot be merged into one.
    pub fn uneven_rows(self, name: &str) -> Error {
        self.error(format!("the rows of `{name}` are not evenly spaced in memory; copy it with `convert`, or call the allocating form"))
    }

    pub fn tensor<const N: usize>(
        self,
        name: &str,
        layout: &Layout,
        dtypes: &[DType],
        expected: [Axis; N],
    ) -> Result<[usize; N]> {
        self.dtype(name, layout.dtype(), dtypes)?;
        self.shape(name, layout, expected)
    }
}
