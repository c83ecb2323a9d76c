//! Repacked experts on a few tokens, in two launches with no combine after them.

use moe_core::{DType, Result, Routing, View};

use super::repack::{FRAGMENT_HEADERS, PANEL};
use super::{Gemm, Product, Variant};
use crate::Cuda;
use crate::jit::{Kernel, Program, source};
use crate::ops::arguments::{Arguments, Matrix, has_lists};
use crate::runtime::launch::MAX_BLOCKS;

/// The outputs of a block.
const STRIP_ROWS: usize = 16;
/// Of a multiprocessor.
const RESIDENT_WARPS: usize = 24;
const MAX_TOKENS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct FewTokens {
    pub variant: Variant,
    pub element: DType,
    pub combines: bool,
    pub warps: usize,
}

impl Kernel for FewTokens {
    type Parameters = (Gemm, u64, Matrix);

    fn program(self) -> Program {
        self.variant
            .program(source!("gemm/quantized/few_tokens.cu"), c"few_tokens", None)
            .headers(FRAGMENT_HEADERS)
            .set("ELEMENT", self.element)
            .set("COMBINES", self.combines)
            .set("CHUNK_STEPS", chunk_steps(self.variant))
            .set("WARPS", self.warps)
            .threads("THREADS", 32 * self.warps)
            .expect("STRIP_ROWS", STRIP_ROWS)
            .expect("RESIDENT_WARPS", RESIDENT_WARPS)
    }
}

/// The steps that a warp takes at once, which must fit in its registers.
fn chunk_steps(variant: Variant) -> usize {
    let row_bytes = variant.recipe().map_or(0, |recipe| recipe.bytes_of(4));
    if variant.activation.operands() * row_bytes <= 320 { 4 } else { 2 }
}

impl Product {
    /// Whether this first projection, which gathers, and the `second` should run a pair at a time.
    pub fn suits_few_tokens(&self, cuda: &Cuda, second: &Self, routing: &Routing<Cuda>) -> bool {
        let (tokens, pairs) = (routing.tokens(), routing.tokens() * routing.top_k());
        // A few tokens seldom choose the same expert, unless there are few to choose from.
        let is_few = tokens == 1 || (tokens <= MAX_TOKENS && 4 * pairs <= routing.groups().count());
        let suits = |product: &Self| {
            let fits = pairs * (product.problem.outputs as usize / STRIP_ROWS) <= MAX_BLOCKS;
            fits && product.variant.is_repacked && product.is_laid_out_in_panels(cuda)
        };
        is_few
            && pairs > 0
            && !has_lists(routing.top_k())
            && self.variant.gathered
            && suits(self)
            && suits(second)
    }

    /// Queues this projection, and then the `second`, whose rows are weighed and summed into `out`.
    ///
    /// # Safety
    /// [`suits_few_tokens`](Self::suits_few_tokens) must hold.
    pub unsafe fn launch_few_tokens(
        &self,
        (cuda, arguments): (&Cuda, Arguments<'_>),
        mut second: Self,
        [out, weights]: [View<'_, Cuda>; 2],
        routing: &Routing<Cuda>,
        add: bool,
    ) -> Result<()> {
        let (tokens, top_k) = (routing.tokens(), routing.top_k());
        (second.problem.out, second.problem.top_k, second.problem.add) =
            (arguments.matrix("out", out)?, top_k as i32, add.into());
        let (weights, row_of_pair) =
            (arguments.matrix("weights", weights)?, arguments.address("routing", routing.row_of_pair())?);
        let describe = |product: &Self, combines: bool| {
            let Self { problem, variant, dtypes: [_, element, _], .. } = *product;
            let chunks = (problem.inputs as usize).div_ceil(chunk_steps(variant) * PANEL);
            let (owners, items) = if combines { (tokens, top_k * chunks) } else { (tokens * top_k, chunks) };
            let blocks = owners * (problem.outputs as usize / STRIP_ROWS);
            // All blocks should be resident at once.
            let most_warps = (RESIDENT_WARPS / blocks.div_ceil(cuda.context.multiprocessors)).max(2);
            // The fewest warps that need no more turns than the most would.
            let warps = items.div_ceil(items.div_ceil(most_warps));
            let kernel =
                FewTokens { variant: Variant { extras: false, ..variant }, element, combines, warps };
            (kernel, blocks, (problem, row_of_pair, weights))
        };
        let launches = [describe(self, false), describe(&second, true)];
        // Loaded first, so that a failure leaves the pre-activation untouched.
        cuda.load(launches[1].0)?;
        // SAFETY: the core checked the shapes, and the caller the layout. The second kernel directly follows the first, as
        // it must.
        launches
            .into_iter()
            .try_for_each(|(kernel, blocks, parameters)| unsafe { cuda.launch(kernel, blocks, parameters) })
    }
}
