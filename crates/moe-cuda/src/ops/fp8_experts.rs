//! The expert MLP with FP8 activations, in four launches. The tokens are quantised once. The first GEMM gathers them, and
//! activates and quantises its results. The second GEMM and the combine follow.

use moe_core::contract::{ExpertsInputs, ExpertsRequest, ExpertsShape, Runs, SCALE_BLOCK};
use moe_core::{DType, Layout, Result, ViewMut};

use crate::Cuda;
use crate::ops::fp8::{Order, quantize};
use crate::ops::gemm::{Product, Start};

/// The backward pass shares these buffers in order, so the large ones come where it has those of the same sizes.
pub(super) fn scratch(shape: ExpertsShape) -> Result<Vec<Layout>> {
    // Interleaved rows have whole blocks.
    let codes = |rows, columns: usize| {
        Layout::contiguous(DType::F8E4M3, &[rows, columns.next_multiple_of(SCALE_BLOCK)])
    };
    let ([_, token_scales], [_, scales]) = (shape.fp8_tokens()?, shape.fp8_rows_of(shape.width)?);
    let (tokens, activated) = (codes(shape.tokens, shape.hidden)?, codes(shape.rows, shape.width)?);
    Ok(vec![activated, shape.rows_of(shape.hidden)?, tokens, token_scales, scales])
}

pub(super) fn forward(cuda: &Cuda, request: ExpertsRequest<'_, Cuda>) -> Result<()> {
    let ExpertsRequest { mut out, add, pre_activation, inputs, scratch, .. } = request;
    let (arguments, ExpertsInputs { x, experts, weights, routing, .. }) = (cuda.arguments("experts"), inputs);
    let [activated, results, tokens, token_scales, scales] =
        Vec::from_iter(scratch.iter().map(ViewMut::view))[..]
    else {
        return Err(arguments.unsupported("this scratch"));
    };
    let (tokens, activated) =
        (tokens.narrow(1, 0, experts.hidden())?, activated.narrow(1, 0, experts.width())?);
    let product = |ends, weights, bias, runs| {
        Product::projection(arguments, ends, weights, bias, runs, 0..experts.count())
    };
    let mut first =
        product([activated, tokens], experts.gate_up(), experts.gate_up_bias(), Runs::Gathered(routing))?
            .activated(arguments, experts.activation(), pre_activation.as_ref().map(ViewMut::view))?
            .scaled(arguments, token_scales)?
            .quantizing(arguments, scales)?;
    let mut second =
        product([results, activated], experts.down(), experts.down_bias(), Runs::Groups(routing.groups()))?
            .scaled(arguments, scales)?;
    let expands = first.has_long_packed_groups(cuda) || second.has_long_packed_groups(cuda);
    let order =
        if first.is_mxfp4() && second.is_mxfp4() && !expands { Order::Interleaved } else { Order::Plain };
    (first.orders, second.orders) = ([order; 2], [order, Order::Plain]);

    quantize(cuda, arguments, [tokens, token_scales], x, order)?;
    if expands {
        // SAFETY: the first product does not use `results`.
        unsafe { first.launch_with_room((cuda, arguments), results)? };
        if let Some(halves) = second.in_halves((cuda, arguments), results)? {
            return halves.launch(cuda, |columns, results| {
                let out = out.view_mut().narrow(1, columns.start, columns.len())?;
                cuda.sum_rows(arguments, out.into(), results.into(), Some(weights), routing, add)
            });
        }
        second.launch(cuda)?;
    } else {
        // Without tokens there was no launch, so the kernel before the products may be the planner.
        let start = if x.layout().element_count() > 0 { Start::Early } else { Start::InTurn };
        first.launch_fp8(cuda, start)?;
        second.launch_fp8(cuda, start)?;
    }
    cuda.sum_rows(arguments, out.into(), results.into(), Some(weights), routing, add)
}
