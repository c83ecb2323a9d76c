//! What a back end implements for sparse tensors, under the rules of [`moe_core::contract`].
//!
//! Requests treat CSR as one head of blocks of size 1. So every view has four axes: values are
//! `[B, entries, block, block]`, and dense tensors `[B, heads, rows, columns]`. All but masks are f32, f16 or bf16,
//! each as it likes, and no output is empty.

mod attention;

use moe_core::contract::Device;
use moe_core::{Backend, Error, ErrorKind, Layout, Result, View, ViewMut};

pub use attention::{
    AttentionBackwardRequest, AttentionInputs, AttentionLines, AttentionRequest, AttentionShape,
    MAX_ATTENTION_WIDTH,
};

/// A type that can run every op, dense and sparse.
pub trait SparseBackend: Backend + SparseOps {}

impl<B: Backend + SparseOps> SparseBackend for B {}

/// The kernels behind every sparse op.
pub trait SparseOps: Device {
    /// `out = left * transpose(right)` on the entries alone.
    fn sampled_matmul(&self, request: SampledMatmulRequest<'_, Self>) -> Result<()>;

    /// `out = matrix * x`. A row without entries is zero.
    fn sparse_matmul(&self, request: SparseMatmulRequest<'_, Self>) -> Result<()>;

    /// See [`softmax_into`](crate::softmax_into).
    fn sparse_softmax(&self, request: SoftmaxRequest<'_, Self>) -> Result<()>;

    /// See [`softmax_backward_into`](crate::softmax_backward_into).
    fn sparse_softmax_backward(&self, request: SoftmaxBackwardRequest<'_, Self>) -> Result<()>;

    /// Copies entries from one arrangement to another.
    fn move_entries(&self, request: MoveRequest<'_, Self>) -> Result<()>;

    /// Maps each element on its own, in f32.
    fn elementwise(&self, request: ElementwiseRequest<'_, Self>) -> Result<()>;

    /// The scratch that a pass of fused attention will be given, whatever its tensors' strides. By default, none.
    fn attention_scratch(&self, shape: AttentionShape<'_, Self>) -> Result<Vec<Layout>> {
        let _ = shape;
        Ok(Vec::new())
    }

    /// See [`Attention::fused`](crate::Attention::fused). It is optional: the other ops give no log-sum-exp to
    /// compose it from, so by default it is `Unsupported`.
    fn attention(&self, request: AttentionRequest<'_, Self>) -> Result<()> {
        let _ = request;
        Err(not_fused("fused_attention"))
    }

    /// See [`Attention::fused_backward`](crate::Attention::fused_backward). It is optional too.
    fn attention_backward(&self, request: AttentionBackwardRequest<'_, Self>) -> Result<()> {
        let _ = request;
        Err(not_fused("fused_attention_backward"))
    }
}

fn not_fused(op: &'static str) -> Error {
    Error::new(ErrorKind::Unsupported, op, "this back end has no fused attention; use `Attention::forward`")
}

/// A checked pattern. A *line* is a row of blocks: `head * rows + row`. Its views are contiguous i32.
#[non_exhaustive]
pub struct Index<'a, B: Device> {
    /// 1, 16, 32, 64 or 128.
    pub block: usize,
    /// One for CSR.
    pub heads: usize,
    /// Of one head, in blocks.
    pub rows: usize,
    /// `[lines + 1]`: where each line's entries start.
    pub offsets: View<'a, B>,
    /// `[entries]`: each entry's column, in blocks. They rise within a line.
    pub columns: View<'a, B>,
    /// `[entries]`: each entry's line.
    pub lines: View<'a, B>,
    /// `[lines]`: the lines by falling number of entries, and in order among equals.
    pub longest_first: View<'a, B>,
    /// Those numbers, on the host, to plan a launch with.
    pub falling_lengths: &'a [i32],
}

impl<B: Device> Clone for Index<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Device> Copy for Index<'_, B> {}

/// The arguments of [`SparseOps::sampled_matmul`].
#[non_exhaustive]
pub struct SampledMatmulRequest<'a, B: Device> {
    /// Output: values.
    pub out: ViewMut<'a, B>,
    /// The output's pattern.
    pub index: Index<'a, B>,
    /// `[B, heads, M, L]`.
    pub left: View<'a, B>,
    /// `[B, heads, N, L]`.
    pub right: View<'a, B>,
}

/// The arguments of [`SparseOps::sparse_matmul`].
#[non_exhaustive]
pub struct SparseMatmulRequest<'a, B: Device> {
    /// Output: `[B, heads, M, D]`.
    pub out: ViewMut<'a, B>,
    /// The matrix's pattern.
    pub index: Index<'a, B>,
    /// Its values.
    pub values: View<'a, B>,
    /// If set, contiguous i32 `[entries]`: where `values` holds each entry. That is how a transpose is read.
    pub sources: Option<View<'a, B>>,
    /// `[B, heads, N, D]`.
    pub x: View<'a, B>,
}

/// The arguments of [`SparseOps::sparse_softmax`].
#[non_exhaustive]
pub struct SoftmaxRequest<'a, B: Device> {
    /// Output: values.
    pub out: ViewMut<'a, B>,
    /// The pattern of both.
    pub index: Index<'a, B>,
    /// Values.
    pub x: View<'a, B>,
    /// A positive, finite factor of `x`.
    pub scale: f32,
    /// Whether elements whose column is past their row count as -inf.
    pub causal: bool,
}

/// The arguments of [`SparseOps::sparse_softmax_backward`].
#[non_exhaustive]
pub struct SoftmaxBackwardRequest<'a, B: Device> {
    /// Output: values.
    pub out: ViewMut<'a, B>,
    /// The pattern of all three.
    pub index: Index<'a, B>,
    /// Values.
    pub gradient: View<'a, B>,
    /// Values.
    pub probabilities: View<'a, B>,
    /// A factor of the result.
    pub scale: f32,
}

/// The arguments of [`SparseOps::move_entries`].
#[non_exhaustive]
pub struct MoveRequest<'a, B: Device> {
    /// The output.
    pub out: ViewMut<'a, B>,
    /// The input.
    pub x: View<'a, B>,
    /// Which of them is dense.
    pub movement: Movement<'a, B>,
}

/// Where the entries of a [`MoveRequest`] go.
#[non_exhaustive]
pub enum Movement<'a, B: Device> {
    /// From values to a dense tensor, which is zero elsewhere.
    Expand(Index<'a, B>),
    /// From a dense tensor to values.
    Sample(Index<'a, B>),
    /// From values to values. This contiguous i32 `[entries]` says where the input holds each entry of the output.
    Reorder(View<'a, B>),
}

/// The arguments of [`SparseOps::elementwise`]. All its views have one shape.
#[non_exhaustive]
pub struct ElementwiseRequest<'a, B: Device> {
    /// The output.
    pub out: ViewMut<'a, B>,
    /// The first input.
    pub x: View<'a, B>,
    /// What is done to it.
    pub operation: Operation<'a, B>,
}

/// The map of an [`ElementwiseRequest`].
#[non_exhaustive]
pub enum Operation<'a, B: Device> {
    /// `x` plus this.
    Add(View<'a, B>),
    /// `x` times this.
    Multiply(View<'a, B>),
    /// `x` times this number.
    Scale(f32),
    /// `x` where this u8 mask is not zero, and else this number.
    Keep(View<'a, B>, f32),
}
