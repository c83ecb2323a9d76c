//! The backward pass with adapters.
//!
//! It is that of frozen experts, with a low-rank term in each product. As there, the routing weight is applied after
//! the gradient has gone back through the second projection. Every other product has the rank as one of its sizes, and
//! reads one wide matrix once.

use super::{Adapter, LoraPass};
use crate::contract::{
    BiasGradientRequest, Device, ExpertsInputs, LoraGradientRequest, LoraMatmulRequest, MatmulRequest,
    PermuteRequest, PreActivationGradientRequest, RoutedRows, Runs, WeightGradientRequest,
};
use crate::experts::composed::{self, bias_offsets, narrowed, rows_of};
use crate::{Backend, Gradients, Layout, Parameter, Result, View, ViewMut};

/// The adapter that carries a gradient back through `adapter`.
fn transposed<B: Device>(adapter: Option<Adapter<'_, B>>) -> Result<Option<Adapter<'_, B>>> {
    adapter.map(|Adapter { a, b }| Ok(Adapter { a: b.transpose(1, 2)?, b: a.transpose(1, 2)? })).transpose()
}

impl<B: Backend> LoraPass<'_, B> {
    /// That of frozen experts, and rows of the larger rank.
    pub(super) fn backward_scratch(&self) -> Result<Vec<Layout>> {
        let (shape, [first_rank, second_rank]) = (self.base.shape(), self.ranks());
        let mut layouts = composed::backward_scratch(self.base.device, shape)?;
        layouts.push(shape.rows_of(first_rank.max(second_rank))?);
        Ok(layouts)
    }

    pub(super) fn backward(
        &self,
        mut gradients: Gradients<'_, B>,
        gradient: View<'_, B>,
        [pre_activation, first_reduced]: [View<'_, B>; 2],
        mut scratch: Vec<ViewMut<'_, B>>,
    ) -> Result<()> {
        let (device, inputs, add) = (self.base.device, self.base.inputs, gradients.accumulate);
        let (ExpertsInputs { x, experts, weights, routing }, [first_rank, second_rank]) =
            (inputs, self.ranks());
        let [weighted, shared, projected, sorted, offsets, thin] = scratch.as_mut_slice() else {
            unreachable!("`backward_scratch` has six layouts")
        };
        let (gathered, groups) = (Runs::Gathered(routing), Runs::Groups(routing.groups()));
        let weight_gradient = |out: ViewMut<'_, B>, operands: [View<'_, B>; 2], runs: Runs<'_, B>| {
            device.weight_gradient(WeightGradientRequest::new(out, operands, runs, add))
        };

        // Back through the second projection and the activation.
        let [grad_a, grad_b] = [Parameter::DownLoraA, Parameter::DownLoraB].map(|own| gradients.take(own));
        let offsets = bias_offsets(device, offsets, gradient, inputs, gradients.routing_weights.is_some())?;
        let (gradient_rows, runs) = rows_of(device, sorted, gradient, routing)?;
        let base = PreActivationGradientRequest {
            out: projected.view_mut(),
            gradient: gradient_rows,
            runs,
            down: experts.down().transpose()?,
            pre_activation,
            activation: experts.activation(),
            routed: RoutedRows {
                routing,
                weights,
                weighted: (grad_a.is_some() || grad_b.is_some()).then(|| weighted.view_mut()),
                weights_gradient: gradients.routing_weights.as_mut().map(ViewMut::view_mut),
                offsets,
            },
            scratch: narrowed(shared, experts.width())?,
        };
        let mut reduced = narrowed(thin, second_rank)?;
        match self.reduce(transposed(self.down)?, &mut reduced, gradient_rows, runs)? {
            Some(low_rank) => device.lora_pre_activation_gradient(LoraGradientRequest { base, low_rank })?,
            None => device.pre_activation_gradient(base)?,
        }
        // Each weight gradient has its wide operand first, since only that one can be gathered.
        if let Some(out) = grad_a {
            weight_gradient(out.transpose(1, 2)?, [weighted.view(), reduced.view()], groups)?;
        }
        if let Some(out) = grad_b {
            // The routing weights are in these rows already, so this is cheaper than weighing saved ones.
            self.reduce(self.down, &mut reduced, weighted.view(), groups)?;
            weight_gradient(out, [gradient_rows, reduced.view()], runs)?;
        }
        if let Some(out) = gradients.take(Parameter::DownBias) {
            let request = BiasGradientRequest::new(out, gradient, gathered, add);
            device.bias_gradient(BiasGradientRequest { weights: Some(weights), ..request })?;
        }

        // Back through the first projection.
        let (projected, grad_a) = (projected.view(), gradients.take(Parameter::GateUpLoraA));
        if let Some(out) = gradients.take(Parameter::GateUpBias) {
            device.bias_gradient(BiasGradientRequest::new(out, projected, groups, add))?;
        }
        if let Some(out) = gradients.take(Parameter::GateUpLoraB) {
            weight_gradient(out, [projected, first_reduced], groups)?;
        }
        let adapter = self.gate_up.filter(|_| grad_a.is_some() || gradients.input.is_some());
        let mut reduced = narrowed(thin, first_rank)?;
        let low_rank = self.reduce(transposed(adapter)?, &mut reduced, projected, groups)?;
        if let Some((out, term)) = grad_a.zip(low_rank.as_ref()) {
            weight_gradient(out.transpose(1, 2)?, [x, term.reduced], gathered)?;
        }
        let Some(out) = gradients.input else { return Ok(()) };
        let mut rows = narrowed(shared, experts.hidden())?;
        let product = MatmulRequest::new(rows.view_mut(), projected, experts.gate_up().transpose()?, groups);
        device.lora_matmul(LoraMatmulRequest { product, low_rank })?;
        device.combine(PermuteRequest::new(out, rows.view(), None, routing))
    }
}
