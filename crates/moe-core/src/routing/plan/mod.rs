//! The plan that sorts pairs by expert.

mod chunks;
mod indices;
mod spec;

pub use indices::Indices;
pub use spec::RoutingSpec;

use crate::contract::{Choices, Device, PlanOutputs, PlanRequest, RouterRequest};
use crate::internal::check::{Axis, Check, INDICES, any, is};
use crate::{Backend, DType, Groups, Layout, Result, Tensor, View};

const CHECK: Check = Check("routing");

/// Which row each pair has, and which rows each expert has. It stays on the device.
///
/// Rows are ordered by expert, and within an expert by pair. A pair is dropped if its id is outside
/// `0..E`, or if the [`RoutingSpec`] leaves it no room.
///
/// ```
/// # use moe_cpu as moekit;
/// use moekit::{Cpu, Routing, RoutingSpec, Tensor};
///
/// let device = Cpu::new();
/// let ids = Tensor::from_slice(&device, &[1, 0, 1], &[3, 1])?;
/// let routing = Routing::new(&device, &ids, RoutingSpec::new(2).pad_to(2))?;
///
/// let x = Tensor::from_slice(&device, &[10.0f32, 20.0, 30.0], &[3, 1])?;
/// let rows = moekit::gather(&device, &x, &routing)?;
/// assert_eq!(rows.to_vec::<f32>()?, [20.0, 0.0, 10.0, 30.0]);
///
/// let weights = Tensor::from_slice(&device, &[1.0f32, 0.5, 2.0], &[3, 1])?;
/// let y = moekit::combine(&device, &rows, &weights, &routing)?;
/// assert_eq!(y.to_vec::<f32>()?, [10.0, 10.0, 60.0]);
/// # Ok::<(), moekit::Error>(())
/// ```
#[derive(Debug)]
pub struct Routing<B: Device> {
    spec: RoutingSpec,
    tokens: usize,
    top_k: usize,
    from_mask: bool,
    // The two maps may be longer than the current plan needs.
    row_of_pair: Tensor<B>,
    pair_of_row: Tensor<B>,
    counts: Tensor<B>,
    groups: Groups<B>,
    scratch: Tensor<B>,
}

/// What a plan did with its pairs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RoutingStatistics {
    /// The pairs that chose each expert, before any was dropped.
    pub load: Vec<usize>,
    /// Pairs that chose an expert but found no room.
    pub dropped: usize,
    /// Pairs whose id is outside `0..E`, or that `indices` do not list. A mask has none.
    pub invalid: usize,
}

