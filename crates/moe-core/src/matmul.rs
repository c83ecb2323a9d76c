//! Matrix products, with one weight for each group of rows or one for all.

use std::ops::Range;

use crate::check::{Check, WIDE_FLOATS, any, is};
use crate::contract::{BiasGradientRequest, Device, MatmulRequest, Runs, WeightGradientRequest};
use crate::{Backend, Groups, MatmulOptions, OutputMode, Result, Tensor, View, ViewMut, Weights};

const CHECK: Check = Check("grouped_matmul");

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
    let [_, outputs] = check_inputs(x, weights, groups)?;
    let mut out = Tensor::empty(device, x.dtype(), &[groups.rows(), outputs])?;
    grouped_matmul_into(device, &mut out, x, weights, groups, MatmulOptions::new())?;
    Ok(out)
}

/// [`grouped_matmul`] into `out`. Each of the three may be f32, f16 or bf16; sums run in f32.
///
/// The gradient of `x` is this op on the gradient of `out`, with the last two axes of the weights transposed.
pub fn grouped_matmul_into<'o, 'x, 'w, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    x: impl Into<View<'x, B>>,
    weights: impl Into<Weights<'w, B>>,
    groups: &Groups<B>,
    options: MatmulOptions<'_, B>,
) -> Result<()> {
    let (out, x, weights) = (out.into(), x.into(), weights.into());
    let [matrices, outputs] = check_inputs(x, weights, groups)?;
    let local = options.local_groups(CHECK, "weights", matrices, groups)?;
    CHECK.tensor("out", out.layout(), WIDE_FLOATS, [is("rows", groups.rows()), is("outputs", outputs)])?;
    if let Some(bias) = options.bias {
        CHECK.tensor(
            "bias",
            bias.layout(),
            WIDE_FLOATS,
            [is("matrices", matrices), is("outputs", outputs)],
        )?;
    }
    device.grouped_matmul(MatmulRequest {
        out,
        x,
        weights,
        runs: Runs::Groups(groups),
        local,
        bias: options.bias,
        mode: options.mode,
    })
}

/// Returns the number of matrices, and their outputs.
fn check_inputs<B: Device>(
    x: View<'_, B>,
    weights: Weights<'_, B>,
    groups: &Groups<B>,
) -> Result<[usize; 2]> {
    let [_, inputs] =
        CHECK.tensor("x", x.layout(), WIDE_FLOATS, [is("rows", groups.rows()), any("inputs")])?;
    let [matrices, outputs, _] =
        weights.shape(CHECK, "weights", [any("matrices"), any("outputs"), is("inputs", inputs)])?;
    Ok([matrices, outputs])
}

/// The gradient of a grouped matmul's weights: `out[g] = transpose(gradient[rows of g]) * x[rows of g]`.
///
/// `gradient` is `[rows, outputs]`, `x` is `[rows, inputs]` and `out` is `[matrices, outputs, inputs]`, each f32,
/// f16 or bf16. An empty group's result is zero.
pub fn weight_gradient_into<'o, 'g, 'x, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    gradient: impl Into<View<'g, B>>,
    x: impl Into<View<'x, B>>,
    groups: &Groups<B>,
    options: MatmulOptions<'_, B>,
) -> Result<()> {
    let (check, out, gradient, x) = (Check("weight_gradient"), out.into(), gradient.into(), x.into());
    let rows = is("rows", groups.rows());
    let [_, outputs] = check.tensor("gradient", gradient.layout(), WIDE_FLOATS, [rows, any("outputs")])?;
    let [_, inputs] = check.tensor("x", x.layout(), WIDE_FLOATS, [rows, any("inputs")])?;
    let shape = [any("matrices"), is("outputs", outputs), is("inputs", inputs)];
    let [matrices, ..] = check.tensor("out", out.layout(), WIDE_FLOATS, shape)?;
    let (local, add) = gradient_options(check, &options, matrices, groups)?;
    device.weight_gradient(WeightGradientRequest { out, gradient, x, runs: Runs::Groups(groups), local, add })
}

/// The gradient of a grouped matmul's bias: `out[g]` is the sum of the rows of group `g` in `gradient`.
///
/// `gradient` is `[rows, outputs]` and `out` is `[matrices, outputs]`, each f32, f16 or bf16.
pub fn bias_gradient_into<'o, 'g, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    gradient: impl Into<View<'g, B>>,
    groups: &Groups<B>,
    options: MatmulOptions<'_, B>,
) -> Result<()> {
    let (check, out, gradient) = (Check("bias_gradient"), out.into(), gradient.into());
    let [_, outputs] = check.tensor(
        "gradient",
        gradient.layout(),
        WIDE_FLOATS,
        [is("rows", groups.rows()), any("outputs")],
    )?;
    let [matrices, _] =
        check.tensor("out", out.layout(), WIDE_FLOATS, [any("matrices"), is("outputs", outputs)])?;
    let (local, add) = gradient_options(check, &options, matrices, groups)?;
    device.bias_gradient(BiasGradientRequest {
        local,
        ..BiasGradientRequest::new(out, gradient, Runs::Groups(groups), add)
    })
}

/// The local groups, and whether to add.
fn gradient_options<B: Device>(
    check: Check,
    options: &MatmulOptions<'_, B>,
    matrices: usize,
    groups: &Groups<B>,
) -> Result<(Range<usize>, bool)> {
    check.that(options.bias.is_none(), || "`options` has a bias, which this op does not take".into())?;
    Ok((options.local_groups(check, "out", matrices, groups)?, options.mode == OutputMode::Add))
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
    device.grouped_matmul(MatmulRequest::linear(out, x, weight)?)
}
