//! The contract of the router's losses.

use super::{Device, Score};
use crate::{Layout, Result, View, ViewMut};

/// The balance loss and the z-loss. See [`RouterLosses`](crate::RouterLosses).
pub trait LossOps: Device {
    /// The scratch that [`losses`](Self::losses) will be given, for any number of tokens.
    fn losses_scratch(&self, experts: usize) -> Result<Vec<Layout>>;

    /// Takes the totals of some tokens, and then the losses from the totals.
    fn losses(&self, request: LossesRequest<'_, Self>) -> Result<()>;

    /// See [`RouterLosses::gradient_into`](crate::RouterLosses::gradient_into).
    fn losses_backward(&self, request: LossesBackwardRequest<'_, Self>) -> Result<()>;
}

/// The tokens of a loss. A masked token counts for nothing, whatever its logits hold.
#[non_exhaustive]
pub struct ScoredTokens<'a, B: Device> {
    /// f32, f16 or bf16 `[T, E]`, with at least one expert.
    pub logits: View<'a, B>,
    /// u8 `[T]`, zero for padding.
    pub mask: Option<View<'a, B>>,
    /// A probability is the softmax, or the sigmoid over the token's sum of sigmoids plus 1e-20.
    pub score: Score,
}

/// The arguments of [`LossOps::losses`]. All outputs are contiguous.
#[non_exhaustive]
pub struct LossesRequest<'a, B: Device> {
    /// Output: f32 `[2]`, the balance loss and the z-loss. Both are zero if there are no tokens.
    pub losses: ViewMut<'a, B>,
    /// Output: i64 `[E + 1]`, the times that each expert was chosen, and then the number of tokens.
    pub counts: ViewMut<'a, B>,
    /// Output: f32 `[E + 1]`, the sum of each expert's probabilities, and then that of `logsumexp(logits)^2`.
    pub sums: ViewMut<'a, B>,
    /// Whether `counts` and `sums` are added to.
    pub add: bool,
    /// The tokens.
    pub tokens: ScoredTokens<'a, B>,
    /// i32 or i64 `[T, K]`, with any values.
    pub ids: View<'a, B>,
    /// One view for each layout of [`LossOps::losses_scratch`], with arbitrary contents.
    pub scratch: Vec<ViewMut<'a, B>>,
}

/// The arguments of [`LossOps::losses_backward`].
#[non_exhaustive]
pub struct LossesBackwardRequest<'a, B: Device> {
    /// Output: f32, f16 or bf16 `[T, E]`. It is zero for a masked token, and if no tokens were counted.
    pub out: ViewMut<'a, B>,
    /// The tokens.
    pub tokens: ScoredTokens<'a, B>,
    /// As in [`LossesRequest`].
    pub counts: View<'a, B>,
    /// The factors of the balance loss and the z-loss.
    pub factors: [f32; 2],
}
