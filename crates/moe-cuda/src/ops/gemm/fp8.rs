//! The three GEMMs of kernels/gemm/fp8, which multiply E4M3 rows by FP8 or MXFP4 weights, and the choice among them.

use std::ffi::CStr;

use cudarc::driver::sys::CUtensorMap;
use moe_core::contract::SCALE_BLOCK;
use moe_core::internal::Format;
use moe_core::{DType, Result, View};

use super::sm90::{self, CLUSTERED_ROWS, SHARED_LIMIT, STAGING_ROWS};
use super::tensor_map::{BOX_COLUMNS, Tensor, UNUSED_MAP};
use super::{Gemm, Product, Variant};
use crate::Cuda;
use crate::jit::{DTypeCode, Kernel, Program, Source, cuda_enum, source};
use crate::ops::arguments::Arguments;
use crate::ops::fp8::{INSTRUCTION_HEADERS, Order, SCALE_HEADER};

pub(super) const HEADERS: &[Source] = &[
    SCALE_HEADER,
    source!("gemm/fp8/fragments.cuh"),
    source!("gemm/fp8/loads.cuh"),
    source!("gemm/fp8/mxfp4.cuh"),
    source!("gemm/fp8/stage.cuh"),
    source!("gemm/fp8/staged_epilogue.cuh"),
    source!("gemm/fp8/swapped_results.cuh"),
    source!("ptx/copies.cuh"),
];

const PANEL: u32 = 64;
/// A row of every box that TMA moves.
const LINE_BYTES: usize = 128;
const TILE_WEIGHTS: usize = 256;
/// The most that leaves L1 room for a tile's scales, if each row of weights has its own.
const SHARED_BESIDE_L1: usize = 195 << 10;
/// Cards of sm_89 and sm_120 allow a block no more.
const SM89_SHARED_BYTES: usize = 99 << 10;
const SM89_ROWS: usize = 64;
const MANY_TOKENS_ROWS: usize = 128;
/// Up to this many rows in the average group, FP8 weights take the swapped kernel.
const SHORT_GROUP: usize = 24;
/// The swapped kernel's tokens in a tile, each after the most rows that a group may then have on average.
pub(super) const SWAPPED_ROWS: [(usize, usize); 4] = [(8, 16), (20, 32), (36, 48), (usize::MAX, 96)];
/// More would delay the first loads for longer than they save.
const EARLY_STAGES: i32 = 2;

cuda_enum! {
    /// The weights that share a scale in many_tokens.cu.
    pub(super) enum ScalesBy {
        /// 128 x 128.
        Block,
        /// 128 of a row.
        StepOfRow,
        /// All of a row, so that the epilogue can apply it. Only our own copies of MXFP4 have these.
        WholeRow,
    }
}

/// What all three kernels are compiled with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Fp8Variant {
    pub variant: Variant,
    /// Whether the pre-activation is stored too.
    pub saves: bool,
    /// Of the input, and of quantised results.
    pub orders: [Order; 2],
}

impl Fp8Variant {
    /// The steps in a stage of the Hopper kernels. TMA has only so many rows in flight, so each should be a whole line.
    fn steps_in_line(self) -> usize {
        if self.variant.format == Some(Format::Mxfp4) { 2 } else { 1 }
    }

