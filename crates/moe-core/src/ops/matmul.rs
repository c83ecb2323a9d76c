//! Matrix products with one weight for each group of rows, and their gradients.

use std::ops::Range;

use crate::contract::{BiasGradientRequest, Device, MatmulRequest, Runs, WeightGradientRequest};
use crate::internal::check::{Check, WIDE_FLOATS, any, is};
use crate::quant::composite::{needs_staging, project};
use crate::{Backend, Groups, MatmulOptions, OutputMode, Result, Tensor, View, ViewMut, Weights};

const CHECK: Check = Check("grouped_matmul");
const WEIGHT_GRADIENT: Check = Check("weight_gradient");
const BIAS_GRADIENT: Check = Check("bias_gradient");

/// `out[r] = weights[g] * x[r]` for each row `r` of each group `g`, in the dtype of `x`.
///
/// `x` is `[rows, inputs]` and the result `[rows, outputs]`. Rows in no group are zero.
///
/// ```
/// # use moe_cpu as moekit;
/// use moekit::{Cpu, Groups, Tensor};
///
/// let device = Cpu::new();
/// let groups = Groups::from_sizes(&device, &[2, 1], 3)?;
/// let x = Tensor::from_slice(&device, &[1.0f32, 2.0, 4.0], &[3, 1])?;
/// let weights = Tensor::from_slice(&device, &[10.0f32, 100.0], &[2, 1, 1])?;
/// let y = moekit::grouped_matmul(&device, &x, &weights, &groups)?;
/// assert_eq!(y.to_vec::<f32>()?, [10.0, 20.0, 400.0]);
///
/// let gradient = Tensor::from_slice(&device, &[1.0f32; 3], &[3, 1])?;
/// let grad_x = moekit::grouped_matmul(&device, &gradient, weights.view().transpose(1, 2)?, &groups)?;
/// assert_eq!(grad_x.to_vec::<f32>()?, [10.0, 10.0, 100.0]);
/// assert_eq!(moekit::weight_gradient(&device, &gradient, &x, &groups)?.to_vec::<f32>()?, [3.0, 4.0]);
/// assert_eq!(moekit::bias_gradient(&device, &gradient, &groups)?.to_vec::<f32>()?, [2.0, 1.0]);
/// # Ok::<(), moekit::Error>(())
/// ```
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
    let request = checked_request(device, out.into(), x.into(), weights.into(), groups, options)?;
    project(device, request, None)
}

pub(super) fn checked_request<'a, B: Backend>(
    device: &B,
    out: ViewMut<'a, B>,
    x: View<'a, B>,
    weights: Weights<'a, B>,
    groups: &'a Groups<B>,
    options: MatmulOptions<'a, B>,
) -> Result<MatmulRequest<'a, B>> {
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
    if weights.has_column_order() {
        return Err(needs_staging());
    }
    weights.check_device(device, CHECK.0, "weights")?;
    let MatmulOptions { bias, mode, .. } = options;
    Ok(MatmulRequest { out, x, weights, runs: Runs::Groups(groups), local, bias, mode })
}

/// Checks a matrix with the rows of `groups`, and returns its width. Errors call that `columns`.
fn check_rows<B: Device>(
    check: Check,
    name: &str,
    matrix: View<'_, B>,
    groups: &Groups<B>,
    columns: &'static str,
) -> Result<usize> {
    Ok(check.tensor(name, matrix.layout(), WIDE_FLOATS, [is("rows", groups.rows()), any(columns)])?[1])
}

/// Returns the number of matrices, and their outputs.
fn check_inputs<B: Device>(
    x: View<'_, B>,
    weights: Weights<'_, B>,
    groups: &Groups<B>,
) -> Result<[usize; 2]> {
    let inputs = check_rows(CHECK, "x", x, groups, "inputs")?;
    let [matrices, outputs, _] =
        weights.shape(CHECK, "weights", [any("matrices"), any("outputs"), is("inputs", inputs)])?;
    Ok([matrices, outputs])
}

/// The gradient of a grouped matmul's weights: `out[g] = transpose(gradient[rows of g]) * x[rows of g]`.
///
/// `gradient` is `[rows, outputs]` and `x` is `[rows, inputs]`. The result is `[groups, outputs, inputs]` in the dtype
/// of `x`, and zero for an empty group.
pub fn weight_gradient<'g, 'x, B: Backend>(
    device: &B,
    gradient: impl Into<View<'g, B>>,
    x: impl Into<View<'x, B>>,
    groups: &Groups<B>,
) -> Result<Tensor<B>> {
    let (gradient, x) = (gradient.into(), x.into());
    let outputs = check_rows(WEIGHT_GRADIENT, "gradient", gradient, groups, "outputs")?;
    let inputs = check_rows(WEIGHT_GRADIENT, "x", x, groups, "inputs")?;
    let mut out = Tensor::empty(device, x.dtype(), &[groups.count(), outputs, inputs])?;
    weight_gradient_into(device, &mut out, gradient, x, groups, MatmulOptions::new())?;
    Ok(out)
}

/// [`weight_gradient`] into `out`. Each of the three may be f32, f16 or bf16.
pub fn weight_gradient_into<'o, 'g, 'x, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    gradient: impl Into<View<'g, B>>,
    x: impl Into<View<'x, B>>,
    groups: &Groups<B>,
    options: MatmulOptions<'_, B>,
) -> Result<()> {
    let (check, out, gradient, x) = (WEIGHT_GRADIENT, out.into(), gradient.into(), x.into());
    let outputs = check_rows(check, "gradient", gradient, groups, "outputs")?;
    let inputs = check_rows(check, "x", x, groups, "inputs")?;
    let shape = [any("matrices"), is("outputs", outputs), is("inputs", inputs)];
    let [matrices, ..] = check.tensor("out", out.layout(), WIDE_FLOATS, shape)?;
    let (local, add) = gradient_options(check, &options, matrices, groups)?;
    device.weight_gradient(WeightGradientRequest { out, gradient, x, runs: Runs::Groups(groups), local, add })
}

/// The gradient of a grouped matmul's bias: each group's sum of its rows of `gradient`, `[rows, outputs]`.
pub fn bias_gradient<'a, B: Backend>(
    device: &B,
    gradient: impl Into<View<'a, B>>,
    groups: &Groups<B>,
) -> Result<Tensor<B>> {
    let gradient = gradient.into();
    let outputs = check_rows(BIAS_GRADIENT, "gradient", gradient, groups, "outputs")?;
    let mut out = Tensor::empty(device, gradient.dtype(), &[groups.count(), outputs])?;
    bias_gradient_into(device, &mut out, gradient, groups, MatmulOptions::new())?;
    Ok(out)
}

/// [`bias_gradient`] into `out`, `[matrices, outputs]`. Each of the two may be f32, f16 or bf16.
pub fn bias_gradient_into<'o, 'g, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    gradient: impl Into<View<'g, B>>,
    groups: &Groups<B>,
    options: MatmulOptions<'_, B>,
) -> Result<()> {
    let (check, out, gradient) = (BIAS_GRADIENT, out.into(), gradient.into());
    let outputs = check_rows(check, "gradient", gradient, groups, "outputs")?;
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
