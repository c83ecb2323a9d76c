//! Writing out the values of quantised weights, through the decoders of the matmul.

use moe_core::contract::Device;
use moe_core::{Packed, Result, View};

use super::problem::matrices_per_binding;
use super::weights::Quantized;
use crate::Wgpu;
use crate::launch::operand::has_quads;
use crate::shader::{Decoder, sources};

pub(super) const OP: &str = "dequantize";

/// Takes as many matrices at a time as have their values in one binding. Their codes are smaller, and so fit too.
pub(super) fn run<'a>(wgpu: &'a Wgpu, out: View<'a, Wgpu>, packed: Packed<'a, Wgpu>) -> Result<()> {
    let ([matrices, rows, columns], (codes, quantized)) = (packed.stored_shape(), Quantized::of(OP, packed)?);
    let in_quads = has_quads(codes) && quantized.decoder.is_none_or(Decoder::loads_quads);
    let at_once = matrices_per_binding(wgpu, out);
    let run_from = |first: usize| {
        let (count, mut part) = (at_once.min(matrices - first), quantized);
        part.scales = quantized.scales.narrow(0, first, count)?;
        wgpu.launch(OP, sources!["matmul/dequantize"])
            .input("right", codes.narrow(0, first, count)?)
            .called("weights")
            .with_weights(Some(part), in_quads)
            .output("out", out.narrow(0, first, count)?)
            .quads(&["right"], in_quads)
            .quads(&["out"], true)
            .size("LANES", 1)
            .number("height", rows)
            .number("columns", columns)
            .run_flat(count * rows, columns.div_ceil(4))
    };
    wgpu.batch(|| (0..matrices).step_by(at_once).try_for_each(run_from))
}
