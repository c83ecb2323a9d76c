//! The small ops around a plan: sorting, counting and moving single values.

use std::ffi::CStr;

use moe_core::contract::{IndexOps, IntegerRequest, ReplicateRequest, SortRequest, TakeRequest};
use moe_core::{DType, Layout, Result, View};

use crate::Cuda;
use crate::jit::{DEFAULT_THREADS, Kernel, Program, cuda_enum, cuda_struct, fixed_kernel, source};
use crate::ops::arguments::{Arguments, GroupTable, Matrix};
use crate::ops::counting_sort::{self, Sizes, histograms_length};
use crate::runtime::launch::{blocks_for_threads, blocks_for_warps};

const DIGIT_BITS: u32 = 8;
/// The columns of a row that one block takes, at least.
const MIN_TILE: usize = 4096;
/// A running sum scans the totals of a row's tiles with one block, a thread for each.
const MAX_TILES: usize = DEFAULT_THREADS;

cuda_struct! {
    pub(crate) struct SortPass {
        sizes: Sizes,
        keys: Matrix,
        positions: Matrix,
        sorted_keys: Matrix,
        sorted_positions: Matrix,
        sign_bit: i64,
        shift: i32,
    }
}

/// The two launches of a pass of the radix sort.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum SortKernel {
    CountDigits,
    PlaceKeys,
}

impl Kernel for SortKernel {
    type Parameters = (SortPass,);

    fn program(self) -> Program {
        let entry = match self {
            Self::CountDigits => c"count_digits",
            Self::PlaceKeys => c"place_keys",
        };
        counting_sort::program(source!("routing/sort.cu"), entry)
    }
}

cuda_enum! {
    /// The launches of a running sum over long rows.
    pub(crate) enum ScanStep {
        SumTiles,
        ScanTotals,
        ScanTiles,
    }
}

/// The function `entry` of routing/index.cu.
pub(super) fn program(entry: &'static CStr) -> Program {
    Program::new(source!("routing/index.cu"), entry).declare::<ScanStep>()
}

fixed_kernel!(Fill(Matrix, i32, i32, i64) = program(c"fill"));
fixed_kernel!(Histogram(Matrix, Matrix, i32, i32, i32, i32) = program(c"histogram"));
fixed_kernel!(Cumsum(Matrix, Matrix, i32, i32, i32, i32, ScanStep) = program(c"cumsum"));
fixed_kernel!(RoundUp(Matrix, Matrix, i32, i32, i64) = program(c"round_up"));
fixed_kernel!(Take(Matrix, Matrix, u64, i32, i32, i32) = program(c"take"));
fixed_kernel!(Replicate(Matrix, Matrix, GroupTable, i32) = program(c"replicate"));
fixed_kernel!(ReplicateBackward(Matrix, Matrix, GroupTable, i32) = program(c"replicate_backward"));

/// An output and an input, and the rows and columns of the input.
fn operands(
    arguments: Arguments<'_>,
    out: View<'_, Cuda>,
    x: View<'_, Cuda>,
) -> Result<(Matrix, Matrix, usize, usize)> {
    Ok((arguments.matrix("out", out)?, arguments.matrix("x", x)?, x.shape()[0], x.shape()[1]))
}

impl Cuda {
    /// Sets every element of `out`, which has this shape, to the low bits of `bits`.
    ///
    /// # Safety
    /// `out` must be a writable matrix of that shape.
    pub(crate) unsafe fn fill(&self, out: Matrix, [rows, columns]: [usize; 2], bits: i64) -> Result<()> {
        let kernel = Fill;
        // SAFETY: the caller vouches for the matrix.
        unsafe { self.launch(kernel, blocks_for_warps(rows), (out, rows as i32, columns as i32, bits)) }
    }
}

impl IndexOps for Cuda {
    fn sort_scratch(&self, dtype: DType, length: usize) -> Result<Vec<Layout>> {
        let parts =
            [(dtype, length), (DType::I32, length), (DType::I32, histograms_length(length, 1 << DIGIT_BITS))];
        parts.into_iter().map(|(dtype, length)| Layout::contiguous(dtype, &[length])).collect()
    }

    fn sort(&self, request: SortRequest<'_, Self>) -> Result<()> {
        let (arguments, SortRequest { sorted, positions, keys, bits, scratch, .. }) =
            (self.arguments("sort"), request);
        let [spare_keys, spare_positions, histograms] = scratch.as_slice() else {
            return Err(arguments.unsupported("this scratch"));
        };
        let targets = [
            [arguments.matrix("sorted", sorted.view())?, arguments.matrix("positions", positions.view())?],
            [
                arguments.matrix("scratch", spare_keys.view())?,
                arguments.matrix("scratch", spare_positions.view())?,
            ],
        ];
        let (length, histograms) = (keys.shape()[0], arguments.address("scratch", histograms.view())?);
        let mut source = [arguments.matrix("keys", keys)?, Matrix::default()];
        let passes = bits.div_ceil(DIGIT_BITS).max(1);
        for (shift, left) in (0..).step_by(DIGIT_BITS as usize).zip((0..passes).rev()) {
            // Passes alternate between the outputs and the scratch, so that the last ends in the outputs.
            let target = targets[left as usize % 2];
            let sizes = Sizes::new(length, 1 << DIGIT_BITS.min(bits - shift), length, histograms);
            let pass = SortPass {
                sizes,
                keys: source[0],
                positions: source[1],
                sorted_keys: target[0],
                sorted_positions: target[1],
                sign_bit: 1 << (8 * keys.dtype().size() - 1),
                shift: shift as i32,
            };
            // SAFETY: all four vectors have `length` elements.
            unsafe { sizes.launch(self, [SortKernel::CountDigits, SortKernel::PlaceKeys], pass)? };
            source = target;
        }
        Ok(())
    }

