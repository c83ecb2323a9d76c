//! The kernels of `kernels/sparse`, and their compile-time settings. A `width` is the elements that one instruction moves.

use std::ffi::CStr;

use moe_core::DType;

use super::operands::{Index, Schedule, Stack};
use crate::jit::{Kernel, Program, Source, cuda_enum, cuda_struct, source};

/// The elements whose loads are in flight together in a thread of [`Elementwise`].
pub(super) const ELEMENTS_PER_THREAD: usize = 4;

/// The settings that they all have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Common {
    /// Of the output and the two inputs.
    pub dtypes: [DType; 3],
    /// The side of a block, which is 1 for CSR.
    pub block: usize,
}

impl Common {
    fn program(self, file: Source, entry: &'static CStr) -> Program {
        let [out, first, second] = self.dtypes;
        Program::new(file, entry)
            .headers(&[source!("sparse/sparse.cuh")])
            .set("OUT", out)
            .set("FIRST", first)
            .set("SECOND", second)
            .set("BLOCK", self.block)
    }

    /// For a kernel that shares out lines by a [`Schedule`].
    fn scheduled_program(self, file: Source, entry: &'static CStr, width: usize) -> Program {
        self.program(file, entry)
            .headers(&[source!("sparse/teams.cuh")])
            .set("WIDTH", width)
            .expect("WARPS", Schedule::WARPS)
    }

    fn softmax_program(self, entry: &'static CStr, width: usize) -> Program {
        self.scheduled_program(source!("sparse/softmax.cu"), entry, width).set("PART_ROWS", part_rows(width))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct CsrMatmul {
    pub common: Common,
    pub width: usize,
    /// The lanes that cover a part of a row.
    pub span: usize,
}

impl Kernel for CsrMatmul {
    type Parameters = (Stack, Stack, Stack, Index, Schedule, u64, i32);

    fn program(self) -> Program {
        self.common
            .scheduled_program(source!("sparse/csr_matmul.cu"), c"csr_matmul", self.width)
            .set("SPAN", self.span)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct CsrSampled {
    pub common: Common,
    pub width: usize,
}

impl Kernel for CsrSampled {
    type Parameters = (Stack, Stack, Stack, Index, Schedule, i32);

    fn program(self) -> Program {
        self.common.scheduled_program(source!("sparse/csr_sampled.cu"), c"csr_sampled", self.width)
    }
}

/// sparse/tile_product.cuh explains the settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct BlockMatmul {
    pub common: Common,
    pub sampled: bool,
    pub columns: usize,
    pub transposed: [bool; 2],
    pub tensor_cores: bool,
    pub aligned: bool,
}

impl BlockMatmul {
    pub fn tile_rows(block: usize) -> usize {
        block.min(64)
    }
}

impl Kernel for BlockMatmul {
    type Parameters = (Stack, Stack, Stack, Index, u64, i32);

    fn program(self) -> Program {
        let Self { common, sampled, columns, transposed: [left, right], tensor_cores, aligned } = self;
        let rows = Self::tile_rows(common.block);
        // The most columns that a warp takes.
        let warp_width = if tensor_cores && common.block >= 64 { 64 } else { 32 };
        common
            .program(source!("sparse/block_matmul.cu"), c"block_matmul")
            .headers(&[source!("sparse/tile_product.cuh")])
            .set("SAMPLED", sampled)
            .set("TILE_COLUMNS", columns)
            .set("WARP_WIDTH", warp_width)
            .set("LEFT_TRANSPOSED", left)
            .set("RIGHT_TRANSPOSED", right)
            .set("TENSOR_CORES", tensor_cores)
            .set("ALIGNED", aligned)
            .threads("THREADS", 32 * rows.div_ceil(32) * columns.div_ceil(warp_width))
            .expect("TILE_ROWS", rows)
    }
}

/// The rows of elements in a part of a softmax's line.
pub(super) fn part_rows(width: usize) -> usize {
    if width == 1 { 1 } else { 2 }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Softmax {
    pub common: Common,
    pub width: usize,
}

impl Kernel for Softmax {
    type Parameters = (Stack, Stack, Index, Schedule, f32, i32);

    fn program(self) -> Program {
        self.common.softmax_program(c"softmax", self.width)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct SoftmaxBackward {
    pub common: Common,
    pub width: usize,
}

impl Kernel for SoftmaxBackward {
    type Parameters = (Stack, Stack, Stack, Index, Schedule, f32);

    fn program(self) -> Program {
        self.common.softmax_program(c"softmax_backward", self.width)
    }
}

cuda_enum! {
    /// What [`Elementwise`] does to each element.
    pub(super) enum Map {
        Clear,
        Add,
        Multiply,
        Scale,
        Keep,
        Expand,
        Sample,
        Reorder,
    }
}

cuda_struct! {
    #[derive(Default)]
    pub(crate) struct Elements {
        pub out: Stack,
        pub x: Stack,
        pub other: Stack,
        pub index: Index,
        pub sources: u64,
        pub count: i64,
        pub shape: [i32; 4],
        pub is_flat: i32,
        pub number: f32,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Elementwise {
    pub common: Common,
    pub map: Map,
}

impl Kernel for Elementwise {
    type Parameters = (Elements,);

    fn program(self) -> Program {
        self.common
            .program(source!("sparse/elements.cu"), c"elements")
            .set("OPERATION", self.map)
            .expect("BATCH", ELEMENTS_PER_THREAD)
    }
}

/// Each kernel in each of its sizes. The dtypes and the switches take turns.
#[cfg(test)]
pub(crate) fn programs(target: crate::jit::nvrtc::Target) -> Vec<Program> {
    use {DType::*, Map::*};
    // The first two suit the tensor cores.
    let dtypes = [[BF16; 3], [F32, F16, F16], [F16, BF16, F32], [F32; 3]];
    let mut turn = 0;
    let mut next = |block, choices: usize| {
        turn += 1;
        Common { dtypes: dtypes[turn / 3 % choices], block }
    };
    let mut programs = Vec::new();
    for width in [1, 4, 8] {
        programs
            .extend([2, 8, 16, 32].map(|span| Program::of(CsrMatmul { common: next(1, 4), width, span })));
        programs.push(Program::of(CsrSampled { common: next(1, 4), width }));
    }
    for (width, block) in [(1, 1), (1, 16), (8, 16), (8, 128)] {
        let common = next(block, 4);
        programs
            .extend([Program::of(Softmax { common, width }), Program::of(SoftmaxBackward { common, width })]);
    }
    let maps = [Clear, Add, Multiply, Scale, Keep, Expand, Sample, Reorder];
    for (map, block) in maps.into_iter().zip([1, 32].into_iter().cycle()) {
        programs.push(Program::of(Elementwise { common: next(block, 4), map }));
    }
    for block in [16, 32, 64, 128] {
        for (sampled, columns) in [(true, BlockMatmul::tile_rows(block)), (false, 64), (false, 128)] {
            for tensor_cores in [false, true].into_iter().filter(|&wanted| target.features >= 80 || !wanted) {
                let (common, turn) = (next(block, if tensor_cores { 2 } else { 4 }), programs.len() / 2);
                let (transposed, aligned) = ([turn % 2 == 1, turn % 4 > 1], tensor_cores && turn % 5 > 0);
                programs.push(Program::of(BlockMatmul {
                    common,
                    sampled,
                    columns,
                    transposed,
                    tensor_cores,
                    aligned,
                }));
            }
        }
    }
    programs
}
