//! The host side of matmul_hopper.cu: which problems it takes, its tiles, and its tensor maps.

use cudarc::driver::sys;
use moe_core::{DType, Result};

use crate::Cuda;
use crate::activation::Function;
use crate::arguments::{Matrix, dtype_code};
use crate::context::check;
use crate::kernel::Kernel;
use crate::launch::launch;
use crate::matmul::{Form, Matmul, Product, Variant};

/// The elements in a row of a swizzled box: 128 bytes.
const BOX_COLUMNS: u32 = 64;
const SLAB_ROWS: u32 = 64;
const STRIP_ROWS: u32 = 16;
const BLOCK_ROWS: usize = 128;
const CLUSTERED_ROWS: usize = BLOCK_ROWS * 3 / 4;
const SHARED_LIMIT: usize = 227 << 10;
/// The output strips, the barriers, and room to align.
const SHARED_OVERHEAD: usize = (32 << 10) + 1024 + 1024;
const MAX_STRIDE: i64 = 1 << 40;
/// See `ragged_corner` in the kernel. Their product is 2^64.
const RAGGED_ROWS: i64 = 1 << 30;
const RAGGED_STRIDE: i64 = 1 << 34;

/// `Exit` of hopper_outbox.cuh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Exit {
    Direct,
    Strips,
    TransposedStrips,
    /// The results are the gradient of this function's, and go back through it.
    ThroughActivation(Function),
}

impl Exit {
    /// The kernel's `EXIT`, and the function that it goes back through.
    pub fn code(self) -> (usize, Function) {
        match self {
            Self::Direct => (0, Function::default()),
            Self::Strips => (1, Function::default()),
            Self::TransposedStrips => (2, Function::default()),
            Self::ThroughActivation(function) => (3, function),
        }
    }
}

/// `Outputs` of hopper_outbox.cuh.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Outputs {
    /// Of the output, and of what is kept.
    maps: [sys::CUtensorMap; 2],
    routing_weights: Matrix,
    weighted: Matrix,
    dots: Matrix,
}

impl Outputs {
    fn mapped(maps: [sys::CUtensorMap; 2]) -> Self {
        Self { maps, ..Self::routed(Matrix::default(), Matrix::default(), Matrix::default()) }
    }

