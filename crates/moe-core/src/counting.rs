//! Histograms, running sums and rounding, on i16, i32 or i64 of any rank. Results that overflow wrap.

use crate::check::{Check, INTEGERS, any};
use crate::contract::{Device, IntegerRequest};
use crate::{Backend, DType, Result, Tensor, View, ViewMut};

/// How often each of `0..bins` occurs along the last axis of `x`: i32 `[..., bins]`. Other values are ignored.
pub fn histogram<'a, B: Backend>(device: &B, x: impl Into<View<'a, B>>, bins: usize) -> Result<Tensor<B>> {
    let x = x.into();
    let leading = x.shape().split_last().map_or(&[][..], |(_, leading)| leading);
    let shape = [leading, &[Check("histogram").extent("`bins`", bins)?]].concat();
    allocating(device, DType::I32, &shape, |out| histogram_into(device, out, x))
}

/// [`histogram`] into `out`, whose last axis gives the number of bins.
pub fn histogram_into<'o, 'x, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    x: impl Into<View<'x, B>>,
) -> Result<()> {
    let (check, out, x) = (Check("histogram"), out.into(), x.into());
    check.dtype("out", out.dtype(), &[DType::I32])?;
    let leading = |shape: &[usize]| shape.len().saturating_sub(1);
    check.that(out.shape()[..leading(out.shape())] == x.shape()[..leading(x.shape())], || {
        format!(
            "`out` has shape {:?} and `x` has {:?}, which differ before the last axis",
            out.shape(),
            x.shape()
        )
    })?;
    device.histogram(matrices(check, out, x)?)
}

/// The running sum along the last axis of `x`, each element's own included. For another axis, transpose the view.
pub fn inclusive_cumsum<'a, B: Backend>(device: &B, x: impl Into<View<'a, B>>) -> Result<Tensor<B>> {
    let x = x.into();
    allocating(device, x.dtype(), x.shape(), |out| inclusive_cumsum_into(device, out, x))
}

/// [`inclusive_cumsum`] into `out`.
pub fn inclusive_cumsum_into<'o, 'x, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    x: impl Into<View<'x, B>>,
) -> Result<()> {
    device.cumsum(alike(Check("inclusive_cumsum"), out.into(), x.into())?, true)
}

/// The sum of the elements before each, along the last axis of `x`.
pub fn exclusive_cumsum<'a, B: Backend>(device: &B, x: impl Into<View<'a, B>>) -> Result<Tensor<B>> {
    let x = x.into();
    allocating(device, x.dtype(), x.shape(), |out| exclusive_cumsum_into(device, out, x))
}

/// [`exclusive_cumsum`] into `out`.
pub fn exclusive_cumsum_into<'o, 'x, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    x: impl Into<View<'x, B>>,
) -> Result<()> {
    device.cumsum(alike(Check("exclusive_cumsum"), out.into(), x.into())?, false)
}

/// The first multiple of `multiple` that is not below each element of `x`. Zero stays zero.
pub fn round_up<'a, B: Backend>(device: &B, x: impl Into<View<'a, B>>, multiple: usize) -> Result<Tensor<B>> {
    let x = x.into();
    allocating(device, x.dtype(), x.shape(), |out| round_up_into(device, out, x, multiple))
}

/// [`round_up`] into `out`.
pub fn round_up_into<'o, 'x, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    x: impl Into<View<'x, B>>,
    multiple: usize,
) -> Result<()> {
    let check = Check("round_up");
    let request = alike(check, out.into(), x.into())?;
    let (dtype, largest) = (request.x.dtype(), u64::MAX >> (65 - 8 * request.x.dtype().size()));
    check.that((1..=largest).contains(&(multiple as u64)), || {
        format!("`multiple` is {multiple}, expected 1 to {largest} for {dtype}")
    })?;
    device.round_up(request, multiple as i64)
}

fn allocating<B: Device>(
    device: &B,
    dtype: DType,
    shape: &[usize],
    op: impl FnOnce(ViewMut<'_, B>) -> Result<()>,
) -> Result<Tensor<B>> {
    let mut out = Tensor::empty(device, dtype, shape)?;
    op(out.view_mut())?;
    Ok(out)
}

fn alike<'a, B: Device>(check: Check, out: ViewMut<'a, B>, x: View<'a, B>) -> Result<IntegerRequest<'a, B>> {
    check.dtype("out", out.dtype(), &[x.dtype()])?;
    check.same_shape(out.layout(), x.layout())?;
    matrices(check, out, x)
}

fn matrices<'a, B: Device>(
    check: Check,
    out: ViewMut<'a, B>,
    x: View<'a, B>,
) -> Result<IntegerRequest<'a, B>> {
    let out = out.flatten_rows().map_err(|_| check.uneven_rows("out"))?;
    let x = x.flatten_rows().map_err(|_| check.uneven_rows("x"))?;
    check.tensor("x", x.layout(), INTEGERS, [any("rows"), any("columns")])?;
    check.shape("out", out.layout(), [any("rows"), any("columns")])?;
    Ok(IntegerRequest { out, x })
}
