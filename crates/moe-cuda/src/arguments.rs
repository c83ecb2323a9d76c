//! Views as the kernels take them. Each `repr(C)` struct mirrors the one of its name in `kernels/`.

use std::ops::Range;

use moe_core::contract::Runs;
use moe_core::{DType, Error, ErrorKind, Groups, Packing, Result, View};

use crate::Cuda;
use crate::permute::Plan;

/// The value of `DType` in prelude.cuh; `None` is `ANY`.
pub(crate) fn dtype_code(dtype: Option<DType>) -> i32 {
    use DType::*;
    let order = [F32, F16, BF16, F8E4M3, F8E5M2, U8, I16, I32, I64];
    order.iter().position(|&known| Some(known) == dtype).unwrap_or(order.len()) as i32
}

/// Those that the kernels know, in the order of runs.cuh.
pub(crate) const PACKINGS: [Packing; 5] =
    [Packing::Fp8, Packing::Mxfp4, Packing::Q8_0, Packing::Q4K, Packing::Q6K];

/// The value of `Packing` in runs.cuh.
pub(crate) fn packing_code(packing: Packing) -> Option<usize> {
    PACKINGS.iter().position(|&known| known == packing).map(|index| dtype_code(None) as usize + 1 + index)
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Matrix {
    pub data: u64,
    pub row_stride: i64,
    pub column_stride: i64,
    pub dtype: i32,
    pub aligned: i32,
}

/// `Groups` of groups.cuh.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct GroupTable {
    pub starts: u64,
    pub lengths: u64,
    pub count: i32,
    pub rows: i32,
}

impl GroupTable {
    /// The groups `local`, which must be among these.
    fn narrow(self, local: Range<usize>) -> Self {
        let skipped = (local.start * size_of::<i32>()) as u64;
        Self {
            starts: self.starts + skipped,
            lengths: self.lengths + skipped,
            count: local.len() as i32,
            ..self
        }
    }
}

/// Makes the arguments of one op, refusing memory of another device.
#[derive(Clone, Copy)]
pub(crate) struct Arguments<'a> {
    cuda: &'a Cuda,
    op: &'static str,
}

impl Cuda {
    pub(crate) fn arguments(&self, op: &'static str) -> Arguments<'_> {
        Arguments { cuda: self, op }
    }
}

/// The step along an axis in bytes; zero where the axis never steps.
pub(crate) fn byte_stride(view: View<'_, Cuda>, axis: usize) -> i64 {
    if view.shape()[axis] > 1 { (view.layout().strides()[axis] * view.dtype().size()) as i64 } else { 0 }
}

impl Arguments<'_> {
    pub fn address(self, name: &str, view: View<'_, Cuda>) -> Result<u64> {
        Ok(self.cuda.address_of(self.op, name, view.memory())? + view.layout().byte_offset() as u64)
    }

    /// The last two axes of `view`; a vector is one row. It is `aligned` only if all its matrices are.
    pub fn matrix(self, name: &str, view: View<'_, Cuda>) -> Result<Matrix> {
        let (data, last, size) =
            (self.address(name, view)?, view.shape().len() - 1, view.dtype().size() as i64);
        let column_stride = if view.shape()[last] > 1 { byte_stride(view, last) } else { size };
        let row_stride = if last > 0 { byte_stride(view, last - 1) } else { 0 };
        let aligned = column_stride == size
            && data % 16 == 0
            && (0..last).all(|axis| byte_stride(view, axis) % 16 == 0);
        Ok(Matrix {
            data,
            row_stride,
            column_stride,
            dtype: dtype_code(Some(view.dtype())),
            aligned: aligned.into(),
        })
    }

    /// A null matrix if there is no view.
    pub fn optional(self, name: &str, view: Option<View<'_, Cuda>>) -> Result<Matrix> {
        view.map_or(Ok(Matrix::default()), |view| self.matrix(name, view))
    }

    pub fn groups(self, groups: &Groups<Cuda>) -> Result<GroupTable> {
        let (starts, lengths) =
            (self.address("groups", groups.starts())?, self.address("groups", groups.lengths())?);
        Ok(GroupTable { starts, lengths, count: groups.count() as i32, rows: groups.rows() as i32 })
    }

    /// The groups `local` of `runs`, and the plan that finds their rows.
    pub fn runs(self, runs: Runs<'_, Cuda>, local: Range<usize>) -> Result<(GroupTable, Plan)> {
        Ok(match runs {
            Runs::Groups(groups) => (self.groups(groups)?.narrow(local), Plan::identity(0)),
            Runs::Gathered(routing) => {
                (self.groups(routing.groups())?.narrow(local), Plan::new(self, routing)?)
            }
            Runs::Even { rows, count } if local == (0..count) => (
                GroupTable { starts: 0, lengths: 0, count: count as i32, rows: rows as i32 },
                Plan::identity(0),
            ),
            Runs::Even { .. } => return Err(self.unsupported("a shard of even groups")),
        })
    }

    /// For a variant that the core has gained since this back end was written.
    pub fn unsupported(self, what: &str) -> Error {
        Error::new(ErrorKind::Unsupported, self.op, format!("the CUDA back end does not support {what}"))
    }
}