impl<B: Backend> Routing<B> {
    /// Plans from `ids`, i32, u32 or i64 `[T, K]`. Duplicates are legal.
    pub fn new<'a>(device: &B, ids: impl Into<View<'a, B>>, spec: RoutingSpec) -> Result<Self> {
        let ids = ids.into().signed_ids();
        let mut routing = Self::with_room(device, check_ids(ids)?, spec)?;
        routing.replan(ids)?;
        Ok(routing)
    }

    /// Plans new `ids` into this routing's own buffers. They may have fewer pairs than it was made for.
    pub fn replan<'a>(&mut self, ids: impl Into<View<'a, B>>) -> Result<()> {
        let ids = ids.into().signed_ids();
        self.plan(Choices::Ids(ids), check_ids(ids)?)
    }

    /// [`replan`](Self::replan) in another layout, of as many experts and no more rows.
    pub(crate) fn replan_as(&mut self, ids: View<'_, B>, spec: RoutingSpec) -> Result<()> {
        self.plan_as(Choices::Ids(ids), check_ids(ids)?, spec)
    }

    /// Runs `router`, and [`replan_as`](Self::replan_as) on its choices. Without `multiplies`, the logits are given.
    pub(crate) fn route(
        &mut self,
        mut router: RouterRequest<'_, B>,
        multiplies: bool,
        spec: RoutingSpec,
    ) -> Result<()> {
        let pairs = check_ids(router.experts.view())?;
        self.fill(pairs, spec, |device, out| {
            if multiplies {
                device.route_tokens(router, out, spec.0)
            } else {
                device.route(router.top_k(), out, spec.0)
            }
        })
    }

    /// Plans from `mask`, u8 `[T, E]`: a token has any number of experts, those whose entries are not zero.
    ///
    /// `K` is then `E`, so weights are `[T, E]` too. There are `T * E` rows unless `spec` has fewer: give
    /// [`max_pairs`](RoutingSpec::max_pairs) the number of entries that can be set.
    pub fn from_mask<'a>(device: &B, mask: impl Into<View<'a, B>>, spec: RoutingSpec) -> Result<Self> {
        let mask = mask.into();
        let mut routing = Self::with_room(device, check_mask(mask, spec)?, spec)?;
        routing.replan_from_mask(mask)?;
        Ok(routing)
    }

    /// [`from_mask`](Self::from_mask) into this routing's own buffers.
    pub fn replan_from_mask<'a>(&mut self, mask: impl Into<View<'a, B>>) -> Result<()> {
        let mask = mask.into();
        self.plan(Choices::Mask(mask), check_mask(mask, self.spec)?)
    }

    /// A plan of no tokens, with buffers for `tokens` of them.
    pub(crate) fn with_room(device: &B, [tokens, top_k]: [usize; 2], spec: RoutingSpec) -> Result<Self> {
        let pairs = count_pairs([tokens, top_k])?;
        let indices = |length| Tensor::empty(device, DType::I32, &[length]).map(Tensor::protected);
        Ok(Self {
            spec,
            tokens: 0,
            top_k,
            from_mask: false,
            pair_of_row: indices(spec.rows(CHECK, pairs)?)?,
            row_of_pair: indices(pairs)?,
            counts: Tensor::zeros(device, DType::I32, &[spec.0.experts])?.protected(),
            groups: Groups::empty(device, spec.0.experts)?,
            scratch: indices(device.plan_scratch_length(pairs, spec.0.experts))?,
        })
    }

    /// The [`byte_count`](Self::byte_count) of [`with_room`](Self::with_room).
    pub(crate) fn bytes_for(device: &B, shape: [usize; 2], spec: RoutingSpec) -> Result<usize> {
        let (pairs, experts) = (count_pairs(shape)?, spec.0.experts);
        let indices =
            spec.rows(CHECK, pairs)? + pairs + 3 * experts + device.plan_scratch_length(pairs, experts);
        Ok(indices * DType::I32.size())
    }

    fn plan(&mut self, choices: Choices<'_, B>, pairs: [usize; 2]) -> Result<()> {
        self.plan_as(choices, pairs, self.spec)
    }

    fn plan_as(&mut self, choices: Choices<'_, B>, pairs: [usize; 2], spec: RoutingSpec) -> Result<()> {
        let from_mask = matches!(choices, Choices::Mask(_));
        self.fill(pairs, spec, |device, out| {
            device.plan(PlanRequest { out, choices, top_k: pairs[1], rule: spec.0 })
        })?;
        self.from_mask = from_mask;
        Ok(())
    }

    fn fill(
        &mut self,
        [tokens, top_k]: [usize; 2],
        spec: RoutingSpec,
        planner: impl FnOnce(&B, PlanOutputs<'_, B>) -> Result<()>,
    ) -> Result<()> {
        let (pairs, room) = (count_pairs([tokens, top_k])?, self.row_of_pair.shape()[0]);
        CHECK.that(pairs <= room, || {
            format!("there are {pairs} pairs, but this routing was made for {room}")
        })?;
        let rows = spec.rows(CHECK, pairs)?;
        let device = self.counts.device().clone();
        let out = PlanOutputs {
            row_of_pair: self.row_of_pair.view_mut().narrow(0, 0, pairs)?,
            pair_of_row: self.pair_of_row.view_mut().narrow(0, 0, rows)?,
            starts: self.groups.starts.view_mut(),
            lengths: self.groups.lengths.view_mut(),
            counts: self.counts.view_mut(),
            scratch: self.scratch.view_mut(),
        };
        planner(&device, out)?;
        (self.tokens, self.top_k, self.groups.rows, self.from_mask) = (tokens, top_k, rows, false);
        self.spec = spec;
        Ok(())
    }
}

