//! A sparse request as the kernels take it.

use moe_core::{Result, View};
use moe_sparse::contract;

use crate::Cuda;
use crate::jit::cuda_struct;
use crate::ops::arguments::{Arguments, byte_stride};

cuda_struct! {
    #[derive(Default)]
    pub(crate) struct Stack {
        data: u64,
        strides: [i64; 4],
        aligned: i64,
    }
}

impl Stack {
    pub fn new(arguments: Arguments<'_>, name: &str, view: View<'_, Cuda>) -> Result<Self> {
        let matrix = arguments.matrix(name, view)?;
        let strides = [byte_stride(view, 0), byte_stride(view, 1), matrix.row_stride, matrix.column_stride];
        let aligned = matrix.aligned != 0 && (view.shape()[3] * view.dtype().size()).is_multiple_of(16);
        Ok(Self { data: matrix.data, strides, aligned: aligned.into() })
    }

    pub fn is_aligned(&self) -> bool {
        self.aligned != 0
    }
}

cuda_struct! {
    #[derive(Default)]
    pub(crate) struct Index {
        offsets: u64,
        columns: u64,
        lines: u64,
        longest_first: u64,
        heads: i32,
        rows: i32,
        entries: i32,
        batches: i32,
    }
}

impl Index {
    pub fn new(arguments: Arguments<'_>, index: contract::Index<'_, Cuda>, batches: usize) -> Result<Self> {
        let address = |view| arguments.address("pattern", view);
        Ok(Self {
            offsets: address(index.offsets)?,
            columns: address(index.columns)?,
            lines: address(index.lines)?,
            longest_first: address(index.longest_first)?,
            heads: index.heads as i32,
            rows: index.rows as i32,
            entries: index.columns.shape()[0] as i32,
            batches: batches as i32,
        })
    }
}

/// Null if there are none.
pub(super) fn sources(arguments: Arguments<'_>, sources: Option<View<'_, Cuda>>) -> Result<u64> {
    sources.map_or(Ok(0), |sources| arguments.address("pattern", sources))
}

cuda_struct! {
    pub(crate) struct Schedule {
        long_items: i64,
        items: i64,
        first_long: i32,
        long_lines: i32,
        short_length: i32,
        parts: i32,
    }
}

impl Schedule {
    /// The warps in a block.
    pub const WARPS: usize = 8;

    /// For the lines of up to `longest` entries. A warp takes those of up to `short`.
    pub fn up_to(
        index: contract::Index<'_, Cuda>,
        [short, longest]: [usize; 2],
        batches: usize,
        parts: usize,
    ) -> Self {
        let own = Self::of_long(longer_than(index, longest)..longer_than(index, short), batches, parts);
        let short_items = (batches * index.falling_lengths.len() * parts).div_ceil(Self::WARPS);
        Self {
            items: own.items + short_items as i64,
            short_length: short.min(i32::MAX as usize) as i32,
            ..own
        }
    }

    /// For the lines of more than `length` entries alone.
    pub fn above(index: contract::Index<'_, Cuda>, length: usize, batches: usize, parts: usize) -> Self {
        Self::of_long(0..longer_than(index, length), batches, parts)
    }

    fn of_long(ranks: std::ops::Range<usize>, batches: usize, parts: usize) -> Self {
        let items = (batches * ranks.len() * parts) as i64;
        let (first_long, long_lines) = (ranks.start as i32, ranks.len() as i32);
        Self { long_items: items, items, first_long, long_lines, short_length: 0, parts: parts as i32 }
    }

    pub fn blocks(&self) -> usize {
        self.items as usize
    }
}

fn longer_than(index: contract::Index<'_, Cuda>, length: usize) -> usize {
    index.falling_lengths.partition_point(|&own| own as usize > length)
}
