//! Fused attention. steps.wgsl explains own and streamed rows, sides and strips.

use moe_core::contract::Device;
use moe_core::{DType, Layout, Result, View};
use moe_sparse::contract::{
    AttentionBackwardRequest, AttentionInputs, AttentionLines, AttentionRequest, AttentionShape,
};

use crate::Wgpu;
use crate::launch::Launch;
use crate::shader::sources;

/// The 4 x 4 matrices of own rows that a workgroup keeps: half of the memory that every device has for it.
const OWN_MATRICES: usize = 128;
/// With fewer bindings than this, a kernel does without the order of the lines, to leave one more for a tensor.
const MANY_BINDINGS: u32 = 16;

const BACKWARD: &str = "fused_attention_backward";

type Named<'a> = (&'static str, View<'a, Wgpu>);

/// A launch of steps.wgsl.
struct Pass<'a, 'o> {
    inputs: AttentionInputs<'a, Wgpu>,
    lines: AttentionLines<'a, Wgpu>,
    is_transposed: bool,
    /// One side in the forward pass, and otherwise two.
    own: &'o [Named<'a>],
    streamed: [Named<'a>; 2],
}

impl<'a> Pass<'a, '_> {
    /// `launch` has the kernel, with its results and its other operands.
    fn run(self, wgpu: &Wgpu, launch: Launch<'a>) -> Result<()> {
        let Self { inputs, lines, is_transposed, own, streamed } = self;
        let (shape, index) = (inputs.shape(None), lines.index);
        let lanes = shape.key_width.max(shape.value_width).div_ceil(4).next_power_of_two().max(16);
        let strips = (OWN_MATRICES / lanes.max(32) / own.len()).min(index.block.div_ceil(4));
        let sharing_heads = if index.heads == 1 { own[0].1.shape()[1] } else { 1 };
        let copies = shape.batch * sharing_heads;
        let has_order = wgpu.context.limits.max_storage_buffers_per_shader_stage >= MANY_BINDINGS;
        let sides = ["own_key_side", "own_value_side"].into_iter().zip(own);
        let sides = sides.chain(["streamed_key_side", "streamed_value_side"].into_iter().zip(&streamed));
        sides
            .fold(launch, |launch, (name, &(argument, view))| launch.input(name, view).called(argument))
            .with(sources!["sparse/attention/steps", "common/slices"])
            .input("offsets", index.offsets)
            .called("pattern")
            .input("columns", index.columns)
            .input("longest_first", has_order.then_some(lines.longest_first))
            .quads(
                &[
                    "own_key_side",
                    "own_value_side",
                    "streamed_key_side",
                    "streamed_value_side",
                    "key_result",
                    "value_result",
                ],
                true,
            )
            .constant("TRANSPOSED", is_transposed)
            .size("OWN_SIDES", own.len())
            .size("LANES", lanes)
            .size("STRIPS", strips)
            .unrolled("$strip", strips)
            .number("block", index.block)
            .number("head_rows", index.rows)
            .number("layouts", index.heads)
            .number("sharing_heads", sharing_heads)
            .number("copies", copies)
            .number("group", shape.heads / shape.key_heads)
            .number("key_width", shape.key_width)
            .number("value_width", shape.value_width)
            .flag("causal", inputs.causal)
            .float("scale", inputs.scale)
            .run(lines.falling_lengths.len() * copies * index.block.div_ceil(4 * strips))
    }
}

/// The backward pass needs the two statistics of each query.
pub(super) fn scratch(shape: AttentionShape<'_, Wgpu>) -> Result<Vec<Layout>> {
    let statistics = [shape.batch, shape.heads, shape.lines.index.rows * shape.lines.index.block, 2];
    shape.transposed.iter().map(|_| Layout::contiguous(DType::F32, &statistics)).collect()
}

/// With a last axis of one element, as the shaders take it.
fn with_four_axes(log_sum_exp: View<'_, Wgpu>) -> Result<View<'_, Wgpu>> {
    log_sum_exp.reshape(&[log_sum_exp.shape(), &[1]].concat())
}

pub(super) fn forward(wgpu: &Wgpu, request: AttentionRequest<'_, Wgpu>) -> Result<()> {
    let AttentionRequest { out, log_sum_exp, inputs, .. } = request;
    let launch = wgpu
        .launch("fused_attention", sources!["sparse/attention/forward"])
        .output("value_result", out.view())
        .called("out")
        .output("log_sum_exp", with_four_axes(log_sum_exp.view())?);
    let (own, streamed) =
        (&[("queries", inputs.queries)], [("keys", inputs.keys), ("values", inputs.values)]);
    Pass { inputs, lines: inputs.lines, is_transposed: false, own, streamed }.run(wgpu, launch)
}

pub(super) fn backward(wgpu: &Wgpu, request: AttentionBackwardRequest<'_, Wgpu>) -> Result<()> {
    let (inputs, statistics) = (request.inputs, request.scratch[0].view());
    let [batch, heads, rows, width] = std::array::from_fn(|axis| request.out.shape()[axis]);
    let queries = [("queries", inputs.queries), ("gradient", request.grad_out)];
    let keys = [("keys", inputs.keys), ("values", inputs.values)];
    let launch = |key_result, value_result| {
        wgpu.launch(BACKWARD, sources!["sparse/attention/backward"])
            .input("statistics", statistics)
            .called("scratch")
            .output("key_result", key_result)
            .called("gradients")
            .output("value_result", value_result)
            .called("gradients")
    };
    wgpu.batch(|| {
        wgpu.launch(BACKWARD, sources!["sparse/attention/statistics"])
            .input("out", request.out)
            .input("grad_out", request.grad_out)
            .called("gradient")
            .quads(&["out", "grad_out"], true)
            .input("log_sum_exp", with_four_axes(request.log_sum_exp)?)
            .output("statistics", statistics)
            .called("scratch")
            .number("heads", heads)
            .number("width", width)
            .run_flat(batch * heads, rows)?;
        Pass { inputs, lines: inputs.lines, is_transposed: false, own: &queries, streamed: keys }
            .run(wgpu, launch(request.grad_queries.view(), None))?;
        Pass { inputs, lines: request.transposed, is_transposed: true, own: &keys, streamed: queries }
            .run(wgpu, launch(request.grad_keys.view(), Some(request.grad_values.view())))
    })
}
