//! The shapes and the launches of the GEMM in f32, and of the one for two f16 operands.

use moe_core::DType;

use super::Problem;
use super::kernel::Kernel;
use crate::Wgpu;
use crate::launch::{Launch, THREADS};
use crate::runtime::context::{Context, CooperativeMatrices};
use crate::shader::sources;

/// The side of a tile.
pub(super) const TILE: usize = 128;
/// The blocks of rows that tiles go down before they go across.
const BAND: usize = 8;

impl CooperativeMatrices {
    /// A launch that has their types.
    pub(crate) fn launch<'a>(self, wgpu: &'a Wgpu, op: &'static str) -> Launch<'a> {
        let types = if self.size == 16 {
            sources!["common/cooperative/matrices_16"]
        } else {
            sources!["common/cooperative/matrices_8"]
        };
        wgpu.launch(op, sources!["common/cooperative/directives"]).with(types).using_subgroups()
    }

    /// The fastest `[PARTS, STEP, PADDING]` of gemm_cooperative.wgsl that the device has the workgroup memory for.
    fn tiling(self, context: &Context) -> Option<[u32; 3]> {
        let parts = (THREADS as u32 / self.subgroup_width.max(1)).clamp(4, 2 * TILE as u32 / self.size);
        let fits = |&[_, step, padding]: &[u32; 3]| {
            // Two staged operands of f16, and two quads of f32 for each thread in the epilogue.
            4 * TILE as u32 * (step + padding) + 32 * THREADS as u32
                <= context.limits.max_compute_workgroup_storage_size
        };
        [[parts, 64, 8], [parts, 32, 8], [parts, 32, 0]].into_iter().find(fits)
    }
}

impl<'a> Problem<'a> {
    /// The GEMM on cooperative matrices if both operands are f16, and otherwise the one in f32.
    pub(super) fn gemm(&self, wgpu: &'a Wgpu) -> Kernel<'a> {
        let are_f16 = self.factors.iter().all(|(_, factor)| factor.dtype() == DType::F16);
        let matrices = wgpu.context.matrices.filter(|_| self.in_quads() && are_f16);
        let launch = match matrices.and_then(|matrices| Some((matrices, matrices.tiling(&wgpu.context)?))) {
            Some((matrices, [parts, step, padding])) => matrices
                .launch(wgpu, self.op)
                .with(sources!["matmul/gemm_cooperative"])
                .unrolled("$down", 2 * TILE / (parts * matrices.size) as usize)
                .unrolled("$column", TILE / 2 / matrices.size as usize)
                .unrolled("$row", 4)
                .unrolled("$fragment", step as usize / 32)
                .constant("STEP", step)
                .constant("PARTS", parts)
                .constant("PADDING", padding),
            None => wgpu.launch(self.op, sources!["matmul/gemm_portable"]),
        };
        Kernel { launch: launch.threads(THREADS).size("LANES", 1), tile: [TILE; 2], band: BAND }
    }
}
