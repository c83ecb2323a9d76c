//! The products of a composed pass, in whichever format the experts take their rows.

use crate::contract::{Device, ExpertsOps, ExpertsShape, MatmulRequest, QuantizeRowsRequest};
use crate::ops::int8_matmul::project_int8;
use crate::ops::scaled_matmul::project_scaled;
use crate::quant::composite::project;
use crate::{ActivationFormat, DType, Layout, Result, View, ViewMut, Weights};

/// Takes the products of a pass, and holds the scratch that they need besides their operands.
pub(crate) struct Multiplier<'a, B: Device> {
    /// For weights with a column order.
    staging: Option<ViewMut<'a, B>>,
    /// One quantised matrix at a time: see [`quantizing_scratch`].
    planes: Vec<ViewMut<'a, B>>,
}

/// Weights, and the format of the rows that they multiply.
pub(crate) type Projection<'a, B> = (Weights<'a, B>, ActivationFormat);

/// What holds a matrix while it is multiplied in `format`: FP8's codes and scales, or the values that int8's stand for.
fn planes(format: ActivationFormat, rows: usize, columns: usize) -> Result<Vec<Layout>> {
    Ok(match format {
        ActivationFormat::Float => Vec::new(),
        ActivationFormat::Fp8 => Layout::fp8(rows, columns)?.into(),
        ActivationFormat::Int8 => vec![Layout::contiguous(DType::F32, &[rows, columns])?],
    })
}

/// Room for the tokens in `format`, and for the routing's rows with this many `columns`, one at a time.
pub(crate) fn quantizing_scratch(
    shape: ExpertsShape,
    format: ActivationFormat,
    columns: usize,
) -> Result<Vec<Layout>> {
    let uses =
        planes(format, shape.tokens, shape.hidden)?.into_iter().zip(planes(format, shape.rows, columns)?);
    Ok(uses.map(|(tokens, rows)| std::cmp::max_by_key(tokens, rows, Layout::byte_end)).collect())
}

impl<'a, B: ExpertsOps> Multiplier<'a, B> {
    pub fn plain() -> Self {
        Self { staging: None, planes: Vec::new() }
    }

    /// Takes the end of `scratch`, which is the [`quantizing_scratch`] of `format` and then any staging.
    pub fn taking(scratch: &mut Vec<ViewMut<'a, B>>, has_staging: bool, format: ActivationFormat) -> Self {
        let staging = scratch.pop_if(|_| has_staging);
        let count = planes(format, 0, 0).map_or(0, |planes| planes.len());
        Self { staging, planes: scratch.split_off(scratch.len().saturating_sub(count)) }
    }

    /// The product, with its `x` brought to `format` first.
    pub fn multiply(
        &mut self,
        device: &B,
        request: MatmulRequest<'_, B>,
        format: ActivationFormat,
    ) -> Result<()> {
        match format {
            ActivationFormat::Float => project(device, request, self.staging.as_mut()),
            ActivationFormat::Fp8 => {
                let [values, scales] = self.fp8_like(request.x)?;
                device.quantize_rows(QuantizeRowsRequest { values, scales, x: request.x })?;
                self.multiply_quantized(device, request)
            }
            ActivationFormat::Int8 => {
                let layout = Layout::contiguous(DType::F32, request.x.shape())?;
                project_int8(device, request, ViewMut::new(self.planes[0].view_mut().into_memory(), layout)?)
            }
        }
    }

    /// The product, for an `x` that was quantised into [`fp8_like`](Self::fp8_like) of it.
    pub fn multiply_quantized(&mut self, device: &B, request: MatmulRequest<'_, B>) -> Result<()> {
        let [values, scales] = self.fp8_like(request.x)?;
        project_scaled(device, MatmulRequest { x: values.view(), ..request }, scales.view())
    }

    /// The scratch as the codes and the scales of a matrix in the shape of `x`.
    pub fn fp8_like(&mut self, x: View<'_, B>) -> Result<[ViewMut<'_, B>; 2]> {
        let [values, scales] = self.planes.as_mut_slice() else {
            unreachable!("a pass with FP8 products has their scratch")
        };
        let layouts = Layout::fp8(x.shape()[0], x.shape()[1])?;
        Ok([
            ViewMut::new(values.view_mut().into_memory(), layouts[0])?,
            ViewMut::new(scales.view_mut().into_memory(), layouts[1])?,
        ])
    }
}
