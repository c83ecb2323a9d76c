//! Rows with their columns in each group's own order, for weights that are stored so.

use moe_core::Result;
use moe_core::contract::ReorderRequest;

use crate::Cuda;
use crate::jit::{Program, fixed_kernel, source};
use crate::ops::arguments::{GroupTable, Matrix};
use crate::runtime::launch::blocks_for_warps;

/// The columns that a warp takes.
const CHUNK: usize = 256;

fixed_kernel!(
    pub(super) ReorderColumns(Matrix, Matrix, u64, GroupTable, u64, i32, i32, i32) =
        Program::new(source!("gemm/reorder_columns.cu"), c"reorder_columns").expect("CHUNK", CHUNK)
);

pub(super) fn launch(cuda: &Cuda, request: ReorderRequest<'_, Cuda>) -> Result<()> {
    let ReorderRequest { out, x, order, runs, add, .. } = request;
    let (arguments, columns) = (cuda.arguments("reorder_columns"), x.shape()[1]);
    let (out, x) = (arguments.matrix("out", out.view())?, arguments.matrix("x", x)?);
    let (order, (groups, plan)) =
        (arguments.address("order", order)?, arguments.runs(runs, 0..runs.count())?);
    let blocks = blocks_for_warps(groups.rows as usize * columns.div_ceil(CHUNK));
    let parameters = (out, x, order, groups, plan.pair_of_row, plan.top_k.max(1), columns as i32, add.into());
    // SAFETY: the core checked the shapes and that each order is a permutation, and groups lie within their rows.
    unsafe { cuda.launch(ReorderColumns, blocks, parameters) }
}
