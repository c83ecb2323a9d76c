//! Moving one value for each pair, a probability for example, between token order and expert order.

use crate::contract::TakeRequest;
use crate::internal::check::{Check, is};
use crate::{Backend, Result, Routing, Tensor, View, ViewMut};

/// Each row's own entry of `weights`, `[T, K]` of any dtype: `[rows]`, zero for an unused row.
pub fn gather_weights<'a, B: Backend>(
    device: &B,
    weights: impl Into<View<'a, B>>,
    routing: &Routing<B>,
) -> Result<Tensor<B>> {
    let weights = weights.into();
    let mut out = Tensor::empty(device, weights.dtype(), &[routing.rows()])?;
    gather_weights_into(device, &mut out, weights, routing)?;
    Ok(out)
}

/// [`gather_weights`] into `out`.
pub fn gather_weights_into<'o, 'w, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    weights: impl Into<View<'w, B>>,
    routing: &Routing<B>,
) -> Result<()> {
    let (check, out, x) = (Check("gather_weights"), out.into(), weights.into());
    check.shape("weights", x.layout(), routing.pair_axes())?;
    check.tensor("out", out.layout(), &[x.dtype()], [is("rows", routing.rows())])?;
    device.take(TakeRequest { out: out.flatten_rows()?, x, indices: routing.pair_of_row() })
}

/// The inverse and the gradient of [`gather_weights`]: from `values`, `[rows]`, to `[T, K]`, zero for a dropped pair.
pub fn scatter_weights<'a, B: Backend>(
    device: &B,
    values: impl Into<View<'a, B>>,
    routing: &Routing<B>,
) -> Result<Tensor<B>> {
    let values = values.into();
    let mut out = Tensor::empty(device, values.dtype(), &[routing.tokens(), routing.top_k()])?;
    scatter_weights_into(device, &mut out, values, routing)?;
    Ok(out)
}

/// [`scatter_weights`] into `out`.
pub fn scatter_weights_into<'o, 'v, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    values: impl Into<View<'v, B>>,
    routing: &Routing<B>,
) -> Result<()> {
    let (check, out, x) = (Check("scatter_weights"), out.into(), values.into());
    check.shape("values", x.layout(), [is("rows", routing.rows())])?;
    check.tensor("out", out.layout(), &[x.dtype()], routing.pair_axes())?;
    device.take(TakeRequest { out, x: x.flatten_rows()?, indices: routing.row_of_pair() })
}
