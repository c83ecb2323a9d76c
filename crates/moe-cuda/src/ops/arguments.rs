//! Views as the kernels take them.

use std::ops::Range;

use moe_core::contract::Runs;
use moe_core::{Error, ErrorKind, Groups, Result, Routing, View};

use crate::Cuda;
use crate::jit::{DTypeCode, cuda_struct};

cuda_struct! {
    #[derive(Default)]
    pub(crate) struct Matrix {
        pub data: u64,
        pub row_stride: i64,
        pub column_stride: i64,
        pub dtype: DTypeCode,
        pub aligned: i32,
    }
}

cuda_struct! {
    pub(crate) struct GroupTable {
        pub starts: u64,
        pub lengths: u64,
        pub count: i32,
        pub rows: i32,
    }
}

impl GroupTable {
    /// The groups `local`, which must be among these.
    pub fn narrow(self, local: Range<usize>) -> Self {
        let skipped = (local.start * size_of::<i32>()) as u64;
        Self {
            starts: self.starts + skipped,
            lengths: self.lengths + skipped,
            count: local.len() as i32,
            ..self
        }
    }
}

/// The pairs of a token that a warp takes at once: see common/pair_lists.cuh.
pub(crate) const LIST_WINDOW: usize = 16;

/// Whether a routing has lists of each token's kept pairs: only if its pairs are more than one window.
pub(crate) fn has_lists(top_k: usize) -> bool {
    top_k > LIST_WINDOW
}

cuda_struct! {
    /// A routing's maps between pairs and rows.
    pub(crate) struct Plan {
        pub row_of_pair: u64,
        pub pair_of_row: u64,
        pub lists: u64,
        pub tokens: i32,
        pub top_k: i32,
        pub rows: i32,
    }
}

impl Plan {
    /// Each of `rows` tokens has the one row of its own number.
    pub fn identity(rows: i32) -> Self {
        Self { row_of_pair: 0, pair_of_row: 0, lists: 0, tokens: rows, top_k: 1, rows }
    }

    pub fn pairs(&self) -> usize {
        self.tokens as usize * self.top_k as usize
    }

    pub fn new(arguments: Arguments<'_>, routing: &Routing<Cuda>) -> Result<Self> {
        Ok(Self {
            row_of_pair: arguments.address("routing", routing.row_of_pair())?,
            pair_of_row: arguments.address("routing", routing.pair_of_row())?,
            lists: if has_lists(routing.top_k()) {
                arguments.address("routing", routing.planner_scratch())?
            } else {
                0
            },
            tokens: routing.tokens() as i32,
            top_k: routing.top_k() as i32,
            rows: routing.rows() as i32,
        })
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
            dtype: DTypeCode::of(view.dtype()),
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
