//! The softmax of each row's entries, and its gradient.

use moe_core::Result;
use moe_sparse::contract::{self, SoftmaxBackwardRequest, SoftmaxRequest};

use super::kernels::{Common, Softmax, SoftmaxBackward, part_rows};
use super::operands::{Index, Schedule, Stack};
use crate::Cuda;

/// A row of more elements gets a whole block.
const WARP_ELEMENTS: usize = 1024;

fn schedule(index: contract::Index<'_, Cuda>, batches: usize, width: usize) -> Schedule {
    Schedule::up_to(index, [WARP_ELEMENTS / index.block, usize::MAX], batches, index.block / part_rows(width))
}

/// CSR's values never count as aligned, since their rows are single elements.
fn width_of(stacks: &[Stack]) -> usize {
    if stacks.iter().all(Stack::is_aligned) { 8 } else { 1 }
}

pub(super) fn forward(cuda: &Cuda, request: SoftmaxRequest<'_, Cuda>) -> Result<()> {
    let (arguments, SoftmaxRequest { out, index, x, scale, causal, .. }) =
        (cuda.arguments("softmax"), request);
    let (dtypes, batches, block) = ([out.dtype(), x.dtype(), x.dtype()], x.shape()[0], index.block);
    let (out, x) = (Stack::new(arguments, "out", out.view())?, Stack::new(arguments, "x", x)?);
    let width = width_of(&[out, x]);
    let kernel = Softmax { common: Common { dtypes, block }, width };
    let (schedule, index, causal) =
        (schedule(index, batches, width), Index::new(arguments, index, batches)?, i32::from(causal));
    // SAFETY: the core checked the shapes, and the pattern is valid.
    unsafe { cuda.launch(kernel, schedule.blocks(), (out, x, index, schedule, scale, causal)) }
}

pub(super) fn backward(cuda: &Cuda, request: SoftmaxBackwardRequest<'_, Cuda>) -> Result<()> {
    let SoftmaxBackwardRequest { out, index, gradient, probabilities, scale, .. } = request;
    let (arguments, batches, block) = (cuda.arguments("softmax_backward"), out.shape()[0], index.block);
    let dtypes = [out.dtype(), probabilities.dtype(), gradient.dtype()];
    let (out, gradient) =
        (Stack::new(arguments, "out", out.view())?, Stack::new(arguments, "gradient", gradient)?);
    let probabilities = Stack::new(arguments, "probabilities", probabilities)?;
    let width = width_of(&[out, gradient, probabilities]);
    let (schedule, index) = (schedule(index, batches, width), Index::new(arguments, index, batches)?);
    let kernel = SoftmaxBackward { common: Common { dtypes, block }, width };
    // SAFETY: the core checked the shapes, and the pattern is valid.
    unsafe { cuda.launch(kernel, schedule.blocks(), (out, probabilities, gradient, index, schedule, scale)) }
}
