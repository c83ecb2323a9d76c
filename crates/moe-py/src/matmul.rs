//! Grouped matmul and its gradients.

use moe_core::internal::int8_matmul_into;
use moe_core::{
    ActivationFormat, DType, Granularity, Groups, MatmulOptions, OutputMode, Result, convert_into,
};
use pyo3::prelude::*;

use crate::count;
use crate::device::{Call, Host, on_device};
use crate::quantized::{LentWeights, Operand, parse_activation_format};
use crate::tensor::Foreign;

/// The groups of the rows of `x`, and the options of a shard of them.
fn shard<'a, B: Host>(
    call: &Call<B>,
    sizes: &Foreign,
    x: &Foreign,
    offset: Option<i64>,
) -> Result<(Groups<B>, MatmulOptions<'a, B>)> {
    let rows = x.layout.shape().first().copied().unwrap_or(0);
    let sizes = call.lend("group_sizes", sizes)?;
    let groups = Groups::from_device_sizes(&call.device, sizes.view(), rows)?;
    call.check_sizes("group_sizes", sizes.view(), rows)?;
    let offset = offset.map(|offset| count("group_offset", offset)).transpose()?;
    Ok((groups, offset.into_iter().fold(MatmulOptions::new(), MatmulOptions::group_offset)))
}

#[pyfunction]
pub fn grouped_matmul(
    py: Python<'_>,
    out: Foreign,
    x: Foreign,
    weights: Foreign,
    sizes: Foreign,
    bias: Option<Foreign>,
    existing: Option<Foreign>,
    offset: Option<i64>,
    _dtype: Py<PyAny>,
) -> PyResult<()> {
    on_device!(py, x, |call| {
        let (mut out, bias) = (call.lend("out", &out)?, call.optional("bias", &bias)?);
        let (groups, mut options) = shard(call, &sizes, &x, offset)?;
        if let Some(existing) = call.optional("existing_out", &existing)? {
            convert_into(&call.device, out.output()?, existing.view())?;
            options = options.mode(OutputMode::ReplaceLocal);
        }
        let options = bias.iter().fold(options, |options, bias| options.bias(bias.view()));
        let (x, weights) = (call.lend("x", &x)?, call.lend("weights", &weights)?);
        moe_core::grouped_matmul_into(&call.device, out.output()?, x.view(), weights.view(), &groups, options)
    })
}

#[pyfunction]
pub fn weight_gradient(
    py: Python<'_>,
    out: Foreign,
    gradient: Foreign,
    x: Foreign,
    sizes: Foreign,
    existing: Option<Foreign>,
    offset: Option<i64>,
    _matrices: i64,
    _dtype: Py<PyAny>,
) -> PyResult<()> {
    on_device!(py, x, |call| {
        let (mut out, (groups, mut options)) = (call.lend("out", &out)?, shard(call, &sizes, &x, offset)?);
        if let Some(existing) = call.optional("existing_out", &existing)? {
            convert_into(&call.device, out.output()?, existing.view())?;
            options = options.mode(OutputMode::Add);
        }
        let (gradient, x) = (call.lend("gradient", &gradient)?, call.lend("x", &x)?);
        moe_core::weight_gradient_into(
            &call.device,
            out.output()?,
            gradient.view(),
            x.view(),
            &groups,
            options,
        )
    })
}

#[pyfunction]
pub fn bias_gradient(
    py: Python<'_>,
    out: Foreign,
    gradient: Foreign,
    sizes: Foreign,
    offset: Option<i64>,
    _matrices: i64,
    _dtype: Py<PyAny>,
) -> PyResult<()> {
    on_device!(py, gradient, |call| {
        let (groups, options) = shard(call, &sizes, &gradient, offset)?;
        let (mut out, gradient) = (call.lend("out", &out)?, call.lend("gradient", &gradient)?);
        moe_core::bias_gradient_into(&call.device, out.output()?, gradient.view(), &groups, options)
    })
}

#[pyfunction]
pub fn linear(py: Python<'_>, out: Foreign, x: Foreign, weight: Foreign) -> PyResult<()> {
    on_device!(py, x, |call| {
        let (x, weight) = (call.lend("x", &x)?, call.lend("weight", &weight)?);
        moe_core::linear_into(&call.device, call.lend("out", &out)?.output()?, x.view(), weight.view())
    })
}

/// [`grouped_matmul`] by quantised `weights`, or by their transpose. `x` may be quantised first.
#[pyfunction]
pub fn quantized_matmul(
    py: Python<'_>,
    out: Foreign,
    x: Foreign,
    weights: Operand,
    sizes: Foreign,
    bias: Option<Foreign>,
    offset: Option<i64>,
    is_transposed: bool,
    activations: Option<String>,
) -> PyResult<()> {
    on_device!(py, x, |call| {
        let (mut out, bias) = (call.lend("out", &out)?, call.optional("bias", &bias)?);
        let (groups, options) = shard(call, &sizes, &x, offset)?;
        let options = bias.iter().fold(options, |options, bias| options.bias(bias.view()));
        let (x, lent) = (call.lend("x", &x)?, LentWeights::new(call, "weights", &weights)?);
        let weights = if is_transposed { lent.weights()?.transpose()? } else { lent.weights()? };
        let (device, out, x) = (&call.device, out.output()?, x.view());
        match parse_activation_format(activations.as_deref())? {
            ActivationFormat::Fp8 => {
                let rows = moe_core::quantize(device, x, DType::F8E4M3, Granularity::RowBlocks)?;
                moe_core::scaled_matmul_into(device, out, &rows, weights, &groups, options)
            }
            ActivationFormat::Int8 => int8_matmul_into(device, out, x, weights, &groups, options),
            _ => moe_core::grouped_matmul_into(device, out, x, weights, &groups, options),
        }
    })
}