    fn histogram(&self, request: IntegerRequest<'_, Self>) -> Result<()> {
        let (out, x, rows, columns) = operands(self.arguments("histogram"), request.out.view(), request.x)?;
        let (kernel, bins) = (Histogram, request.out.shape()[1]);
        let tile = MIN_TILE.max(columns.div_ceil(4 * MAX_TILES));
        self.load(kernel)?;
        // SAFETY: the kernel compares each value with `bins`.
        unsafe {
            self.fill(out, [rows, bins], 0)?;
            self.launch(
                kernel,
                rows * columns.div_ceil(tile),
                (out, x, rows as i32, columns as i32, bins as i32, tile as i32),
            )
        }
    }

    fn cumsum(&self, request: IntegerRequest<'_, Self>, inclusive: bool) -> Result<()> {
        let (out, x, rows, columns) = operands(self.arguments("cumsum"), request.out.view(), request.x)?;
        let (kernel, tile) = (Cumsum, MIN_TILE.max(columns.div_ceil(MAX_TILES)));
        let tiles = columns.div_ceil(tile);
        let steps = [
            (ScanStep::SumTiles, rows * tiles),
            (ScanStep::ScanTotals, rows),
            (ScanStep::ScanTiles, rows * tiles),
        ];
        steps[if tiles > 1 { 0 } else { 2 }..].iter().try_for_each(|&(step, blocks)| {
            // SAFETY: the core checked the shapes.
            unsafe {
                self.launch(
                    kernel,
                    blocks,
                    (out, x, rows as i32, columns as i32, tile as i32, i32::from(inclusive), step),
                )
            }
        })
    }

    fn round_up(&self, request: IntegerRequest<'_, Self>, multiple: i64) -> Result<()> {
        let (out, x, rows, columns) = operands(self.arguments("round_up"), request.out.view(), request.x)?;
        let (kernel, blocks) = (RoundUp, blocks_for_threads(rows * columns));
        // SAFETY: the core checked the shapes.
        unsafe { self.launch(kernel, blocks, (out, x, rows as i32, columns as i32, multiple)) }
    }

    fn take(&self, request: TakeRequest<'_, Self>) -> Result<()> {
        let arguments = self.arguments("gather_weights or scatter_weights");
        let (out, x, _, x_columns) = operands(arguments, request.out.view(), request.x)?;
        let (indices, rows, columns) =
            (arguments.address("routing", request.indices)?, request.out.shape()[0], request.out.shape()[1]);
        let (kernel, blocks) = (Take, blocks_for_threads(rows * columns));
        // SAFETY: a routing's maps hold only indices within `x`.
        unsafe {
            self.launch(kernel, blocks, (out, x, indices, rows as i32, columns as i32, x_columns as i32))
        }
    }

    fn replicate(&self, request: ReplicateRequest<'_, Self>) -> Result<()> {
        let arguments = self.arguments("replicate");
        let ((out, x, batch, _), groups) =
            (operands(arguments, request.out.view(), request.x)?, arguments.groups(request.groups)?);
        let (kernel, blocks) = (Replicate, blocks_for_threads(batch * request.groups.rows()));
        // SAFETY: the core checked the shapes against the groups.
        unsafe { self.launch(kernel, blocks, (out, x, groups, batch as i32)) }
    }

    fn replicate_backward(&self, request: ReplicateRequest<'_, Self>) -> Result<()> {
        let arguments = self.arguments("replicate_backward");
        let ((out, x, batch, _), groups) =
            (operands(arguments, request.out.view(), request.x)?, arguments.groups(request.groups)?);
        let kernel = ReplicateBackward;
        // SAFETY: as in `replicate`.
        unsafe { self.launch(kernel, batch * request.groups.count(), (out, x, groups, batch as i32)) }
    }
}

#[cfg(test)]
pub(super) fn programs() -> Vec<Program> {
    vec![
        Program::of(SortKernel::CountDigits),
        Program::of(SortKernel::PlaceKeys),
        Program::of(Fill),
        Program::of(Histogram),
        Program::of(Cumsum),
        Program::of(RoundUp),
        Program::of(Take),
        Program::of(Replicate),
        Program::of(ReplicateBackward),
    ]
}
