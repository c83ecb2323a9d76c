//! Fused attention: turns a request into the launches of its plan.

mod kernels;
mod plan;
mod schedule;

use cudarc::driver::sys::{CUtensorMap, CUtensorMapL2promotion};
use moe_core::{Result, View, ViewMut};
use moe_sparse::contract::{AttentionBackwardRequest, AttentionInputs, AttentionLines, AttentionRequest};

use super::operands::{Index, Stack};
use crate::Cuda;
use crate::ops::arguments::{Arguments, byte_stride};
use crate::ops::{ClearCounters, tensor_map};
use crate::runtime::context::Current;
#[cfg(test)]
pub(super) use kernels::programs;
use kernels::{Attention, AttentionMaps, Merge};
pub(super) use plan::scratch;
use plan::{Choice, Loads, Step};

/// The columns and the rows that TMA loads at a time.
const BOX: [u32; 2] = [64, 64];

pub(super) fn forward(cuda: &Cuda, request: AttentionRequest<'_, Cuda>) -> Result<()> {
    let AttentionRequest { out, log_sum_exp, inputs, scratch, .. } = request;
    let arguments = cuda.arguments("fused_attention");
    let out = Stack::new(arguments, "out", out.view())?;
    let call = Call {
        arguments,
        inputs,
        transposed: None,
        // The forward pass reads only the first of its own sides, and writes only the second of its results.
        grad_out: inputs.queries,
        out,
        log_sum_exp: log_sum_exp.view(),
        results: [[out; 2]; 2],
    };
    call.run(cuda, &scratch)
}

pub(super) fn backward(cuda: &Cuda, request: AttentionBackwardRequest<'_, Cuda>) -> Result<()> {
    let arguments = cuda.arguments("fused_attention_backward");
    let gradient = |view: &ViewMut<'_, Cuda>| Stack::new(arguments, "gradients", view.view());
    let call = Call {
        arguments,
        inputs: request.inputs,
        transposed: Some(request.transposed),
        grad_out: request.grad_out,
        out: Stack::new(arguments, "out", request.out)?,
        log_sum_exp: request.log_sum_exp,
        results: [
            [gradient(&request.grad_queries)?; 2],
            [gradient(&request.grad_keys)?, gradient(&request.grad_values)?],
        ],
    };
    call.run(cuda, &request.scratch)
}

/// Either request.
struct Call<'a> {
    arguments: Arguments<'a>,
    inputs: AttentionInputs<'a, Cuda>,
    transposed: Option<AttentionLines<'a, Cuda>>,
    grad_out: View<'a, Cuda>,
    out: Stack,
    log_sum_exp: View<'a, Cuda>,
    /// Of the passes that own the queries, and of the transposed ones.
    results: [[Stack; 2]; 2],
}

/// The key side and the value side of the queries, or of the keys.
struct Sides {
    stacks: [Stack; 2],
    tensors: [tensor_map::Tensor; 2],
}

impl Sides {
    fn new(arguments: Arguments<'_>, named: [(&str, View<'_, Cuda>); 2]) -> Result<Self> {
        let [keys, values] = named.map(|(name, view)| {
            let axes = [2, 1, 0].map(|axis| (view.shape()[axis] as i64, byte_stride(view, axis)));
            let tensor = tensor_map::Tensor::new(arguments.matrix(name, view)?, view.shape()[3] as i32, axes);
            Result::Ok((Stack::new(arguments, name, view)?, tensor))
        });
        let (keys, values) = (keys?, values?);
        Ok(Self { stacks: [keys.0, values.0], tensors: [keys.1, values.1] })
    }

    fn maps(&self, current: &Current) -> Result<[CUtensorMap; 2]> {
        // What follows a row of a narrow head may be another head's.
        let promotion = CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
        let [keys, values] = &self.tensors;
        Ok([keys.promoted_map(current, BOX, promotion)?, values.promoted_map(current, BOX, promotion)?])
    }
}

