//! The grouped matmul of FP8 rows.

use crate::contract::{MatmulOps, MatmulRequest, Runs, ScaledMatmulRequest};
use crate::internal::check::{Check, WIDE_FLOATS, any, is};
use crate::quant::composite::for_each_half;
use crate::{Backend, DType, Groups, MatmulOptions, Result, Scaled, Tensor, View, ViewMut, Weights};

const CHECK: Check = Check("scaled_matmul");

/// [`grouped_matmul`](crate::grouped_matmul) for E4M3 rows with their scales, and weights in FP8 or MXFP4. The result
/// is in `dtype`, which is f32, f16 or bf16.
///
/// A device may sum each 128 products with only about 13 bits, as Hopper's FP8 tensor cores do.
///
/// ```
/// # use moe_cpu as moekit;
/// use moekit::{Cpu, DType, Granularity, Groups, Tensor};
///
/// let device = Cpu::new();
/// let x = Tensor::from_slice(&device, &[896.0f32, 3.1], &[1, 2])?;
/// let x = moekit::quantize(&device, &x, DType::F8E4M3, Granularity::RowBlocks)?;
/// let weights = Tensor::from_slice(&device, &[0.0f32, 448.0], &[1, 1, 2])?;
/// let weights = moekit::quantize_weights(&device, &weights)?;
/// let groups = Groups::from_sizes(&device, &[1], 1)?;
/// let y = moekit::scaled_matmul(&device, &x, &weights, &groups, DType::F32)?;
/// assert_eq!(y.to_vec::<f32>()?, [3.0 * 448.0]);
/// # Ok::<(), moekit::Error>(())
/// ```
pub fn scaled_matmul<'x, 'w, B: Backend>(
    device: &B,
    x: impl Into<Scaled<'x, B>>,
    weights: impl Into<Weights<'w, B>>,
    groups: &Groups<B>,
    dtype: DType,
) -> Result<Tensor<B>> {
    let (x, weights) = (x.into(), weights.into());
    let [_, outputs] = check_inputs(x.values, weights, groups)?;
    CHECK.dtype("dtype", dtype, WIDE_FLOATS)?;
    let mut out = Tensor::empty(device, dtype, &[groups.rows(), outputs])?;
    scaled_matmul_into(device, &mut out, x, weights, groups, MatmulOptions::new())?;
    Ok(out)
}

/// [`scaled_matmul`] into `out`.
pub fn scaled_matmul_into<'o, 'x, 'w, B: Backend>(
    device: &B,
    out: impl Into<ViewMut<'o, B>>,
    x: impl Into<Scaled<'x, B>>,
    weights: impl Into<Weights<'w, B>>,
    groups: &Groups<B>,
    options: MatmulOptions<'_, B>,
) -> Result<()> {
    let (out, x, weights) = (out.into(), x.into(), weights.into());
    let [matrices, outputs] = check_inputs(x.values, weights, groups)?;
    let Scaled { values: x, scales: Some(scales) } = x.checked(CHECK, "x")? else {
        return Err(CHECK.error("`x` has no scales; make it with `quantize` or `scaled_by`"));
    };
    let local = options.local_groups(CHECK, "weights", matrices, groups)?;
    CHECK.tensor("out", out.layout(), WIDE_FLOATS, [is("rows", groups.rows()), is("outputs", outputs)])?;
    let MatmulOptions { bias, mode, .. } = options;
    if let Some(bias) = bias {
        let shape = [is("matrices", matrices), is("outputs", outputs)];
        CHECK.tensor("bias", bias.layout(), WIDE_FLOATS, shape)?;
    }
    device.check_fp8()?;
    weights.check_device(device, CHECK.0, "weights")?;
    let product = MatmulRequest { out, x, weights, runs: Runs::Groups(groups), local, bias, mode };
    project_scaled(device, product, scales)
}

/// Returns the number of matrices, and their outputs.
fn check_inputs<B: Backend>(
    x: View<'_, B>,
    weights: Weights<'_, B>,
    groups: &Groups<B>,
) -> Result<[usize; 2]> {
    let [_, inputs] =
        CHECK.tensor("x", x.layout(), &[DType::F8E4M3], [is("rows", groups.rows()), any("inputs")])?;
    weights.check_for_fp8(CHECK, "weights")?;
    let [matrices, outputs, _] =
        weights.shape(CHECK, "weights", [any("matrices"), any("outputs"), is("inputs", inputs)])?;
    Ok([matrices, outputs])
}

/// [`MatmulOps::scaled_matmul`], once for each half if the weights have two.
pub(crate) fn project_scaled<B: MatmulOps>(
    device: &B,
    request: MatmulRequest<'_, B>,
    scales: View<'_, B>,
) -> Result<()> {
    for_each_half(request, |product| device.scaled_matmul(ScaledMatmulRequest { product, scales }))
}
