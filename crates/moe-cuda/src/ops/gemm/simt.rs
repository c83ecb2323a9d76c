//! The GEMM without tensor cores, which takes any dtypes, any strides and any format of weights.

use moe_core::Result;

use super::{Gemm, Product, TILE, Variant};
use crate::Cuda;
use crate::jit::{Kernel, Program, source};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct SimtGemm(pub Variant);

impl Kernel for SimtGemm {
    type Parameters = (Gemm,);

    fn program(self) -> Program {
        self.0.program(source!("gemm/simt.cu"), c"gemm_simt", None).expect("TILE", TILE)
    }
}

impl Product {
    pub(super) fn launch_simt(&self, cuda: &Cuda) -> Result<()> {
        // Each block searches the groups from the start, so a few waves of blocks beat one block a tile.
        let tiles = self.max_tiles(TILE, self.variant.outputs_of(TILE));
        let blocks = tiles.min(64 * cuda.context.multiprocessors);
        // SAFETY: the core checked the shapes, and groups lie within their rows.
        unsafe { cuda.launch(SimtGemm(self.variant), blocks, (self.problem,)) }
    }
}
