//! The choice between the GEMV and the GEMMs, and what their launches share.

use moe_core::Result;
use moe_core::contract::SCALE_BLOCK;

use super::{Problem, gemm};
use crate::Wgpu;
use crate::launch::Launch;
use crate::launch::operand::has_quads;
use crate::ops::activation::is_gated;
use crate::shader::{Decoder, sources};

/// The GEMV takes groups of up to this many rows on average, and any matmul with this few GEMM tiles.
const GEMV_ROWS: usize = 32;
const GEMV_TILES: usize = 16;
/// The GEMM for quantised weights wins from this many rows on average.
const QUANTIZED_GEMM_ROWS: usize = 4;

/// A launch that lacks only its operands.
pub(super) struct Kernel<'a> {
    pub launch: Launch<'a>,
    /// Its rows and its lines.
    pub tile: [usize; 2],
    /// The blocks of rows that tiles go down before they go across.
    pub band: usize,
}

impl<'a> Problem<'a> {
    pub(super) fn decoder(&self) -> Option<Decoder> {
        self.quantized?.decoder
    }

    pub(super) fn inputs(&self) -> usize {
        self.factors[0].1.shape()[1]
    }

    fn outputs(&self) -> usize {
        self.out.shape()[self.out.shape().len() - 1]
    }

    /// Codes whose blocks are aligned only to words are bound by word, whatever the other operands are.
    fn has_right_in_words(&self) -> bool {
        self.decoder().is_some_and(|decoder| !decoder.loads_quads())
    }

    /// Whether the operands can be loaded in quads. The up half of a row must start on one too.
    pub(super) fn in_quads(&self) -> bool {
        has_quads(self.factors[0].1)
            && (self.has_right_in_words() || has_quads(self.factors[1].1))
            && (!is_gated(self.activation) || self.outputs().is_multiple_of(4))
    }

    /// The blocks of rows that tiles.wgsl numbers for tiles of this size, and the tiles across the output.
    pub(super) fn tiles(&self, [rows, lines]: [usize; 2]) -> [usize; 2] {
        let (groups, shape) = (self.local.len(), self.out.shape());
        let blocks = match self.is_weight_gradient {
            true => groups * shape[1].div_ceil(rows),
            false if groups == 0 => 0,
            false if rows == 1 => shape[0],
            false => shape[0] / rows + groups,
        };
        [blocks, self.outputs().div_ceil(if is_gated(self.activation) { lines / 2 } else { lines })]
    }

    fn fastest_kernel(&self, wgpu: &'a Wgpu) -> Kernel<'a> {
        let (rows, groups) = (self.out.shape()[0], self.runs.count());
        let [blocks, across] = self.tiles([gemm::TILE; 2]);
        let has_few_tiles = blocks * across <= GEMV_TILES;
        if !has_few_tiles
            && rows >= QUANTIZED_GEMM_ROWS * groups
            && let Some(kernel) = self.quantized_gemm(wgpu)
        {
            return kernel;
        }
        if (has_few_tiles || rows <= GEMV_ROWS * groups)
            && let Some(kernel) = self.gemv(wgpu)
        {
            return kernel;
        }
        self.gemm(wgpu)
    }

    /// Adds both operands and the bias, with the files that read them.
    pub(super) fn with_factors(&self, launch: Launch<'a>) -> Launch<'a> {
        let [(left_name, left), (right_name, right)] = self.factors;
        let right_in_quads = self.in_quads() && !self.has_right_in_words();
        let launch = match self.row_scales {
            Some(scales) => launch
                .with(sources!["matmul/rows_scaled"])
                .size("SCALE_BLOCK", SCALE_BLOCK)
                .input("row_scales", scales)
                .called("x.scales"),
            None => launch.with(sources!["matmul/rows_plain"]),
        };
        launch
            .input("left", left)
            .called(left_name)
            .input("right", right)
            .called(right_name)
            .with_weights(self.quantized, right_in_quads)
            .input("bias", self.bias)
            .quads(&["left"], self.in_quads())
            .quads(&["right"], right_in_quads)
            .number("inputs", self.inputs())
    }

    pub(super) fn launch(&self, wgpu: &'a Wgpu) -> Result<()> {
        let Kernel { launch, tile, band } = self.fastest_kernel(wgpu);
        let [blocks, across] = self.tiles(tile);
        let launch = launch
            .with(sources!["matmul/tiles"])
            .with_activation(self.activation)
            .with_groups(self.runs, self.local.clone())?
            .with_gather(self.runs, self.gathered);
        self.with_factors(launch)
            .output("out", self.out)
            .output("pre_activation", self.pre_activation)
            .quads(&["out", "pre_activation"], self.in_quads())
            .size("TILE_ROWS", tile[0])
            .size("TILE", tile[1])
            .size("BAND", band)
            .constant("WEIGHT_GRADIENT", self.is_weight_gradient)
            .constant("RIGHT_TRANSPOSED", self.is_right_transposed)
            .constant("ACTIVATED", self.activation.is_some())
            .number("height", self.inputs())
            .number("outputs", self.outputs())
            .number("across", across)
            .flag("add", self.add)
            .run(blocks.next_multiple_of(band).saturating_mul(across))
    }
}
