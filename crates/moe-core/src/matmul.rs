//! Matrix products, with one weight for each group of rows or one for all.

use crate::check::{Axis, Check, WIDE_FLOATS, any, is};
use crate::contract::{Device, MatmulRequest};
use crate::{Backend, Groups, Result, Tensor, View, ViewMut};

const CHECK: Check = Check("grouped_matmul");

/// One matrix for each expert, logically `[E, outputs, inputs]` as in checkpoints.
#[non_exhaustive]
pub enum Weights<'a, B: Device> {
    /// f32, f16 or bf16, with any strides. For weights stored `[E, inputs, outputs]`, transpose the view.
    Dense(View<'a, B>),
}

impl<B: Device> Weights<'_, B> {
    pub(crate) fn shape(&self, check: Check, name: &str, expected: [Axis; 3]) -> Result<[usize; 3]> {
        let Self::Dense(view) = self;
        check.tensor(name, view.layout(), WIDE_FLOATS, expected)
    }
}

/// `out[r] = weights[g] * x[r]` for each row `r` of each group `g`, in the dtype of `x`.
///
/// `x` is `[rows, inputs]` and the result `[rows, outputs]`. Rows in no group are zero.
pub fn grouped_matmul<'x, 'w, B: Backend>(
    device: &B,
    x: impl Into<View<'x, B>>,
    weights: impl Into<Weights<'w, B>>,
    groups: &Groups<B>,
) -> Result<Tensor<B>> {
    let (x, weights) = (x.into(), weights.into());
    let outputs = check_inputs(x, weights, groups)?;
    let mut out = Tensor::empty(device, x.dtype(), &[groups.rows(), outputs])?;
    grouped_matmul_into(device, &mut out, x, weights, groups)?;
    Ok(out)
}

/// [`grouped_matmul`] into `out`. Each of the three may be f32, f16 or bf16; sums run in f32.
pub fn grouped_matmul_into<'o, 'x, 'w, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    x: impl Into<View<'x, B>>,
    weights: impl Into<Weights<'w, B>>,
    groups: &Groups<B>,
) -> Result<()> {
    let (out, x, weights) = (out.into(), x.into(), weights.into());
    let outputs = check_inputs(x, weights, groups)?;
    CHECK.tensor("out", out.layout(), WIDE_FLOATS, [is("rows", groups.rows()), is("outputs", outputs)])?;
    device.grouped_matmul(MatmulRequest { out, x, weights, groups: Some(groups) })
}

fn check_inputs<B: Device>(x: View<'_, B>, weights: Weights<'_, B>, groups: &Groups<B>) -> Result<usize> {
    let [_, inputs] =
        CHECK.tensor("x", x.layout(), WIDE_FLOATS, [is("rows", groups.rows()), any("inputs")])?;
    Ok(weights.shape(
        CHECK,
        "weights",
        [is("groups", groups.count()), any("outputs"), is("inputs", inputs)],
    )?[1])
}

/// `out[r] = weight * x[r]` with one `weight`, `[outputs, inputs]`, for all rows: a router's logits, for one.
pub fn linear_into<'o, 'x, 'w, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    x: impl Into<View<'x, B>>,
    weight: impl Into<View<'w, B>>,
) -> Result<()> {
    let (check, out, x, weight) = (Check("linear"), out.into(), x.into(), weight.into());
    let [rows, inputs] = check.tensor("x", x.layout(), WIDE_FLOATS, [any("rows"), any("inputs")])?;
    let [outputs, _] =
        check.tensor("weight", weight.layout(), WIDE_FLOATS, [any("outputs"), is("inputs", inputs)])?;
    check.tensor("out", out.layout(), WIDE_FLOATS, [is("rows", rows), is("outputs", outputs)])?;
    let weights = Weights::Dense(weight.reshape(&[1, outputs, inputs])?);
    device.grouped_matmul(MatmulRequest { out, x, weights, groups: None })
}

impl<B: Device> Clone for Weights<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Device> Copy for Weights<'_, B> {}

impl<'a, B: Device> From<View<'a, B>> for Weights<'a, B> {
    fn from(view: View<'a, B>) -> Self {
        Self::Dense(view)
    }
}

impl<'a, B: Device> From<&View<'a, B>> for Weights<'a, B> {
    fn from(view: &View<'a, B>) -> Self {
        Self::Dense(*view)
    }
}

impl<'a, B: Device> From<&'a Tensor<B>> for Weights<'a, B> {
    fn from(tensor: &'a Tensor<B>) -> Self {
        Self::Dense(tensor.view())
    }
}
