//! The inverse of repacking, for the formats that FP8 activations take.

use moe_core::Result;
use moe_core::contract::UnpackRequest;
use moe_core::internal::Format;

use super::formats::{DECODER_HEADER, with_format};
use super::repack::with_repacked_format;
use crate::Cuda;
use crate::jit::{Kernel, Program, source};
use crate::runtime::launch::blocks_for_threads;

pub(super) const FORMATS: [Format; 2] = [Format::Fp8, Format::Mxfp4];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Unpack(pub Format);

impl Kernel for Unpack {
    type Parameters = (u64, u64, u64, i32, i32, i32, i32, i32);

    fn program(self) -> Program {
        let program = Program::new(source!("repacked/unpack.cu"), c"unpack_codes").headers(&[DECODER_HEADER]);
        with_repacked_format(with_format(program, self.0), "RepackedFormat", self.0)
    }
}

pub(super) fn launch(cuda: &Cuda, request: UnpackRequest<'_, Cuda>) -> Result<()> {
    let (arguments, UnpackRequest { codes, scales, weights, .. }) = (cuda.arguments("unpack"), request);
    let (format, shape, scale_rows) =
        (Format::of(weights.packing()), weights.stored_shape(), scales.shape()[1]);
    if !FORMATS.contains(&format) {
        return Err(arguments.unsupported(&format!("unpacking {}", weights.packing())));
    }
    let [matrices, rows, inputs] = shape.map(|size| size as i32);
    let parameters = (
        arguments.address("codes", codes.view())?,
        arguments.address("scales", scales.view())?,
        arguments.address("weights", weights.bytes())?,
        matrices,
        rows,
        inputs,
        scale_rows as i32,
        if scale_rows == shape[1] { 1 } else { moe_core::contract::SCALE_BLOCK as i32 },
    );
    // SAFETY: both planes are new, and have the shapes that they had before `repack` wrote the weights.
    unsafe {
        cuda.launch(Unpack(format), blocks_for_threads(shape.iter().product::<usize>() / 2), parameters)
    }
}
