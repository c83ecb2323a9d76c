//! The host side of matmul_hopper.cu: which problems it takes, its tiles, and its tensor maps.

use cudarc::driver::sys;
use moe_core::{DType, Result};

use crate::Cuda;
use crate::arguments::Matrix;
use crate::context::check;
use crate::kernel::Kernel;
use crate::launch::launch;
use crate::matmul::{Matmul, Product};

/// The elements in a row of any box: 128 bytes.
const BOX_COLUMNS: u32 = 64;
const SLAB_ROWS: u32 = 64;
const STRIP_ROWS: u32 = 16;
const BLOCK_ROWS: usize = 128;
const SHARED_LIMIT: usize = 227 << 10;
/// The output strips, the barriers, and room to align.
const SHARED_OVERHEAD: usize = (32 << 10) + 256 + 1024;
const MAX_STRIDE: i64 = 1 << 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tiling {
    /// Weight rows in a tile.
    pub weights: usize,
    /// Blocks that share them.
    pub cluster: usize,
}

impl Tiling {
    /// The widths that the kernel has, narrowest first. A fused tile has half as many outputs, and needs 64.
    fn widths(fused: bool) -> &'static [usize] {
        &[64, 128, 256][usize::from(fused)..]
    }

    fn choose(problem: &Matmul, fused: bool, multiprocessors: usize) -> Self {
        let widths = Self::widths(fused);
        let outputs = |weights: usize| weights >> u8::from(fused);
        // Wide tiles load the least for their work, but not if half of one is empty or they leave the card idle.
        let pays = |&weights: &usize| {
            problem.outputs as usize > outputs(weights) / 2
                && 4 * problem.max_tiles(BLOCK_ROWS, outputs(weights)) >= 3 * multiprocessors
        };
        let weights = widths.iter().copied().rfind(pays).unwrap_or(widths[0]);
        // Sharing weights helps only where a group has rows for both blocks.
        let mean_rows = problem.groups.rows as usize / problem.groups.count as usize;
        let cluster = if mean_rows >= 2 * BLOCK_ROWS { 2 } else { 1 };
        Self { weights, cluster }
    }

    fn stage_bytes(&self) -> usize {
        (BLOCK_ROWS + self.weights) * 128
    }

    pub fn stages(&self) -> usize {
        (SHARED_LIMIT - SHARED_OVERHEAD) / self.stage_bytes()
    }

    pub fn shared_bytes(&self) -> usize {
        self.stages() * self.stage_bytes() + SHARED_OVERHEAD
    }

    #[cfg(test)]
    pub fn all(fused: bool) -> impl Iterator<Item = Self> {
        Self::widths(fused).iter().flat_map(|&weights| [1, 2].map(|cluster| Self { weights, cluster }))
    }
}

/// A stack of matrices of 16-bit elements, as TMA sees it.
struct Stack {
    matrix: Matrix,
    /// Columns, rows and matrices.
    extents: [i32; 3],
    matrix_stride: i64,
}

impl Stack {
    fn strides(&self) -> [(i32, i64); 2] {
        [(self.extents[1], self.matrix.row_stride), (self.extents[2], self.matrix_stride)]
    }

    fn suits_tma(&self) -> bool {
        self.matrix.aligned != 0
            && self.extents.iter().all(|&extent| extent > 0)
            && self.strides().iter().all(|&(extent, stride)| extent == 1 || (1..MAX_STRIDE).contains(&stride))
    }

    fn tensor_map(&self, box_rows: u32) -> Result<sys::CUtensorMap> {
        let mut map = UNUSED_MAP;
        // The stride of an axis that never steps only has to be legal.
        let strides = self.strides().map(|(_, stride)| stride.max(16) as u64);
        // SAFETY: the driver only reads the arrays, which have the lengths for three axes, and fills `map`.
        let status = unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                3,
                self.matrix.data as *mut _,
                self.extents.map(|extent| extent as u64).as_ptr(),
                strides.as_ptr(),
                [BOX_COLUMNS, box_rows, 1].as_ptr(),
                [1; 3].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        check(status, "describing a tensor to TMA")?;
        Ok(map)
    }
}

const UNUSED_MAP: sys::CUtensorMap = sys::CUtensorMap { opaque: [0; 16] };

impl Product {
    /// The output, the input and the weights.
    fn stacks(&self) -> [Stack; 3] {
        let Matmul { out, x, weights, group_stride, groups, inputs, outputs, .. } = self.problem;
        let weight_rows = outputs << u8::from(self.fused);
        [
            Stack { matrix: out, extents: [outputs, groups.rows, 1], matrix_stride: 0 },
            Stack { matrix: x, extents: [inputs, groups.rows, 1], matrix_stride: 0 },
            Stack {
                matrix: weights,
                extents: [inputs, weight_rows, groups.count],
                matrix_stride: group_stride,
            },
        ]
    }

    pub fn suits_hopper(&self) -> bool {
        let [_, x, weights] = self.stacks();
        // The gather copies whole 16-byte chunks.
        x.suits_tma() && weights.suits_tma() && (!self.fused || self.problem.inputs % 8 == 0)
    }

    pub fn launch_on_hopper(&self, cuda: &Cuda, element: DType) -> Result<()> {
        let Self { problem, fused, .. } = *self;
        let multiprocessors = cuda.context.multiprocessors;
        let tiling = Tiling::choose(&problem, fused, multiprocessors);
        let [out, x, weights] = self.stacks();
        let staged = self.out_dtype == element && out.suits_tma() && problem.outputs % 8 == 0;
        let _current = cuda.context.enter()?;
        let out_map = if staged { out.tensor_map(STRIP_ROWS)? } else { UNUSED_MAP };
        let x_map = if fused { UNUSED_MAP } else { x.tensor_map(SLAB_ROWS)? };
        let weights_map = weights.tensor_map(tiling.weights as u32 / 2)?;
        let tiles = problem.max_tiles(BLOCK_ROWS * tiling.cluster, tiling.weights >> u8::from(fused));
        let blocks = tiles.min(multiprocessors / tiling.cluster) * tiling.cluster;
        let kernel = Kernel::MatmulHopper { fused, element, tiling, staged };
        // SAFETY: the parameters are those of matmul_hopper.cu, and each map that this variant uses is built.
        // TMA clips to the maps; the kernel clips its other accesses to the groups, which lie within the rows.
        unsafe { launch!(cuda, kernel, blocks, problem, out_map, x_map, weights_map) }
    }
}
