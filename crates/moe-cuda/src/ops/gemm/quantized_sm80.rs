//! The GEMM for repacked weights on cards without wgmma: its tiles, and its launch.

use moe_core::{DType, Result};

use super::quantized::SHARED_HEADERS;
use super::repack::{FRAGMENT_HEADERS, PANEL};
use super::{Gemm, LowRankTerm, Product, Variant};
use crate::Cuda;
use crate::jit::{Kernel, Program, source};

/// The driver takes this much of a multiprocessor's shared memory for each block.
const RESERVED_BYTES: usize = 1024;
const MAX_STAGES: usize = 4;
/// The most rows that a group may have on average; and then the tokens in a tile, the distance between the widths that
/// are compiled, and the blocks that a multiprocessor has registers for.
pub(super) const TILINGS: [(usize, [usize; 3]); 4] =
    [(8, [16, 8, 4]), (20, [32, 8, 4]), (48, [64, 16, 3]), (usize::MAX, [128, 32, 2])];

/// gemm/quantized/sm80.cu explains the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct RepackedGemm {
    pub variant: Variant,
    /// Of the output and the tokens.
    pub dtypes: [DType; 2],
    pub saves: bool,
    pub has_low_rank: bool,
    pub tiling: [usize; 3],
    /// The most shared memory that the card gives one block.
    pub shared_bytes: usize,
}

impl Kernel for RepackedGemm {
    type Parameters = (Gemm, LowRankTerm);

    fn program(self) -> Program {
        let Self { variant, dtypes: [out, element], saves, tiling: [tokens, granule, blocks], .. } = self;
        let recipe = variant.recipe().expect("the weights are repacked");
        let (room, stage_bytes) =
            (self.shared_bytes + RESERVED_BYTES, 2 * PANEL * (tokens + recipe.bytes_of(1)));
        let blocks = blocks.min(room / (2 * stage_bytes + RESERVED_BYTES));
        let stages = ((room / blocks - RESERVED_BYTES) / stage_bytes).min(MAX_STAGES);
        variant
            .program(source!("gemm/quantized/sm80.cu"), c"gemm_repacked", None)
            .headers(&[SHARED_HEADERS, FRAGMENT_HEADERS].concat())
            .set("ELEMENT", element)
            .set("OUT", out)
            .set("SAVES", saves)
            .set("LOW_RANK", self.has_low_rank)
            .set("TOKENS", tokens)
            .set("GRANULE", granule)
            .set("BLOCKS", blocks)
            .set("STAGES", stages)
            .threads("THREADS", 2 * PANEL)
            .shared_bytes(stages * stage_bytes)
    }
}

impl Product {
    /// # Safety
    /// [`suits_quantized_gemm`](Self::suits_quantized_gemm) must hold, for repacked weights.
    pub(super) unsafe fn launch_repacked(&self, cuda: &Cuda) -> Result<()> {
        let Self { problem, variant, dtypes: [out, element, _], .. } = *self;
        let (_, tiling) =
            TILINGS.into_iter().find(|&(most, _)| self.mean_rows() <= most).expect("the last takes any");
        let kernel = RepackedGemm {
            // The kernel looks for a bias at run time.
            variant: Variant { extras: false, ..variant },
            dtypes: [out, element],
            saves: problem.pre_activation.data != 0,
            has_low_rank: self.term.rank > 0,
            tiling,
            shared_bytes: cuda.context.shared_bytes,
        };
        // Tiles differ in their cost, so each gets a block, and the card deals them out.
        let blocks = self.max_tiles(tiling[0], variant.outputs_of(2 * PANEL));
        // SAFETY: the core checked the shapes, groups lie within their rows, and the caller checked the rest.
        unsafe { cuda.launch(kernel, blocks, (problem, self.term)) }
    }
}