impl<B: Device> Routing<B> {
    /// `T`.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// `K`.
    pub fn top_k(&self) -> usize {
        self.top_k
    }

    /// The bytes held on the device.
    pub fn byte_count(&self) -> usize {
        let Self { row_of_pair, pair_of_row, counts, groups, scratch, .. } = self;
        let tensors = [row_of_pair, pair_of_row, counts, &groups.starts, &groups.lengths, scratch];
        tensors.iter().map(|tensor| tensor.view().layout().byte_end()).sum()
    }

    /// The shape of anything that has one element a pair.
    pub(crate) fn pair_axes(&self) -> [Axis; 2] {
        [is("tokens", self.tokens), is("top_k", self.top_k)]
    }

    /// The number of rows, used or not.
    pub fn rows(&self) -> usize {
        self.groups.rows
    }

    /// The rows of each expert.
    pub fn groups(&self) -> &Groups<B> {
        &self.groups
    }

    /// Contiguous i32 `[T, K]`: each pair's row, or -1 if it was dropped.
    pub fn row_of_pair(&self) -> View<'_, B> {
        prefix(&self.row_of_pair, &[self.tokens, self.top_k])
    }

    /// Contiguous i32 `[rows]`: each row's pair, or -1 if it is unused.
    pub fn pair_of_row(&self) -> View<'_, B> {
        prefix(&self.pair_of_row, &[self.rows()])
    }

    /// Contiguous i32 `[E]`: the pairs that chose each expert, before any was dropped.
    pub fn counts(&self) -> View<'_, B> {
        self.counts.view()
    }

    /// For back ends: the planner's scratch as it left it, so that it can keep an index of its own there.
    pub fn planner_scratch(&self) -> View<'_, B> {
        self.scratch.view()
    }

    /// Waits for the device, and cuts off the rows from `rows` on, which must be unused. A padded layout has some.
    pub fn truncate(&mut self, rows: usize) -> Result<()> {
        let (starts, lengths) = (self.groups.starts.to_vec::<i32>()?, self.groups.lengths.to_vec::<i32>()?);
        let end =
            starts.iter().zip(lengths).map(|(start, length)| (start + length) as usize).max().unwrap_or(0);
        CHECK.that((end..=self.rows()).contains(&rows), || {
            format!("`rows` is {rows}, expected from {end} to {}", self.rows())
        })?;
        self.groups.rows = rows;
        Ok(())
    }

    /// Waits for the device, and reads the load and the losses.
    pub fn statistics(&self) -> Result<RoutingStatistics> {
        let load: Vec<usize> = self.counts.to_vec::<i32>()?.into_iter().map(|count| count as usize).collect();
        let kept: usize =
            self.groups.lengths.to_vec::<i32>()?.into_iter().map(|length| length as usize).sum();
        let valid: usize = load.iter().sum();
        let invalid = if self.from_mask { 0 } else { (self.tokens * self.top_k).saturating_sub(valid) };
        Ok(RoutingStatistics { load, dropped: valid.saturating_sub(kept), invalid })
    }
}

fn prefix<'a, B: Device>(indices: &'a Tensor<B>, shape: &[usize]) -> View<'a, B> {
    let layout = Layout::contiguous(DType::I32, shape).expect("planning checked the shape");
    View::trusted(indices.view().memory(), layout)
}

fn check_ids<B: Device>(ids: View<'_, B>) -> Result<[usize; 2]> {
    CHECK.tensor("ids", ids.layout(), INDICES, [any("tokens"), any("top_k")])
}

fn check_mask<B: Device>(mask: View<'_, B>, spec: RoutingSpec) -> Result<[usize; 2]> {
    CHECK.tensor("mask", mask.layout(), &[DType::U8], [any("tokens"), is("experts", spec.0.experts)])
}

fn count_pairs([tokens, top_k]: [usize; 2]) -> Result<usize> {
    CHECK.extent("the number of pairs", tokens.saturating_mul(top_k))
}
