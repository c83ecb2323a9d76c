//! Quantised weights as a dense tensor.

use moe_core::contract::DequantizeRequest;
use moe_core::internal::Format;
use moe_core::{Result, Weights};

use super::formats::{DECODER_HEADER, planes, with_format};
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
pub(super) struct Dequantize(pub Format);

impl Kernel for Dequantize {
    type Parameters = (Dequantization,);

    fn program(self) -> Program {
        with_format(
            Program::new(source!("gemm/dequantize.cu"), c"dequantize").headers(&[DECODER_HEADER]),
            self.0,
        )
    }
}

pub(super) fn launch(cuda: &Cuda, request: DequantizeRequest<'_, Cuda>) -> Result<()> {
    let (arguments, out) = (cuda.arguments("dequantize"), request.out.view());
    let Weights::Packed(packed) = request.weights else { return Err(arguments.unsupported("these weights")) };
    let ([codes, scales], [matrices, rows, columns]) = (planes(arguments, packed)?, packed.stored_shape());
    let problem = Dequantization {
        out: arguments.matrix("out", out)?,
        codes,
        scales,
        out_stride: byte_stride(out, 0),
        codes_stride: byte_stride(packed.codes(), 0),
        scales_stride: byte_stride(packed.scales(), 0),
        matrices: matrices as i32,
        rows: rows as i32,
        columns: columns as i32,
        rows_per_scale_log2: packed.rows_per_scale().ilog2() as i32,
    };
    let kernel = Dequantize(Format::of(packed.packing()));
    // SAFETY: the core checked the shapes, and `planes` the alignment.
    unsafe { cuda.launch(kernel, blocks_for_warps(matrices * rows), (problem,)) }
}
