//! Rows and weights in E4M3, and rows in int8, with a scale for each block.

use moe_core::contract::{Device, INT8_BLOCK, QuantizeWeightsRequest, SCALE_BLOCK};
use moe_core::{Result, View};

use crate::Wgpu;
use crate::ops::matmul::matrices_per_binding;
use crate::shader::sources;

/// The codes of `x` and their `scales`. Without those, `out` gets the values that the codes stand for.
pub(super) fn rows<'a>(
    wgpu: &'a Wgpu,
    out: View<'a, Wgpu>,
    scales: Option<View<'a, Wgpu>>,
    x: View<'a, Wgpu>,
) -> Result<()> {
    let (rows, columns) = (x.shape()[0], x.shape()[1]);
    wgpu.launch("experts", sources!["quantize/rows", "common/fp8"])
        .size("SCALE_BLOCK", SCALE_BLOCK)
        .with_reductions()
        .input("x", x)
        .output("out", out)
        .output("scales", scales)
        .quads(&["x", "out"], true)
        .number("columns", columns)
        .run(rows * columns.div_ceil(SCALE_BLOCK))
}

/// Writes the values that the int8 codes of `x` stand for.
pub(super) fn round_to_int8<'a>(wgpu: &'a Wgpu, out: View<'a, Wgpu>, x: View<'a, Wgpu>) -> Result<()> {
    const THREADS: usize = 64;
    let (rows, columns) = (x.shape()[0], x.shape()[1]);
    wgpu.launch("experts", sources!["quantize/int8", "common/fp8"])
        .size("INT8_BLOCK", INT8_BLOCK)
        .size("THREADS", THREADS)
        .input("x", x)
        .output("out", out)
        .quads(&["x", "out"], true)
        .number("rows", rows)
        .number("columns", columns)
        .run((rows * columns.div_ceil(INT8_BLOCK)).div_ceil(THREADS))
}

/// Takes as many matrices at a time as fit one binding. Their codes are smaller, and so fit too.
pub(super) fn weights(wgpu: &Wgpu, request: QuantizeWeightsRequest<'_, Wgpu>) -> Result<()> {
    let QuantizeWeightsRequest { weights, codes, scales, transposed, .. } = &request;
    let [experts, rows, columns] = [0, 1, 2].map(|axis| weights.shape()[axis]);
    let at_once = matrices_per_binding(wgpu, *weights);
    let run_from = |first: usize| {
        let count = at_once.min(experts - first);
        let turned =
            |plane: usize| transposed.as_ref().map(|planes| planes[plane].view().narrow(0, first, count));
        wgpu.launch("quantize_weights", sources!["quantize/weights", "common/fp8"])
            .size("SCALE_BLOCK", SCALE_BLOCK)
            .with_reductions()
            .input("weights", weights.narrow(0, first, count)?)
            .output("codes", codes.view().narrow(0, first, count)?)
            .output("scales", scales.view().narrow(0, first, count)?)
            .output("transposed_codes", turned(0).transpose()?)
            .output("transposed_scales", turned(1).transpose()?)
            .quads(&["weights", "codes", "transposed_codes"], true)
            .number("height", rows)
            .number("columns", columns)
            .run(count * rows.div_ceil(SCALE_BLOCK) * columns.div_ceil(SCALE_BLOCK))
    };
    wgpu.batch(|| (0..experts).step_by(at_once).try_for_each(run_from))
}
