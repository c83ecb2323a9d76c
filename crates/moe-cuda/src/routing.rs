//! The router and the planner.

use moe_core::contract::{
    Bounds, Choices, GateRule, GroupsRequest, PlanOutputs, PlanRequest, PlanRule, RoutingOps, Score,
    SequencesRequest, TopKBackwardRequest, TopKRequest,
};
use moe_core::{DType, GroupScore, Result, RoutingSpec, ViewMut};

use crate::Cuda;
use crate::arguments::{Arguments, Matrix};
use crate::counting_sort::{Sizes, histograms_length};
use crate::kernel::{IndexKernel, Kernel};
use crate::launch::{blocks_for_threads, blocks_for_warps, launch};

/// What `route` of top_k.cu takes: a token for each of its warps, and the size of its table.
const MAX_ROUTED_TOKENS: usize = 16;
const MAX_ROUTED_PAIRS: usize = 128;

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
    sizes: Sizes,
    choices: Matrix,
    bins: Matrix,
    row_of_pair: u64,
    pair_of_row: u64,
    starts: u64,
    lengths: u64,
    counts: u64,
    first_positions: u64,
    top_k: i32,
    rows: i32,
}

/// `Choices` of plan.cu.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ChoiceKind {
    Ids,
    Mask,
    Sorted,
}

/// Whether a routing has the lists of pair_lists.cuh: only if a token's pairs are more than one of their windows.
pub(crate) fn has_lists(top_k: usize) -> bool {
    top_k > 16
}

impl Gate {
    fn new(arguments: Arguments<'_>, rule: GateRule, experts: usize, ranks_by_logit: bool) -> Result<Self> {
        Ok(Self {
            experts: experts as i32,
            top_k: rule.top_k as i32,
            is_sigmoid: is_sigmoid(arguments, rule.score)?,
            renormalize: rule.renormalize.into(),
            ranks_by_logit: ranks_by_logit.into(),
            group_count: rule.groups.map_or(0, |groups| groups.count as i32),
            kept_groups: rule.groups.map_or(0, |groups| groups.keep as i32),
            best_two: match rule.groups.map(|groups| groups.score) {
                None | Some(GroupScore::Best) => 0,
                Some(GroupScore::BestTwo) => 1,
                _ => return Err(arguments.unsupported("this group score")),
            },
            scale: rule.scale,
        })
    }
}

pub(crate) fn is_sigmoid(arguments: Arguments<'_>, score: Score) -> Result<i32> {
    match score {
        Score::Softmax => Ok(0),
        Score::Sigmoid => Ok(1),
        _ => Err(arguments.unsupported("this score")),
    }
}

impl Cuda {
    /// The lanes that share a token. Small teams waste fewer, but take longer unless the tokens fill the card.
    fn team_for(&self, tokens: usize, top_k: usize) -> usize {
        if tokens < 16 * self.context.multiprocessors { 32 } else { top_k.next_power_of_two().clamp(8, 32) }
    }

    /// The ids, the weights, the logits and the bias.
    fn top_k_arguments(&self, request: &TopKRequest<'_, Self>) -> Result<([Matrix; 4], Gate)> {
        let arguments = self.arguments("top_k");
        let matrices = [
            arguments.matrix("experts", request.experts.view())?,
            arguments.matrix("weights", request.weights.view())?,
            arguments.matrix("logits", request.logits)?,
            arguments.optional("bias", request.bias)?,
        ];
        Ok((
            matrices,
            Gate::new(arguments, request.rule, request.logits.shape()[1], request.ranks_by_logit())?,
        ))
    }
}

impl RoutingOps for Cuda {
    fn top_k(&self, request: TopKRequest<'_, Self>) -> Result<()> {
        let ([ids, weights, logits, bias], gate) = self.top_k_arguments(&request)?;
        let (tokens, grouped) = (request.logits.shape()[0], request.rule.groups.is_some());
        let team = if grouped { 32 } else { self.team_for(tokens, request.rule.top_k) };
        let kernel = Kernel::TopK { logits: request.logits.dtype(), grouped, team };
        // SAFETY: the parameters are those of top_k.cu, and the core checked the shapes and the gate.
        unsafe {
            launch!(
                self,
                kernel,
                blocks_for_threads(tokens * team),
                ids,
                weights,
                logits,
                bias,
                gate,
                tokens as i32
            )
        }
    }

    fn route(&self, top_k: TopKRequest<'_, Self>, out: PlanOutputs<'_, Self>, rule: PlanRule) -> Result<()> {
        let (tokens, pairs) = (top_k.logits.shape()[0], out.row_of_pair.shape()[0]);
        let is_packed = RoutingSpec::from(rule) == RoutingSpec::new(rule.experts);
        let is_few = tokens <= MAX_ROUTED_TOKENS && pairs <= MAX_ROUTED_PAIRS && !has_lists(top_k.rule.top_k);
        if !is_packed || !is_few || top_k.logits.dtype() != DType::F32 {
            return top_k.then_plan(self, out, rule);
        }
        let ([ids, weights, logits, bias], gate) = self.top_k_arguments(&top_k)?;
        let mut outputs = [0; 5];
        for (address, view) in
            outputs.iter_mut().zip([out.row_of_pair, out.pair_of_row, out.starts, out.lengths, out.counts])
        {
            *address = self.arguments("routing").address("routing", view.view())?;
        }
        let kernel = Kernel::Route { grouped: top_k.rule.groups.is_some() };
        // SAFETY: as in `top_k`. A packed plan has a row for each pair, and the pairs fit the kernel's table.
        unsafe { launch!(self, kernel, 1, ids, weights, logits, bias, gate, tokens as i32, outputs) }
    }

