//! The routing contract: choosing experts, and sorting pairs by them.

use super::{Device, MatmulOps, MatmulRequest};
use crate::{Error, ErrorKind, GroupScore, Result, View, ViewMut};

/// The router and the planner.
pub trait RoutingOps: Device {
    /// See [`top_k`](crate::top_k).
    fn top_k(&self, request: TopKRequest<'_, Self>) -> Result<()>;

    /// See [`top_k_backward_into`](crate::top_k_backward_into).
    fn top_k_backward(&self, request: TopKBackwardRequest<'_, Self>) -> Result<()>;

    /// The weights that [`top_k`](Self::top_k) would give if it had made these choices.
    ///
    /// [`Layer::routed_by`](crate::Layer::routed_by) is unsupported without this.
    fn weigh_choices(&self, request: WeighChoicesRequest<'_, Self>) -> Result<()> {
        let _ = request;
        Err(Error::new(ErrorKind::Unsupported, "weigh_choices", "this back end does not have it"))
    }

    /// The i32 elements of scratch that [`plan`](Self::plan) needs for up to `pairs` pairs.
    fn plan_scratch_length(&self, pairs: usize, experts: usize) -> usize;

    /// A stable counting sort of pairs by expert. See [`Routing`](crate::Routing).
    fn plan(&self, request: PlanRequest<'_, Self>) -> Result<()>;

    /// [`top_k`](Self::top_k), and the plan of its choices. Override it to do both at once for few tokens.
    fn route(&self, top_k: TopKRequest<'_, Self>, out: PlanOutputs<'_, Self>, rule: PlanRule) -> Result<()> {
        top_k.then_plan(self, out, rule)
    }

    /// The router's matmul, and then [`route`](Self::route). Override it to do all three steps at once for few tokens.
    fn route_tokens(
        &self,
        router: RouterRequest<'_, Self>,
        out: PlanOutputs<'_, Self>,
        rule: PlanRule,
    ) -> Result<()>
    where
        Self: MatmulOps,
    {
        router.in_steps(self, out, rule)
    }

    /// See [`Layer::with_sequence_capacity`](crate::Layer::with_sequence_capacity).
    fn limit_sequences(&self, request: SequencesRequest<'_, Self>) -> Result<()>;

    /// See [`Groups::from_device_sizes`](crate::Groups::from_device_sizes) and [`Groups::from_device_ends`](crate::Groups::from_device_ends).
    fn groups(&self, request: GroupsRequest<'_, Self>) -> Result<()>;
}

/// How a logit becomes a score.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Score {
    /// The softmax over all experts. Logits equal to the maximum share it evenly, and -inf gives zero.
    Softmax,
    /// The sigmoid.
    Sigmoid,
    /// `sqrt(ln(1 + exp(logit)))`. In all else it is treated as a sigmoid is.
    SqrtSoftplus,
}

/// Consecutive groups of experts, of which only the best compete. The lower group wins a tie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExpertGroups {
    /// The number of groups, which divides `E`.
    pub count: usize,
    /// How many are kept. They hold at least `K` experts.
    pub keep: usize,
    /// How they are ranked.
    pub score: GroupScore,
}

/// The settings of a [`Gate`](crate::Gate).
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct GateRule {
    /// How a logit becomes a score.
    pub score: Score,
    /// `K`, from 1 to `E`.
    pub top_k: usize,
    /// A softmax then runs over the chosen logits alone; other scores are divided by their sum plus 1e-20.
    pub renormalize: bool,
    /// The last factor of the weights.
    pub scale: f32,
    /// The groups, if the choice is limited to some.
    pub groups: Option<ExpertGroups>,
}

/// The arguments of [`RoutingOps::top_k`].
#[non_exhaustive]
pub struct TopKRequest<'a, B: Device> {
    /// Output: i32 `[T, K]`.
    pub experts: ViewMut<'a, B>,
    /// Output: f32 `[T, K]`.
    pub weights: ViewMut<'a, B>,
    /// f32, f16 or bf16 `[T, E]`.
    pub logits: View<'a, B>,
    /// f32 `[E]`, added to the scores for the choice alone.
    pub bias: Option<View<'a, B>>,
    /// How to choose and weigh.
    pub rule: GateRule,
}

impl<B: Device> TopKRequest<'_, B> {
    /// Whether experts are ranked by logit. That is the order of their scores, but free of rounding;
    /// it holds unless something is added to a score.
    pub fn ranks_by_logit(&self) -> bool {
        self.bias.is_none() && self.rule.groups.is_none_or(|groups| groups.score == GroupScore::Best)
    }

    /// [`RoutingOps::route`] as two steps, for an override to fall back on.
    pub fn then_plan(self, device: &B, out: PlanOutputs<'_, B>, rule: PlanRule) -> Result<()>
    where
        B: RoutingOps,
    {
        let Self { mut experts, mut weights, logits, bias, rule: gate } = self;
        let (ids, weights) = (experts.view_mut(), weights.view_mut());
        device.top_k(TopKRequest { experts: ids, weights, logits, bias, rule: gate })?;
        device.plan(PlanRequest { out, choices: Choices::Ids(experts.view()), top_k: gate.top_k, rule })
    }
}

/// The arguments of [`RoutingOps::route_tokens`]. All inputs are f32, f16 or bf16, unless they say otherwise.
#[non_exhaustive]
pub struct RouterRequest<'a, B: Device> {
    /// Output: f32 `[T, E]`.
    pub logits: ViewMut<'a, B>,
    /// Output: i32 `[T, K]`.
    pub experts: ViewMut<'a, B>,
    /// Output: f32 `[T, K]`.
    pub weights: ViewMut<'a, B>,
    /// `[T, H]`.
    pub x: View<'a, B>,
    /// `[E, H]`.
    pub router: View<'a, B>,
    /// `[E]`, added to the logits.
    pub router_bias: Option<View<'a, B>>,
    /// f32 `[E]`, added to the scores for the choice alone.
    pub selection_bias: Option<View<'a, B>>,
    /// How to choose and weigh.
    pub rule: GateRule,
}

impl<B: Device> RouterRequest<'_, B> {
    /// The first step, which writes the logits.
    pub(crate) fn product(&mut self) -> Result<MatmulRequest<'_, B>> {
        let bias = self.router_bias.map(|bias| bias.broadcast(&[1, bias.shape()[0]])).transpose()?;
        Ok(MatmulRequest { bias, ..MatmulRequest::linear(self.logits.view_mut(), self.x, self.router)? })
    }

    /// The second step, which reads them.
    pub fn top_k(&mut self) -> TopKRequest<'_, B> {
        TopKRequest {
            experts: self.experts.view_mut(),
            weights: self.weights.view_mut(),
            logits: self.logits.view(),
            bias: self.selection_bias,
            rule: self.rule,
        }
    }

    /// The third step, for an override that has taken the first two.
    pub fn plan<'p>(&'p self, out: PlanOutputs<'p, B>, rule: PlanRule) -> PlanRequest<'p, B> {
        PlanRequest { out, choices: Choices::Ids(self.experts.view()), top_k: self.rule.top_k, rule }
    }

    /// [`RoutingOps::route_tokens`] as separate steps, for an override to fall back on.
    pub fn in_steps(mut self, device: &B, out: PlanOutputs<'_, B>, rule: PlanRule) -> Result<()>
    where
        B: RoutingOps + MatmulOps,
    {
        device.grouped_matmul(self.product()?)?;
        device.route(self.top_k(), out, rule)
    }
}

