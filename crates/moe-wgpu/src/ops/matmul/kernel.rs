//! The choice between the GEMV and the two GEMMs, and their launch.

use moe_core::contract::SCALE_BLOCK;
use moe_core::{DType, Result};

use super::Problem;
use crate::Wgpu;
use crate::launch::operand::has_quads;
use crate::launch::{Launch, THREADS};
use crate::ops::activation::is_gated;
use crate::runtime::context::{Context, CooperativeMatrices};
use crate::shader::{Decoder, sources};

/// The side of a GEMM's tile.
const TILE: usize = 128;
/// The blocks of rows that a GEMM's tiles go down before they go across.
const BAND: usize = 8;
/// The rows and the lines of a tile of gemv.wgsl.
const GEMV_TILE: [usize; 2] = [4, 32];
/// The GEMV takes groups of up to this many rows on average, and any matmul with this few GEMM tiles.
const GEMV_ROWS: usize = 32;
const GEMV_TILES: usize = 16;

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
    fn decoder(&self) -> Option<Decoder> {
        self.quantized?.decoder
    }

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

    /// The `LANES` of gemv.wgsl, if that is the faster kernel and can take the inputs.
    fn gemv_lanes(&self) -> Option<usize> {
        let (inputs, [blocks, across]) = (self.factors[0].1.shape()[1], self.tiles([TILE; 2]));
        let wins = self.out.shape()[0] <= GEMV_ROWS * self.runs.count() || blocks * across <= GEMV_TILES;
        let has_decoder = self.decoder().is_some();
        // Few tiles need more threads each to fill a GPU.
        let most = if self.tiles(GEMV_TILE).iter().product::<usize>() <= 16 * GEMV_TILES {
            32
        } else if has_decoder {
            8
        } else {
            16
        };
        let lanes = [32, 16, 8, 4]
            .into_iter()
            .find(|&lanes| lanes <= most && (has_decoder || inputs.is_multiple_of(16 * lanes)));
        lanes.filter(|_| wins && !self.is_right_transposed)
    }

    /// A launch of the fastest kernel, its tile, and its band.
    fn kernel(&self, wgpu: &'a Wgpu, in_quads: bool) -> (Launch<'a>, [usize; 2], usize) {
        if let Some(lanes) = self.gemv_lanes().filter(|_| in_quads) {
            let launch = wgpu.launch(self.op, sources!["matmul/gemv"]).unrolled("$row", GEMV_TILE[0]);
            let has_own_step = self.decoder().is_some_and(Decoder::has_own_gemv);
            let launch = if has_own_step { launch } else { launch.with(sources!["matmul/gemv_step"]) };
            return (launch.size("LANES", lanes), GEMV_TILE, 1);
        }
        let are_f16 = self.factors.iter().all(|(_, factor)| factor.dtype() == DType::F16);
        let matrices = wgpu.context.matrices.filter(|_| in_quads && are_f16);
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
        (launch.threads(THREADS).size("LANES", 1), [TILE; 2], BAND)
    }

    pub(super) fn launch(&self, wgpu: &'a Wgpu) -> Result<()> {
        let Self { out, factors: [(left_name, left), (right_name, right)], .. } = *self;
        let outputs = out.shape()[out.shape().len() - 1];
        // Codes whose blocks are aligned only to words are bound by word, whatever the other operands are.
        let right_in_words = self.decoder().is_some_and(|decoder| !decoder.loads_quads());
        // The up half of a row must start on a quad too.
        let in_quads = has_quads(left)
            && (right_in_words || has_quads(right))
            && (!is_gated(self.activation) || outputs.is_multiple_of(4));
        let (launch, tile, band) = self.kernel(wgpu, in_quads);
        let right_in_quads = in_quads && !right_in_words;
        let [blocks, across] = self.tiles(tile);
        let launch = match self.row_scales {
            Some(scales) => launch
                .with(sources!["matmul/rows_scaled"])
                .size("SCALE_BLOCK", SCALE_BLOCK)
                .input("row_scales", scales)
                .called("x.scales"),
            None => launch.with(sources!["matmul/rows_plain"]),
        };
        launch
            .with(sources!["matmul/tiles"])
            .with_activation(self.activation)
            .with_groups(self.runs, self.local.clone())?
            .with_gather(self.runs, self.gathered)
            .input("left", left)
            .called(left_name)
            .input("right", right)
            .called(right_name)
            .with_weights(self.quantized, right_in_quads)
            .input("bias", self.bias)
            .output("out", out)
            .output("pre_activation", self.pre_activation)
            .quads(&["left"], in_quads)
            .quads(&["right"], right_in_quads)
            .quads(&["out", "pre_activation"], in_quads)
            .size("TILE_ROWS", tile[0])
            .size("TILE", tile[1])
            .size("BAND", band)
            .constant("WEIGHT_GRADIENT", self.is_weight_gradient)
            .constant("RIGHT_TRANSPOSED", self.is_right_transposed)
            .constant("ACTIVATED", self.activation.is_some())
            .number("inputs", left.shape()[1])
            .number("height", left.shape()[1])
            .number("outputs", outputs)
            .number("across", across)
            .flag("add", self.add)
            .run(blocks.next_multiple_of(band).saturating_mul(across))
    }
}
