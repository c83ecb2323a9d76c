//! The router and the planner.

use moe_core::contract::{
    Bounds, Choices, Device, GateRule, GroupsRequest, PlanOutputs, PlanRequest, PlanRule, RoutingOps, Score,
    SequencesRequest, TopKBackwardRequest, TopKRequest, WeighChoicesRequest,
};
use moe_core::{GroupScore, Result, RoutingSpec, View};

use crate::launch::{Launch, THREADS};
use crate::ops::counting_sort::{CountingSort, histograms_length};
use crate::shader::{ShaderEnum, Source, sources};
use crate::{Wgpu, unsupported};

/// Whether a routing's scratch starts with the lists of permute/pairs.wgsl. Skipping a few dropped pairs costs less.
pub(crate) fn has_lists(top_k: usize) -> bool {
    top_k > 16
}

/// The threads that share a token's scores, unless a kernel has a reason for more.
pub(crate) const SCORE_THREADS: usize = 32;

/// Whether each expert's rows follow the last one's, and no pair is dropped.
fn is_compact(rule: PlanRule) -> bool {
    RoutingSpec::from(rule) == RoutingSpec::new(rule.experts)
}

impl<'a> Launch<'a> {
    /// Adds scores.wgsl.
    pub(crate) fn with_scores(self, op: &'static str, logits: View<'a, Wgpu>, score: Score) -> Result<Self> {
        if !Score::ALL.contains(&score) {
            return Err(unsupported(op, "this score"));
        }
        let launch = self.with(sources!["routing/scores"]).with_reductions().input("logits", logits);
        Ok(launch.number("expert_count", logits.shape()[1]).with_enum::<Score>().bits("score", score.code()))
    }

    fn with_gate_rule(self, rule: GateRule) -> Self {
        self.number("top_k", rule.top_k).flag("renormalize", rule.renormalize).float("scale", rule.scale)
    }

    fn with_plan(self, out: &'a PlanOutputs<'_, Wgpu>) -> Self {
        self.output("row_of_pair", out.row_of_pair.view())
            .output("pair_of_row", out.pair_of_row.view())
            .output("starts", out.starts.view())
            .output("lengths", out.lengths.view())
            .output("counts", out.counts.view())
    }
}

impl Wgpu {
    /// A launch of a kernel that is built on choice.wgsl.
    fn choose<'a>(&'a self, kernel: &[Source], request: &'a TopKRequest<'_, Self>) -> Result<Launch<'a>> {
        const OP: &str = "top_k";
        let TopKRequest { experts, weights, logits, bias, rule, .. } = request;
        let best_two = match rule.groups.map(|groups| groups.score) {
            None | Some(GroupScore::Best) => false,
            Some(GroupScore::BestTwo) => true,
            _ => return Err(unsupported(OP, "this group score")),
        };
        Ok(self
            .launch(OP, kernel)
            .with(sources!["routing/choice"])
            .with_scores(OP, *logits, rule.score)?
            .with_gate_rule(*rule)
            .input("bias", *bias)
            .update("experts", experts.view())
            .output("weights", weights.view())
            .flag("ranks_by_logit", request.ranks_by_logit())
            .constant("GROUPED", rule.groups.is_some())
            .number("group_size", logits.shape()[1] / rule.groups.map_or(1, |groups| groups.count))
            .number("kept_groups", rule.groups.map_or(0, |groups| groups.keep))
            .flag("best_two", best_two))
    }
}

impl RoutingOps for Wgpu {
    fn top_k(&self, request: TopKRequest<'_, Self>) -> Result<()> {
        self.choose(sources!["routing/top_k"], &request)?
            .threads(SCORE_THREADS)
            .run(request.logits.shape()[0])
    }

    fn route(&self, top_k: TopKRequest<'_, Self>, out: PlanOutputs<'_, Self>, rule: PlanRule) -> Result<()> {
        let is_one_kernel = top_k.logits.shape()[0] == 1
            && rule.experts <= THREADS
            && is_compact(rule)
            && !has_lists(top_k.rule.top_k);
        if is_one_kernel {
            let launch = self.choose(sources!["routing/one_token"], &top_k)?.with_plan(&out);
            let launch = launch.specialized(&["score", "renormalize", "ranks_by_logit"]);
            if launch.threads(rule.experts.next_power_of_two().max(SCORE_THREADS)).run_if_it_fits(1)? {
                return Ok(());
            }
        }
        top_k.then_plan(self, out, rule)
    }

    fn top_k_backward(&self, request: TopKBackwardRequest<'_, Self>) -> Result<()> {
        const OP: &str = "top_k_backward";
        self.launch(OP, sources!["routing/top_k_backward"])
            .threads(SCORE_THREADS)
            .with_scores(OP, request.logits, request.rule.score)?
            .with_gate_rule(request.rule)
            .input("experts", request.experts)
            .input("gradient", request.gradient)
            .input("logits_gradient", request.base)
            .output("out", request.out.view())
            .run(request.logits.shape()[0])
    }

