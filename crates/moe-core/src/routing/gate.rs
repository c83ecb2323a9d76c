//! How a router turns logits into choices and weights.

use crate::contract::{Device, ExpertGroups, GateRule, Score};
use crate::internal::check::Check;
use crate::{Result, View};

/// A router's rule. Experts are ranked by score; the lower id wins a tie, and NaN ranks last.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gate(pub(crate) GateRule);

/// How a group of experts is scored, for [`Gate::groups`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupScore {
    /// By its best expert (DeepSeek-V2).
    Best,
    /// By the sum of its best two (DeepSeek-V3, GLM-4.5).
    BestTwo,
}

impl Gate {
    /// Weights are the softmax over all experts, at the `top_k` chosen.
    pub fn softmax(top_k: usize) -> Self {
        Self(GateRule { score: Score::Softmax, top_k, renormalize: false, scale: 1.0, groups: None })
    }

    /// Weights are the sigmoid of each of the `top_k` chosen logits.
    pub fn sigmoid(top_k: usize) -> Self {
        Self(GateRule { score: Score::Sigmoid, ..Self::softmax(top_k).0 })
    }

    /// Weights are `sqrt(softplus(logit))` for each of the `top_k` chosen logits, as in DeepSeek-V4.
    pub fn sqrt_softplus(top_k: usize) -> Self {
        Self(GateRule { score: Score::SqrtSoftplus, ..Self::softmax(top_k).0 })
    }

    /// Divides a token's weights by their sum. For a softmax, that is the softmax of the chosen logits.
    #[must_use]
    pub fn renormalize(self) -> Self {
        Self(GateRule { renormalize: true, ..self.0 })
    }

    /// Multiplies the weights by `scale`, last of all.
    #[must_use]
    pub fn scale(self, scale: f32) -> Self {
        Self(GateRule { scale, ..self.0 })
    }

    /// Cuts the experts into `count` consecutive groups, and chooses only within the best `keep`.
    #[must_use]
    pub fn groups(self, count: usize, keep: usize, score: GroupScore) -> Self {
        Self(GateRule { groups: Some(ExpertGroups { count, keep, score }), ..self.0 })
    }

    /// Adds `bias`, f32 `[E]`, to the scores for the choice alone. The weights do not see it.
    pub fn with_selection_bias<'a, B: Device>(self, bias: impl Into<View<'a, B>>) -> BiasedGate<'a, B> {
        BiasedGate { gate: self, bias: Some(bias.into()) }
    }

    /// How many experts each token gets.
    pub fn top_k(&self) -> usize {
        self.0.top_k
    }

    /// The settings, for a back end or a reference, if they suit this many experts.
    pub fn rule(&self, experts: usize) -> Result<GateRule> {
        self.validate(Check("top_k"), experts).map(|()| self.0)
    }

    pub(crate) fn validate(&self, check: Check, experts: usize) -> Result<()> {
        let top_k = self.0.top_k;
        check.that((1..=experts).contains(&top_k), || {
            format!("`gate` chooses {top_k} of {experts} experts")
        })?;
        check.that(self.0.scale.is_finite(), || format!("`gate` has the scale {}", self.0.scale))?;
        let Some(ExpertGroups { count, keep, score }) = self.0.groups else { return Ok(()) };
        check.that(count > 0 && experts.is_multiple_of(count), || {
            format!("`gate` has {count} groups, which do not divide {experts} experts")
        })?;
        let size = experts / count;
        check.that(keep <= count && keep * size >= top_k, || {
            format!("`gate` keeps {keep} of {count} groups of {size} experts, and chooses {top_k}")
        })?;
        check.that(score == GroupScore::Best || size >= 2, || {
            "`gate` scores a group by its best two experts, but each group has one".into()
        })
    }
}

impl From<GateRule> for Gate {
    fn from(rule: GateRule) -> Self {
        Self(rule)
    }
}

/// A [`Gate`] with its optional bias, from [`Gate::with_selection_bias`].
#[derive(Debug)]
pub struct BiasedGate<'a, B: Device> {
    pub(crate) gate: Gate,
    pub(crate) bias: Option<View<'a, B>>,
}

impl<B: Device> From<Gate> for BiasedGate<'_, B> {
    fn from(gate: Gate) -> Self {
        Self { gate, bias: None }
    }
}