/// The arguments of [`RoutingOps::top_k_backward`]. All floats are f32, f16 or bf16.
#[non_exhaustive]
pub struct TopKBackwardRequest<'a, B: Device> {
    /// Output: `[T, E]`.
    pub out: ViewMut<'a, B>,
    /// `[T, E]`, added to the result.
    pub base: Option<View<'a, B>>,
    /// `[T, K]`, the gradient of the weights.
    pub gradient: View<'a, B>,
    /// `[T, E]`.
    pub logits: View<'a, B>,
    /// i32 `[T, K]`. One outside `0..E` counts as a logit of -inf, and one that repeats counts each time.
    pub experts: View<'a, B>,
    /// How the weights were made.
    pub rule: GateRule,
}

/// The arguments of [`RoutingOps::weigh_choices`].
#[non_exhaustive]
pub struct WeighChoicesRequest<'a, B: Device> {
    /// Output: i32 `[T, K]`, which is `ids` with -1 for each that is outside `0..E`.
    pub experts: ViewMut<'a, B>,
    /// Output: f32 `[T, K]`.
    pub weights: ViewMut<'a, B>,
    /// f32, f16 or bf16 `[T, E]`.
    pub logits: View<'a, B>,
    /// i32 or i64 `[T, K]`. One outside `0..E` counts as a logit of -inf, and one that repeats counts each time.
    pub ids: View<'a, B>,
    /// How to weigh. Its groups have no effect.
    pub rule: GateRule,
}

