//! Who runs a pass of the experts, and with what scratch.

use super::multiplier::{Multiplier, fp8_scratch};
use super::{composed, weighted_inputs};
use crate::contract::{ExpertsBackwardRequest, ExpertsInputs, ExpertsRequest, ExpertsShape};
use crate::{ActivationFormat, Backend, Experts, Layout, Result, ViewMut, Weights};

/// Who runs a pass.
#[derive(Clone, Copy, PartialEq)]
enum Path {
    BackEnd,
    /// The core, from the primitive ops, since the back end knows neither composite weights nor FP8 copies.
    Composed,
    /// The core again, since a back end runs only experts that weigh their outputs.
    WeightedInputs,
}

impl<B: Backend> Experts<'_, B> {
    pub(crate) fn check_device(&self, device: &B, op: &'static str) -> Result<()> {
        if self.is_fp8() {
            device.check_fp8()?;
        }
        self.gate_up.check_device(device, op, "gate_up")?;
        self.down.check_device(device, op, "down")?;
        for &copy in self.copies.iter().flatten().flatten() {
            Weights::Packed(copy).check_device(device, op, "copy")?;
        }
        let mut biases = ["gate_up_bias", "down_bias"].into_iter().zip(self.biases.into_iter().flatten());
        biases.try_for_each(|(name, bias)| device.check_memory(op, name, bias.memory()))
    }

    fn is_fp8(&self) -> bool {
        self.format == ActivationFormat::Fp8
    }

    fn forward_path(&self, device: &B) -> Path {
        match self.gate_up {
            _ if self.weighs_inputs => Path::WeightedInputs,
            Weights::Composite(composite) => {
                let is_fused = !self.is_fp8()
                    && self.activation.operands() == 2
                    && composite.halves().is_some_and(|halves| device.fuses_halves(halves));
                if is_fused { Path::BackEnd } else { Path::Composed }
            }
            _ => Path::BackEnd,
        }
    }

    fn backward_path(&self) -> Path {
        match self.gate_up {
            _ if self.weighs_inputs => Path::WeightedInputs,
            _ if self.trains_in_fp8() => Path::Composed,
            Weights::Composite(_) => Path::Composed,
            _ => Path::BackEnd,
        }
    }

    /// `layouts`, and then the scratch of the pass's [`Multiplier`], which quantises rows of up to `fp8_columns`.
    fn with_multiplier(
        &self,
        mut layouts: Vec<Layout>,
        shape: ExpertsShape,
        fp8_columns: Option<usize>,
    ) -> Result<Vec<Layout>> {
        if let Some(columns) = fp8_columns {
            layouts.extend(fp8_scratch(shape, columns)?);
        }
        if self.gate_up.has_column_order() {
            layouts.push(shape.rows_of(self.hidden)?);
        }
        Ok(layouts)
    }

    /// Takes what [`with_multiplier`](Self::with_multiplier) added.
    fn multiplier<'s>(&self, scratch: &mut Vec<ViewMut<'s, B>>, quantizes: bool) -> Multiplier<'s, B> {
        let staging = scratch.pop_if(|_| self.gate_up.has_column_order());
        let (scales, values) = (scratch.pop_if(|_| quantizes), scratch.pop_if(|_| quantizes));
        Multiplier { staging, fp8: values.zip(scales).map(Into::into) }
    }

    pub(crate) fn forward_scratch(&self, device: &B, shape: ExpertsShape) -> Result<Vec<Layout>> {
        let layouts = match (self.forward_path(device), self.format) {
            (Path::BackEnd, ActivationFormat::Float) => device.experts_scratch(shape),
            (Path::BackEnd, ActivationFormat::Fp8) => return device.fp8_experts_scratch(shape),
            (Path::Composed, ActivationFormat::Fp8) => return composed::fp8_forward_scratch(shape),
            // Weighted inputs need the same three matrices.
            (Path::Composed | Path::WeightedInputs, format) => composed::forward_matrices(shape, format),
        };
        self.with_multiplier(layouts?, shape, self.is_fp8().then_some(self.width.max(self.hidden)))
    }

    pub(crate) fn backward_scratch(&self, device: &B, shape: ExpertsShape) -> Result<Vec<Layout>> {
        let layouts = match self.backward_path() {
            Path::BackEnd => device.experts_backward_scratch(shape),
            Path::Composed => composed::backward_scratch(device, shape),
            Path::WeightedInputs => weighted_inputs::backward_scratch(shape),
        };
        self.with_multiplier(layouts?, shape, self.trains_in_fp8().then_some(shape.projected))
    }

    pub(crate) fn forward(&self, device: &B, request: ExpertsRequest<'_, B>) -> Result<()> {
        let (path, experts) = (self.forward_path(device), self.for_forward());
        let mut request =
            ExpertsRequest { inputs: ExpertsInputs { experts: &experts, ..request.inputs }, ..request };
        let multiplier = self.multiplier(&mut request.scratch, self.is_fp8() && path == Path::WeightedInputs);
        device.batch(|| match (path, self.format) {
            (Path::BackEnd, ActivationFormat::Float) => device.experts(request),
            (Path::BackEnd, ActivationFormat::Fp8) => device.fp8_experts(request),
            (Path::Composed, ActivationFormat::Float) => composed::forward(device, request, multiplier),
            (Path::Composed, ActivationFormat::Fp8) => composed::fp8_forward(device, request),
            (Path::WeightedInputs, _) => weighted_inputs::forward(device, request, multiplier),
        })
    }

    pub(crate) fn backward(&self, device: &B, mut request: ExpertsBackwardRequest<'_, B>) -> Result<()> {
        let multiplier = self.multiplier(&mut request.scratch, self.trains_in_fp8());
        device.batch(|| match self.backward_path() {
            Path::BackEnd => device.experts_backward(request),
            Path::Composed => composed::backward(device, request, multiplier),
            Path::WeightedInputs => weighted_inputs::backward(device, request, multiplier),
        })
    }
}
