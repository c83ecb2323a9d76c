//! Spreading one value over each group, and summing each group back.

use crate::contract::ReplicateRequest;
use crate::internal::check::{Check, WIDE_FLOATS, any, is};
use crate::{Backend, Groups, Result, Tensor, View, ViewMut};

/// From `x`, `[B, groups]` of any dtype, to `[B, rows]`: group `g`'s columns get `x[b, g]`, and the others zero.
///
/// ```
/// # use moe_cpu as moekit;
/// use moekit::{Cpu, Groups, Tensor};
///
/// let device = Cpu::new();
/// let (x, groups) = (Tensor::from_slice(&device, &[5, 7], &[1, 2])?, Groups::from_sizes(&device, &[1, 2], 4)?);
/// assert_eq!(moekit::replicate(&device, &x, &groups)?.to_vec::<i32>()?, [5, 7, 7, 0]);
/// # Ok::<(), moekit::Error>(())
/// ```
pub fn replicate<'a, B: Backend>(
    device: &B,
    x: impl Into<View<'a, B>>,
    groups: &Groups<B>,
) -> Result<Tensor<B>> {
    let x = x.into();
    let [batch, _] =
        Check("replicate").shape("x", x.layout(), [any("batch"), is("groups", groups.count())])?;
    let mut out = Tensor::empty(device, x.dtype(), &[batch, groups.rows()])?;
    replicate_into(device, &mut out, x, groups)?;
    Ok(out)
}

/// [`replicate`] into `out`.
pub fn replicate_into<'o, 'x, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    x: impl Into<View<'x, B>>,
    groups: &Groups<B>,
) -> Result<()> {
    let (check, out, x) = (Check("replicate"), out.into(), x.into());
    let [batch, _] = check.shape("x", x.layout(), [any("batch"), is("groups", groups.count())])?;
    check.tensor("out", out.layout(), &[x.dtype()], [is("batch", batch), is("rows", groups.rows())])?;
    device.replicate(ReplicateRequest { out, x, groups })
}

const BACKWARD: Check = Check("replicate_backward");

/// The gradient of [`replicate`]: from `gradient`, `[B, rows]`, the sum of each group's columns, `[B, groups]`.
pub fn replicate_backward<'a, B: Backend>(
    device: &B,
    gradient: impl Into<View<'a, B>>,
    groups: &Groups<B>,
) -> Result<Tensor<B>> {
    let gradient = gradient.into();
    let [batch, _] =
        BACKWARD.shape("gradient", gradient.layout(), [any("batch"), is("rows", groups.rows())])?;
    let mut out = Tensor::empty(device, gradient.dtype(), &[batch, groups.count()])?;
    replicate_backward_into(device, &mut out, gradient, groups)?;
    Ok(out)
}

/// [`replicate_backward`] into `out`. Each of the two may be f32, f16 or bf16.
pub fn replicate_backward_into<'o, 'g, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    gradient: impl Into<View<'g, B>>,
    groups: &Groups<B>,
) -> Result<()> {
    let (out, x) = (out.into(), gradient.into());
    let [batch, _] =
        BACKWARD.tensor("gradient", x.layout(), WIDE_FLOATS, [any("batch"), is("rows", groups.rows())])?;
    BACKWARD.tensor("out", out.layout(), WIDE_FLOATS, [is("batch", batch), is("groups", groups.count())])?;
    device.replicate_backward(ReplicateRequest { out, x, groups })
}
