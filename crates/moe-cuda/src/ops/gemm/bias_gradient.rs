//! The sum of each group's rows.

use moe_core::Result;
use moe_core::contract::BiasGradientRequest;

use crate::Cuda;
use crate::jit::{Kernel, Program, source};
use crate::ops::arguments::{GroupTable, Matrix, Plan};
use crate::ops::permute::Packets;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct BiasGradient(pub Packets);

impl Kernel for BiasGradient {
    type Parameters = (Matrix, Matrix, Matrix, Plan, GroupTable, i32, i32);

    fn program(self) -> Program {
        self.0.program(source!("gemm/bias_gradient.cu"), c"bias_gradient", Packets::DEPTH)
    }
}

pub(super) fn launch(cuda: &Cuda, request: BiasGradientRequest<'_, Cuda>) -> Result<()> {
    let BiasGradientRequest { out, gradient, weights, runs, local, add, .. } = request;
    let (arguments, columns) = (cuda.arguments("bias_gradient"), gradient.shape()[1]);
    let (out, x) = (arguments.matrix("out", out.view())?, arguments.matrix("gradient", gradient)?);
    let (weights, (groups, plan)) = (arguments.optional("weights", weights)?, arguments.runs(runs, local)?);
    let packets = Packets::alike(gradient.dtype(), &[x], columns);
    let (kernel, blocks) =
        (BiasGradient(packets), groups.count as usize * columns.div_ceil(32 * packets.width));
    // SAFETY: the core checked the shapes, groups lie within their rows, and the packets suit the alignment.
    unsafe { cuda.launch(kernel, blocks, (out, x, weights, plan, groups, columns as i32, i32::from(add))) }
}
