//! What a forward pass leaves behind.

use std::fmt;

use moe_core::{Backend, Routing, Tape, Tensor, View};

use super::plan::Dispatch;
use crate::transfer::row_bytes;

/// What a forward pass saves for the backward one: the routing of this rank's tokens, and the tokens that it
/// received with their pre-activation.
pub struct ParallelTape<B: Backend> {
    /// The layer's fingerprint, and the number of the pass.
    pub(super) origin: (String, u64),
    pub(super) own: Tape<B>,
    pub(super) dispatch: Dispatch<B>,
    /// The rows from each rank.
    pub(super) received: Vec<usize>,
    pub(super) load: Vec<usize>,
    /// Absent on a rank without experts.
    pub(super) received_tokens: Option<ReceivedTokens<B>>,
}

/// The tokens that came to this rank's experts, its own among them.
pub(super) struct ReceivedTokens<B: Backend> {
    pub x: Tensor<B>,
    pub weights: Tensor<B>,
    pub routing: Routing<B>,
    /// It has no rows unless the pass is taped.
    pub pre_activation: Tensor<B>,
}

impl<B: Backend> ParallelTape<B> {
    /// The logits of this rank's tokens: f32 `[T, E]`.
    pub fn logits(&self) -> View<'_, B> {
        self.own.logits()
    }

    /// Their choices: i32 `[T, K]`, best first.
    pub fn expert_ids(&self) -> View<'_, B> {
        self.own.expert_ids()
    }

    /// The weights of those choices: f32 `[T, K]`.
    pub fn routing_weights(&self) -> View<'_, B> {
        self.own.routing_weights()
    }

    /// The pairs of all ranks that chose each expert, as in [`RoutingStatistics`](moe_core::RoutingStatistics).
    pub fn load(&self) -> &[usize] {
        &self.load
    }

    /// The tokens that this rank's experts got from each rank.
    pub fn received(&self) -> &[usize] {
        &self.received
    }

    /// The bytes held on the device.
    pub fn byte_count(&self) -> usize {
        let received_bytes = |ReceivedTokens { x, weights, routing, pre_activation }: &ReceivedTokens<B>| {
            let tensors = [x, weights, pre_activation].map(|tensor| tensor.shape()[0] * row_bytes(tensor));
            routing.byte_count() + tensors.iter().sum::<usize>()
        };
        self.own.byte_count()
            + self.dispatch.routing.byte_count()
            + self.received_tokens.as_ref().map_or(0, received_bytes)
    }
}

impl<B: Backend> fmt::Debug for ParallelTape<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "ParallelTape(sent {:?}, received {:?})", self.dispatch.sent, self.received)
    }
}
