//! The two GEMM kernels that take any strides and any format of weights.

use moe_core::{DType, Result};

use super::{Gemm, Product, Variant};
use crate::Cuda;
use crate::jit::{Kernel, Program, source};

/// The rows, and the weight rows, in a tile.
pub(super) const TILE: usize = 128;
const SM80_SHARED_BYTES: usize = 96 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum TiledGemm {
    /// Multiply-adds in f32.
    Simt(Variant),
    /// `mma.sync`, on operands of this 16-bit dtype.
    Sm80(Variant, DType),
}

impl Kernel for TiledGemm {
    type Parameters = (Gemm,);

    fn program(self) -> Program {
        let program = match self {
            Self::Simt(variant) => variant.program(source!("gemm/simt.cu"), c"gemm_simt", None),
            Self::Sm80(variant, element) => variant
                .program(source!("gemm/sm80.cu"), c"gemm_sm80", Some(element))
                .set("ELEMENT", element)
                .shared_bytes(SM80_SHARED_BYTES),
        };
        program.expect("TILE", TILE)
    }
}

impl Product {
    pub(super) fn launch_tiled(&self, cuda: &Cuda, on_tensor_cores: bool) -> Result<()> {
        let Self { problem, variant, dtypes: [_, element, _], .. } = *self;
        let kernel =
            if on_tensor_cores { TiledGemm::Sm80(variant, element) } else { TiledGemm::Simt(variant) };
        // Each block searches the groups from the start, so a few waves of blocks beat one block a tile.
        let tiles = self.max_tiles(TILE, variant.outputs_of(TILE));
        // SAFETY: the core checked the shapes, and groups lie within their rows.
        unsafe { cuda.launch(kernel, tiles.min(64 * cuda.context.multiprocessors), (problem,)) }
    }
}
