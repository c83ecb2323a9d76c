//! The small ops around a plan: sorting, counting and moving single values.

use moe_core::contract::{IndexOps, IntegerRequest, ReplicateRequest, SortRequest, TakeRequest};
use moe_core::{DType, Layout, Result, View};

use crate::Cuda;
use crate::arguments::{Arguments, Matrix};
use crate::counting_sort::{Sizes, histograms_length};
use crate::kernel::{IndexKernel, Kernel};
use crate::launch::{blocks_for_threads, blocks_for_warps, launch};

const DIGIT_BITS: u32 = 8;
/// The columns of a row that one block takes, at least.
const RUN: usize = 4096;
/// A running sum scans the totals of a row's tiles with one block, a thread for each.
const MAX_RUNS: usize = 256;

#[repr(C)]
#[derive(Clone, Copy)]
struct Pass {
    sizes: Sizes,
    keys: Matrix,
    positions: Matrix,
    sorted_keys: Matrix,
    sorted_positions: Matrix,
    sign_bit: i64,
    shift: i32,
}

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
        let kernel = Kernel::Index(IndexKernel::Fill);
        // SAFETY: the parameters are those of index.cu, and the caller vouches for the matrix.
        unsafe { launch!(self, kernel, blocks_for_warps(rows), out, rows as i32, columns as i32, bits) }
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
            let pass = Pass {
                sizes,
                keys: source[0],
                positions: source[1],
                sorted_keys: target[0],
                sorted_positions: target[1],
                sign_bit: 1 << (8 * keys.dtype().size() - 1),
                shift: shift as i32,
            };
            // SAFETY: the parameter is that of sort.cu, and all four vectors have `length` elements.
            unsafe { sizes.launch(self, [Kernel::CountDigits, Kernel::PlaceKeys], pass)? };
            source = target;
        }
        Ok(())
    }

    fn histogram(&self, request: IntegerRequest<'_, Self>) -> Result<()> {
        let (out, x, rows, columns) = operands(self.arguments("histogram"), request.out.view(), request.x)?;
        let (kernel, bins) = (Kernel::Index(IndexKernel::Histogram), request.out.shape()[1]);
        let tile = RUN.max(columns.div_ceil(4 * MAX_RUNS));
        self.load(kernel)?;
        // SAFETY: the parameters are those of index.cu, and the kernel compares each value with `bins`.
        unsafe {
            self.fill(out, [rows, bins], 0)?;
            launch!(
                self,
                kernel,
                rows * columns.div_ceil(tile),
                out,
                x,
                rows as i32,
                columns as i32,
                bins as i32,
                tile as i32
            )
        }
    }

    fn cumsum(&self, request: IntegerRequest<'_, Self>, inclusive: bool) -> Result<()> {
        let (out, x, rows, columns) = operands(self.arguments("cumsum"), request.out.view(), request.x)?;
        let (kernel, tile) = (Kernel::Index(IndexKernel::Cumsum), RUN.max(columns.div_ceil(MAX_RUNS)));
        let tiles = columns.div_ceil(tile);
        let steps = [(0, rows * tiles), (1, rows), (2, rows * tiles)];
        steps[if tiles > 1 { 0 } else { 2 }..].iter().try_for_each(|&(step, blocks)| {
            // SAFETY: the parameters are those of index.cu, and the core checked the shapes.
            unsafe {
                launch!(
                    self,
                    kernel,
                    blocks,
                    out,
                    x,
                    rows as i32,
                    columns as i32,
                    tile as i32,
                    i32::from(inclusive),
                    step
                )
            }
        })
    }

    fn round_up(&self, request: IntegerRequest<'_, Self>, multiple: i64) -> Result<()> {
        let (out, x, rows, columns) = operands(self.arguments("round_up"), request.out.view(), request.x)?;
        let (kernel, blocks) = (Kernel::Index(IndexKernel::RoundUp), blocks_for_threads(rows * columns));
        // SAFETY: the parameters are those of index.cu, and the core checked the shapes.
        unsafe { launch!(self, kernel, blocks, out, x, rows as i32, columns as i32, multiple) }
    }

    fn take(&self, request: TakeRequest<'_, Self>) -> Result<()> {
        let arguments = self.arguments("gather_weights or scatter_weights");
        let (out, x, _, x_columns) = operands(arguments, request.out.view(), request.x)?;
        let (indices, rows, columns) =
            (arguments.address("routing", request.indices)?, request.out.shape()[0], request.out.shape()[1]);
        let (kernel, blocks) = (Kernel::Index(IndexKernel::Take), blocks_for_threads(rows * columns));
        // SAFETY: the parameters are those of index.cu, and a routing's maps hold only indices within `x`.
        unsafe {
            launch!(self, kernel, blocks, out, x, indices, rows as i32, columns as i32, x_columns as i32)
        }
    }

    fn replicate(&self, request: ReplicateRequest<'_, Self>) -> Result<()> {
        let arguments = self.arguments("replicate");
        let ((out, x, batch, _), groups) =
            (operands(arguments, request.out.view(), request.x)?, arguments.groups(request.groups)?);
        let (kernel, blocks) =
            (Kernel::Index(IndexKernel::Replicate), blocks_for_threads(batch * request.groups.rows()));
        // SAFETY: the parameters are those of index.cu, and the core checked the shapes against the groups.
        unsafe { launch!(self, kernel, blocks, out, x, groups, batch as i32) }
    }

    fn replicate_backward(&self, request: ReplicateRequest<'_, Self>) -> Result<()> {
        let arguments = self.arguments("replicate_backward");
        let ((out, x, batch, _), groups) =
            (operands(arguments, request.out.view(), request.x)?, arguments.groups(request.groups)?);
        let kernel = Kernel::Index(IndexKernel::ReplicateBackward);
        // SAFETY: as in `replicate`.
        unsafe { launch!(self, kernel, batch * request.groups.count(), out, x, groups, batch as i32) }
    }
}
