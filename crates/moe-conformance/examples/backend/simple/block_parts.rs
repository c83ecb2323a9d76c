//! The optional ops of layers that have a norm, or that are given their choice of experts.

use moe_core::Result;
use moe_core::contract::*;
use moe_cpu::reference;
use ndarray::{Array1, Array2};

use super::host::*;

pub fn weigh_choices<B: Host>(request: &mut WeighChoicesRequest<'_, B>) -> Result<()> {
    let (logits, ids) = (floats(request.logits), integer_matrix(request.ids));
    let known = ids.mapv(|id| if (0..logits.ncols() as i64).contains(&id) { id } else { -1 });
    store_integers(&mut request.experts, known)?;
    store(&mut request.weights, &reference::weigh_choices(logits.view(), ids.view(), request.rule.into())?)
}

fn inputs<B: Host>(norm: &RmsNorm<'_, B>) -> Result<(Array2<f32>, Array1<f32>)> {
    let weight = floats(norm.weight.broadcast(&[1, norm.weight.shape()[0]])?);
    Ok((floats(norm.x), weight.row(0).to_owned()))
}

pub fn rms_norm<B: Host>(request: &mut RmsNormRequest<'_, B>) -> Result<()> {
    let (x, weight) = inputs(&request.norm)?;
    store(&mut request.out, &reference::rms_norm(x.view(), weight.view(), request.norm.epsilon)?)
}

pub fn rms_norm_backward<B: Host>(request: &mut RmsNormBackwardRequest<'_, B>) -> Result<()> {
    let ((x, weight), gradient) = (inputs(&request.norm)?, floats(request.gradient));
    let [mut grad_x, terms] =
        reference::rms_norm_backward(gradient.view(), x.view(), weight.view(), request.norm.epsilon)?;
    if let Some(out) = &mut request.out {
        if request.add {
            grad_x += &floats(out.view());
        }
        store(out, &grad_x)?;
    }
    request.weight_terms.as_mut().map_or(Ok(()), |out| store(out, &terms))
}
