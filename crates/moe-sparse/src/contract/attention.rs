//! The requests of fused attention.
//!
//! All tensors but the log-sum-exp have one dtype. None is empty, and the pattern has entries. It has one head, which
//! all share, or as many as the queries. Each `heads / key_heads` adjacent heads of the queries, a *group*, share one
//! head of keys and values.

use moe_core::contract::Device;
use moe_core::{DType, View, ViewMut};

use super::Index;

/// The widest keys and values of fused attention.
pub const MAX_ATTENTION_WIDTH: usize = 256;

/// A pattern, and the orders in which a pass of fused attention may take its lines.
///
/// For a transposed pattern the orders rank the lines of the *key* heads, `key_head * rows + row`, and such a line's
/// length is summed over its group. If the pattern has one head, there are only `rows` lines to rank.
#[non_exhaustive]
pub struct AttentionLines<'a, B: Device> {
    /// The pattern.
    pub index: Index<'a, B>,
    /// Contiguous i32: the lines by falling length, and in order among equals.
    pub longest_first: View<'a, B>,
    /// Those lengths, in entries, on the host.
    pub falling_lengths: &'a [usize],
    /// How many lines are over twice the mean length.
    pub leading: usize,
    /// As `longest_first`, but after the leading lines it goes head by head, so that a head stays in the cache.
    pub by_head: View<'a, B>,
}

/// What decides the scratch of a pass.
#[non_exhaustive]
pub struct AttentionShape<'a, B: Device> {
    /// A line for each row of queries.
    pub lines: AttentionLines<'a, B>,
    /// A line for each row of keys. It is set for the backward pass, and only then.
    pub transposed: Option<AttentionLines<'a, B>>,
    /// Of the queries, keys and values.
    pub dtype: DType,
    /// `B`.
    pub batch: usize,
    /// Of the queries.
    pub heads: usize,
    /// Of the keys and values.
    pub key_heads: usize,
    /// `L`.
    pub key_width: usize,
    /// `D`.
    pub value_width: usize,
}

/// What both passes read.
#[non_exhaustive]
pub struct AttentionInputs<'a, B: Device> {
    /// A line for each row of queries.
    pub lines: AttentionLines<'a, B>,
    /// `[B, heads, M, L]`.
    pub queries: View<'a, B>,
    /// `[B, key_heads, N, L]`.
    pub keys: View<'a, B>,
    /// `[B, key_heads, N, D]`.
    pub values: View<'a, B>,
    /// A positive, finite factor of the scores.
    pub scale: f32,
    /// Whether query `i` sees no key past `i`. The pattern may still have entries there.
    pub causal: bool,
}

impl<'a, B: Device> AttentionInputs<'a, B> {
    /// The shape of the forward pass, or with the `transposed` lines, of the backward pass.
    pub fn shape(&self, transposed: Option<AttentionLines<'a, B>>) -> AttentionShape<'a, B> {
        let (queries, values) = (self.queries.shape(), self.values.shape());
        AttentionShape {
            lines: self.lines,
            transposed,
            dtype: self.queries.dtype(),
            batch: queries[0],
            heads: queries[1],
            key_heads: values[1],
            key_width: queries[3],
            value_width: values[3],
        }
    }
}

macro_rules! copy_for_any_device {
    ($($name:ident),*) => {$(
        impl<B: Device> Clone for $name<'_, B> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<B: Device> Copy for $name<'_, B> {}
    )*};
}

copy_for_any_device!(AttentionLines, AttentionShape, AttentionInputs);

/// The arguments of [`SparseOps::attention`](super::SparseOps::attention).
#[non_exhaustive]
pub struct AttentionRequest<'a, B: Device> {
    /// Output: `[B, heads, M, D]`.
    pub out: ViewMut<'a, B>,
    /// Output: contiguous f32 `[B, heads, M]`, of the scaled scores. It is -inf for a query that sees nothing.
    pub log_sum_exp: ViewMut<'a, B>,
    /// The inputs.
    pub inputs: AttentionInputs<'a, B>,
    /// One view for each layout of [`attention_scratch`](super::SparseOps::attention_scratch), with arbitrary contents.
    pub scratch: Vec<ViewMut<'a, B>>,
}

/// The arguments of [`SparseOps::attention_backward`](super::SparseOps::attention_backward).
#[non_exhaustive]
pub struct AttentionBackwardRequest<'a, B: Device> {
    /// Output: `[B, heads, M, L]`.
    pub grad_queries: ViewMut<'a, B>,
    /// Output: `[B, key_heads, N, L]`.
    pub grad_keys: ViewMut<'a, B>,
    /// Output: `[B, key_heads, N, D]`.
    pub grad_values: ViewMut<'a, B>,
    /// `[B, heads, M, D]`.
    pub grad_out: View<'a, B>,
    /// As the forward pass wrote it.
    pub out: View<'a, B>,
    /// As the forward pass wrote it.
    pub log_sum_exp: View<'a, B>,
    /// As the forward pass had them.
    pub inputs: AttentionInputs<'a, B>,
    /// A line for each row of keys.
    pub transposed: AttentionLines<'a, B>,
    /// One view for each layout of [`attention_scratch`](super::SparseOps::attention_scratch), with arbitrary contents.
    pub scratch: Vec<ViewMut<'a, B>>,
}
