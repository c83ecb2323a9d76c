//! The router and the planner.

use moe_core::contract::{Choices, PlanRequest, RoutingOps, Score, TopKRequest};
use moe_core::{GroupScore, Result};

use crate::Cuda;
use crate::arguments::Matrix;
use crate::kernel::Kernel;
use crate::launch::{blocks_for_warps, launch};

/// A tile of the planner is a multiple of its block's threads.
const TILE_STEP: usize = 1024;
/// Every block reads every tile's histogram, so more tiles would cost more than they gain.
const MAX_TILES: usize = 128;
/// Up to this many pairs and rows, one block alone is faster than two launches.
const ONE_TILE: usize = 4096;

#[repr(C)]
#[derive(Clone, Copy)]
struct Gate {
    experts: i32,
    top_k: i32,
    is_sigmoid: i32,
    renormalize: i32,
    ranks_by_logit: i32,
    group_count: i32,
    kept_groups: i32,
    best_two: i32,
    scale: f32,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Problem {
    choices: Matrix,
    row_of_pair: u64,
    pair_of_row: u64,
    starts: u64,
    lengths: u64,
    counts: u64,
    histograms: u64,
    pairs: i32,
    top_k: i32,
    experts: i32,
    rows: i32,
    tile_pairs: i32,
    max_pairs: i32,
    multiple: i32,
    capacity: i32,
}

fn max_tiles(pairs: usize) -> usize {
    pairs.div_ceil(TILE_STEP).clamp(1, MAX_TILES)
}

impl RoutingOps for Cuda {
    fn top_k(&self, request: TopKRequest<'_, Self>) -> Result<()> {
        let arguments = self.arguments("top_k");
        let (tokens, groups) = (request.logits.shape()[0], request.rule.groups);
        let gate = Gate {
            experts: request.logits.shape()[1] as i32,
            top_k: request.experts.shape()[1] as i32,
            is_sigmoid: match request.rule.score {
                Score::Softmax => 0,
                Score::Sigmoid => 1,
                _ => return Err(arguments.unsupported("this score")),
            },
            renormalize: request.rule.renormalize.into(),
            ranks_by_logit: request.ranks_by_logit().into(),
            group_count: groups.map_or(0, |groups| groups.count as i32),
            kept_groups: groups.map_or(0, |groups| groups.keep as i32),
            best_two: match groups.map(|groups| groups.score) {
                None | Some(GroupScore::Best) => 0,
                Some(GroupScore::BestTwo) => 1,
                _ => return Err(arguments.unsupported("this group score")),
            },
            scale: request.rule.scale,
        };
        let ids = arguments.matrix("experts", request.experts.view())?;
        let weights = arguments.matrix("weights", request.weights.view())?;
        let (logits, bias) =
            (arguments.matrix("logits", request.logits)?, arguments.optional("bias", request.bias)?);
        let kernel = Kernel::TopK { logits: request.logits.dtype(), grouped: groups.is_some() };
        // SAFETY: the parameters are those of top_k.cu, and the core checked the shapes and the gate.
        unsafe {
            launch!(self, kernel, blocks_for_warps(tokens), ids, weights, logits, bias, gate, tokens as i32)
        }
    }

    fn plan_scratch_length(&self, pairs: usize, experts: usize) -> usize {
        max_tiles(pairs) * experts
    }

    fn plan(&self, request: PlanRequest<'_, Self>) -> Result<()> {
        let arguments = self.arguments("routing");
        let (Choices::Ids(choices) | Choices::Mask(choices)) = request.choices else {
            return Err(arguments.unsupported("this kind of choices"));
        };
        let (pairs, rows) = (request.row_of_pair.shape()[0], request.pair_of_row.shape()[0]);
        let alone = pairs.max(rows) <= ONE_TILE;
        let tiles = if alone { 1 } else { max_tiles(pairs) };
        let tile_pairs = pairs.div_ceil(tiles).max(1).next_multiple_of(TILE_STEP);
        let tiles = pairs.div_ceil(tile_pairs).max(1);
        let problem = Problem {
            choices: arguments.matrix("ids", choices)?,
            row_of_pair: arguments.address("routing", request.row_of_pair.view())?,
            pair_of_row: arguments.address("routing", request.pair_of_row.view())?,
            starts: arguments.address("routing", request.starts.view())?,
            lengths: arguments.address("routing", request.lengths.view())?,
            counts: arguments.address("routing", request.counts.view())?,
            histograms: if alone { 0 } else { arguments.address("routing", request.scratch.view())? },
            pairs: pairs as i32,
            top_k: choices.shape()[1] as i32,
            experts: request.counts.shape()[0] as i32,
            rows: rows as i32,
            tile_pairs: tile_pairs as i32,
            max_pairs: request.rule.max_pairs.map_or(pairs, |max_pairs| max_pairs.min(pairs)) as i32,
            multiple: request.rule.multiple as i32,
            capacity: request.rule.capacity.map_or(-1, |capacity| capacity as i32),
        };
        self.load(Kernel::PlacePairs)?;
        // SAFETY: the parameter is that of plan.cu. The scratch holds a histogram for each of `max_tiles` tiles,
        // and the core's bound on the rows covers every row that the kernel can compute.
        unsafe {
            launch!(self, Kernel::CountPairs, if alone { 0 } else { tiles }, problem)?;
            launch!(self, Kernel::PlacePairs, tiles, problem)
        }
    }
}
