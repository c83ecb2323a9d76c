//! Activations as the kernels take them, and as passes of their own.

use std::ffi::CStr;

use moe_core::contract::{
    ActivateBackwardRequest, ActivateRequest, ActivationOps, RmsNormBackwardRequest, RmsNormRequest,
    SCALE_BLOCK,
};
use moe_core::internal::{ActivationParts, Nonlinearity};
use moe_core::{Activation, Result, View};

use crate::Cuda;
use crate::jit::{Interface, Kernel, Program, Setting, Source, cuda_struct, source};
use crate::ops::arguments::{Matrix, Plan};
use crate::ops::fp8::{self, Order, SCALE_HEADER};
use crate::ops::permute::{Packets, ScaledMatrix};
use crate::runtime::launch::blocks_for_warps;

/// Where the kernels define every activation.
pub(crate) const ACTIVATION_HEADER: Source = source!("activation/activation.cuh");

/// The part of an activation that is compiled in. The default is the identity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ActivationKind {
    pub nonlinearity: Option<Nonlinearity>,
    pub gated: bool,
}

cuda_struct! {
    /// The part of an activation that is passed at run time.
    #[derive(Default)]
    pub(crate) struct ActivationConstants {
        limit: f32,
        alpha: f32,
    }
}

/// `None` is `Nonlinearity::Identity`, which only the kernels have.
impl Setting for Option<Nonlinearity> {
    fn literal(self, interface: &mut Interface) -> String {
        let name = |kind: Self| kind.map_or("Identity".into(), |nonlinearity| format!("{nonlinearity:?}"));
        let all = [None].into_iter().chain(Nonlinearity::ALL.iter().copied().map(Some));
        interface.define_enum("Nonlinearity", all.map(name));
        format!("Nonlinearity::{}", name(self))
    }
}

impl ActivationKind {
    pub fn split(activation: Activation) -> (Self, ActivationConstants) {
        let ActivationParts { nonlinearity, is_gated, limit, alpha } = ActivationParts::of(activation);
        (Self { nonlinearity: Some(nonlinearity), gated: is_gated }, ActivationConstants { limit, alpha })
    }

    pub fn operands(self) -> usize {
        1 + usize::from(self.gated)
    }

    /// One for each of the core's activations.
    #[cfg(test)]
    pub fn all() -> impl Iterator<Item = Self> {
        moe_core::internal::ACTIVATIONS.into_iter().map(|activation| Self::split(activation).0)
    }
}

cuda_struct! {
    pub(crate) struct Routed {
        plan: Plan,
        weights: Matrix,
        weighted: Matrix,
        dots: Matrix,
        offsets: Matrix,
    }
}

fn program(entry: &'static CStr, packets: Packets, kind: ActivationKind, quantizes: bool) -> Program {
    packets
        .program(source!("activation/activate.cu"), entry, Packets::DEPTH)
        .headers(&[ACTIVATION_HEADER, SCALE_HEADER])
        .set("QUANTIZES", quantizes)
        .set("NONLINEARITY", kind.nonlinearity)
        .set("GATED", kind.gated)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Activate(Packets, ActivationKind);

impl Kernel for Activate {
    type Parameters = (Matrix, Matrix, ActivationConstants, i32, i32);

    fn program(self) -> Program {
        program(c"activate", self.0, self.1, false)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct ActivateBackward {
    packets: Packets,
    kind: ActivationKind,
    quantizes: bool,
}

impl Kernel for ActivateBackward {
    type Parameters = (Matrix, Matrix, Matrix, Routed, ScaledMatrix, ActivationConstants, i32, i32);

    fn program(self) -> Program {
        program(c"activate_backward", self.packets, self.kind, self.quantizes)
    }
}

impl ActivationOps for Cuda {
    fn rms_norm(&self, request: RmsNormRequest<'_, Self>) -> Result<()> {
        super::norm::rms_norm(self, request)
    }

    fn rms_norm_backward(&self, request: RmsNormBackwardRequest<'_, Self>) -> Result<()> {
        super::norm::rms_norm_backward(self, request)
    }

    fn activate(&self, request: ActivateRequest<'_, Self>) -> Result<()> {
        let arguments = self.arguments("activate");
        let (kind, constants) = ActivationKind::split(request.activation);
        let (rows, width) = (request.out.shape()[0], request.out.shape()[1]);
        let (out, x) = (arguments.matrix("out", request.out.view())?, arguments.matrix("x", request.x)?);
        let kernel = Activate(Packets::alike(request.x.dtype(), &[out, x], width), kind);
        // SAFETY: the core checked the shapes, and the packets suit the alignment.
        unsafe { self.launch(kernel, blocks_for_warps(rows), (out, x, constants, rows as i32, width as i32)) }
    }

    fn activate_backward(&self, request: ActivateBackwardRequest<'_, Self>) -> Result<()> {
        self.back_through_activation(request, None)
    }
}

impl Cuda {
    /// [`ActivationOps::activate_backward`], whose result may also be wanted as `quantized` codes and scales.
    pub(super) fn back_through_activation(
        &self,
        request: ActivateBackwardRequest<'_, Self>,
        quantized: Option<[View<'_, Self>; 2]>,
    ) -> Result<()> {
        let arguments = self.arguments("activate_backward");
        let (kind, constants) = ActivationKind::split(request.activation);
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
        let packets = Packets::alike(request.x.dtype(), &[out, x, gradient, routed.weighted], width);
        let [values, scales] =
            [0, 1].map(|plane| arguments.optional("scratch", quantized.map(|planes| planes[plane])));
        let planes = ScaledMatrix { values: values?, scales: scales? };
        // The kernel gives half a warp to a block, which must not straddle the gate and up.
        let quantizes = planes.values.aligned != 0
            && 16 * packets.width == SCALE_BLOCK
            && width.is_multiple_of(SCALE_BLOCK);
        let kernel = ActivateBackward { packets, kind, quantizes };
        // Dropped pairs have gradients to clear even if there are no rows.
        let blocks = blocks_for_warps(rows.max(routed.plan.pairs().div_ceil(1024)));
        // SAFETY: as in `activate`; a routing's maps hold only its own rows and pairs.
        unsafe {
            self.launch(
                kernel,
                blocks,
                (out, gradient, x, routed, planes, constants, rows as i32, width as i32),
            )?;
        }
        match quantized {
            Some(planes) if !quantizes => {
                fp8::quantize(self, arguments, planes, request.out.view(), Order::Plain)
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
pub(super) fn programs() -> Vec<Program> {
    let backward = |packets, kind, quantizes| Program::of(ActivateBackward { packets, kind, quantizes });
    let both = |packets, kind| [Program::of(Activate(packets, kind)), backward(packets, kind, false)];
    let quantizing = Packets::all_alike().filter(|packets| packets.width == 8).zip(ActivationKind::all());
    Packets::all_alike()
        .flat_map(|packets| ActivationKind::all().flat_map(move |kind| both(packets, kind)))
        .chain(quantizing.map(|(packets, kind)| backward(packets, kind, true)))
        .collect()
}
