//! The RMS norm, and its gradients.

use moe_core::contract::{RmsNorm, RmsNormBackwardRequest, RmsNormRequest};
use moe_core::{Result, ViewMut};

use crate::Wgpu;
use crate::launch::Launch;
use crate::shader::sources;

impl<'a> Launch<'a> {
    fn with_norm(self, norm: &RmsNorm<'a, Wgpu>) -> Self {
        self.with(sources!["norm/factor"])
            .with_reductions()
            .input("x", norm.x)
            .input("weight", norm.weight)
            .number("columns", norm.x.shape()[1])
            .float("epsilon", norm.epsilon)
    }
}

pub(super) fn rms_norm(wgpu: &Wgpu, request: RmsNormRequest<'_, Wgpu>) -> Result<()> {
    wgpu.launch("rms_norm", sources!["norm/forward"])
        .with_norm(&request.norm)
        .output("out", request.out.view())
        .run(request.norm.x.shape()[0])
}

pub(super) fn rms_norm_backward(wgpu: &Wgpu, request: RmsNormBackwardRequest<'_, Wgpu>) -> Result<()> {
    wgpu.launch("rms_norm_backward", sources!["norm/backward"])
        .with_norm(&request.norm)
        .input("gradient", request.gradient)
        .output("out", request.out.as_ref().map(ViewMut::view))
        .output("terms", request.weight_terms.as_ref().map(ViewMut::view))
        .flag("add", request.add)
        .run(request.norm.x.shape()[0])
}
