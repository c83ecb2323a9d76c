//! Activations and their gradients.

use moe_core::Result;
use moe_core::contract::*;
use moe_cpu::reference;
use ndarray::{Array2, Axis};

use super::host::*;
use super::permute::gathered;

pub fn activate<B: Host>(request: &mut ActivateRequest<'_, B>) -> Result<()> {
    store(&mut request.out, &reference::activate(floats(request.x).view(), request.activation)?)
}

pub fn activate_backward<B: Host>(request: &mut ActivateBackwardRequest<'_, B>) -> Result<()> {
    let (mut gradient, x, activation) = (floats(request.gradient), floats(request.x), request.activation);
    // In the experts' backward pass, the routing weights are applied here.
    if let Some(routed) = &mut request.routed {
        let (activated, routing) = (reference::activate(x.view(), activation)?, routed.routing);
        if let Some(out) = &mut routed.weights_gradient {
            let mut dots = (&activated * &gradient).sum_axis(Axis(1));
            if let Some(offsets) = routed.offsets {
                dots += &floats(offsets).column(0);
            }
            let row_of_pair = integer_matrix(routing.row_of_pair());
            store(out, &row_of_pair.mapv(|row| dots.get(row as usize).copied().unwrap_or(0.0)))?;
        }
        let weights = gathered(&Array2::ones((routing.tokens(), 1)), Some(routed.weights), routing);
        gradient *= &weights;
        if let Some(out) = &mut routed.weighted {
            store(out, &(activated * &weights))?;
        }
    }
    store(&mut request.out, &reference::activate_backward(gradient.view(), x.view(), activation)?)
}