impl Call<'_> {
    fn run(self, cuda: &Cuda, scratch: &[ViewMut<'_, Cuda>]) -> Result<()> {
        let Self { arguments, inputs, .. } = self;
        let sides = [
            Sides::new(arguments, [("queries", inputs.queries), ("gradient", self.grad_out)])?,
            Sides::new(arguments, [("keys", inputs.keys), ("values", inputs.values)])?,
        ];
        let shape = inputs.shape(self.transposed);
        let steps = plan::steps(cuda, shape, self.loads(&sides));
        let address = |slot: usize| arguments.address("scratch", scratch[slot].view());
        let counter = address(0)?;
        let shared = Attention {
            out: self.out,
            log_sum_exp: arguments.address("log_sum_exp", self.log_sum_exp)?,
            statistics: [address(1)?, address(2)?],
            partials: [address(3)?, address(4)?],
            partial_log_sum_exp: address(5)?,
            widths: [shape.key_width as i32, shape.value_width as i32],
            heads: shape.heads as i32,
            group: (shape.heads / shape.key_heads) as i32,
            queries: inputs.queries.shape()[2] as i32,
            causal: inputs.causal.into(),
            scale: inputs.scale,
            ..Attention::default()
        };
        let current = cuda.context.enter()?;
        let maps = match steps[0].kernel {
            Choice::Sm90(_) => [sides[0].maps(&current)?, sides[1].maps(&current)?],
            _ => [[tensor_map::UNUSED_MAP; 2]; 2],
        };
        steps.iter().try_for_each(|step| prepare(cuda, arguments, step))?;

        if steps.iter().any(Step::needs_counter) {
            // SAFETY: the scratch has this one word. Each launch leaves it at zero for the next.
            unsafe { cuda.launch(ClearCounters, 1, (counter, 1))? };
        }
        for Step { common, kernel, lines, schedule, blocks, merge_blocks } in steps {
            let (own, streamed) = if common.pass.is_transposed() { (1, 0) } else { (0, 1) };
            let problem = Attention {
                own: sides[own].stacks,
                streamed: sides[streamed].stacks,
                results: self.results[own],
                ..shared
            };
            let index = Index::new(arguments, lines.index, shape.batch)?;
            let order = if schedule.is_by_head() { lines.by_head } else { lines.longest_first };
            let schedule = schedule.argument(arguments.address("pattern", order)?, counter);
            let maps = AttentionMaps { own: maps[own], streamed: maps[streamed] };
            // SAFETY: the core checked the shapes, the pattern and its orders are valid, and `plan::scratch` covers
            // these steps. A kernel is `aligned` only if every tensor is.
            unsafe {
                match kernel {
                    Choice::Sm90(kernel) => cuda.launch(kernel, blocks, (problem, index, schedule, maps))?,
                    Choice::Tiled(kernel) => cuda.launch(kernel, blocks, (problem, index, schedule))?,
                    Choice::Rows(kernel) => cuda.launch(kernel, blocks, (problem, index, schedule))?,
                }
                cuda.launch(Merge(common), merge_blocks, (problem, index, schedule))?;
            }
        }
        Ok(())
    }

    fn loads(&self, sides: &[Sides; 2]) -> Loads {
        let inputs = sides.iter().flat_map(|sides| &sides.stacks);
        if !inputs.chain(self.results.as_flattened()).chain([&self.out]).all(Stack::is_aligned) {
            Loads::ByElement
        } else if sides.iter().flat_map(|sides| &sides.tensors).all(tensor_map::Tensor::suits_tma) {
            Loads::ByTma
        } else {
            Loads::Aligned
        }
    }
}

/// Does all that could fail before the first launch, so that a refused call leaves its outputs untouched.
fn prepare(cuda: &Cuda, arguments: Arguments<'_>, step: &Step<'_>) -> Result<()> {
    if step.schedule.items().max(step.blocks) > i32::MAX as usize {
        return Err(arguments.unsupported("`queries` or `keys` with 2^31 rows of blocks in all"));
    }
    if step.merge_blocks > 0 {
        cuda.load(Merge(step.common))?;
    }
    match step.kernel {
        Choice::Sm90(kernel) => cuda.load(kernel),
        Choice::Tiled(kernel) => cuda.load(kernel),
        Choice::Rows(kernel) => cuda.load(kernel),
    }
}
