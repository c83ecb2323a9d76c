//! The products of a composed pass, in whichever format the experts take their rows.

use crate::contract::{Device, ExpertsOps, ExpertsShape, MatmulRequest, QuantizeRowsRequest};
use crate::ops::scaled_matmul::project_scaled;
use crate::quant::composite::project;
use crate::{ActivationFormat, Layout, Result, View, ViewMut, Weights};

/// Takes the products of a pass, and holds the scratch that they need besides their operands.
pub(crate) struct Multiplier<'a, B: Device> {
    /// For weights with a column order.
    pub staging: Option<ViewMut<'a, B>>,
    /// The codes and the scales of one FP8 matrix at a time: see [`fp8_scratch`].
    pub fp8: Option<[ViewMut<'a, B>; 2]>,
}

/// Weights, and the format of the rows that they multiply.
pub(crate) type Projection<'a, B> = (Weights<'a, B>, ActivationFormat);

/// Room for the tokens in FP8, and for the routing's rows with this many `columns`, one at a time.
pub(crate) fn fp8_scratch(shape: ExpertsShape, columns: usize) -> Result<[Layout; 2]> {
    let uses = [shape.fp8_tokens()?, shape.fp8_rows_of(columns)?];
    let larger = |plane: usize| std::cmp::max_by_key(uses[0][plane], uses[1][plane], Layout::byte_end);
    Ok([larger(0), larger(1)])
}

impl<B: ExpertsOps> Multiplier<'_, B> {
    pub fn plain() -> Self {
        Self { staging: None, fp8: None }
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
        }
    }

    /// The product, for an `x` that was quantised into [`fp8_like`](Self::fp8_like) of it.
    pub fn multiply_quantized(&mut self, device: &B, request: MatmulRequest<'_, B>) -> Result<()> {
        let [values, scales] = self.fp8_like(request.x)?;
        project_scaled(device, MatmulRequest { x: values.view(), ..request }, scales.view())
    }

    /// The scratch as the codes and the scales of a matrix in the shape of `x`.
    pub fn fp8_like(&mut self, x: View<'_, B>) -> Result<[ViewMut<'_, B>; 2]> {
        let [values, scales] = self.fp8.as_mut().expect("a pass with FP8 products has their scratch");
        let layouts = Layout::fp8(x.shape()[0], x.shape()[1])?;
        Ok([
            ViewMut::new(values.view_mut().into_memory(), layouts[0])?,
            ViewMut::new(scales.view_mut().into_memory(), layouts[1])?,
        ])
    }
}
