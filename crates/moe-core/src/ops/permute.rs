//! Moving rows between token order and expert order.

use crate::contract::{Device, PermuteRequest};
use crate::internal::check::{Check, FLOATS, WIDE_FLOATS, any, is};
use crate::{Backend, Result, Routing, Scaled, ScaledMut, Tensor, View};

const COMBINE: Check = Check("combine");
const SCATTER: Check = Check("scatter");

/// The rows of `x`, `[T, H]`, sorted by expert: `[rows, H]`. Unused rows are zero.
pub fn gather<'a, B: Backend>(
    device: &B,
    x: impl Into<View<'a, B>>,
    routing: &Routing<B>,
) -> Result<Tensor<B>> {
    let x = x.into();
    let hidden = check_tokens(Check("gather"), "x", x, routing)?;
    let mut out = Tensor::empty(device, x.dtype(), &[routing.rows(), hidden])?;
    gather_into(device, &mut out, x, None, routing)?;
    Ok(out)
}

/// `out[r] = weights[p] * x[p / K]`, where `p` is row `r`'s pair. Unused rows are zero.
///
/// With no weights, no scales and equal dtypes, it copies bits of any dtype. Otherwise `x` and `out`
/// are floats of any two kinds.
pub fn gather_into<'o, 'x, B: Backend>(
    device: &B,
    out: impl Into<ScaledMut<'o, B>>,
    x: impl Into<Scaled<'x, B>>,
    weights: Option<View<'_, B>>,
    routing: &Routing<B>,
) -> Result<()> {
    let (check, out, x) = (Check("gather"), out.into(), x.into());
    let hidden = check_tokens(check, "x", x.values, routing)?;
    check.shape("out", out.values.layout(), [is("rows", routing.rows()), is("hidden", hidden)])?;
    if weights.is_some() || x.values.dtype() != out.values.dtype() {
        check.dtype("x", x.values.dtype(), FLOATS)?;
        check.dtype("out", out.values.dtype(), FLOATS)?;
    }
    check_weights(check, weights, routing)?;
    device.gather(PermuteRequest::new(out.checked(check, "out")?, x.checked(check, "x")?, weights, routing))
}

/// Each token's weighted sum of its `rows`, `[rows, H]`, with `weights` `[T, K]`: `[T, H]`.
pub fn combine<'r, 'w, B: Backend>(
    device: &B,
    rows: impl Into<View<'r, B>>,
    weights: impl Into<View<'w, B>>,
    routing: &Routing<B>,
) -> Result<Tensor<B>> {
    sum(COMBINE, device, rows.into(), Some(weights.into()), routing)
}

/// Each token's plain sum of its `rows`: [`combine`] with weights of one, and the gradient of [`gather`].
pub fn scatter<'a, B: Backend>(
    device: &B,
    rows: impl Into<View<'a, B>>,
    routing: &Routing<B>,
) -> Result<Tensor<B>> {
    sum(SCATTER, device, rows.into(), None, routing)
}

/// [`scatter`] into `out`.
pub fn scatter_into<'o, 'r, B: Backend>(
    device: &B,
    out: impl Into<ScaledMut<'o, B>>,
    rows: impl Into<Scaled<'r, B>>,
    routing: &Routing<B>,
) -> Result<()> {
    sum_into(SCATTER, device, out.into(), rows.into(), None, routing)
}

fn sum<B: Backend>(
    check: Check,
    device: &B,
    rows: View<'_, B>,
    weights: Option<View<'_, B>>,
    routing: &Routing<B>,
) -> Result<Tensor<B>> {
    let hidden = check_rows(check, "rows", rows, routing)?;
    let mut out = Tensor::empty(device, rows.dtype(), &[routing.tokens(), hidden])?;
    sum_into(check, device, (&mut out).into(), rows.into(), weights, routing)?;
    Ok(out)
}

/// `out[t] = sum over k of weights[t, k] * rows[row of (t, k)]`, in f32 and in the order of `k`.
///
/// Dropped pairs are skipped, and unused rows are never read. `rows` and `out` are floats of any two kinds.
pub fn combine_into<'o, 'r, B: Backend>(
    device: &B,
    out: impl Into<ScaledMut<'o, B>>,
    rows: impl Into<Scaled<'r, B>>,
    weights: Option<View<'_, B>>,
    routing: &Routing<B>,
) -> Result<()> {
    sum_into(COMBINE, device, out.into(), rows.into(), weights, routing)
}

fn sum_into<B: Backend>(
    check: Check,
    device: &B,
    out: ScaledMut<'_, B>,
    rows: Scaled<'_, B>,
    weights: Option<View<'_, B>>,
    routing: &Routing<B>,
) -> Result<()> {
    let hidden = check_rows(check, "rows", rows.values, routing)?;
    check.tensor(
        "out",
        out.values.layout(),
        FLOATS,
        [is("tokens", routing.tokens()), is("hidden", hidden)],
    )?;
    check_weights(check, weights, routing)?;
    let (out, x) = (out.checked(check, "out")?, rows.checked(check, "rows")?);
    device.combine(PermuteRequest::new(out, x, weights, routing))
}

/// Checks a matrix in token order, and returns its width.
fn check_tokens<B: Device>(check: Check, name: &str, x: View<'_, B>, routing: &Routing<B>) -> Result<usize> {
    Ok(check.shape(name, x.layout(), [is("tokens", routing.tokens()), any("hidden")])?[1])
}

/// Checks a matrix of floats in expert order, and returns its width.
pub(crate) fn check_rows<B: Device>(
    check: Check,
    name: &str,
    rows: View<'_, B>,
    routing: &Routing<B>,
) -> Result<usize> {
    Ok(check.tensor(name, rows.layout(), FLOATS, [is("rows", routing.rows()), any("hidden")])?[1])
}

pub(crate) fn check_weights<B: Device>(
    check: Check,
    weights: Option<View<'_, B>>,
    routing: &Routing<B>,
) -> Result<()> {
    let Some(weights) = weights else { return Ok(()) };
    check.tensor("weights", weights.layout(), WIDE_FLOATS, routing.pair_axes()).map(drop)
}
