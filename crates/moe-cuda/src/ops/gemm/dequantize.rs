//! Quantised weights as a dense tensor.

use moe_core::Result;
use moe_core::contract::DequantizeRequest;
use moe_core::internal::Format;

use super::formats::{DECODER_HEADER, StoredWeights, with_layout};
use crate::Cuda;
use crate::jit::{Kernel, Program, cuda_struct, source};
use crate::ops::arguments::{Matrix, byte_stride};
use crate::runtime::launch::blocks_for_warps;

cuda_struct! {
    pub(super) struct Dequantization {
        out: Matrix,
        codes: Matrix,
        scales: Matrix,
        out_stride: i64,
        codes_stride: i64,
        scales_stride: i64,
        matrices: i32,
        rows: i32,
        columns: i32,
        rows_per_scale_log2: i32,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Dequantize {
    pub format: Format,
    pub is_repacked: bool,
}

impl Kernel for Dequantize {
    type Parameters = (Dequantization,);

    fn program(self) -> Program {
        with_layout(
            Program::new(source!("gemm/dequantize.cu"), c"dequantize").headers(&[DECODER_HEADER]),
            self.format,
            self.is_repacked,
        )
    }
}

pub(super) fn launch(cuda: &Cuda, request: DequantizeRequest<'_, Cuda>) -> Result<()> {
    let (arguments, out) = (cuda.arguments("dequantize"), request.out.view());
    let StoredWeights { format, is_repacked, planes: [codes, scales], matrix_strides, rows_per_scale_log2 } =
        StoredWeights::new(arguments, request.weights)?;
    let [matrices, rows, columns] = [0, 1, 2].map(|axis| out.shape()[axis]);
    let problem = Dequantization {
        out: arguments.matrix("out", out)?,
        codes,
        scales,
        out_stride: byte_stride(out, 0),
        codes_stride: matrix_strides[0],
        scales_stride: matrix_strides[1],
        matrices: matrices as i32,
        rows: rows as i32,
        columns: columns as i32,
        rows_per_scale_log2,
    };
    let kernel = Dequantize { format, is_repacked };
    // SAFETY: the core checked the shapes, and `StoredWeights` the alignment.
    unsafe { cuda.launch(kernel, blocks_for_warps(matrices * rows), (problem,)) }
}