/// Where a plan finds each pair's expert.
#[non_exhaustive]
pub enum Choices<'a, B: Device> {
    /// i32 or i64 `[T, K]`.
    Ids(View<'a, B>),
    /// u8 `[T, E]`, so `K = E`: pair `(t, e)` chooses expert `e` if its entry is not zero.
    Mask(View<'a, B>),
    /// Pairs in the order to keep. See [`Routing::from_indices`](crate::Routing::from_indices).
    Sorted {
        /// i32 or i64 `[T * K]`, with any values.
        indices: View<'a, B>,
        /// i32 or i64 `[E]`. If they fall, a position may go to any expert, but always to the same one.
        bins: View<'a, B>,
    },
}

/// The settings of a [`RoutingSpec`](crate::RoutingSpec).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PlanRule {
    /// `E`.
    pub experts: usize,
    /// Only this many of the sorted pairs are kept.
    pub max_pairs: Option<usize>,
    /// Each expert starts at the first multiple of this after the one before.
    pub multiple: usize,
    /// If set, expert `e` starts at `e * capacity` and keeps that many, and the two above have no effect.
    pub capacity: Option<usize>,
}

/// What a planner writes: contiguous i32 vectors.
#[non_exhaustive]
pub struct PlanOutputs<'a, B: Device> {
    /// `[T * K]`, -1 for a dropped pair.
    pub row_of_pair: ViewMut<'a, B>,
    /// `[rows]`, -1 for an unused row.
    pub pair_of_row: ViewMut<'a, B>,
    /// `[E]`, each expert's first row.
    pub starts: ViewMut<'a, B>,
    /// `[E]`, the pairs that each expert keeps.
    pub lengths: ViewMut<'a, B>,
    /// `[E]`, the pairs that chose each expert.
    pub counts: ViewMut<'a, B>,
    /// At least [`RoutingOps::plan_scratch_length`] elements, with arbitrary contents.
    pub scratch: ViewMut<'a, B>,
}

/// The arguments of [`RoutingOps::plan`].
#[non_exhaustive]
pub struct PlanRequest<'a, B: Device> {
    /// The outputs.
    pub out: PlanOutputs<'a, B>,
    /// Each pair's expert.
    pub choices: Choices<'a, B>,
    /// `K`.
    pub top_k: usize,
    /// The layout of the rows.
    pub rule: PlanRule,
}

/// The arguments of [`RoutingOps::limit_sequences`].
#[non_exhaustive]
pub struct SequencesRequest<'a, B: Device> {
    /// Output: `ids`, with -1 for each that follows `capacity` equal ones in its row. Contiguous.
    pub out: ViewMut<'a, B>,
    /// Contiguous i32 `[sequences, pairs of each]`, all in `0..E`.
    pub ids: View<'a, B>,
    /// `E`.
    pub experts: usize,
    /// At most the length of a row.
    pub capacity: usize,
}

/// What the numbers that bound groups mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bounds {
    /// Each group's length.
    Sizes,
    /// The row after each group's last.
    Ends,
}

/// The arguments of [`RoutingOps::groups`].
#[non_exhaustive]
pub struct GroupsRequest<'a, B: Device> {
    /// Output: contiguous i32 `[groups]`.
    pub starts: ViewMut<'a, B>,
    /// Output: contiguous i32 `[groups]`.
    pub lengths: ViewMut<'a, B>,
    /// i32 or i64 `[groups]`, with any values.
    pub bounds: View<'a, B>,
    /// What they mean.
    pub kind: Bounds,
    /// No group may pass this.
    pub rows: usize,
}
