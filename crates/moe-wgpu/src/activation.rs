//! Activations and their gradients.

use moe_core::contract::{ActivateBackwardRequest, ActivateRequest, ActivationOps, Device};
use moe_core::{Activation, Result, ViewMut};

use crate::launch::Launch;
use crate::shader::sources;
use crate::{Wgpu, unsupported};

/// The constants of activation.wgsl.
enum Curve {
    None,
    Silu,
    ClampedSilu,
    Gelu,
    GeluTanh,
    Relu,
    ReluSquared,
}

impl Launch<'_> {
    /// Adds activation.wgsl.
    pub(crate) fn activating(self, op: &'static str, activation: Option<Activation>) -> Result<Self> {
        let (curve, [limit, alpha]) = match activation {
            None => (Curve::None, [0.0; 2]),
            Some(Activation::SwiGlu) => (Curve::Silu, [0.0; 2]),
            Some(Activation::ClampedSwiGlu { limit, alpha }) => (Curve::ClampedSilu, [limit, alpha]),
            Some(Activation::GeGlu | Activation::Gelu) => (Curve::Gelu, [0.0; 2]),
            Some(Activation::GeGluTanh | Activation::GeluTanh) => (Curve::GeluTanh, [0.0; 2]),
            Some(Activation::Relu) => (Curve::Relu, [0.0; 2]),
            Some(Activation::ReluSquared) => (Curve::ReluSquared, [0.0; 2]),
            _ => return Err(unsupported(op, "this activation")),
        };
        let launch = self.with(sources!["activation"]).constant("GATED", is_gated(activation));
        Ok(launch.bits("curve", curve as u32).float("limit", limit).float("alpha", alpha))
    }
}

pub(crate) fn is_gated(activation: Option<Activation>) -> bool {
    activation.is_some_and(|activation| activation.operands() == 2)
}

impl ActivationOps for Wgpu {
    fn activate(&self, request: ActivateRequest<'_, Self>) -> Result<()> {
        let (rows, width) = (request.out.shape()[0], request.out.shape()[1]);
        self.launch("activate", sources!["activate"])
            .activating("activate", Some(request.activation))?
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
            self.launch(OP, sources!["activate_backward"])
                .reducing()
                .activating(OP, Some(request.activation))?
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