    fn program(self, file: Source, entry: &'static CStr, rows: usize, stage_steps: usize) -> Program {
        (self.variant.program(file, entry, None))
            .headers(HEADERS)
            .headers(INSTRUCTION_HEADERS)
            .set("ROWS", rows)
            .set("STAGE_STEPS", stage_steps)
            .set("QUANTIZES", self.variant.activation.nonlinearity.is_some())
            .set("SAVES", self.saves)
            .set("X_INTERLEAVED", self.orders[0] == Order::Interleaved)
            .set("OUT_INTERLEAVED", self.orders[1] == Order::Interleaved)
            .expect("PANEL", PANEL as usize)
            .expect("FP8_STEP", SCALE_BLOCK)
            .expect("FP8_TILE_WEIGHTS", TILE_WEIGHTS)
            .expect("WEIGHT_BYTES", stage_steps * LINE_BYTES / self.steps_in_line())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct ManyTokens {
    pub variant: Fp8Variant,
    /// Of the results, or of the pre-activation.
    pub element: DTypeCode,
    pub scales_by: ScalesBy,
    pub cluster: usize,
}

impl Kernel for ManyTokens {
    /// The maps are those of the input, the weights, the output and the pre-activation.
    type Parameters = (Gemm, CUtensorMap, CUtensorMap, CUtensorMap, CUtensorMap, i32);

    fn program(self) -> Program {
        let Self { variant, element, scales_by, cluster } = self;
        let (stages, shared_bytes) =
            if scales_by == ScalesBy::StepOfRow { (3, SHARED_BESIDE_L1) } else { (4, SHARED_LIMIT) };
        variant
            .program(source!("gemm/fp8/many_tokens.cu"), c"gemm_fp8_many_tokens", MANY_TOKENS_ROWS, 1)
            .headers(sm90::HEADERS)
            .set("ELEMENT", if element == DTypeCode::of(DType::F16) { DType::F16 } else { DType::BF16 })
            .set("SCALES_BY", scales_by)
            .set("STAGES", stages)
            .threads("THREADS", 3 * 128)
            .cluster(cluster)
            .shared_bytes(shared_bytes)
            .expect("STAGING_ROWS", STAGING_ROWS as usize)
            .expect("STAGING_COLUMNS", BOX_COLUMNS as usize)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Swapped {
    pub variant: Fp8Variant,
    pub rows: usize,
}

impl Kernel for Swapped {
    type Parameters = (Gemm, CUtensorMap, i32);

    fn program(self) -> Program {
        let Self { variant, rows } = self;
        // Each row has 4 bytes of scales for a step, and the epilogue, the tables and the barriers take 19 KiB.
        let steps = variant.steps_in_line();
        let stage_bytes = TILE_WEIGHTS * (LINE_BYTES + 4 * steps) + steps * rows * (SCALE_BLOCK + 4);
        variant
            .program(source!("gemm/fp8/swapped.cu"), c"gemm_fp8_swapped", rows, steps)
            .headers(sm90::HEADERS)
            .set("STAGES", (SHARED_LIMIT - (19 << 10)) / stage_bytes)
            .threads("THREADS", 5 * 128)
            .cluster(1)
            .shared_bytes(SHARED_LIMIT)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Sm89(pub Fp8Variant);

impl Kernel for Sm89 {
    type Parameters = (Gemm,);

    fn program(self) -> Program {
        (self.0.program(source!("gemm/fp8/sm89.cu"), c"gemm_fp8_sm89", SM89_ROWS, 1))
            .threads("THREADS", 512)
            .shared_bytes(SM89_SHARED_BYTES)
    }
}

/// When a product may read its groups and its weights.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Start {
    /// Once the kernel before it has ended.
    InTurn,
    /// At once, since the kernel before it is ours and writes neither.
    Early,
}

impl Product {
    /// With the `scales` of its E4M3 rows.
    pub fn scaled(mut self, arguments: Arguments<'_>, scales: View<'_, Cuda>) -> Result<Self> {
        self.problem.x_scales = arguments.matrix("scales", scales)?;
        Ok(self)
    }

    /// With a place for the `scales` of its results, which are [activated](Self::activated) and then E4M3.
    pub fn quantizing(mut self, arguments: Arguments<'_>, scales: View<'_, Cuda>) -> Result<Self> {
        self.problem.out_scales = arguments.matrix("scratch", scales)?;
        Ok(self)
    }

    pub fn is_mxfp4(&self) -> bool {
        self.variant.format == Some(Format::Mxfp4)
    }

    fn fp8_variant(&self) -> Fp8Variant {
        Fp8Variant {
            variant: self.variant,
            saves: self.problem.pre_activation.data != 0,
            orders: self.orders,
        }
    }

    /// The weights as TMA sees them, if the Hopper kernels can load both operands.
    pub(super) fn fp8_weights_on_hopper(&self, cuda: &Cuda) -> Option<Tensor> {
        let Gemm { x, weights, scales, group_stride, groups, inputs, outputs, .. } = self.problem;
        let (is_mxfp4, lines) = (self.is_mxfp4(), outputs * self.variant.activation.operands() as i32);
        let tensor =
            Tensor::stack(weights, [inputs >> u32::from(is_mxfp4), lines, groups.count], group_stride);
        // MXFP4's scales are read as words, so those of the gate and of up must each be whole ones.
        let scale_bytes = i64::from(inputs / 32) * i64::from(outputs);
        let has_whole_words = !is_mxfp4 || (scales.data as i64 | scale_bytes) % 4 == 0;
        let suits = tensor.suits_tma() && x.aligned != 0 && inputs % 16 == 0 && has_whole_words;
        (cuda.context.target.has_wgmma() && suits).then_some(tensor)
    }

    /// The input, the output and any pre-activation as TMA sees them, if many_tokens.cu takes the product.
    pub(super) fn many_tokens_tensors(&self) -> Option<[Option<Tensor>; 3]> {
        let Gemm { out, x, pre_activation, groups, inputs, outputs, add, .. } = self.problem;
        let halves = [outputs, groups.rows, self.variant.activation.operands() as i32];
        let tensors = [
            (!self.variant.gathered).then(|| Tensor::stack(x, [inputs, groups.rows, 1], 0)),
            Some(Tensor::stack(out, [outputs, groups.rows, 1], 0)),
            self.fp8_variant().saves.then(|| Tensor::stack(pre_activation, halves, 2 * i64::from(outputs))),
        ];
        let granule = if self.dtypes[0] == DType::F8E4M3 { PANEL as i32 } else { 8 };
        let suits = |tensor: &Tensor| tensor.suits_tma() && tensor.matrix.dtype != DTypeCode::of(DType::F32);
        let has_sizes =
            inputs as usize > SCALE_BLOCK && outputs % granule == 0 && self.orders == [Order::Plain; 2];
        (self.variant.format == Some(Format::Fp8)
            && add == 0
            && has_sizes
            && tensors.iter().flatten().all(suits))
        .then_some(tensors)
    }

    /// Its rows are E4M3 and [`scaled`](Self::scaled), and its weights are `Packed` FP8 or MXFP4.
    pub fn launch_fp8(&self, cuda: &Cuda, start: Start) -> Result<()> {
        let (problem, variant, multiprocessors) =
            (self.problem, self.fp8_variant(), cuda.context.multiprocessors);
        let tiles = |rows| self.max_tiles(rows, self.variant.outputs_of(TILE_WEIGHTS));
        let Some(weights) = self.fp8_weights_on_hopper(cuda) else {
            // SAFETY: the core checked the shapes, and groups lie within their rows.
            return unsafe {
                cuda.launch(Sm89(variant), tiles(SM89_ROWS).min(64 * multiprocessors), (problem,))
            };
        };
        let current = &cuda.context.enter()?;
        let weights = weights.tensor_map(current, [LINE_BYTES as u32, PANEL])?;
        let early_stages = if start == Start::Early { EARLY_STAGES } else { 0 };
        let mean_rows = (problem.groups.rows / problem.groups.count) as usize;

        let Some([x, out, pre_activation]) = self.many_tokens_tensors().filter(|_| mean_rows > SHORT_GROUP)
        else {
            let (_, rows) =
                SWAPPED_ROWS.into_iter().find(|&(most, _)| mean_rows <= most).expect("the last takes any");
            // Where a group's tiles are long and short in turn, an odd number of blocks gives each block both.
            let blocks = tiles(rows).min(if mean_rows > rows {
                multiprocessors - 1 + multiprocessors % 2
            } else {
                multiprocessors
            });
            // SAFETY: as above, and `fp8_weights_on_hopper` checked what the producer's copies need.
            return unsafe {
                cuda.launch(Swapped { variant, rows }, blocks, (problem, weights, early_stages))
            };
        };
        let map = |tensor: Option<Tensor>, rows| {
            tensor.map_or(Ok(UNUSED_MAP), |tensor| {
                tensor.tensor_map(current, [LINE_BYTES as u32 / tensor.matrix.column_stride as u32, rows])
            })
        };
        let maps =
            [map(x, MANY_TOKENS_ROWS as u32)?, map(out, STAGING_ROWS)?, map(pre_activation, STAGING_ROWS)?];
        let cluster = if mean_rows >= CLUSTERED_ROWS { 2 } else { 1 };
        let kernel = ManyTokens {
            variant,
            element: if variant.saves { problem.pre_activation.dtype } else { problem.out.dtype },
            scales_by: match (problem.rows_per_scale_log2, problem.scales.column_stride) {
                (0, 0) => ScalesBy::WholeRow,
                (0, _) => ScalesBy::StepOfRow,
                _ => ScalesBy::Block,
            },
            cluster,
        };
        let blocks = tiles(MANY_TOKENS_ROWS * cluster).min(multiprocessors / cluster) * cluster;
        // SAFETY: as above. TMA clips to the maps, and the kernel clips its other accesses to the groups.
        unsafe { cuda.launch(kernel, blocks, (problem, maps[0], weights, maps[1], maps[2], early_stages)) }
    }
}