    fn limit_sequences(&self, request: SequencesRequest<'_, Self>) -> Result<()> {
        let (arguments, [sequences, pairs]) =
            (self.arguments("layer"), [0, 1].map(|axis| request.ids.shape()[axis]));
        let (out, ids) =
            (arguments.address("tape", request.out.view())?, arguments.address("tape", request.ids)?);
        let (kernel, blocks) =
            (Kernel::Index(IndexKernel::LimitSequences), blocks_for_warps(sequences * request.experts));
        let [sequences, pairs, experts, capacity] =
            [sequences, pairs, request.experts, request.capacity].map(|size| size as i32);
        // SAFETY: the parameters are those of index.cu, and both matrices are contiguous and of this shape.
        unsafe { launch!(self, kernel, blocks, out, ids, sequences, pairs, experts, capacity) }
    }

    fn top_k_backward(&self, request: TopKBackwardRequest<'_, Self>) -> Result<()> {
        let (arguments, tokens) = (self.arguments("top_k_backward"), request.logits.shape()[0]);
        let gate = Gate::new(arguments, request.rule, request.logits.shape()[1], true)?;
        let (out, base) = (
            arguments.matrix("out", request.out.view())?,
            arguments.optional("logits_gradient", request.base)?,
        );
        let (gradient, logits) =
            (arguments.matrix("gradient", request.gradient)?, arguments.matrix("logits", request.logits)?);
        let (ids, team) =
            (arguments.matrix("experts", request.experts)?, self.team_for(tokens, request.rule.top_k));
        let blocks = blocks_for_threads(tokens * team);
        // SAFETY: the parameters are those of top_k_backward.cu, which checks each id, and the core checked the shapes.
        unsafe {
            launch!(
                self,
                Kernel::TopKBackward { team },
                blocks,
                out,
                base,
                gradient,
                logits,
                ids,
                gate,
                tokens as i32
            )
        }
    }

    fn plan_scratch_length(&self, pairs: usize, experts: usize) -> usize {
        // The lists of pair_lists.cuh, where `first_positions` also are until those are made, and then the histograms.
        2 * pairs + histograms_length(pairs, experts)
    }

    fn plan(&self, request: PlanRequest<'_, Self>) -> Result<()> {
        let (arguments, rule) = (self.arguments("routing"), request.rule);
        let (kind, name, choices, bins) = match request.choices {
            Choices::Ids(ids) => (ChoiceKind::Ids, "ids", ids, None),
            Choices::Mask(mask) => (ChoiceKind::Mask, "mask", mask, None),
            Choices::Sorted { indices, bins } => (ChoiceKind::Sorted, "indices", indices, Some(bins)),
            _ => return Err(arguments.unsupported("this kind of choices")),
        };
        let address = |view: &ViewMut<'_, Self>| arguments.address("routing", view.view());
        let (pairs, rows) = (request.out.row_of_pair.shape()[0], request.out.pair_of_row.shape()[0]);
        let top_k = request.top_k;
        let first_positions = address(&request.out.scratch)?;
        let mut sizes = Sizes::new(pairs, rule.experts, rows, first_positions + 8 * pairs as u64);
        sizes.max_entries = pairs.min(rule.max_pairs.unwrap_or(pairs)) as i32;
        sizes.multiple = rule.multiple as i32;
        sizes.capacity = rule.capacity.map_or(-1, |capacity| capacity as i32);
        let problem = Problem {
            sizes,
            choices: arguments.matrix(name, choices)?,
            bins: arguments.optional("bins", bins)?,
            row_of_pair: address(&request.out.row_of_pair)?,
            pair_of_row: address(&request.out.pair_of_row)?,
            starts: address(&request.out.starts)?,
            lengths: address(&request.out.lengths)?,
            counts: address(&request.out.counts)?,
            first_positions,
            top_k: top_k as i32,
            rows: rows as i32,
        };
        // Loaded first, so that a failure leaves the routing whole.
        let kernels = [Kernel::CountPairs(kind), Kernel::PlacePairs(kind)];
        let (lists, tokens) = (has_lists(top_k).then_some(Kernel::ListPairs), pairs / top_k.max(1));
        kernels.iter().chain(&lists).try_for_each(|&kernel| self.load(kernel).map(drop))?;
        // SAFETY: the parameters are those of plan.cu, and the scratch has the length that we asked for.
        // The core's bound on the rows covers every row that the kernel can compute.
        unsafe {
            if kind == ChoiceKind::Sorted {
                (0..2i32).try_for_each(|step| {
                    launch!(self, Kernel::FindFirstPositions, pairs.div_ceil(1024), problem, step)
                })?;
            }
            sizes.launch(self, kernels, problem)?;
            let blocks = blocks_for_warps(tokens);
            lists.map_or(Ok(()), |kernel| {
                launch!(
                    self,
                    kernel,
                    blocks,
                    first_positions,
                    problem.row_of_pair,
                    tokens as i32,
                    problem.top_k
                )
            })
        }
    }

    fn groups(&self, request: GroupsRequest<'_, Self>) -> Result<()> {
        let (arguments, are_sizes) = (self.arguments("groups"), request.kind == Bounds::Sizes);
        let bounds = arguments.matrix(if are_sizes { "sizes" } else { "ends" }, request.bounds)?;
        let starts = arguments.address("groups", request.starts.view())?;
        let lengths = arguments.address("groups", request.lengths.view())?;
        let (kernel, count) = (Kernel::Index(IndexKernel::MakeGroups), request.bounds.shape()[0] as i32);
        // SAFETY: the parameters are those of index.cu, and all three vectors have `count` elements.
        unsafe {
            launch!(
                self,
                kernel,
                1,
                starts,
                lengths,
                bounds,
                count,
                request.rows as i32,
                i32::from(are_sizes)
            )
        }
    }
}
