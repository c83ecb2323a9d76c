//! A factor of each expert's own on its routing weights, composed from the primitive ops.

use super::{Layer, Ownership, Tape};
use crate::contract::{BiasGradientRequest, Runs, TakeRequest};
use crate::internal::check::is;
use crate::{
    Backend, DType, Gradients, Layout, Parameter, Result, View, ViewMut, convert_into, gather_weights_into,
};

impl<B: Backend, O: Ownership<B>> Layer<B, O> {
    /// Multiplies each routing weight, last of all, by its expert's entry of `scales`, f32 `[E]`, as Gemma 4 does.
    pub fn with_expert_scales(self, scales: O::Tensor) -> Result<Self> {
        self.check_router_part("scales", &scales, &[DType::F32], [is("experts", self.router().shape()[0])])?;
        Ok(Self { expert_scales: Some(scales), ..self })
    }

    /// Fills the scaled weights of `tape`, which the router has just written.
    pub(super) fn scale_weights(&self, tape: &mut Tape<B>) -> Result<()> {
        let (Some(scales), Some([factors, scaled])) = (&self.expert_scales, &mut tape.scaled) else {
            return Ok(());
        };
        let (device, tokens) = (self.device(), tape.routing.tokens());
        let mut factors = factors.view_mut().narrow(0, 0, tokens)?;
        let (x, indices) = (O::view(scales).flatten_rows()?, tape.top.experts.view().narrow(0, 0, tokens)?);
        device.take(TakeRequest { out: factors.view_mut(), x, indices })?;
        let weights = tape.top.weights.view().narrow(0, 0, tokens)?;
        multiply(device, scaled.view_mut().narrow(0, 0, tokens)?, [weights, factors.view()])
    }

    /// A product for each pair, and the same for each of the routing's `rows`. Both are empty without scales.
    pub(super) fn scales_scratch(&self, tokens: usize, rows: usize) -> Result<[Layout; 2]> {
        let [tokens, rows] = if self.expert_scales.is_some() { [tokens, rows] } else { [0; 2] };
        Ok([
            Layout::contiguous(DType::F32, &[tokens, self.gate.top_k()])?,
            Layout::contiguous(DType::F32, &[rows])?,
        ])
    }

    /// From the `gradient` of the routing weights to that of the scales. Returns that of the router's own weights.
    pub(super) fn scales_backward<'a>(
        &self,
        gradients: &mut Gradients<'_, B>,
        gradient: View<'a, B>,
        tape: &Tape<B>,
        [by_pair, by_row]: &'a mut [ViewMut<'_, B>; 2],
    ) -> Result<View<'a, B>> {
        let Some([factors, _]) = &tape.scaled else { return Ok(gradient) };
        let (device, routing, tokens) = (self.device(), tape.routing(), gradient.shape()[0]);
        if let Some(out) = gradients.take(Parameter::ExpertScales) {
            multiply(device, by_pair.view_mut(), [gradient, tape.top.weights.view().narrow(0, 0, tokens)?])?;
            let mut by_row = by_row.view_mut().narrow(0, 0, routing.rows())?;
            gather_weights_into(device, by_row.view_mut(), by_pair.view(), routing)?;
            let (out, terms) =
                (out.reshape(&[routing.groups().count(), 1])?, by_row.view().reshape(&[routing.rows(), 1])?);
            device.bias_gradient(BiasGradientRequest::new(
                out,
                terms,
                Runs::Groups(routing.groups()),
                gradients.accumulate,
            ))?;
        }
        multiply(device, by_pair.view_mut(), [gradient, factors.view().narrow(0, 0, tokens)?])?;
        Ok(by_pair.view())
    }
}

/// Contiguous f32 matrices, element by element: as rows of one value, each with a scale of its own.
fn multiply<B: Backend>(device: &B, out: ViewMut<'_, B>, [left, right]: [View<'_, B>; 2]) -> Result<()> {
    let column = [out.layout().element_count(), 1];
    convert_into(device, out.reshape(&column)?, left.reshape(&column)?.scaled_by(right.reshape(&column)?))
}
