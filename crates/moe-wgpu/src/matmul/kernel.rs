//! The choice among the matmul kernels, and their launch.

use moe_core::{DType, Result};

use super::Product;
use crate::Wgpu;
use crate::activation::is_gated;
use crate::context::{Context, Matrices};
use crate::launch::{Launch, THREADS};
use crate::operand::has_quads;
use crate::shader::sources;

/// The constants of tiles.wgsl, for the kernels of large tiles.
const TILE: usize = 128;
const BAND: usize = 8;
/// The rows and the lines of a tile of narrow.wgsl.
const NARROW_TILE: [usize; 2] = [4, 32];
/// The narrow kernel takes groups of up to this many rows on average, and any product with this few large tiles.
const NARROW_ROWS: usize = 32;
const NARROW_TILES: usize = 16;

impl Matrices {
    /// A launch that has their types.
    pub(crate) fn launch<'a>(self, wgpu: &'a Wgpu, op: &'static str) -> Launch<'a> {
        let types =
            if self.size == 16 { sources!["matmul/matrices_16"] } else { sources!["matmul/matrices_8"] };
        wgpu.launch(op, sources!["matmul/cooperative_directives"]).with(types).using_subgroups()
    }

    /// The fastest `[PARTS, STEP, PADDING]` of cooperative.wgsl that the device has the workgroup memory for.
    fn tiling(self, context: &Context) -> Option<[u32; 3]> {
        let parts = (THREADS as u32 / self.subgroup_width.max(1)).clamp(4, 2 * TILE as u32 / self.size);
        let fits = |&[_, step, padding]: &[u32; 3]| {
            4 * TILE as u32 * (step + padding) + 32 * THREADS as u32
                <= context.limits.max_compute_workgroup_storage_size
        };
        [[parts, 64, 8], [parts, 32, 8], [parts, 32, 0]].into_iter().find(fits)
    }
}

impl<'a> Product<'a> {
    /// The blocks of rows that tiles.wgsl numbers for tiles of this size, and the tiles across the output.
    fn tiles(&self, [rows, lines]: [usize; 2]) -> [usize; 2] {
        let (groups, shape) = (self.local.len(), self.out.shape());
        let blocks = match self.is_weight_gradient {
            true => groups * shape[1].div_ceil(rows),
            false if groups == 0 => 0,
            false => shape[0] / rows + groups,
        };
        [blocks, shape[shape.len() - 1].div_ceil(if is_gated(self.activation) { lines / 2 } else { lines })]
    }

    /// The `LANES` of narrow.wgsl, if that is the faster kernel and can take the inputs.
    fn narrow_lanes(&self) -> Option<usize> {
        let (inputs, [blocks, across]) = (self.factors[0].1.shape()[1], self.tiles([TILE; 2]));
        let wins = self.out.shape()[0] <= NARROW_ROWS * self.runs.count() || blocks * across <= NARROW_TILES;
        let is_in_blocks = self.scales.is_some_and(|scales| scales.packing_code.is_some());
        // Few tiles need more threads each to fill a GPU.
        let most = if self.tiles(NARROW_TILE).iter().product::<usize>() <= 16 * NARROW_TILES {
            32
        } else if is_in_blocks {
            8
        } else {
            16
        };
        let lanes = [32, 16, 8, 4]
            .into_iter()
            .find(|&lanes| lanes <= most && (is_in_blocks || inputs.is_multiple_of(16 * lanes)));
        lanes.filter(|_| wins && !self.is_right_turned)
    }

    /// A launch of the fastest kernel, its tile, and its band.
    fn kernel(&self, wgpu: &'a Wgpu, in_quads: bool) -> (Launch<'a>, [usize; 2], usize) {
        if let Some(lanes) = self.narrow_lanes().filter(|_| in_quads) {
            let launch = wgpu.launch(self.op, sources!["matmul/narrow"]).unrolled("$row", NARROW_TILE[0]);
            return (launch.constant("LANES", lanes as u32), NARROW_TILE, 1);
        }
        let are_f16 = self.factors.iter().all(|(_, factor)| factor.dtype() == DType::F16);
        let matrices = wgpu.context.matrices.filter(|_| in_quads && are_f16);
        let launch = match matrices.and_then(|matrices| Some((matrices, matrices.tiling(&wgpu.context)?))) {
            Some((matrices, [parts, step, padding])) => matrices
                .launch(wgpu, self.op)
                .with(sources!["matmul/cooperative"])
                .unrolled("$down", 2 * TILE / (parts * matrices.size) as usize)
                .unrolled("$column", TILE / 2 / matrices.size as usize)
                .unrolled("$row", 4)
                .unrolled("$square", step as usize / 32)
                .constant("STEP", step)
                .constant("PARTS", parts)
                .constant("PADDING", padding),
            None => wgpu.launch(self.op, sources!["matmul/portable"]),
        };
        (launch.constant("LANES", 1), [TILE; 2], BAND)
    }

    pub(super) fn launch(&self, wgpu: &'a Wgpu) -> Result<()> {
        let Self { op, out, factors: [(left_name, left), (right_name, right)], scales, .. } = *self;
        let outputs = out.shape()[out.shape().len() - 1];
        // The up half of a row must start on a quad too.
        let in_quads =
            has_quads(left) && has_quads(right) && (!is_gated(self.activation) || outputs.is_multiple_of(4));
        let (launch, tile, band) = self.kernel(wgpu, in_quads);
        let launch = match scales.and_then(|scales| scales.packing_code) {
            Some(code) => launch.with(sources!["matmul/packed"]).constant("PACKING", code),
            None => launch.with(sources!["matmul/dense"]).constant("IS_FP8", scales.is_some()),
        };
        let [blocks, across] = self.tiles(tile);
        launch
            .with(sources!["matmul/tiles"])
            .activating(op, self.activation)?
            .grouped(self.runs, self.local.clone())?
            .gathering(self.runs, self.gathered)
            .input("left", left)
            .called(left_name)
            .input("right", right)
            .called(right_name)
            .input("scales", scales.map(|scales| scales.view))
            .input("bias", self.bias)
            .output("out", out)
            .output("kept", self.kept)
            .called("pre_activation")
            .quads(&["left", "right"], in_quads)
            .quads(&["out", "kept"], in_quads)
            .constant("TILE_ROWS", tile[0] as u32)
            .constant("TILE", tile[1] as u32)
            .constant("BAND", band as u32)
            .constant("WEIGHT_GRADIENT", self.is_weight_gradient)
            .constant("RIGHT_TURNED", self.is_right_turned)
            .constant("ACTIVATED", self.activation.is_some())
            .number("inputs", left.shape()[1])
            .number("height", left.shape()[1])
            .number("outputs", outputs)
            .number("across", across)
            .bits("rows_per_scale_log2", scales.map_or(0, |scales| scales.rows_per_scale.ilog2()))
            .flag("add", self.add)
            .run(blocks.next_multiple_of(band).saturating_mul(across))
    }
}
