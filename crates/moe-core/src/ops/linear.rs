//! The product of all rows with one matrix.

use crate::contract::{Device, MatmulRequest};
use crate::internal::check::{Check, WIDE_FLOATS, any, is};
use crate::{Backend, Result, Tensor, View, ViewMut};

const CHECK: Check = Check("linear");

/// `out[r] = weight * x[r]` with one `weight`, `[outputs, inputs]`, for all rows, in the dtype of `x`.
pub fn linear<'x, 'w, B: Backend>(
    device: &B,
    x: impl Into<View<'x, B>>,
    weight: impl Into<View<'w, B>>,
) -> Result<Tensor<B>> {
    let (x, weight) = (x.into(), weight.into());
    let mut out = Tensor::empty(device, x.dtype(), &output_shape(x, weight)?)?;
    linear_into(device, &mut out, x, weight)?;
    Ok(out)
}

/// [`linear`] into `out`. Each of the three may be f32, f16 or bf16, so a router's logits can stay f32.
pub fn linear_into<'o, 'x, 'w, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    x: impl Into<View<'x, B>>,
    weight: impl Into<View<'w, B>>,
) -> Result<()> {
    let (out, x, weight) = (out.into(), x.into(), weight.into());
    let [rows, outputs] = output_shape(x, weight)?;
    CHECK.tensor("out", out.layout(), WIDE_FLOATS, [is("rows", rows), is("outputs", outputs)])?;
    device.grouped_matmul(MatmulRequest::linear(out, x, weight)?)
}

fn output_shape<B: Device>(x: View<'_, B>, weight: View<'_, B>) -> Result<[usize; 2]> {
    let [rows, inputs] = CHECK.tensor("x", x.layout(), WIDE_FLOATS, [any("rows"), any("inputs")])?;
    let [outputs, _] =
        CHECK.tensor("weight", weight.layout(), WIDE_FLOATS, [any("outputs"), is("inputs", inputs)])?;
    Ok([rows, outputs])
}
