//! The requests of products that have a low-rank term, which [`ExpertsOps`] may fuse.

use super::{
    ActivateBackwardRequest, ActivateRequest, Device, ExpertsOps, MatmulRequest,
    PreActivationGradientRequest, Runs,
};
use crate::quant::composite::project;
use crate::{Activation, Groups, OutputMode, Result, View, ViewMut};

/// The term `expand[g] * reduced[r]` that each row `r` of each group `g` gets.
#[non_exhaustive]
pub struct LowRank<'a, B: Device> {
    /// `[rows, R]`.
    pub reduced: View<'a, B>,
    /// `[E, outputs, R]`.
    pub expand: View<'a, B>,
    /// The groups of the rows.
    pub groups: &'a Groups<B>,
}

/// The arguments of [`ExpertsOps::lora_matmul`].
#[non_exhaustive]
pub struct LoraMatmulRequest<'a, B: Device> {
    /// The product by the frozen weights, which may be [composite](crate::Composite). All the groups take part.
    pub product: MatmulRequest<'a, B>,
    /// None if only the other projection has an adapter.
    pub low_rank: Option<LowRank<'a, B>>,
}

/// The arguments of [`ExpertsOps::lora_activation`].
#[non_exhaustive]
pub struct LoraActivationRequest<'a, B: Device> {
    /// Output: `[rows, I]`. Unused rows may hold anything.
    pub out: ViewMut<'a, B>,
    /// The first projection, whose output is the pre-activation.
    pub projection: LoraMatmulRequest<'a, B>,
    /// The function.
    pub activation: Activation,
}

/// The arguments of [`ExpertsOps::lora_pre_activation_gradient`].
#[non_exhaustive]
pub struct LoraGradientRequest<'a, B: Device> {
    /// The request without the adapter.
    pub base: PreActivationGradientRequest<'a, B>,
    /// What the adapter adds to the gradient of the activation.
    pub low_rank: LowRank<'a, B>,
}

impl<B: ExpertsOps> LoraMatmulRequest<'_, B> {
    /// The product, and then one that adds the low-rank term, for an override to fall back on.
    pub fn in_steps(self, device: &B) -> Result<()> {
        let MatmulRequest { mut out, x, weights, runs, local, bias, mode } = self.product;
        project(device, MatmulRequest { out: out.view_mut(), x, weights, runs, local, bias, mode }, None)?;
        let Some(LowRank { reduced, expand, groups }) = self.low_rank else { return Ok(()) };
        let term = MatmulRequest::new(out, reduced, expand.into(), Runs::Groups(groups));
        device.grouped_matmul(MatmulRequest { mode: OutputMode::Add, ..term })
    }
}

impl<B: ExpertsOps> LoraActivationRequest<'_, B> {
    /// The projection and then the activation, for an override to fall back on.
    pub fn in_steps(self, device: &B) -> Result<()> {
        let Self { out, projection: LoraMatmulRequest { product, low_rank }, activation } = self;
        let MatmulRequest { out: mut projected, x, weights, runs, local, bias, mode } = product;
        let product = MatmulRequest { out: projected.view_mut(), x, weights, runs, local, bias, mode };
        device.lora_matmul(LoraMatmulRequest { product, low_rank })?;
        device.activate(ActivateRequest { out, x: projected.view(), activation })
    }
}

impl<B: ExpertsOps> LoraGradientRequest<'_, B> {
    /// The product and then the activation's gradient, for an override to fall back on.
    pub fn in_steps(self, device: &B) -> Result<()> {
        let PreActivationGradientRequest {
            out,
            gradient,
            runs,
            down,
            pre_activation: x,
            activation,
            routed,
            mut scratch,
        } = self.base;
        let product = MatmulRequest::new(scratch.view_mut(), gradient, down, runs);
        device.lora_matmul(LoraMatmulRequest { product, low_rank: Some(self.low_rank) })?;
        let (gradient, routed) = (scratch.view(), Some(routed));
        device.activate_backward(ActivateBackwardRequest { out, gradient, x, activation, routed })
    }
}