    fn weigh_choices(&self, request: WeighChoicesRequest<'_, Self>) -> Result<()> {
        const OP: &str = "weigh_choices";
        self.launch(OP, sources!["routing/weigh_choices"])
            .threads(SCORE_THREADS)
            .with_scores(OP, request.logits, request.rule.score)?
            .with_gate_rule(request.rule)
            .input("ids", request.ids)
            .output("experts", request.experts.view())
            .output("weights", request.weights.view())
            .run(request.logits.shape()[0])
    }

    fn plan_scratch_length(&self, pairs: usize, experts: usize) -> usize {
        // The lists, whose second half holds the first positions until those are made, and then the histograms.
        pairs.saturating_mul(2).saturating_add(histograms_length(pairs, experts))
    }

    fn plan(&self, request: PlanRequest<'_, Self>) -> Result<()> {
        const OP: &str = "routing";
        let (name, choices, bins) = match request.choices {
            Choices::Ids(ids) => ("ids", ids, None),
            Choices::Mask(mask) => ("mask", mask, None),
            Choices::Sorted { indices, bins } => ("indices", indices, Some(bins)),
            _ => return Err(unsupported(OP, "this kind of choices")),
        };
        let (row_of_pair, pair_of_row) = (request.out.row_of_pair.view(), request.out.pair_of_row.view());
        let (pairs, top_k, rule, scratch) =
            (row_of_pair.shape()[0], request.top_k, request.rule, request.out.scratch.view());
        if matches!(request.choices, Choices::Ids(_))
            && is_compact(rule)
            && pairs <= THREADS
            && !has_lists(top_k)
        {
            return self
                .launch(OP, sources!["routing/few_pairs"])
                .threads(THREADS)
                .input("ids", choices)
                .with_plan(&request.out)
                .number("pairs", pairs)
                .number("top_k", top_k)
                .number("experts", rule.experts)
                .run(1 + rule.experts.div_ceil(THREADS));
        }
        let reserved = if bins.is_some() { pairs } else { 0 };
        let sort = CountingSort {
            op: OP,
            entries: pairs,
            buckets: rule.experts,
            scratch: scratch.narrow(
                0,
                2 * pairs - reserved,
                reserved + histograms_length(pairs, rule.experts),
            )?,
            reserved,
            starts: request.out.starts.view(),
            lengths: request.out.lengths.view(),
            counts: Some(request.out.counts.view()),
            max_entries: pairs.min(rule.max_pairs.unwrap_or(pairs)),
            multiple: rule.multiple,
            capacity: rule.capacity,
        };
        self.batch(|| {
            if bins.is_some() {
                let first_positions = sort.scratch.narrow(0, 0, pairs)?;
                self.fill(OP, "routing", first_positions, 0)?;
                let launch = self.launch(OP, sources!["routing/first_positions"]).input(name, choices);
                launch.output("out", first_positions).run_flat(1, pairs)?;
            }
            sort.run(self, |launch| {
                launch
                    .with(sources!["routing/plan"])
                    .input("choices", choices)
                    .called(name)
                    .input("bins", bins)
                    .output("row_of_pair", row_of_pair)
                    .output("pair_of_row", pair_of_row)
                    .flag("is_mask", matches!(request.choices, Choices::Mask(_)))
                    .number("top_k", top_k)
                    .number("rows", pair_of_row.shape()[0])
            })?;
            self.launch(OP, sources!["routing/list_pairs"])
                .input("row_of_pair", row_of_pair)
                .output("lists", scratch.narrow(0, 0, if has_lists(top_k) { 2 * pairs } else { 0 })?)
                .number("top_k", top_k)
                .run_flat(if has_lists(top_k) { pairs / top_k } else { 0 }, 1)
        })
    }

    fn limit_sequences(&self, request: SequencesRequest<'_, Self>) -> Result<()> {
        self.launch("layer", sources!["routing/limit_sequences"])
            .input("ids", request.ids)
            .output("out", request.out.view())
            .number("pairs", request.ids.shape()[1])
            .number("capacity", request.capacity)
            .run_flat(request.ids.shape()[0], request.experts)
    }

    fn groups(&self, request: GroupsRequest<'_, Self>) -> Result<()> {
        let are_sizes = request.kind == Bounds::Sizes;
        self.launch("groups", sources!["routing/make_groups"])
            .with_scan()
            .input("bounds", request.bounds)
            .called(if are_sizes { "sizes" } else { "ends" })
            .output("starts", request.starts.view())
            .output("lengths", request.lengths.view())
            .number("groups", request.bounds.shape()[0])
            .number("rows", request.rows)
            .flag("are_sizes", are_sizes)
            .run(1)
    }
}
