//! Experts whose inputs carry the routing weights: `out[t] = sum over k of MLP(weights[t, k] * x[t])`.

use super::multiplier::Multiplier;
use crate::contract::{
    ActivateBackwardRequest, ActivateRequest, BiasGradientRequest, ConvertRequest, ExpertsBackwardRequest,
    ExpertsInputs, ExpertsRequest, ExpertsShape, MatmulRequest, PairDotRequest, PermuteRequest, Runs,
    WeightGradientRequest,
};
use crate::{Backend, Layout, Result, ViewMut};

/// Rows of each of the three widths, as in the forward pass.
pub(super) fn backward_scratch(shape: ExpertsShape) -> Result<Vec<Layout>> {
    [shape.width, shape.hidden, shape.projected].into_iter().map(|columns| shape.rows_of(columns)).collect()
}

fn three<B: Backend>(scratch: Vec<ViewMut<'_, B>>) -> [ViewMut<'_, B>; 3] {
    scratch.try_into().unwrap_or_else(|_| unreachable!("`scratch` has three layouts"))
}

pub(super) fn forward<B: Backend>(
    device: &B,
    request: ExpertsRequest<'_, B>,
    mut multiplier: Multiplier<'_, B>,
) -> Result<()> {
    let ExpertsRequest { out, add, pre_activation, inputs, scratch } = request;
    let ExpertsInputs { x, experts, weights, routing } = inputs;
    let ([mut activated, mut rows, mut projected], groups) = (three(scratch), Runs::Groups(routing.groups()));
    device.gather(PermuteRequest::new(rows.view_mut(), x, Some(weights), routing))?;
    let first = MatmulRequest::new(projected.view_mut(), rows.view(), experts.gate_up(), groups);
    multiplier.multiply(device, MatmulRequest { bias: experts.gate_up_bias(), ..first }, experts.format)?;
    if let Some(out) = pre_activation {
        device.convert(ConvertRequest { out: out.into(), x: projected.view().into() })?;
    }
    let activation = experts.activation();
    device.activate(ActivateRequest { out: activated.view_mut(), x: projected.view(), activation })?;
    let second = MatmulRequest::new(rows.view_mut(), activated.view(), experts.down(), groups);
    multiplier.multiply(device, MatmulRequest { bias: experts.down_bias(), ..second }, experts.format)?;
    device.combine(PermuteRequest { add, ..PermuteRequest::new(out, rows.view(), None, routing) })
}

pub(super) fn backward<B: Backend>(
    device: &B,
    request: ExpertsBackwardRequest<'_, B>,
    mut multiplier: Multiplier<'_, B>,
) -> Result<()> {
    let ExpertsBackwardRequest { gradients, gradient, pre_activation, inputs, scratch } = request;
    let (ExpertsInputs { x, experts, weights, routing }, add) = (inputs, gradients.add);
    let ([mut activated, mut rows, mut projected], activation) = (three(scratch), experts.activation());
    let (gathered, groups) = (Runs::Gathered(routing), Runs::Groups(routing.groups()));

    if let Some(out) = gradients.down {
        device.activate(ActivateRequest { out: activated.view_mut(), x: pre_activation, activation })?;
        device.weight_gradient(WeightGradientRequest::new(
            out,
            [gradient, activated.view()],
            gathered,
            add,
        ))?;
    }
    if let Some(out) = gradients.down_bias {
        device.bias_gradient(BiasGradientRequest::new(out, gradient, gathered, add))?;
    }
    let [(gate_up, gate_up_format), (down, down_format)] = experts.transposed()?;
    multiplier.multiply(
        device,
        MatmulRequest::new(activated.view_mut(), gradient, down, gathered),
        down_format,
    )?;
    device.activate_backward(ActivateBackwardRequest {
        out: projected.view_mut(),
        gradient: activated.view(),
        x: pre_activation,
        activation,
        routed: None,
    })?;
    let projected = projected.view();
    if let Some(out) = gradients.gate_up {
        device.gather(PermuteRequest::new(rows.view_mut(), x, Some(weights), routing))?;
        device.weight_gradient(WeightGradientRequest::new(out, [projected, rows.view()], groups, add))?;
    }
    if let Some(out) = gradients.gate_up_bias {
        device.bias_gradient(BiasGradientRequest::new(out, projected, groups, add))?;
    }
    if gradients.x.is_some() || gradients.weights.is_some() {
        let product = MatmulRequest::new(rows.view_mut(), projected, gate_up, groups);
        multiplier.multiply(device, product, gate_up_format)?;
    }
    if let Some(out) = gradients.weights {
        device.pair_dot(PairDotRequest { out, rows: rows.view().into(), tokens: x.into(), routing })?;
    }
    let Some(out) = gradients.x else { return Ok(()) };
    let request = PermuteRequest::new(out, rows.view(), Some(weights), routing);
    device.combine(PermuteRequest { add: gradients.add_to_x, ..request })
}
