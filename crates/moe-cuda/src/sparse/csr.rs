//! CSR's two products. A line gets a warp, a block or several blocks, by its share of all the work.

use moe_core::{Result, View};
use moe_sparse::contract::{self, SampledMatmulRequest, SparseMatmulRequest};

use super::kernels::{Common, CsrMatmul, CsrSampled};
use super::operands::{Index, Schedule, Stack, sources};
use crate::Cuda;

/// The warps of these kernels that a multiprocessor holds.
const RESIDENT_WARPS: usize = 32;
/// A shorter line is not worth sharing among warps.
const MIN_SHARED_LENGTH: usize = 128;
/// The narrowest part of a row: two lanes read one sector.
const NARROW_SPAN: usize = 2;
/// Keeps a stride over a line's entries within the room that `MAX_EXTENT` leaves.
const MAX_PARTS: usize = 1024;

/// The longest lines for a warp and for a block: each twice its even share of `copies` of the pattern.
fn lengths(cuda: &Cuda, index: contract::Index<'_, Cuda>, copies: usize) -> [usize; 2] {
    let share =
        index.columns.shape()[0].saturating_mul(copies) / (cuda.context.multiprocessors * RESIDENT_WARPS);
    let short = (2 * share).max(MIN_SHARED_LENGTH);
    [short, short * Schedule::WARPS]
}

/// The elements of `dense` that a lane takes at once, if all the `stacks` allow that.
fn width_of(dense: View<'_, Cuda>, stacks: &[Stack]) -> usize {
    if stacks.iter().all(Stack::is_aligned) { 16 / dense.dtype().size() } else { 1 }
}

pub(super) fn sparse_matmul(cuda: &Cuda, request: SparseMatmulRequest<'_, Cuda>) -> Result<()> {
    let (arguments, SparseMatmulRequest { out, index: pattern, values, x, .. }) =
        (cuda.arguments("sparse_matmul"), &request);
    let (dtypes, batches, columns) = ([out.dtype(), values.dtype(), x.dtype()], x.shape()[0], x.shape()[3]);
    let (out, values) =
        (Stack::new(arguments, "out", out.view())?, Stack::new(arguments, "values", *values)?);
    let (dense, index) = (Stack::new(arguments, "dense", *x)?, Index::new(arguments, *pattern, batches)?);
    let (sources, width) = (sources(arguments, request.sources)?, width_of(*x, &[dense]));

    let (vectors, columns) = (columns / width, columns as i32);
    let span = vectors.next_power_of_two().clamp(8, 32);
    let lengths = lengths(cuda, *pattern, batches * vectors.div_ceil(span));
    // A sum cannot be shared among blocks without scratch, so the longest lines are cut into narrow columns instead.
    let launches = [
        (NARROW_SPAN, Schedule::above(*pattern, lengths[1], batches, vectors.div_ceil(NARROW_SPAN))),
        (span, Schedule::up_to(*pattern, lengths, batches, vectors.div_ceil(span))),
    ];
    launches.into_iter().try_for_each(|(span, schedule)| {
        let kernel = CsrMatmul { common: Common { dtypes, block: 1 }, width, span };
        // SAFETY: the core checked the shapes, and the pattern is valid.
        unsafe {
            cuda.launch(kernel, schedule.blocks(), (out, values, dense, index, schedule, sources, columns))
        }
    })
}

pub(super) fn sampled_matmul(cuda: &Cuda, request: SampledMatmulRequest<'_, Cuda>) -> Result<()> {
    let (arguments, SampledMatmulRequest { out, index: pattern, left, right, .. }) =
        (cuda.arguments("masked_matmul"), request);
    let (dtypes, batches, inputs) =
        ([out.dtype(), left.dtype(), right.dtype()], left.shape()[0], left.shape()[3] as i32);
    let (out, index) = (Stack::new(arguments, "out", out.view())?, Index::new(arguments, pattern, batches)?);
    let factors = [Stack::new(arguments, "a", left)?, Stack::new(arguments, "b", right)?];
    let width = width_of(if left.dtype().size() > right.dtype().size() { left } else { right }, &factors);
    let kernel = CsrSampled { common: Common { dtypes, block: 1 }, width };

    let lengths = lengths(cuda, pattern, batches);
    let parts = (pattern.falling_lengths[0] as usize).div_ceil(lengths[1]).min(MAX_PARTS);
    let schedules =
        [Schedule::above(pattern, lengths[1], batches, parts), Schedule::up_to(pattern, lengths, batches, 1)];
    schedules.into_iter().try_for_each(|schedule| {
        // SAFETY: the core checked the shapes, and the pattern is valid.
        unsafe {
            cuda.launch(kernel, schedule.blocks(), (out, factors[0], factors[1], index, schedule, inputs))
        }
    })
}
