//! Histograms, running sums and rounding, on i16, i32 or i64 of any rank. Results that overflow wrap.

use crate::contract::{Device, IntegerRequest};
use crate::internal::check::{Check, INTEGERS, any};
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
    for_each_matrix(device, check, out, x, &|request| device.histogram(request))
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
    let (check, out, x) = (Check("inclusive_cumsum"), out.into(), x.into());
    check_alike(check, &out, x)?;
    for_each_matrix(device, check, out, x, &|request| device.cumsum(request, true))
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
    let (check, out, x) = (Check("exclusive_cumsum"), out.into(), x.into());
    check_alike(check, &out, x)?;
    for_each_matrix(device, check, out, x, &|request| device.cumsum(request, false))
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
    let (check, out, x) = (Check("round_up"), out.into(), x.into());
    check_alike(check, &out, x)?;
    let (dtype, largest) = (x.dtype(), u64::MAX >> (65 - 8 * x.dtype().size()));
    check.that((1..=largest).contains(&(multiple as u64)), || {
        format!("`multiple` is {multiple}, expected 1 to {largest} for {dtype}")
    })?;
    for_each_matrix(device, check, out, x, &|request| device.round_up(request, multiple as i64))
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

fn check_alike<B: Device>(check: Check, out: &ViewMut<'_, B>, x: View<'_, B>) -> Result<()> {
    check.dtype("out", out.dtype(), &[x.dtype()])?;
    check.same_shape(out.layout(), x.layout())?;
    check.dtype("x", x.dtype(), INTEGERS)
}

/// Back ends take matrices, so leading axes are merged where both sides allow it and walked where not.
fn for_each_matrix<B: Device>(
    device: &B,
    check: Check,
    mut out: ViewMut<'_, B>,
    x: View<'_, B>,
    op: &dyn Fn(IntegerRequest<'_, B>) -> Result<()>,
) -> Result<()> {
    if let (Ok(out), Ok(x)) = (out.view_mut().flatten_rows(), x.flatten_rows()) {
        check.tensor("x", x.layout(), INTEGERS, [any("rows"), any("columns")])?;
        check.shape("out", out.layout(), [any("rows"), any("columns")])?;
        return op(IntegerRequest { out, x });
    }
    device.batch(|| {
        (0..x.shape()[0]).try_for_each(|index| {
            for_each_matrix(device, check, out.view_mut().select(index)?, x.select(index)?, op)
        })
    })
}
