//! FP8 rows with their scales.

use crate::contract::{Device, SCALE_BLOCK, ScalesRequest};
use crate::internal::check::{Check, WIDE_FLOATS, any, is};
use crate::{Backend, DType, Result, Routing, Scaled, Tensor, View, ViewMut, convert, convert_into, gather};

const CHECK: Check = Check("quantize");

/// Which values share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Granularity {
    /// All of them. The scales are `[1]`.
    Tensor,
    /// Each 128 of a row. The scales are `[rows, ceil(columns / 128)]`.
    RowBlocks,
}

/// An FP8 matrix whose real values are `values * scales`.
///
/// Any op that takes a [`Scaled`] takes it. To dequantise it, [`convert`] it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Quantized<B: Device> {
    /// FP8 `[rows, columns]`.
    pub values: Tensor<B>,
    /// f32, shaped as its [`Granularity`] says.
    pub scales: Tensor<B>,
}

/// `x`, `[rows, columns]`, in the FP8 `dtype`, with scales that bring its largest finite magnitudes to that dtype's.
///
/// ```
/// # use moe_cpu as moekit;
/// use moekit::{Cpu, DType, Granularity, Tensor};
///
/// let device = Cpu::new();
/// let x = Tensor::from_slice(&device, &[896.0f32, 3.1], &[1, 2])?;
/// let fp8 = moekit::quantize(&device, &x, DType::F8E4M3, Granularity::Tensor)?;
/// assert_eq!(fp8.scales.to_vec::<f32>()?, [2.0]);
/// assert_eq!(moekit::convert(&device, &fp8, DType::F32)?.to_vec::<f32>()?, [896.0, 3.0]);
/// # Ok::<(), moekit::Error>(())
/// ```
pub fn quantize<'a, B: Backend>(
    device: &B,
    x: impl Into<View<'a, B>>,
    dtype: DType,
    granularity: Granularity,
) -> Result<Quantized<B>> {
    let x = x.into();
    let [rows, columns] = CHECK.shape("x", x.layout(), [any("rows"), any("columns")])?;
    CHECK.dtype("dtype", dtype, FP8)?;
    let blocks = [rows, columns.div_ceil(SCALE_BLOCK)];
    let mut scales =
        Tensor::empty(device, DType::F32, if granularity == Granularity::Tensor { &[1] } else { &blocks })?;
    let mut values = Tensor::empty(device, dtype, x.shape())?;
    quantize_into(device, &mut values, &mut scales, x)?;
    Ok(Quantized { values, scales })
}

const FP8: &[DType] = &[DType::F8E4M3, DType::F8E5M2];

/// [`quantize`] into `values` and `scales`, whose dtype and shape say how.
///
/// A scale is never below `f32::MIN_POSITIVE`. For scales that you already have, use [`convert_into`].
pub fn quantize_into<'v, 's, 'x, B: Backend>(
    device: &B,
    values: impl Into<ViewMut<'v, B>>,
    scales: impl Into<ViewMut<'s, B>>,
    x: impl Into<View<'x, B>>,
) -> Result<()> {
    let (mut values, mut scales, x) = (values.into(), scales.into(), x.into());
    let [rows, columns] = CHECK.tensor("x", x.layout(), WIDE_FLOATS, [any("rows"), any("columns")])?;
    CHECK.tensor("values", values.layout(), FP8, [is("rows", rows), is("columns", columns)])?;
    CHECK.dtype("scales", scales.dtype(), &[DType::F32])?;
    let whole_tensor = scales.layout().element_count() == 1;
    if !whole_tensor {
        CHECK.shape(
            "scales",
            scales.layout(),
            [is("rows", rows), is("blocks of 128", columns.div_ceil(SCALE_BLOCK))],
        )?;
    }
    let out = if whole_tensor { scales.view_mut().reshape(&[1, 1])? } else { scales.view_mut() };
    let largest = if values.dtype() == DType::F8E4M3 { 448.0 } else { 57344.0 };
    // An empty conversion lets the back end refuse `values` before the scales are written.
    convert_into(
        device,
        values.view_mut().narrow(0, 0, 0)?.scaled_by(out.view().narrow(0, 0, usize::from(whole_tensor))?),
        x.narrow(0, 0, 0)?,
    )?;
    device.scales(ScalesRequest { out, x, whole_tensor, largest })?;
    convert_into(device, values.scaled_by(scales.view()), x)
}

impl<B: Backend> Quantized<B> {
    /// [`gather`] of the bytes, and of the scales with them. Nothing is rounded again.
    pub fn gather(&self, routing: &Routing<B>) -> Result<Self> {
        let device = self.values.device();
        let values = gather(device, &self.values, routing)?;
        let has_rows = self.scales.shape().len() == 2;
        let scales = if has_rows {
            gather(device, &self.scales, routing)?
        } else {
            convert(device, &self.scales, DType::F32)?
        };
        Ok(Self { values, scales })
    }
}

impl<'a, B: Device> From<&'a Quantized<B>> for Scaled<'a, B> {
    fn from(quantized: &'a Quantized<B>) -> Self {
        quantized.values.view().scaled_by(&quantized.scales)
    }
}
