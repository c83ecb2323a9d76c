//! Very long groups on `Packed` weights, which are decoded once into scratch and multiplied by the dense GEMM.
//!
//! The GEMM for quantised weights decodes a weight again for each tile of tokens. In a file's layout, that costs more than
//! writing it to memory once a group has several tiles. With FP8 activations the same holds for MXFP4, whose copies are FP8.

use std::ops::Range;

use moe_core::internal::Format;
use moe_core::{DType, Result, View};

use super::{Gemm, Product, Start, Variant, fp8};
use crate::Cuda;
use crate::jit::{DTypeCode, Kernel, Program, source};
use crate::ops::arguments::{Arguments, Matrix};
use crate::runtime::launch::blocks_for_warps;

/// The mean length of a group from which copying pays.
const LONG_GROUP: usize = 512;
/// The scratch grows with the rows. With fewer, the experts that it holds at once would not fill the card.
const MIN_ROWS: usize = 16384;
/// The rows and the inputs that a warp copies.
const WARP_TILE: [usize; 2] = [8, 256];
/// The kernel counts those tiles in 32 bits.
const MAX_ROOM_BYTES: usize = 1 << 36;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Expand {
    pub variant: Variant,
    pub element: DType,
}

impl Kernel for Expand {
    type Parameters = (Gemm, u64, i32);

