//! The index contract: the small ops around a plan.

use super::Device;
use crate::{DType, Groups, Layout, Result, View, ViewMut};

/// Ops on keys, counts and single values. Integers are i16, i32 or i64, and sums of them wrap.
pub trait IndexOps: Device {
    /// The scratch that [`sort`](Self::sort) will be given. It must not shrink as `length` grows.
    fn sort_scratch(&self, dtype: DType, length: usize) -> Result<Vec<Layout>>;

    /// See [`sort_into`](crate::sort_into).
    fn sort(&self, request: SortRequest<'_, Self>) -> Result<()>;

    /// See [`histogram_into`](crate::histogram_into): `x` is `[B, N]`, and `out` is i32 `[B, bins]`.
    fn histogram(&self, request: IntegerRequest<'_, Self>) -> Result<()>;

    /// The running sum along each row, with or without the element itself. Both have one shape and dtype.
    fn cumsum(&self, request: IntegerRequest<'_, Self>, inclusive: bool) -> Result<()>;

    /// Rounds up to a positive `multiple` that the dtype holds. Both have one shape and dtype.
    fn round_up(&self, request: IntegerRequest<'_, Self>, multiple: i64) -> Result<()>;

    /// `out[i] = x[indices[i]]`, or zero for -1, counting both matrices' elements in row-major order.
    fn take(&self, request: TakeRequest<'_, Self>) -> Result<()>;

    /// See [`replicate_into`](crate::replicate_into): `x` is `[B, groups]`, and `out` is `[B, rows]` of its dtype.
    fn replicate(&self, request: ReplicateRequest<'_, Self>) -> Result<()>;

    /// See [`replicate_backward_into`](crate::replicate_backward_into): `x` is `[B, rows]`, and `out` is `[B, groups]`.
    fn replicate_backward(&self, request: ReplicateRequest<'_, Self>) -> Result<()>;
}

/// The arguments of [`IndexOps::sort`].
#[non_exhaustive]
pub struct SortRequest<'a, B: Device> {
    /// Output: `[N]`, of the keys' dtype.
    pub sorted: ViewMut<'a, B>,
    /// Output: i32 `[N]`.
    pub positions: ViewMut<'a, B>,
    /// `[N]`.
    pub keys: View<'a, B>,
    /// The low bits that count. Only if they are all of the dtype's is the highest a sign.
    pub bits: u32,
    /// One view for each layout of [`IndexOps::sort_scratch`], with arbitrary contents.
    pub scratch: Vec<ViewMut<'a, B>>,
}

/// Two matrices of integers with as many rows.
#[non_exhaustive]
pub struct IntegerRequest<'a, B: Device> {
    /// The output.
    pub out: ViewMut<'a, B>,
    /// The input.
    pub x: View<'a, B>,
}

/// The arguments of [`IndexOps::take`].
#[non_exhaustive]
pub struct TakeRequest<'a, B: Device> {
    /// Output: a matrix of the dtype of `x`.
    pub out: ViewMut<'a, B>,
    /// A matrix of any dtype.
    pub x: View<'a, B>,
    /// One of a routing's two maps: contiguous i32, one for each element of `out`, each within `x` or -1.
    pub indices: View<'a, B>,
}

/// The arguments of [`IndexOps::replicate`] and [`IndexOps::replicate_backward`].
#[non_exhaustive]
pub struct ReplicateRequest<'a, B: Device> {
    /// The output.
    pub out: ViewMut<'a, B>,
    /// The input.
    pub x: View<'a, B>,
    /// The runs of columns.
    pub groups: &'a Groups<B>,
}
