//! How pairs are laid out in rows.

use crate::Result;
use crate::contract::PlanRule;
use crate::internal::check::Check;

/// The number of experts, and the layout of their rows. By default rows are packed and no pair is dropped.
///
/// The number of rows depends on the spec and the number of pairs `P` alone, never on the data:
///
/// | Layout | Rows |
/// |---|---|
/// | packed | `P` |
/// | [`max_pairs(n)`](Self::max_pairs) | `min(P, n)` |
/// | [`pad_to(m)`](Self::pad_to) | `floor((P + min(E, P) * (m - 1)) / m) * m`, with `P` cut to `max_pairs` |
/// | [`capacity(c)`](Self::capacity) | `E * c` |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoutingSpec(pub(crate) PlanRule);

impl RoutingSpec {
    /// Packed rows for `experts` experts.
    pub fn new(experts: usize) -> Self {
        Self(PlanRule { experts, max_pairs: None, multiple: 1, capacity: None })
    }

    /// Keeps only the first `pairs` of the whole sorted list, so the last experts lose theirs first.
    #[must_use]
    pub fn max_pairs(self, pairs: usize) -> Self {
        Self(PlanRule { max_pairs: Some(pairs), ..self.0 })
    }

    /// Starts each expert at a multiple of `rows`.
    #[must_use]
    pub fn pad_to(self, rows: usize) -> Self {
        Self(PlanRule { multiple: rows, ..self.0 })
    }

    /// Gives each expert exactly `rows` rows, and drops its later pairs. Excludes the other two options.
    #[must_use]
    pub fn capacity(self, rows: usize) -> Self {
        Self(PlanRule { capacity: Some(rows), ..self.0 })
    }

    /// The usual [`capacity`](Self::capacity) for a capacity factor: `trunc(factor * pairs / E)`, with `pairs = T * K`.
    pub fn capacity_factor(self, factor: f64, pairs: usize) -> Result<Self> {
        let is_usable = factor.is_finite() && factor >= 0.0;
        Check("routing").that(is_usable, || format!("`factor` is {factor}, expected a number from 0 up"))?;
        Ok(self.capacity((factor * pairs as f64 / self.0.experts.max(1) as f64) as usize))
    }

    /// The settings, for a back end or a reference, if they suit this many pairs.
    pub fn rule(&self, pairs: usize) -> Result<PlanRule> {
        self.rows(Check("routing"), pairs).map(|_| self.0)
    }

    /// Checks the spec, and returns the rows that `pairs` pairs take.
    pub(crate) fn rows(&self, check: Check, pairs: usize) -> Result<usize> {
        let PlanRule { experts, max_pairs, multiple, capacity } = self.0;
        check.that(experts > 0, || "`spec` has no experts".into())?;
        check.that(multiple > 0, || "`spec` pads to a multiple of 0".into())?;
        check.extent("the number of experts in `spec`", experts)?;
        check.extent("the padding of `spec`", multiple)?;
        let rows = if let Some(capacity) = capacity {
            check.that(max_pairs.is_none() && multiple == 1, || {
                "`spec` has a capacity, which cannot be combined with `max_pairs` or `pad_to`".into()
            })?;
            experts.saturating_mul(capacity)
        } else {
            let kept = pairs.min(max_pairs.unwrap_or(pairs));
            kept.saturating_add(experts.min(kept).saturating_mul(multiple - 1)) / multiple * multiple
        };
        check.extent("the number of rows that `spec` gives", rows)
    }
}

impl From<PlanRule> for RoutingSpec {
    fn from(rule: PlanRule) -> Self {
        Self(rule)
    }
}
