//! The router: scores, the group mask, the choice and the weights.

use moe_core::contract::{ExpertGroups, GateRule, TopKRequest};
use moe_core::{GroupScore, Result};

use super::scores::{Pointwise, softmax, weigh};
use crate::matrix::{Matrix, MatrixMut};
use crate::memory::zeroed;
use crate::parallel::try_for_each_range;
use crate::simd::{Simd, with_simd};
use crate::{Cpu, unsupported};

/// Up to this many choices, repeated vector maxima beat a partial sort.
const FEW_CHOICES: usize = 16;

/// A value with its index, as an integer that is larger the better it ranks: -0 equals +0, NaN is last, and
/// the lower index wins a tie. Zero is below every rank.
#[inline(always)]
fn rank_of(value: f32, index: usize) -> u64 {
    let bits = (value + 0.0).to_bits();
    let key = if value.is_nan() {
        1
    } else if bits >> 31 == 1 {
        !bits
    } else {
        bits | 1 << 31
    };
    u64::from(key) << 32 | u64::from(!(index as u32))
}

#[inline(always)]
fn index_of(rank: u64) -> usize {
    !(rank as u32) as usize
}

/// Fills `best` with the largest of `ranks`, in order. For more than a few, it reorders `ranks`.
#[inline(always)]
fn select(ranks: &mut [u64], best: &mut [u64]) {
    if best.len() <= FEW_CHOICES {
        let mut last = u64::MAX;
        for slot in best {
            last = ranks.iter().fold(0, |largest, &rank| largest.max(if rank < last { rank } else { 0 }));
            *slot = last;
        }
    } else {
        ranks.select_nth_unstable_by(best.len() - 1, |a, b| b.cmp(a));
        best.copy_from_slice(&ranks[..best.len()]);
        best.sort_unstable_by(|a, b| b.cmp(a));
    }
}

/// One thread's buffers for routing a token.
struct Router {
    rule: GateRule,
    pointwise: Option<Pointwise>,
    ranks_by_logit: bool,
    logits: Vec<f32>,
    scores: Vec<f32>,
    /// What the experts are ranked by.
    keys: Vec<f32>,
    ranks: Vec<u64>,
    group_ranks: Vec<u64>,
    kept_groups: Vec<u64>,
    chosen: Vec<u64>,
    weights: Vec<f32>,
}

impl Router {
    fn new(
        rule: GateRule,
        pointwise: Option<Pointwise>,
        ranks_by_logit: bool,
        experts: usize,
    ) -> Result<Self> {
        Ok(Self {
            rule,
            pointwise,
            ranks_by_logit,
            logits: zeroed(experts)?,
            scores: zeroed(experts)?,
            keys: zeroed(experts)?,
            ranks: zeroed(experts)?,
            group_ranks: zeroed(rule.groups.map_or(0, |groups| groups.count))?,
            kept_groups: zeroed(rule.groups.map_or(0, |groups| groups.keep))?,
            chosen: zeroed(rule.top_k)?,
            weights: zeroed(rule.top_k)?,
        })
    }

    /// Fills `chosen` and `weights`.
    #[inline(always)]
    fn route(&mut self, simd: impl Simd, logits: &Matrix<'_>, bias: Option<Matrix<'_>>, token: usize) {
        let weighs_by_scores = self.pointwise.is_none() && !self.rule.renormalize;
        logits.read(simd, token, 0, &mut self.logits);
        if weighs_by_scores || !self.ranks_by_logit {
            self.scores.copy_from_slice(&self.logits);
            if let Some(pointwise) = self.pointwise {
                pointwise.apply(&mut self.scores);
            } else {
                softmax(&mut self.scores);
            }
        }
        self.keys.copy_from_slice(if self.ranks_by_logit { &self.logits } else { &self.scores });
        if let Some(bias) = bias {
            bias.merge(simd, 0, 0, &mut self.keys, |score, bias| score + bias);
        }
        for (expert, (rank, &key)) in self.ranks.iter_mut().zip(&self.keys).enumerate() {
            *rank = rank_of(key, expert);
        }
        if let Some(groups) = self.rule.groups {
            self.mask_groups(groups);
        }
        select(&mut self.ranks, &mut self.chosen);

        let source = if weighs_by_scores { &self.scores } else { &self.logits };
        self.weights
            .iter_mut()
            .zip(&self.chosen)
            .for_each(|(weight, &rank)| *weight = source[index_of(rank)]);
        weigh(self.pointwise, self.rule.renormalize, &mut self.weights);
    }

    #[inline(always)]
    fn mask_groups(&mut self, groups: ExpertGroups) {
        let size = self.ranks.len() / groups.count;
        let group_rank = |keys: &[f32], members: &mut [u64], group| {
            let mut best = [0; 2];
            select(members, &mut best);
            let key = |place: usize| keys[index_of(best[place])];
            rank_of(if groups.score == GroupScore::Best { key(0) } else { key(0) + key(1) }, group)
        };
        for (group, members) in self.ranks.chunks_mut(size).enumerate() {
            self.group_ranks[group] = group_rank(&self.keys, members, group);
        }
        select(&mut self.group_ranks, &mut self.kept_groups);
        let cut = self.kept_groups[groups.keep - 1];
        for &rank in self.group_ranks.iter().filter(|&&rank| rank < cut) {
            self.ranks[index_of(rank) * size..][..size].fill(0);
        }
    }
}

pub(super) fn top_k(cpu: &Cpu, request: TopKRequest<'_, Cpu>) -> Result<()> {
    let (rule, ranks_by_logit) = (request.rule, request.ranks_by_logit());
    let known_groups =
        rule.groups.is_none_or(|groups| matches!(groups.score, GroupScore::Best | GroupScore::BestTwo));
    let pointwise = Pointwise::of("top_k", rule.score)?;
    if !known_groups {
        return Err(unsupported("top_k", "this score"));
    }
    let (ids, weights) = (MatrixMut::new(request.experts), MatrixMut::new(request.weights));
    let (logits, bias) = (Matrix::new(request.logits), request.bias.map(Matrix::new));
    try_for_each_range(logits.rows(), 32 * logits.columns(), |tokens| {
        let mut router = Router::new(rule, pointwise, ranks_by_logit, logits.columns())?;
        with_simd!(cpu, |simd| for token in tokens {
            router.route(simd, &logits, bias, token);
            // SAFETY: each token is in one range, and so has one thread.
            unsafe {
                ids.write_raw(token, 0, &router.chosen, |rank| index_of(rank) as i32);
                weights.write_raw(token, 0, &router.weights, |weight| weight * rule.scale);
            }
        });
        Ok(())
    })
}
