//! Activations as the kernels take them, and as passes of their own.

use moe_core::contract::{ActivateBackwardRequest, ActivateRequest, ActivationOps};
use moe_core::{Activation, Result};

use crate::Cuda;
use crate::arguments::{Arguments, Matrix};
use crate::kernel::Kernel;
use crate::launch::{blocks_for_warps, launch};
use crate::permute::{Packets, Plan};

/// `Curve` of activation.cuh.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Curve {
    #[default]
    None,
    Silu,
    ClampedSilu,
    Gelu,
    GeluTanh,
    Relu,
    ReluSquared,
}

/// The part of an activation that is compiled in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Function {
    pub curve: Curve,
    pub gated: bool,
}

/// `Activation` of activation.cuh: the part that is passed.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Constants {
    limit: f32,
    alpha: f32,
}

impl Function {
    pub fn new(arguments: Arguments<'_>, activation: Activation) -> Result<(Self, Constants)> {
        let mut constants = Constants::default();
        let curve = match activation {
            Activation::SwiGlu => Curve::Silu,
            Activation::ClampedSwiGlu { limit, alpha } => {
                constants = Constants { limit, alpha };
                Curve::ClampedSilu
            }
            Activation::GeGlu | Activation::Gelu => Curve::Gelu,
            Activation::GeGluTanh | Activation::GeluTanh => Curve::GeluTanh,
            Activation::Relu => Curve::Relu,
            Activation::ReluSquared => Curve::ReluSquared,
            _ => return Err(arguments.unsupported("this activation")),
        };
        Ok((Self { curve, gated: activation.operands() == 2 }, constants))
    }

    pub fn operands(self) -> usize {
        1 + usize::from(self.gated)
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Routed {
    plan: Plan,
    weights: Matrix,
    weighted: Matrix,
    dots: Matrix,
    offsets: Matrix,
}

impl ActivationOps for Cuda {
    fn activate(&self, request: ActivateRequest<'_, Self>) -> Result<()> {
        let arguments = self.arguments("activate");
        let (function, constants) = Function::new(arguments, request.activation)?;
        let (rows, width) = (request.out.shape()[0], request.out.shape()[1]);
        let (out, x) = (arguments.matrix("out", request.out.view())?, arguments.matrix("x", request.x)?);
        let kernel = Kernel::Activate(Packets::alike(request.x.dtype(), &[out, x], width), function);
        // SAFETY: the parameters are those of activate.cu, the core checked the shapes, and the packets suit the alignment.
        unsafe { launch!(self, kernel, blocks_for_warps(rows), out, x, constants, rows as i32, width as i32) }
    }

    fn activate_backward(&self, request: ActivateBackwardRequest<'_, Self>) -> Result<()> {
        let arguments = self.arguments("activate_backward");
        let (function, constants) = Function::new(arguments, request.activation)?;
        let (rows, width) = (request.gradient.shape()[0], request.gradient.shape()[1]);
        let (out, x) = (arguments.matrix("out", request.out.view())?, arguments.matrix("x", request.x)?);
        let (gradient, routed) = (arguments.matrix("gradient", request.gradient)?, request.routed.as_ref());
        let routed = Routed {
            plan: routed.map_or(Ok(Plan::identity(0)), |routed| Plan::new(arguments, routed.routing))?,
            weights: arguments.optional("weights", routed.map(|routed| routed.weights))?,
            weighted: arguments
                .optional("scratch", routed.and_then(|routed| Some(routed.weighted.as_ref()?.view())))?,
            dots: arguments
                .optional("out", routed.and_then(|routed| Some(routed.weights_gradient.as_ref()?.view())))?,
            offsets: arguments.optional("scratch", routed.and_then(|routed| routed.offsets))?,
        };
        let kernel = Kernel::ActivateBackward(
            Packets::alike(request.x.dtype(), &[out, x, gradient, routed.weighted], width),
            function,
        );
        // Dropped pairs have gradients to clear even if there are no rows.
        let blocks = blocks_for_warps(rows.max(routed.plan.pairs().div_ceil(1024)));
        // SAFETY: as in `activate`; a routing's maps hold only its own rows and pairs.
        unsafe {
            launch!(self, kernel, blocks, out, gradient, x, routed, constants, rows as i32, width as i32)
        }
    }
}
