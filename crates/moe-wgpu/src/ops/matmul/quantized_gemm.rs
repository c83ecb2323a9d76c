//! The shape and the launch of the GEMM for 16-bit tokens and quantised weights.

use moe_core::DType;

use super::Problem;
use super::kernel::Kernel;
use crate::Wgpu;
use crate::shader::{DECODED_WEIGHTS, sources};

// Tiles are small so that several share a multiprocessor, and one decodes while another waits for memory. Any of them
// fits the 16 KiB of workgroup memory that every device has.
const THREADS: usize = 128;
const LINES: usize = 64;
const MAX_ROWS: usize = 64;
const STEP: usize = THREADS / LINES * DECODED_WEIGHTS;
/// The rows of tokens that the threads stage at a time, a quad each.
const TURN_ROWS: usize = THREADS * 4 / STEP;

impl<'a> Problem<'a> {
    /// None if the device has no cooperative matrices, or the kernel cannot take these operands.
    pub(super) fn quantized_gemm(&self, wgpu: &'a Wgpu) -> Option<Kernel<'a>> {
        let (dtype, inputs) = (self.factors[0].1.dtype(), self.inputs());
        let takes_operands = self.decoder().is_some()
            && matches!(dtype, DType::F16 | DType::BF16)
            && self.in_quads()
            && !self.is_right_transposed
            && inputs > 0;
        let matrices = wgpu.context.matrices.filter(|_| takes_operands)?;
        let size = matrices.size as usize;
        let parts = (THREADS / matrices.subgroup_width.max(1) as usize).clamp(1, LINES / size);
        // A second tile decodes the weights again, so most groups should fit one.
        let mean_rows = self.out.shape()[0].div_ceil(self.runs.count().max(1)).clamp(1, MAX_ROWS);
        let rows = (mean_rows + mean_rows / 2).next_multiple_of(TURN_ROWS).min(MAX_ROWS);
        let launch = matrices
            .launch(wgpu, self.op)
            .with(sources!["matmul/gemm_quantized", "matmul/f16_range", "matmul/tile_search"])
            .unrolled("$word", 4)
            .unrolled("$turn", rows / TURN_ROWS)
            .unrolled("$column", LINES / parts / size)
            .unrolled("$down", rows / size)
            .threads(THREADS)
            .size("STEP", STEP)
            .size("PARTS", parts)
            .constant("LEFT_IS_F16", dtype == DType::F16)
            .constant("HAS_WHOLE_STEPS", inputs.is_multiple_of(STEP));
        Some(Kernel { launch, tile: [rows, LINES], band: 1 })
    }
}
