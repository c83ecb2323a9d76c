//! The second projection and the combine in one GEMV: when the experts take it, and its launch.

use moe_core::{DType, Result, Routing, View};

use super::gemv::{STEP, STEP_HEADER};
use super::{Gemm, Product, Variant};
use crate::Cuda;
use crate::jit::{Kernel, Program, source};
use crate::ops::arguments::{Arguments, Matrix};

/// Each of a token's pairs needs one.
const WARPS: usize = 16;
/// The outputs of a block.
const LINES: usize = 16;
/// Tokens share no weights here, so with more of them it pays to multiply by expert.
const MAX_TOKENS: usize = 4;
/// For each multiprocessor, with weights of up to 4 bits.
const MAX_BLOCKS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct GemvCombine {
    pub variant: Variant,
    /// Of the input, and of the weights if they are dense.
    pub dtype: DType,
    /// The blocks that share a multiprocessor: one, or two with half of the registers each.
    pub resident_blocks: usize,
}

impl Kernel for GemvCombine {
    type Parameters = (Gemm, Matrix, u64);

    fn program(self) -> Program {
        self.variant
            .program(source!("gemm/gemv_combine.cu"), c"gemv_combine", Some(self.dtype))
            .headers(&[STEP_HEADER])
            .set("X_DTYPE", self.dtype)
            .set("ON_TENSOR_CORES", true)
            .set("RESIDENT_BLOCKS", self.resident_blocks)
            .threads("THREADS", 32 * WARPS)
            .expect("LINES", LINES)
            .expect("STEP / SEGMENTS", STEP)
    }
}

impl Product {
    /// Whether this second projection should do the combine too.
    pub fn suits_combine(&self, cuda: &Cuda, routing: &Routing<Cuda>) -> bool {
        let (tokens, top_k, Gemm { groups, inputs, outputs, .. }) =
            (routing.tokens(), routing.top_k(), self.problem);
        // A few tokens seldom choose the same expert, unless there are few to choose from.
        let is_few = tokens == 1 || (tokens <= MAX_TOKENS && 2 * tokens * top_k <= groups.count as usize);
        // The kernel relies on the first projection's launch, which an empty product does not have.
        let is_empty =
            [tokens, routing.rows(), groups.count as usize, inputs as usize, outputs as usize].contains(&0);
        // Wider weights are bound by memory, which the plain GEMV reads faster unless these blocks all start at once.
        let is_narrow = self.variant.format.is_some_and(|format| 2 * format.code_bytes() <= format.block());
        let max_blocks = cuda.context.multiprocessors * if is_narrow { MAX_BLOCKS } else { 1 };
        let fits = (1..=WARPS).contains(&top_k) && tokens * (outputs as usize).div_ceil(LINES) <= max_blocks;
        is_few && !is_empty && fits && self.suits_tensor_cores(cuda) && self.is_laid_out_for_gemv()
    }

    /// Queues `first`, and then this projection of its results, whose rows are weighed and summed into `out`.
    ///
    /// # Safety
    /// [`suits_combine`](Self::suits_combine) must hold.
    pub unsafe fn launch_combined(
        mut self,
        (cuda, arguments): (&Cuda, Arguments<'_>),
        first: &Self,
        [out, weights]: [View<'_, Cuda>; 2],
        routing: &Routing<Cuda>,
        add: bool,
    ) -> Result<()> {
        (self.problem.out, self.problem.top_k) = (arguments.matrix("out", out)?, routing.top_k() as i32);
        let Self { problem, variant, dtypes: [_, dtype, _], .. } = self.adding(add);
        let (weights, row_of_pair) =
            (arguments.matrix("weights", weights)?, arguments.address("routing", routing.row_of_pair())?);
        let blocks = routing.tokens() * (problem.outputs as usize).div_ceil(LINES);
        let resident_blocks = if blocks <= cuda.context.multiprocessors { 1 } else { 2 };
        let kernel = GemvCombine { variant, dtype, resident_blocks };
        // Loaded first, so that a failure leaves the pre-activation untouched.
        cuda.load(kernel)?;
        first.launch(cuda)?;
        // SAFETY: the core checked the shapes, and `suits_combine` the alignment and the pairs of a token. The kernel
        // directly follows the first projection, as it must.
        unsafe { cuda.launch(kernel, blocks, (problem, weights, row_of_pair)) }
    }
}
