//! The gradients of the weighted permutations.

use crate::contract::{CombineBackwardRequest, Device, PairDotRequest};
use crate::internal::check::{Check, FLOATS, WIDE_FLOATS, is};
use crate::ops::permute::{check_rows, check_weights};
use crate::{Backend, DType, Result, Routing, Scaled, ScaledMut, Tensor, View, ViewMut};

/// The result of [`combine_backward`], each in the shape and dtype of what it is the gradient of.
#[derive(Debug)]
#[non_exhaustive]
pub struct CombineGradients<B: Device> {
    /// `weights[p] * gradient[t]` for each row, and zero for an unused one.
    pub rows: Tensor<B>,
    /// `dot(rows[r], gradient[t])` for each pair, and zero for a dropped one.
    pub weights: Tensor<B>,
}

const BACKWARD: Check = Check("combine_backward");

/// The gradients of [`combine`](crate::combine), from that of its result, `[T, H]`.
///
/// For the rows' alone, call [`gather_into`](crate::gather_into) with the weights.
pub fn combine_backward<'g, 'r, 'w, B: Backend>(
    device: &B,
    gradient: impl Into<View<'g, B>>,
    rows: impl Into<View<'r, B>>,
    weights: impl Into<View<'w, B>>,
    routing: &Routing<B>,
) -> Result<CombineGradients<B>> {
    let (rows, weights) = (rows.into(), weights.into());
    check_rows(BACKWARD, "rows", rows, routing)?;
    check_weights(BACKWARD, Some(weights), routing)?;
    let like = |view: View<'_, B>| Tensor::empty(device, view.dtype(), view.shape());
    let mut gradients = CombineGradients { rows: like(rows)?, weights: like(weights)? };
    combine_backward_into(
        device,
        &mut gradients.rows,
        &mut gradients.weights,
        gradient.into(),
        rows,
        weights,
        routing,
    )?;
    Ok(gradients)
}

/// [`combine_backward`] into `rows_gradient` and `weights_gradient`. Scales apply to both.
pub fn combine_backward_into<'a, 'b, 'g, 'r, 'w, B: Backend>(
    device: &B,
    rows_gradient: impl Into<ScaledMut<'a, B>>,
    weights_gradient: impl Into<ViewMut<'b, B>>,
    gradient: impl Into<Scaled<'g, B>>,
    rows: impl Into<Scaled<'r, B>>,
    weights: impl Into<View<'w, B>>,
    routing: &Routing<B>,
) -> Result<()> {
    let (rows_gradient, weights) = (rows_gradient.into(), weights.into());
    let dot = dot_request(
        BACKWARD,
        ("weights_gradient", weights_gradient.into()),
        rows.into(),
        ("gradient", gradient.into()),
        routing,
    )?;
    let shape = [is("rows", routing.rows()), is("hidden", dot.rows.values.shape()[1])];
    BACKWARD.tensor("rows_gradient", rows_gradient.values.layout(), FLOATS, shape)?;
    check_weights(BACKWARD, Some(weights), routing)?;
    let rows_gradient = rows_gradient.checked(BACKWARD, "rows_gradient")?;
    device.combine_backward(CombineBackwardRequest { dot, rows_gradient, weights })
}

/// `out[t, k] = dot(rows[row of (t, k)], tokens[t])` as f32 `[T, K]`, and zero for a dropped pair.
///
/// This is the gradient of the weights of a combine, and of a weighted gather.
pub fn pair_dot<'r, 't, B: Backend>(
    device: &B,
    rows: impl Into<View<'r, B>>,
    tokens: impl Into<View<'t, B>>,
    routing: &Routing<B>,
) -> Result<Tensor<B>> {
    let mut out = Tensor::empty(device, DType::F32, &[routing.tokens(), routing.top_k()])?;
    pair_dot_into(device, &mut out, rows.into(), tokens.into(), routing)?;
    Ok(out)
}

/// [`pair_dot`] into `out`, which is f32, f16 or bf16.
pub fn pair_dot_into<'o, 'r, 't, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    rows: impl Into<Scaled<'r, B>>,
    tokens: impl Into<Scaled<'t, B>>,
    routing: &Routing<B>,
) -> Result<()> {
    device.pair_dot(dot_request(
        Check("pair_dot"),
        ("out", out.into()),
        rows.into(),
        ("tokens", tokens.into()),
        routing,
    )?)
}

fn dot_request<'a, B: Device>(
    check: Check,
    (out_name, out): (&str, ViewMut<'a, B>),
    rows: Scaled<'a, B>,
    (tokens_name, tokens): (&str, Scaled<'a, B>),
    routing: &'a Routing<B>,
) -> Result<PairDotRequest<'a, B>> {
    let hidden = check_rows(check, "rows", rows.values, routing)?;
    check.tensor(
        tokens_name,
        tokens.values.layout(),
        FLOATS,
        [is("tokens", routing.tokens()), is("hidden", hidden)],
    )?;
    check.tensor(out_name, out.layout(), WIDE_FLOATS, routing.pair_axes())?;
    Ok(PairDotRequest {
        out,
        rows: rows.checked(check, "rows")?,
        tokens: tokens.checked(check, tokens_name)?,
        routing,
    })
}