    fn program(self) -> Program {
        self.variant
            .program(source!("gemm/quantized/expand.cu"), c"expand", None)
            .set("ELEMENT", self.element)
            .expect("ROWS", WARP_TILE[0])
            .expect("SPAN", WARP_TILE[1])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct ExpandToFp8(pub Variant);

impl Kernel for ExpandToFp8 {
    type Parameters = (Gemm, u64, u64, i32);

    fn program(self) -> Program {
        self.0
            .program(source!("gemm/fp8/expand.cu"), c"expand_to_fp8", None)
            .headers(fp8::HEADERS)
            .expect("ROW_LANES", 16)
    }
}

/// Scratch that holds nothing else while a product runs.
#[derive(Clone, Copy)]
struct Room {
    address: u64,
    bytes: usize,
}

impl Room {
    /// `scratch` is a matrix of the request's scratch, so its rows follow one another and start on 16 bytes.
    fn new(arguments: Arguments<'_>, scratch: View<'_, Cuda>) -> Result<Self> {
        let bytes = scratch.layout().element_count() * scratch.dtype().size();
        Ok(Self { address: arguments.address("scratch", scratch)?, bytes: bytes.min(MAX_ROOM_BYTES) })
    }
}

impl Product {
    /// The rows of a group's weights.
    fn lines(&self) -> usize {
        self.problem.outputs as usize * self.variant.activation.operands()
    }

    fn has_fp8_rows(&self) -> bool {
        self.dtypes[1] == DType::F8E4M3
    }

    fn dense_matrix_bytes(&self) -> usize {
        self.lines() * self.problem.inputs as usize * self.dtypes[1].size()
    }

    /// Of a matrix's copy, with any scales.
    fn copy_bytes(&self) -> usize {
        let scales = if self.has_fp8_rows() { self.lines() } else { 0 };
        self.dense_matrix_bytes() + scales * size_of::<f32>()
    }

    pub fn has_long_packed_groups(&self, cuda: &Cuda) -> bool {
        let (rows, groups) = (self.problem.groups.rows as usize, self.problem.groups.count as usize);
        groups > 0
            && rows >= MIN_ROWS.max(LONG_GROUP * groups)
            && !self.variant.is_repacked
            && if self.has_fp8_rows() {
                self.is_mxfp4() && self.fp8_weights_on_hopper(cuda).is_some()
            } else {
                self.is_laid_out_in_panels(cuda)
            }
    }

    fn can_expand(&self, cuda: &Cuda, room: Room) -> bool {
        let copies = self.on_copies_in(room);
        let is_fast = if self.has_fp8_rows() {
            copies.many_tokens_tensors().is_some()
        } else {
            copies.can_run_on_hopper(cuda)
        };
        self.copy_bytes() <= room.bytes && is_fast
    }

    /// [`launch`](Self::launch), which may overwrite `scratch`.
    ///
    /// # Safety
    /// If its weights are quantised, the product must not use `scratch` otherwise.
    pub unsafe fn launch_with_room(
        &self,
        (cuda, arguments): (&Cuda, Arguments<'_>),
        scratch: View<'_, Cuda>,
    ) -> Result<()> {
        let room = self.has_long_packed_groups(cuda).then(|| Room::new(arguments, scratch)).transpose()?;
        match room.filter(|&room| self.can_expand(cuda, room)) {
            // SAFETY: that was just checked, and the caller promised the rest.
            Some(room) => unsafe { self.launch_expanded(cuda, room) },
            None => self.launch(cuda),
        }
    }

    /// This second projection, whose output is the scratch `results`, if its weights should be copied.
    pub fn in_halves<'a>(
        &self,
        (cuda, arguments): (&Cuda, Arguments<'_>),
        results: View<'a, Cuda>,
    ) -> Result<Option<Halves<'a>>> {
        let (mut product, [rows, outputs]) = (*self, [0, 1].map(|axis| results.shape()[axis]));
        // The second half must start a row of scales, which 128 rows may share. MXFP4's need only alignment.
        let granule = if self.has_fp8_rows() { 16 } else { 256 };
        if !self.has_long_packed_groups(cuda) || !outputs.is_multiple_of(granule) {
            return Ok(None);
        }
        let both = results.reshape(&[2, rows, outputs / 2])?;
        let (results, room) = (both.select(0)?, Room::new(arguments, both.select(1)?)?);
        (product.problem.out, product.problem.outputs) =
            (arguments.matrix("scratch", results)?, outputs as i32 / 2);
        Ok(product.can_expand(cuda, room).then_some(Halves { product, results, room }))
    }

    /// Queues the product, with copies of as many experts at a time as fit in `room`.
    ///
    /// # Safety
    /// [`has_long_packed_groups`](Self::has_long_packed_groups) and [`can_expand`](Self::can_expand) must hold, and the
    /// product must not use the room otherwise.
    unsafe fn launch_expanded(&self, cuda: &Cuda, room: Room) -> Result<()> {
        let (count, lines) = (self.problem.groups.count as usize, self.lines());
        let each = count.div_ceil(count.div_ceil(room.bytes / self.copy_bytes()));
        // One kernel serves both projections.
        let variant = Variant { gathered: false, extras: false, activation: <_>::default(), ..self.variant };
        let kernel = Expand { variant, element: self.dtypes[1] };
        for first in (0..count).step_by(each) {
            let groups = first..count.min(first + each);
            let warps =
                groups.len() * lines / WARP_TILE[0] * (self.problem.inputs as usize).div_ceil(WARP_TILE[1]);
            let part = self.of_groups(groups);
            let copies = part.on_copies_in(room);
            if self.has_fp8_rows() {
                let blocks = blocks_for_warps(part.problem.groups.count as usize * lines / 2);
                let parameters = (part.problem, room.address, copies.problem.scales.data, lines as i32);
                // SAFETY: the room holds `each` matrices with their scales, and the caller checked the layout.
                unsafe { cuda.launch(ExpandToFp8(variant), blocks, parameters)? };
                copies.launch_fp8(cuda, Start::InTurn)?;
                continue;
            }
            // SAFETY: the room holds `each` matrices, and the caller checked the layout.
            unsafe {
                cuda.launch(kernel, blocks_for_warps(warps), (part.problem, room.address, lines as i32))?
            };
            copies.launch_on_hopper(cuda)?;
        }
        Ok(())
    }

    fn on_copies_in(mut self, room: Room) -> Self {
        let (element, group_stride) = (self.dtypes[1], self.dense_matrix_bytes() as i64);
        let [row_stride, column_stride] =
            [self.problem.inputs, 1].map(|count| i64::from(count) * element.size() as i64);
        let weights = Matrix {
            data: room.address,
            row_stride,
            column_stride,
            dtype: DTypeCode::of(element),
            aligned: 1,
        };
        (self.problem.weights, self.problem.group_stride) = (weights, group_stride);
        (self.variant.format, self.dtypes[2]) = (self.has_fp8_rows().then_some(Format::Fp8), element);
        if self.has_fp8_rows() {
            // The scales follow the codes of all the groups. A row has one for all its steps.
            let (lines, problem) = (self.lines() as i64, &mut self.problem);
            let data = room.address + (group_stride * i64::from(problem.groups.count)) as u64;
            problem.scales = Matrix { data, row_stride: 4, column_stride: 0, ..Matrix::default() };
            (problem.scales_group_stride, problem.rows_per_scale_log2) = (4 * lines, 0);
        }
        self
    }

    fn of_groups(mut self, groups: Range<usize>) -> Self {
        let Gemm { group_stride, scales_group_stride, bias, .. } = self.problem;
        self.skip(
            [group_stride, scales_group_stride, bias.row_stride].map(|stride| groups.start as i64 * stride),
        );
        self.problem.groups = self.problem.groups.narrow(groups);
        self
    }

    /// Moves the codes, the scales and the bias on by these many `bytes`. An absent bias has strides of zero.
    fn skip(&mut self, bytes: [i64; 3]) {
        let Gemm { weights, scales, bias, .. } = &mut self.problem;
        for (matrix, bytes) in [weights, scales, bias].into_iter().zip(bytes) {
            matrix.data = matrix.data.wrapping_add_signed(bytes);
        }
    }
}

/// A second projection that computes half of its outputs at a time, which leaves half of their scratch for the weights.
pub(crate) struct Halves<'a> {
    /// That of the first half.
    product: Product,
    results: View<'a, Cuda>,
    room: Room,
}

impl Halves<'_> {
    /// After each half, calls `combine` with its columns and its results.
    pub fn launch(
        mut self,
        cuda: &Cuda,
        mut combine: impl FnMut(Range<usize>, View<'_, Cuda>) -> Result<()>,
    ) -> Result<()> {
        let Gemm { weights, scales, bias, outputs, rows_per_scale_log2, .. } = self.product.problem;
        let (rows, scale_rows) = (i64::from(outputs), i64::from(outputs >> rows_per_scale_log2));
        for first in [0, outputs as usize] {
            // SAFETY: `in_halves` checked the product, and the room is apart from its results.
            unsafe { self.product.launch_expanded(cuda, self.room)? };
            combine(first..first + outputs as usize, self.results)?;
            self.product.skip([
                rows * weights.row_stride,
                scale_rows * scales.row_stride,
                rows * bias.column_stride,
            ]);
        }
        Ok(())
    }
}
