//! Int8 activations. The rows are rounded into f32, for the usual kernels to multiply.

use moe_core::contract::INT8_BLOCK;
use moe_core::{Result, View};

use crate::Cuda;
use crate::jit::{Kernel, Program, source};
use crate::ops::arguments::Matrix;
use crate::ops::permute::blocks_for_items;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct RoundToInt8;

impl Kernel for RoundToInt8 {
    type Parameters = (Matrix, Matrix, i32, i32);

    fn program(self) -> Program {
        Program::new(source!("gemm/round_to_int8.cu"), c"round_to_int8").expect("INT8_BLOCK", INT8_BLOCK)
    }
}

pub(super) fn round(cuda: &Cuda, out: View<'_, Cuda>, x: View<'_, Cuda>) -> Result<()> {
    let (arguments, rows, columns) = (cuda.arguments("grouped_matmul"), x.shape()[0], x.shape()[1]);
    let parameters =
        (arguments.matrix("scratch", out)?, arguments.matrix("x", x)?, rows as i32, columns as i32);
    let blocks = blocks_for_items(rows * columns.div_ceil(INT8_BLOCK))?;
    // SAFETY: the core made `out` f32 in the shape of `x`, which is a wide float.
    unsafe { cuda.launch(RoundToInt8, blocks, parameters) }
}

#[cfg(test)]
pub(super) fn programs() -> Vec<Program> {
    vec![Program::of(RoundToInt8)]
}
