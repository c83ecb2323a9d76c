//! Rows of values with their FP8 scales.

use crate::contract::{Device, SCALE_BLOCK};
use crate::internal::check::{Check, FLOATS, is};
use crate::{DType, Layout, Result, Tensor, View, ViewMut};

/// An input whose real values are `values * scales`. Any view or tensor converts to one with no scales.
///
/// Scales are f32: a single element for the whole tensor, or `[rows, ceil(columns / 128)]` for each
/// 128 values of a row. A back end always receives the second form.
#[derive(Debug)]
#[non_exhaustive]
pub struct Scaled<'a, B: Device> {
    /// The stored elements.
    pub values: View<'a, B>,
    /// What they are multiplied by when read.
    pub scales: Option<View<'a, B>>,
}

/// An output that stores `result / scales`. The scales are given, and shaped as for [`Scaled`].
#[derive(Debug)]
#[non_exhaustive]
pub struct ScaledMut<'a, B: Device> {
    /// The stored elements.
    pub values: ViewMut<'a, B>,
    /// What results are divided by before they are rounded.
    pub scales: Option<View<'a, B>>,
}

impl<'a, B: Device> View<'a, B> {
    /// These values, to be multiplied by `scales` when read.
    pub fn scaled_by(self, scales: impl Into<View<'a, B>>) -> Scaled<'a, B> {
        Scaled { values: self, scales: Some(scales.into()) }
    }
}

impl<'a, B: Device> ViewMut<'a, B> {
    /// This destination, for results divided by `scales`.
    pub fn scaled_by(self, scales: impl Into<View<'a, B>>) -> ScaledMut<'a, B> {
        ScaledMut { values: self, scales: Some(scales.into()) }
    }
}

impl<B: Device> Scaled<'_, B> {
    /// Checks the scales of a matrix, and brings them to the form that back ends take.
    pub(crate) fn checked(self, check: Check, name: &str) -> Result<Self> {
        Ok(Self { scales: block_scales(check, name, self.values.layout(), self.scales)?, ..self })
    }
}

impl<B: Device> ScaledMut<'_, B> {
    /// See [`Scaled::checked`].
    pub(crate) fn checked(self, check: Check, name: &str) -> Result<Self> {
        Ok(Self { scales: block_scales(check, name, self.values.layout(), self.scales)?, ..self })
    }
}

fn block_scales<'a, B: Device>(
    check: Check,
    name: &str,
    values: &Layout,
    scales: Option<View<'a, B>>,
) -> Result<Option<View<'a, B>>> {
    let Some(scales) = scales else { return Ok(None) };
    check.dtype(name, values.dtype(), FLOATS)?;
    let (rows, blocks) = (values.shape()[0], values.shape()[1].div_ceil(SCALE_BLOCK));
    let whole_tensor = scales.layout().element_count() == 1;
    let scales = if whole_tensor { scales.reshape(&[])?.broadcast(&[rows, blocks])? } else { scales };
    let expected = [is("rows", rows), is("blocks of 128", blocks)];
    check.tensor(&format!("{name}.scales"), scales.layout(), &[DType::F32], expected)?;
    Ok(Some(scales))
}

impl<B: Device> Clone for Scaled<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Device> Copy for Scaled<'_, B> {}

impl<'a, B: Device> From<View<'a, B>> for Scaled<'a, B> {
    fn from(values: View<'a, B>) -> Self {
        Self { values, scales: None }
    }
}

impl<'a, B: Device> From<&View<'a, B>> for Scaled<'a, B> {
    fn from(values: &View<'a, B>) -> Self {
        (*values).into()
    }
}

impl<'a, B: Device> From<&'a Tensor<B>> for Scaled<'a, B> {
    fn from(values: &'a Tensor<B>) -> Self {
        values.view().into()
    }
}

impl<'a, B: Device> From<ViewMut<'a, B>> for ScaledMut<'a, B> {
    fn from(values: ViewMut<'a, B>) -> Self {
        Self { values, scales: None }
    }
}

impl<'a, B: Device> From<&'a mut ViewMut<'_, B>> for ScaledMut<'a, B> {
    fn from(values: &'a mut ViewMut<'_, B>) -> Self {
        values.view_mut().into()
    }
}

impl<'a, B: Device> From<&'a mut Tensor<B>> for ScaledMut<'a, B> {
    fn from(values: &'a mut Tensor<B>) -> Self {
        values.view_mut().into()
    }
}
