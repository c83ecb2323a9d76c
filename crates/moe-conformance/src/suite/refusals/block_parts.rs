//! Bad norms, latent projections, scales and ids for a layer.

use moe_core::DType::{BF16, F32, I32};
use moe_core::*;

use super::{expect_refusal, refuses};
use crate::suite::{Outcome, Scenario};

pub fn all<B: Backend>() -> Vec<Scenario<B>> {
    vec![("block_parts", bad_parts), ("given_ids", bad_ids)]
}

/// With 3 experts, 2 choices, a hidden size of 4, and experts that take tokens of 2.
fn latent<B: Backend>(device: &B, projections: [[usize; 2]; 2]) -> Result<Layer<B>> {
    let zeros = |shape: &[usize]| Tensor::zeros(device, F32, shape);
    let projections = [zeros(&projections[0])?, zeros(&projections[1])?];
    Layer::latent(
        zeros(&[3, 4])?,
        Gate::softmax(2),
        projections,
        zeros(&[3, 5, 2])?,
        zeros(&[3, 2, 5])?,
        Activation::Relu,
    )
}

fn bad_parts<B: Backend>(device: &B) -> Outcome {
    let (zeros, layer) =
        (|dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape), || latent(device, [[2, 4], [4, 2]]));
    expect_refusal(latent(device, [[4, 2], [4, 2]]), "`to_latent` has shape [4, 2]")?;
    expect_refusal(latent(device, [[2, 4], [2, 4]]), "`from_latent` has shape [2, 4]")?;
    expect_refusal(
        layer()?.with_norm(NormPlace::ExpertsOutput, zeros(F32, &[4])?, 0.1),
        "`weight` has shape [4]",
    )?;
    expect_refusal(layer()?.with_norm(NormPlace::Router, zeros(F32, &[4])?, -1.0), "`epsilon` is -1")?;
    expect_refusal(layer()?.with_expert_scales(zeros(BF16, &[3])?), "`scales` is bf16")?;
    expect_refusal(layer()?.with_shared_activation(Activation::Gelu), "no shared expert")?;
    let shared = layer()?.with_shared_expert(zeros(F32, &[1, 5, 4])?, zeros(F32, &[1, 4, 5])?, None)?;
    expect_refusal(shared.with_shared_activation(Activation::SwiGlu), "`gate_up` has shape [1, 5, 4]")?;

    let (x, mut workspace) = (zeros(F32, &[6, 4])?, layer()?.workspace(6, F32)?);
    let normed = layer()?.with_norm(NormPlace::Output, zeros(F32, &[4])?, 0.1)?;
    refuses(device, &[6, 4], "`workspace` is for", |out| normed.forward_into(out, &x, &mut workspace))
}

fn bad_ids<B: Backend>(device: &B) -> Outcome {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(device, dtype, shape);
    let (layer, x) = (latent(device, [[2, 4], [4, 2]])?.requiring_ids(), zeros(F32, &[6, 4])?);
    expect_refusal(layer.forward(&x), "`routed_by`")?;
    expect_refusal(layer.forward_taped(&x), "`routed_by`")?;
    expect_refusal(layer.routed_by(&zeros(I32, &[5, 2])?).forward(&x), "`ids` has shape [5, 2]")?;
    expect_refusal(layer.routed_by(&zeros(F32, &[6, 2])?).forward(&x), "`ids` is f32")?;
    expect_refusal(
        layer.with_sequence_capacity(1).routed_by(&zeros(I32, &[6, 2])?).forward(&x),
        "sequence capacity",
    )
}
