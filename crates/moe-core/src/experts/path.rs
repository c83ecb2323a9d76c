//! Who runs a pass of the experts, and with what scratch.

use super::multiplier::{Multiplier, quantizing_scratch};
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
        self.format.check_device(device)?;
        self.gate_up.check_device(device, op, "gate_up")?;
        self.down.check_device(device, op, "down")?;
        for &copy in self.copies.iter().flatten().flatten() {
            Weights::Packed(copy).check_device(device, op, "copy")?;
        }
        let mut biases = ["gate_up_bias", "down_bias"].into_iter().zip(self.biases.into_iter().flatten());
        biases.try_for_each(|(name, bias)| device.check_memory(op, name, bias.memory()))
    }

    fn forward_path(&self, device: &B) -> Path {
        match self.gate_up {
            _ if self.weighs_inputs => Path::WeightedInputs,
            Weights::Composite(composite) => {
                let is_fused = self.format != ActivationFormat::Fp8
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

    /// The format in which the [`Multiplier`] of the backward pass takes rows, where it quantises any.
    fn backward_format(&self) -> ActivationFormat {
        if self.trains_in_fp8() { ActivationFormat::Fp8 } else { ActivationFormat::Float }
    }

    /// `layouts`, and then the scratch of the pass's [`Multiplier`], which brings rows of up to `columns` to `format`.
    fn with_multiplier(
        &self,
        mut layouts: Vec<Layout>,
        shape: ExpertsShape,
        format: ActivationFormat,
        columns: usize,
    ) -> Result<Vec<Layout>> {
        layouts.extend(quantizing_scratch(shape, format, columns)?);
        if self.gate_up.has_column_order() {
            layouts.push(shape.rows_of(self.hidden)?);
        }
        Ok(layouts)
    }

    /// Takes what [`with_multiplier`](Self::with_multiplier) added.
    fn multiplier<'s>(
        &self,
        scratch: &mut Vec<ViewMut<'s, B>>,
        format: ActivationFormat,
    ) -> Multiplier<'s, B> {
        Multiplier::taking(scratch, self.gate_up.has_column_order(), format)
    }

    pub(crate) fn forward_scratch(&self, device: &B, shape: ExpertsShape) -> Result<Vec<Layout>> {
        let columns = match (self.forward_path(device), self.format) {
            (Path::BackEnd, ActivationFormat::Float) => return device.experts_scratch(shape),
            (Path::BackEnd, ActivationFormat::Fp8) => return device.fp8_experts_scratch(shape),
            (Path::BackEnd, ActivationFormat::Int8) => return device.int8_experts_scratch(shape),
            (Path::Composed, _) => self.width,
            (Path::WeightedInputs, _) => self.width.max(self.hidden),
        };
        // Weighted inputs need the same three matrices.
        self.with_multiplier(composed::forward_matrices(shape, self.format)?, shape, self.format, columns)
    }

    pub(crate) fn backward_scratch(&self, device: &B, shape: ExpertsShape) -> Result<Vec<Layout>> {
        let layouts = match self.backward_path() {
            Path::BackEnd => device.experts_backward_scratch(shape),
            Path::Composed => composed::backward_scratch(device, shape),
            Path::WeightedInputs => weighted_inputs::backward_scratch(shape),
        };
        self.with_multiplier(layouts?, shape, self.backward_format(), shape.projected)
    }

    pub(crate) fn forward(&self, device: &B, request: ExpertsRequest<'_, B>) -> Result<()> {
        let (path, experts) = (self.forward_path(device), self.for_forward());
        let mut request =
            ExpertsRequest { inputs: ExpertsInputs { experts: &experts, ..request.inputs }, ..request };
        let multiplier = match path {
            Path::BackEnd => Multiplier::plain(),
            Path::Composed | Path::WeightedInputs => self.multiplier(&mut request.scratch, self.format),
        };
        device.batch(|| match (path, self.format) {
            (Path::BackEnd, ActivationFormat::Float) => device.experts(request),
            (Path::BackEnd, ActivationFormat::Fp8) => device.fp8_experts(request),
            (Path::BackEnd, ActivationFormat::Int8) => device.int8_experts(request),
            (Path::Composed, _) => composed::forward(device, request, multiplier),
            (Path::WeightedInputs, _) => weighted_inputs::forward(device, request, multiplier),
        })
    }

    pub(crate) fn backward(&self, device: &B, mut request: ExpertsBackwardRequest<'_, B>) -> Result<()> {
        let multiplier = self.multiplier(&mut request.scratch, self.backward_format());
        device.batch(|| match self.backward_path() {
            Path::BackEnd => device.experts_backward(request),
            Path::Composed => composed::backward(device, request, multiplier),
            Path::WeightedInputs => weighted_inputs::backward(device, request, multiplier),
        })
    }
}
