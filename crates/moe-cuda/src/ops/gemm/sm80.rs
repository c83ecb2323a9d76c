//! The GEMM on `mma.sync`, which takes 16-bit rows at any strides, and any format of weights.

use moe_core::{DType, Result};

use super::repack::with_weight_box;
use super::{Form, Gemm, Product, TILE, Variant};
use crate::Cuda;
use crate::jit::{DTypeCode, Kernel, Program, Source, source};
use crate::ops::arguments::Matrix;

const HEADERS: &[Source] =
    &[source!("gemm/sm80/config.cuh"), source!("gemm/sm80/epilogue.cuh"), source!("gemm/sm80/loader.cuh")];
/// The bytes of a row in a step.
const LINE_BYTES: usize = 128;
const MAX_STAGES: usize = 4;

/// gemm/sm80/kernel.cu explains the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Sm80Gemm {
    pub variant: Variant,
    pub element: DType,
    pub tile_weights: usize,
    pub stages: usize,
    pub has_whole_chunks: bool,
    pub stores_sectors: bool,
}

impl Kernel for Sm80Gemm {
    type Parameters = (Gemm,);

    fn program(self) -> Program {
        with_weight_box(self.variant.program(
            source!("gemm/sm80/kernel.cu"),
            c"gemm_sm80",
            Some(self.element),
        ))
        .headers(HEADERS)
        .set("ELEMENT", self.element)
        .set("TILE_WEIGHTS", self.tile_weights)
        .set("STAGES", self.stages)
        .set("WHOLE_CHUNKS", self.has_whole_chunks)
        .set("STORES_SECTORS", self.stores_sectors)
        .shared_bytes(self.stages * stage_bytes(self.tile_weights))
        .expect("TILE_ROWS", TILE)
    }
}

fn stage_bytes(tile_weights: usize) -> usize {
    (TILE + tile_weights) * LINE_BYTES
}

impl Product {
    fn has_whole_chunks(&self) -> bool {
        let Gemm { x, weights, outputs, height, .. } = self.problem;
        let is_whole = |matrix: Matrix, columns: i32| {
            matrix.aligned != 0 && columns % 8 == 0 && u32::try_from(matrix.row_stride).is_ok()
        };
        let columns = if self.variant.form == Form::Plain { height } else { outputs };
        is_whole(x, height)
            && self.variant.format.map_or(is_whole(weights, columns), |_| self.has_whole_panels())
    }

    pub(super) fn launch_sm80(&self, cuda: &Cuda) -> Result<()> {
        let (Self { problem, variant, dtypes: [_, element, _], .. }, context) = (*self, &cuda.context);
        let has_whole_chunks = self.has_whole_chunks();
        let is_wide = has_whole_chunks && self.fills_tiles_of(2 * TILE, context.multiprocessors);
        let tile_weights = if is_wide { 2 * TILE } else { TILE };
        let is_plain = |matrix: Matrix| matrix.aligned != 0 && matrix.dtype == DTypeCode::of(element);
        let kernel = Sm80Gemm {
            variant,
            element,
            tile_weights,
            stages: (context.shared_bytes / stage_bytes(tile_weights)).min(MAX_STAGES),
            has_whole_chunks,
            stores_sectors: is_plain(problem.out)
                && (problem.pre_activation.data == 0 || is_plain(problem.pre_activation))
                && problem.outputs % 4 == 0,
        };
        let blocks = self.max_tiles(TILE, variant.outputs_of(tile_weights)).min(context.multiprocessors);
        // SAFETY: the core checked the shapes, groups lie within their rows, and the settings follow the alignment.
        unsafe { cuda.launch(kernel, blocks, (problem,)) }
    }
}
