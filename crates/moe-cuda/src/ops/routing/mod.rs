//! The router and the planner.

mod kernels;
pub(super) mod router;

use moe_core::contract::{
    Bounds, Choices, GateRule, GroupsRequest, PlanOutputs, PlanRequest, PlanRule, RouterRequest, RoutingOps,
    Score, SequencesRequest, TopKBackwardRequest, TopKRequest, WeighChoicesRequest,
};
use moe_core::{DType, GroupScore, Result, RoutingSpec, ViewMut};

use crate::Cuda;
use crate::ops::arguments::{Arguments, Matrix, has_lists};
use crate::ops::counting_sort::{self, Sizes, histograms_length};
use crate::runtime::launch::{blocks_for_threads, blocks_for_warps};
#[cfg(test)]
pub(super) use kernels::programs;
use kernels::{
    ChoiceKind, FindFirstPositions, Gate, LimitSequences, ListPairs, MAX_ROUTED_PAIRS, MAX_ROUTED_TOKENS,
    MakeGroups, PlanKernel, PlanProblem, Route, TopK, TopKBackward, WeighChoices,
};
pub(super) use kernels::{SCORES_HEADER, ScoreKind};

impl Gate {
    fn new(arguments: Arguments<'_>, rule: GateRule, experts: usize, ranks_by_logit: bool) -> Result<Self> {
        Ok(Self {
            experts: experts as i32,
            top_k: rule.top_k as i32,
            score: ScoreKind::new(arguments, rule.score)?,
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

impl ScoreKind {
    pub fn new(arguments: Arguments<'_>, score: Score) -> Result<Self> {
        match score {
            Score::Softmax => Ok(Self::Softmax),
            Score::Sigmoid => Ok(Self::Sigmoid),
            Score::SqrtSoftplus => Ok(Self::SqrtSoftplus),
            _ => Err(arguments.unsupported("this score")),
        }
    }
}

/// Whether each pair has a row, and there are no other rows.
fn is_unpadded(rule: PlanRule) -> bool {
    RoutingSpec::from(rule) == RoutingSpec::new(rule.experts)
}

impl Cuda {
    fn plan_outputs(&self, out: &PlanOutputs<'_, Self>) -> Result<kernels::PlanOutputs> {
        let address = |view: &ViewMut<'_, Self>| self.arguments("routing").address("routing", view.view());
        Ok(kernels::PlanOutputs {
            row_of_pair: address(&out.row_of_pair)?,
            pair_of_row: address(&out.pair_of_row)?,
            starts: address(&out.starts)?,
            lengths: address(&out.lengths)?,
            counts: address(&out.counts)?,
        })
    }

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
        let kernel = TopK { logits: request.logits.dtype(), grouped, team };
        // SAFETY: the core checked the shapes and the gate.
        unsafe {
            self.launch(
                kernel,
                blocks_for_threads(tokens * team),
                (ids, weights, logits, bias, gate, tokens as i32),
            )
        }
    }

    fn weigh_choices(&self, request: WeighChoicesRequest<'_, Self>) -> Result<()> {
        let (arguments, [tokens, experts]) =
            (self.arguments("weigh_choices"), [0, 1].map(|axis| request.logits.shape()[axis]));
        let parameters = (
            arguments.matrix("experts", request.experts.view())?,
            arguments.matrix("weights", request.weights.view())?,
            arguments.matrix("logits", request.logits)?,
            arguments.matrix("ids", request.ids)?,
            Gate::new(arguments, request.rule, experts, false)?,
            tokens as i32,
        );
        // SAFETY: the core checked the shapes, and the kernel checks each id.
        unsafe { self.launch(WeighChoices, blocks_for_warps(tokens), parameters) }
    }

    fn route(&self, top_k: TopKRequest<'_, Self>, out: PlanOutputs<'_, Self>, rule: PlanRule) -> Result<()> {
        let (tokens, pairs) = (top_k.logits.shape()[0], out.row_of_pair.shape()[0]);
        let is_few = tokens <= MAX_ROUTED_TOKENS && pairs <= MAX_ROUTED_PAIRS && !has_lists(top_k.rule.top_k);
        if !is_unpadded(rule) || !is_few || top_k.logits.dtype() != DType::F32 {
            return top_k.then_plan(self, out, rule);
        }
        let ([ids, weights, logits, bias], gate) = self.top_k_arguments(&top_k)?;
        let outputs = self.plan_outputs(&out)?;
        let kernel = Route { grouped: top_k.rule.groups.is_some() };
        // SAFETY: as in `top_k`. A plan without padding has a row for each pair, and the pairs fit the kernel's table.
        unsafe { self.launch(kernel, 1, (ids, weights, logits, bias, gate, tokens as i32, outputs)) }
    }

    fn route_tokens(
        &self,
        router: RouterRequest<'_, Self>,
        out: PlanOutputs<'_, Self>,
        rule: PlanRule,
    ) -> Result<()> {
        router::launch(self, router, out, rule)
    }

    fn limit_sequences(&self, request: SequencesRequest<'_, Self>) -> Result<()> {
        let (arguments, [sequences, pairs]) =
            (self.arguments("layer"), [0, 1].map(|axis| request.ids.shape()[axis]));
        let (out, ids) =
            (arguments.address("tape", request.out.view())?, arguments.address("tape", request.ids)?);
        let (kernel, blocks) = (LimitSequences, blocks_for_warps(sequences * request.experts));
        let [sequences, pairs, experts, capacity] =
            [sequences, pairs, request.experts, request.capacity].map(|size| size as i32);
        // SAFETY: both matrices are contiguous and of this shape.
        unsafe { self.launch(kernel, blocks, (out, ids, sequences, pairs, experts, capacity)) }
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
        // SAFETY: the kernel checks each id, and the core checked the shapes.
        unsafe {
            self.launch(
                TopKBackward { team },
                blocks,
                (out, base, gradient, logits, ids, gate, tokens as i32),
            )
        }
    }

    fn plan_scratch_length(&self, pairs: usize, experts: usize) -> usize {
        // The lists of common/pair_lists.cuh, where `first_positions` also are until those are made, and then the histograms.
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
        let problem = PlanProblem {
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
        let kernels = [PlanKernel::CountPairs(kind), PlanKernel::PlacePairs(kind)];
        let (lists, tokens) = (has_lists(top_k).then_some(ListPairs), pairs / top_k.max(1));
        kernels.into_iter().try_for_each(|kernel| self.load(kernel))?;
        lists.map_or(Ok(()), |kernel| self.load(kernel))?;
        // SAFETY: the scratch has the length that we asked for. The core's bound on the rows covers every row that the
        // kernel can compute.
        unsafe {
            if kind == ChoiceKind::Sorted {
                (0..2i32).try_for_each(|step| {
                    self.launch(FindFirstPositions, pairs.div_ceil(counting_sort::THREADS), (problem, step))
                })?;
            }
            sizes.launch(self, kernels, problem)?;
            let blocks = blocks_for_warps(tokens);
            lists.map_or(Ok(()), |kernel| {
                self.launch(
                    kernel,
                    blocks,
                    (first_positions, problem.row_of_pair, tokens as i32, problem.top_k),
                )
            })
        }
    }

    fn groups(&self, request: GroupsRequest<'_, Self>) -> Result<()> {
        let (arguments, are_sizes) = (self.arguments("groups"), request.kind == Bounds::Sizes);
        let bounds = arguments.matrix(if are_sizes { "sizes" } else { "ends" }, request.bounds)?;
        let starts = arguments.address("groups", request.starts.view())?;
        let lengths = arguments.address("groups", request.lengths.view())?;
        let (kernel, count) = (MakeGroups, request.bounds.shape()[0] as i32);
        // SAFETY: all three vectors have `count` elements.
        unsafe {
            self.launch(
                kernel,
                1,
                (starts, lengths, bounds, count, request.rows as i32, i32::from(are_sizes)),
            )
        }
    }
}
