//! The balance loss and the z-loss.

use std::ffi::CStr;

use moe_core::contract::{LossOps, LossesBackwardRequest, LossesRequest, ScoredTokens};
use moe_core::{DType, Layout, Result};

use crate::Cuda;
use crate::jit::{Program, cuda_struct, fixed_kernel, source};
use crate::ops::arguments::{Arguments, Matrix};
use crate::ops::routing::{SCORES_HEADER, ScoreKind};
use crate::runtime::launch::blocks_for_warps;

const MAX_PARTS: usize = 256;
/// The tokens that a block scores before it adds them up.
const TOKENS_PER_ROUND: usize = 32;

cuda_struct! {
    pub(crate) struct Tokens {
        logits: Matrix,
        mask: Matrix,
        count: i32,
        experts: i32,
        score: ScoreKind,
    }
}

impl Tokens {
    fn new(arguments: Arguments<'_>, tokens: ScoredTokens<'_, Cuda>) -> Result<Self> {
        Ok(Self {
            logits: arguments.matrix("logits", tokens.logits)?,
            mask: arguments.optional("mask", tokens.mask)?,
            count: tokens.logits.shape()[0] as i32,
            experts: tokens.logits.shape()[1] as i32,
            score: ScoreKind::new(arguments, tokens.score)?,
        })
    }
}

fn program(entry: &'static CStr) -> Program {
    Program::new(source!("routing/losses.cu"), entry)
        .headers(&[SCORES_HEADER])
        .declare::<ScoreKind>()
        .expect("ROUND", TOKENS_PER_ROUND)
}

fixed_kernel!(SumLossParts(u64, u64, Tokens, Matrix, i32) = program(c"sum_loss_parts"));
fixed_kernel!(FinishLosses(u64, u64, u64, u64, u64, i32, i32, i32) = program(c"finish_losses"));
fixed_kernel!(LossesBackward(Matrix, Tokens, u64, f32, f32) = program(c"losses_backward"));

impl LossOps for Cuda {
    fn losses_scratch(&self, experts: usize) -> Result<Vec<Layout>> {
        [DType::I32, DType::F32]
            .into_iter()
            .map(|dtype| Layout::contiguous(dtype, &[MAX_PARTS, experts + 1]))
            .collect()
    }

    fn losses(&self, request: LossesRequest<'_, Self>) -> Result<()> {
        let (arguments, LossesRequest { losses, counts, sums, add, tokens, ids, scratch, .. }) =
            (self.arguments("router_losses"), request);
        let [part_counts, part_sums] = scratch.as_slice() else {
            return Err(arguments.unsupported("this scratch"));
        };
        let [losses, counts, sums, part_counts, part_sums] =
            [&losses, &counts, &sums, part_counts, part_sums]
                .map(|own| arguments.address("self", own.view()));
        let [losses, counts, sums, part_counts, part_sums] =
            [losses?, counts?, sums?, part_counts?, part_sums?];
        let (tokens, top_k, ids) =
            (Tokens::new(arguments, tokens)?, ids.shape()[1] as i32, arguments.matrix("ids", ids)?);
        let (parts, add) =
            ((tokens.count as usize).div_ceil(TOKENS_PER_ROUND).min(MAX_PARTS), i32::from(add));
        // SAFETY: the kernel checks each id. The core checked the shapes, and the scratch has a row for each block.
        unsafe {
            self.launch(SumLossParts, parts, (part_counts, part_sums, tokens, ids, top_k))?;
            self.launch(
                FinishLosses,
                1,
                (losses, counts, sums, part_counts, part_sums, parts as i32, tokens.experts, add),
            )
        }
    }

    fn losses_backward(&self, request: LossesBackwardRequest<'_, Self>) -> Result<()> {
        let (arguments, [balance, z]) = (self.arguments("router_losses"), request.factors);
        let (out, counts) =
            (arguments.matrix("out", request.out.view())?, arguments.address("self", request.counts)?);
        let tokens = Tokens::new(arguments, request.tokens)?;
        // SAFETY: the core checked the shapes.
        unsafe {
            self.launch(
                LossesBackward,
                blocks_for_warps(tokens.count as usize),
                (out, tokens, counts, balance, z),
            )
        }
    }
}

#[cfg(test)]
pub(super) fn programs() -> Vec<Program> {
    vec![Program::of(SumLossParts), Program::of(FinishLosses), Program::of(LossesBackward)]
}
