//! When a product takes matmul_narrow.cu, and its launch.

use moe_core::{DType, Result};

use crate::Cuda;
use crate::kernel::Kernel;
use crate::launch::launch;
use crate::matmul::{Form, GENERAL_TILE, Product, Variant};

/// The constants of the kernel.
const LINES: usize = 32;
const STEP: usize = 64;
const WARPS_PER_MULTIPROCESSOR: usize = 12;

/// What the kernel is compiled with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Narrow {
    pub variant: Variant,
    /// Of the input and the weights.
    pub dtypes: [DType; 2],
    pub on_tensor_cores: bool,
    pub warps: usize,
}

/// The kernel's `TOKENS`.
fn tile_rows(on_tensor_cores: bool) -> usize {
    if on_tensor_cores { 16 } else { 8 }
}

impl Product {
    /// It wins where a large tile would be mostly empty, or where those are too few to fill the card. The Hopper kernel
    /// skips empty rows and loads as fast, so it gives way only in the second case.
    pub fn suits_narrow(&self, cuda: &Cuda, on_tensor_cores: bool, on_hopper: bool) -> bool {
        let (problem, multiprocessors) = (self.problem, cuda.context.multiprocessors);
        let tiles = self.max_tiles(GENERAL_TILE, self.variant.outputs_of(GENERAL_TILE));
        // The large tiles are slow to decode weights, so packed ones are worth reading more often.
        let passes = if self.variant.packing.is_some() { 4 } else { 2 };
        let has_few_rows = problem.groups.rows as usize
            <= passes * tile_rows(on_tensor_cores) * problem.groups.count as usize;
        let is_aligned = problem.x.aligned != 0
            && problem.weights.aligned != 0
            && (problem.inputs as usize).is_multiple_of(STEP);
        let wins = 4 * tiles <= multiprocessors || (has_few_rows && (!on_hopper || tiles <= multiprocessors));
        self.variant.form == Form::Plain && is_aligned && wins
    }

    pub fn launch_narrow(&self, cuda: &Cuda, on_tensor_cores: bool) -> Result<()> {
        let Self { problem, variant, dtypes: [_, x, weights] } = *self;
        let tiles = self.max_tiles(tile_rows(on_tensor_cores), variant.outputs_of(LINES));
        // A tile's start and end cost as much as a few steps, so it gets more warps only for a long row, or to fill the card.
        let steps = problem.inputs as usize / STEP;
        let wanted = (WARPS_PER_MULTIPROCESSOR * cuda.context.multiprocessors / tiles.max(1))
            .clamp((steps / 16).min(2), steps);
        let warps = [16, 8, 4, 2]
            .into_iter()
            .find(|&warps| warps <= wanted && (on_tensor_cores || warps < 16))
            .unwrap_or(1);
        let kernel = Kernel::MatmulNarrow(Narrow { variant, dtypes: [x, weights], on_tensor_cores, warps });
        let resident = WARPS_PER_MULTIPROCESSOR.div_ceil(warps) * cuda.context.multiprocessors;
        // SAFETY: the kernel takes one `Matmul`. The core checked its shapes, groups lie within their rows, and
        // `suits_narrow` checked the alignment.
        unsafe { launch!(cuda, kernel, tiles.min(resident), problem) }
    }
}