    /// For [`Exit::ThroughActivation`].
    pub fn routed(routing_weights: Matrix, weighted: Matrix, dots: Matrix) -> Self {
        Self { maps: [UNUSED_MAP; 2], routing_weights, weighted, dots }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tiling {
    /// Weight rows in a tile.
    pub weights: usize,
    /// Blocks that share them.
    pub cluster: usize,
}

impl Tiling {
    /// The widths that the kernel has, narrowest first. Half a tile needs 64 lines if it is transposed or a gate.
    fn widths(variant: Variant) -> &'static [usize] {
        &[64, 128, 256][usize::from(variant.form != Form::Plain || variant.function.gated)..]
    }

    pub fn choose(product: &Product, multiprocessors: usize) -> Self {
        let Product { problem, variant, .. } = *product;
        let widths = Self::widths(variant);
        // Wide tiles load the least for their work, but not if half of one is empty or they leave the card idle.
        let pays = |&weights: &usize| {
            problem.outputs as usize > variant.outputs_of(weights) / 2
                && 4 * product.max_tiles(BLOCK_ROWS, variant.outputs_of(weights)) >= 3 * multiprocessors
        };
        let weights = widths.iter().copied().rfind(pays).unwrap_or(widths[0]);
        // Sharing weights helps once some groups have rows for both blocks. Apart, a full block and a nearly empty one
        // drift, and each reads the weights from memory.
        let mean_rows = if variant.form == Form::WeightGradient {
            problem.height
        } else {
            problem.groups.rows / problem.groups.count
        };
        Self { weights, cluster: if mean_rows as usize >= CLUSTERED_ROWS { 2 } else { 1 } }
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
    pub fn all(variant: Variant) -> impl Iterator<Item = Self> + Clone {
        Self::widths(variant).iter().flat_map(|&weights| [1, 2].map(|cluster| Self { weights, cluster }))
    }
}

/// A tensor of 16-bit elements, as TMA sees it.
struct Tensor {
    matrix: Matrix,
    columns: i32,
    /// The extent, and the stride in bytes, of the other three axes.
    axes: [(i64, i64); 3],
}

impl Tensor {
    fn stack(matrix: Matrix, [columns, rows, matrices]: [i32; 3], matrix_stride: i64) -> Self {
        Self {
            matrix,
            columns,
            axes: [(rows.into(), matrix.row_stride), (matrices.into(), matrix_stride), (1, 0)],
        }
    }

    /// A matrix whose boxes can be clipped at any row. Too many rows, or none, make a stride that TMA refuses.
    fn ragged(matrix: Matrix, [columns, rows]: [i32; 2]) -> Self {
        let pitch = if (1..=RAGGED_ROWS).contains(&rows.into()) { matrix.row_stride } else { 0 };
        Self {
            matrix,
            columns,
            axes: [
                (RAGGED_ROWS, pitch),
                (RAGGED_ROWS + 1, RAGGED_STRIDE - pitch),
                (i64::from(rows) + 1, pitch),
            ],
        }
    }

    fn suits_tma(&self) -> bool {
        let is_usable =
            |&(extent, stride): &(i64, i64)| extent == 1 || (extent > 1 && (1..MAX_STRIDE).contains(&stride));
        self.matrix.aligned != 0 && self.columns > 0 && self.axes.iter().all(is_usable)
    }

    /// Boxes with rows of 128 bytes are swizzled, and narrower ones are not.
    fn tensor_map(&self, [box_columns, box_rows]: [u32; 2]) -> Result<sys::CUtensorMap> {
        let mut map = UNUSED_MAP;
        let [rows, matrices, extra] = self.axes.map(|(extent, _)| extent as u64);
        // The stride of an axis that never steps only has to be legal.
        let strides = self.axes.map(|(_, stride)| stride.max(16) as u64);
        // SAFETY: the driver only reads the arrays, which have the lengths for four axes, and fills `map`.
        let status = unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                4,
                self.matrix.data as *mut _,
                [self.columns as u64, rows, matrices, extra].as_ptr(),
                strides.as_ptr(),
                [box_columns, box_rows, 1, 1].as_ptr(),
                [1; 4].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                if box_columns == BOX_COLUMNS {
                    sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B
                } else {
                    sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE
                },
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
    /// The input and the weights.
    fn operands(&self) -> [Tensor; 2] {
        let Matmul { x, weights, group_stride, groups, inputs, outputs, height, .. } = self.problem;
        let lines = outputs * self.variant.function.operands() as i32;
        let [columns, rows] = match self.variant.form {
            Form::Plain => [inputs, lines],
            Form::TransposedWeights => [lines, inputs],
            Form::WeightGradient => {
                return [
                    Tensor::ragged(x, [height, groups.rows]),
                    Tensor::ragged(weights, [outputs, groups.rows]),
                ];
            }
        };
        [
            Tensor::stack(x, [inputs, groups.rows, 1], 0),
            Tensor::stack(weights, [columns, rows, groups.count], group_stride),
        ]
    }

    pub fn suits_hopper(&self) -> bool {
        let ([x, weights], Variant { form, gathered, function, .. }) = (self.operands(), self.variant);
        // The gather needs no map, but copies whole 16-byte chunks; and a box must start on one.
        let suits_gather = x.matrix.aligned != 0 && x.columns > 0 && x.columns % 8 == 0;
        let suits_gate = !function.gated || form == Form::Plain || self.problem.outputs % 8 == 0;
        weights.suits_tma() && suits_gate && if gathered { suits_gather } else { x.suits_tma() }
    }

    /// How results leave, and the maps of the output and of what is kept.
    fn exit(&self, element: DType) -> Result<(Exit, [sys::CUtensorMap; 2])> {
        let Matmul { out, kept, group_stride, groups, outputs, height, .. } = self.problem;
        let suits = |tensor: &Tensor| {
            tensor.matrix.dtype == dtype_code(Some(element)) && tensor.suits_tma() && tensor.columns % 8 == 0
        };
        let mut rows = Tensor::stack(out, [outputs, groups.rows, 1], 0);
        if self.variant.form == Form::WeightGradient {
            let aligned =
                out.row_stride == 2 && (out.data as i64 | out.column_stride | group_stride) % 16 == 0;
            let stored =
                Matrix { row_stride: out.column_stride, column_stride: 2, aligned: aligned.into(), ..out };
            let columns = Tensor::stack(stored, [height, outputs, groups.count], group_stride);
            if suits(&columns) {
                return Ok((
                    Exit::TransposedStrips,
                    [columns.tensor_map([STRIP_ROWS, BOX_COLUMNS])?, UNUSED_MAP],
                ));
            }
            rows = Tensor::stack(out, [outputs, height, groups.count], group_stride);
        }
        let halves = [outputs, groups.rows, self.variant.function.operands() as i32];
        let kept = (kept.data != 0).then(|| Tensor::stack(kept, halves, 2 * i64::from(outputs)));
        if !suits(&rows) || !kept.iter().all(suits) {
            return Ok((Exit::Direct, [UNUSED_MAP; 2]));
        }
        let map = |tensor: Tensor| tensor.tensor_map([BOX_COLUMNS, STRIP_ROWS]);
        Ok((Exit::Strips, [map(rows)?, kept.map_or(Ok(UNUSED_MAP), map)?]))
    }

    pub fn launch_on_hopper(&self, cuda: &Cuda, element: DType) -> Result<()> {
        let _current = cuda.context.enter()?;
        let (exit, maps) = self.exit(element)?;
        let tiling = Tiling::choose(self, cuda.context.multiprocessors);
        // SAFETY: `exit` chose a way that suits the outputs, and built its maps.
        unsafe { self.launch_tiled(cuda, tiling, exit, Outputs::mapped(maps)) }
    }

    /// # Safety
    /// The product must suit the kernel, and its output and `outputs` must be as `exit` needs them.
    pub unsafe fn launch_tiled(
        &self,
        cuda: &Cuda,
        tiling: Tiling,
        exit: Exit,
        outputs: Outputs,
    ) -> Result<()> {
        let (Self { problem, variant, dtypes: [_, element, _] }, [x, weights]) = (*self, self.operands());
        let (_current, multiprocessors) = (cuda.context.enter()?, cuda.context.multiprocessors);
        let x_map = if variant.gathered { UNUSED_MAP } else { x.tensor_map([BOX_COLUMNS, SLAB_ROWS])? };
        let box_rows = if variant.form == Form::Plain { tiling.weights as u32 / 2 } else { SLAB_ROWS };
        let weights_map = weights.tensor_map([BOX_COLUMNS, box_rows])?;
        let tiles = self.max_tiles(BLOCK_ROWS * tiling.cluster, variant.outputs_of(tiling.weights));
        let blocks = tiles.min(multiprocessors / tiling.cluster) * tiling.cluster;
        let kernel = Kernel::MatmulHopper { variant, element, tiling, exit };
        // SAFETY: the parameters are those of matmul_hopper.cu, and each map that this variant uses is built.
        // TMA clips to the maps; the kernel clips its other accesses to the groups, which lie within the rows.
        unsafe { launch!(cuda, kernel, blocks, problem, outputs, x_map, weights_map) }
    }
}
