//! Tensor maps, which describe a tensor to TMA.

use cudarc::driver::sys;
use moe_core::Result;

use crate::error::check;
use crate::ops::arguments::Matrix;
use crate::runtime::context::Current;

/// The 16-bit elements in a row of a swizzled box: 128 bytes.
pub(super) const BOX_COLUMNS: u32 = 64;
const MAX_STRIDE: i64 = 1 << 40;
/// See `ragged_corner` in the kernel. Their product is 2^64.
pub(super) const RAGGED_ROWS: i64 = 1 << 30;
const RAGGED_STRIDE: i64 = 1 << 34;

/// A tensor of 8-bit or 16-bit elements, as TMA sees it.
#[derive(Clone, Copy)]
pub(crate) struct Tensor {
    pub matrix: Matrix,
    pub columns: i32,
    /// The extent, and the stride in bytes, of the other three axes.
    axes: [(i64, i64); 3],
}

impl Tensor {
    /// `axes` has the rows first.
    pub fn new(matrix: Matrix, columns: i32, axes: [(i64, i64); 3]) -> Self {
        Self { matrix, columns, axes }
    }

    pub fn stack(matrix: Matrix, [columns, rows, matrices]: [i32; 3], matrix_stride: i64) -> Self {
        Self {
            matrix,
            columns,
            axes: [(rows.into(), matrix.row_stride), (matrices.into(), matrix_stride), (1, 0)],
        }
    }

    /// A matrix whose boxes can be clipped at any row. Too many rows, or none, make a stride that TMA refuses.
    pub fn ragged(matrix: Matrix, [columns, rows]: [i32; 2]) -> Self {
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

    pub fn suits_tma(&self) -> bool {
        let is_usable =
            |&(extent, stride): &(i64, i64)| extent == 1 || (extent > 1 && (1..MAX_STRIDE).contains(&stride));
        self.matrix.aligned != 0 && self.columns > 0 && self.axes.iter().all(is_usable)
    }

    /// Boxes with rows of 128 bytes are swizzled, and narrower ones are not. The driver makes no map on a thread
    /// without a current context, so this asks for one.
    pub fn tensor_map(&self, current: &Current, box_shape: [u32; 2]) -> Result<sys::CUtensorMap> {
        self.promoted_map(current, box_shape, sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B)
    }

    /// The same, with the size of the pieces in which L2 fetches the tensor.
    pub fn promoted_map(
        &self,
        _current: &Current,
        [box_columns, box_rows]: [u32; 2],
        promotion: sys::CUtensorMapL2promotion,
    ) -> Result<sys::CUtensorMap> {
        let mut map = UNUSED_MAP;
        let [rows, matrices, extra] = self.axes.map(|(extent, _)| extent as u64);
        // The stride of an axis that never steps only has to be legal.
        let strides = self.axes.map(|(_, stride)| stride.max(16) as u64);
        let (element_bytes, element) = match self.matrix.column_stride {
            1 => (1, sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8),
            _ => (2, sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16),
        };
        let swizzle = match box_columns * element_bytes {
            128 => sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            _ => sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
        };
        // SAFETY: the driver only reads the arrays, which have the lengths for four axes, and fills `map`.
        let status = unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                element,
                4,
                self.matrix.data as *mut _,
                [self.columns as u64, rows, matrices, extra].as_ptr(),
                strides.as_ptr(),
                [box_columns, box_rows, 1, 1].as_ptr(),
                [1; 4].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                promotion,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        check(status, "describing a tensor to TMA")?;
        Ok(map)
    }
}

pub(crate) const UNUSED_MAP: sys::CUtensorMap = sys::CUtensorMap { opaque: [0; 16] };
