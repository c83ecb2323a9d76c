//! The GEMV, or decode kernel: when a product takes it, and its launch.

use moe_core::{DType, Result};

use super::formats::has_ragged_rows;
use super::{Form, Gemm, Product, TILE, Variant};
use crate::Cuda;
use crate::jit::{Kernel, Program, Source, source};

pub(super) const STEP_HEADER: Source = source!("gemm/gemv_step.cuh");
/// The weight rows in a tile.
const LINES: usize = 32;
/// The inputs that a warp takes at once, at least.
pub(super) const STEP: usize = 64;
const WARPS_PER_MULTIPROCESSOR: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Gemv {
    pub variant: Variant,
    /// Of the input and the weights.
    pub dtypes: [DType; 2],
    pub on_tensor_cores: bool,
    pub warps: usize,
}

impl Kernel for Gemv {
    type Parameters = (Gemm,);

    fn program(self) -> Program {
        let Self { variant, dtypes: [x, weights], on_tensor_cores, warps } = self;
        variant
            .program(source!("gemm/gemv.cu"), c"gemv", Some(weights))
            .headers(&[STEP_HEADER])
            .set("X_DTYPE", x)
            .set("ON_TENSOR_CORES", on_tensor_cores)
            .set("WARPS", warps)
            .threads("THREADS", 32 * warps)
            .expect("LINES", LINES)
            .expect("STEP / SEGMENTS", STEP)
            .expect("TOKENS", tile_rows(on_tensor_cores))
            .expect("RESIDENT_WARPS", WARPS_PER_MULTIPROCESSOR)
    }
}

fn tile_rows(on_tensor_cores: bool) -> usize {
    if on_tensor_cores { 16 } else { 8 }
}

impl Product {
    /// It wins where a large tile would be mostly empty, or where those are too few to fill the card. The Hopper kernel
    /// skips empty rows and loads as fast, so it gives way only in the second case.
    pub(super) fn suits_gemv(&self, cuda: &Cuda, on_tensor_cores: bool, by_tma: bool) -> bool {
        let (problem, multiprocessors) = (self.problem, cuda.context.multiprocessors);
        let tiles = self.max_tiles(TILE, self.variant.outputs_of(TILE));
        // Only the GEMMs that are made for quantised weights decode quickly. Without one, reading them again pays.
        let passes = match self.variant.format {
            Some(_) if self.suits_quantized_gemm(cuda) => 1,
            Some(_) => 4,
            None => 2,
        };
        let has_few_rows = problem.groups.rows as usize
            <= passes * tile_rows(on_tensor_cores) * problem.groups.count as usize;
        let wins = 4 * tiles <= multiprocessors || (has_few_rows && (!by_tma || tiles <= multiprocessors));
        self.is_laid_out_for_gemv() && wins
    }

    pub(super) fn is_laid_out_for_gemv(&self) -> bool {
        let problem = self.problem;
        let has_aligned_blocks = self.variant.format.is_some_and(|format| !has_ragged_rows(format));
        let is_aligned = problem.x.aligned != 0
            && (problem.weights.aligned != 0 || has_aligned_blocks)
            && (problem.inputs as usize).is_multiple_of(STEP);
        self.variant.form == Form::Plain && is_aligned
    }

    pub(super) fn launch_gemv(&self, cuda: &Cuda, on_tensor_cores: bool) -> Result<()> {
        let Self { problem, variant, dtypes: [_, x, weights], .. } = *self;
        let tiles = self.max_tiles(tile_rows(on_tensor_cores), variant.outputs_of(LINES));
        // A tile's start and end cost as much as a few steps, so it gets more warps only for a long row, or to fill the card.
        let steps = problem.inputs as usize / STEP;
        let wanted = (WARPS_PER_MULTIPROCESSOR * cuda.context.multiprocessors / tiles.max(1))
            .clamp((steps / 16).min(2), steps);
        let warps = [16, 8, 4, 2]
            .into_iter()
            .find(|&warps| warps <= wanted && (on_tensor_cores || warps < 16))
            .unwrap_or(1);
        let kernel = Gemv { variant, dtypes: [x, weights], on_tensor_cores, warps };
        let resident = WARPS_PER_MULTIPROCESSOR.div_ceil(warps) * cuda.context.multiprocessors;
        // SAFETY: the core checked the shapes, groups lie within their rows, and `suits_gemv` checked the alignment.
        unsafe { cuda.launch(kernel, tiles.min(resident), (problem,)) }
    }
}
