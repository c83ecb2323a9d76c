//! Activations and their gradients.

use moe_core::contract::{
    ActivateBackwardRequest, ActivateRequest, ActivationOps, Device, RmsNormBackwardRequest, RmsNormRequest,
};
use moe_core::internal::{ActivationParts, Nonlinearity};
use moe_core::{Activation, Result, ViewMut};

use crate::Wgpu;
use crate::launch::Launch;
use crate::shader::{ShaderEnum, sources};

impl Launch<'_> {
    /// Adds nonlinearities.wgsl. A matmul without an activation still mentions its functions, but never calls them.
    pub(crate) fn with_activation(self, activation: Option<Activation>) -> Self {
        let parts = activation.map(ActivationParts::of);
        self.with(sources!["activation/nonlinearities"])
            .with_enum::<Nonlinearity>()
            .constant("GATED", is_gated(activation))
            .bits("nonlinearity", parts.map_or(u32::MAX, |parts| parts.nonlinearity.code()))
            .float("limit", parts.map_or(0.0, |parts| parts.limit))
            .float("alpha", parts.map_or(0.0, |parts| parts.alpha))
    }
}

pub(crate) fn is_gated(activation: Option<Activation>) -> bool {
    activation.is_some_and(|activation| activation.operands() == 2)
}

impl ActivationOps for Wgpu {
    fn rms_norm(&self, request: RmsNormRequest<'_, Self>) -> Result<()> {
        super::norm::rms_norm(self, request)
    }

    fn rms_norm_backward(&self, request: RmsNormBackwardRequest<'_, Self>) -> Result<()> {
        super::norm::rms_norm_backward(self, request)
    }

    fn activate(&self, request: ActivateRequest<'_, Self>) -> Result<()> {
        let (rows, width) = (request.out.shape()[0], request.out.shape()[1]);
        self.launch("activate", sources!["activation/forward"])
            .with_activation(Some(request.activation))
            .input("x", request.x)
            .output("out", request.out.view())
            .quads(&["x", "out"], true)
            .number("width", width)
            .run_flat(rows, width.div_ceil(4))
    }

    fn activate_backward(&self, request: ActivateBackwardRequest<'_, Self>) -> Result<()> {
        const OP: &str = "activate_backward";
        let (gradient, routed) = (request.gradient, request.routed.as_ref());
        let dots = routed.and_then(|routed| routed.weights_gradient.as_ref()).map(ViewMut::view);
        self.batch(|| {
            dots.map_or(Ok(()), |dots| self.fill(OP, "gradients", dots, 0))?;
            self.launch(OP, sources!["activation/backward"])
                .with_reductions()
                .with_activation(Some(request.activation))
                .input("x", request.x)
                .input("gradient", gradient)
                .input("pair_of_row", routed.map(|routed| routed.routing.pair_of_row()))
                .input("weights", routed.map(|routed| routed.weights))
                .input("offsets", routed.and_then(|routed| routed.offsets))
                .output("out", request.out.view())
                .output("weighted", routed.and_then(|routed| routed.weighted.as_ref()).map(ViewMut::view))
                .output("dots", dots)
                .quads(&["x", "gradient", "out", "weighted"], true)
                .number("width", gradient.shape()[1])
                .number("top_k", routed.map_or(1, |routed| routed.routing.top_k()))
                .run(gradient.shape()[0])
        })
    }
}
