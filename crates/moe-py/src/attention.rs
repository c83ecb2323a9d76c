//! Fused sparse attention.

use moe_core::Result;
use moe_sparse::Attention;
use pyo3::prelude::*;

use crate::device::{Call, Host, on_device};
use crate::sparse::{OnDevice, Pattern};
use crate::tensor::Foreign;

/// On the stream of this call, which need not be the one that first used the pattern.
fn attention<B: Host>(
    call: &Call<B>,
    causal: bool,
    scale: Option<f32>,
    pattern: &Pattern,
) -> Result<Attention<B>>
where
    Pattern: OnDevice<B>,
{
    let attention = Attention::new(&pattern.on(call)?.queued_on(&call.device));
    let attention = if causal { attention.causal() } else { attention };
    Ok(match scale {
        Some(scale) => attention.scale(scale),
        None => attention,
    })
}

#[pyfunction]
pub fn sparse_attention(
    py: Python<'_>,
    out: Foreign,
    log_sum_exp: Foreign,
    inputs: [Foreign; 3],
    causal: bool,
    scale: Option<f32>,
    pattern: &Pattern,
) -> PyResult<()> {
    let [q, k, v] = &inputs;
    on_device!(py, q, |call| {
        let (q, k, v) = (call.lend("q", q)?, call.lend("k", k)?, call.lend("v", v)?);
        let (mut out, mut log_sum_exp) = (call.lend("out", &out)?, call.lend("log_sum_exp", &log_sum_exp)?);
        let (attention, q, k, v) = (attention(call, causal, scale, pattern)?, q.view(), k.view(), v.view());
        attention.fused_into(out.output()?, log_sum_exp.output()?, q, k, v, &mut attention.scratch(q, k, v)?)
    })
}

#[pyfunction]
pub fn sparse_attention_backward(
    py: Python<'_>,
    gradients: [Foreign; 3],
    tensors: [Foreign; 6],
    causal: bool,
    scale: Option<f32>,
    pattern: &Pattern,
) -> PyResult<()> {
    let [gradient, q, k, v, out, log_sum_exp] = &tensors;
    on_device!(py, q, |call| {
        let (q, k, v) = (call.lend("q", q)?, call.lend("k", k)?, call.lend("v", v)?);
        let (gradient, out) = (call.lend("gradient", gradient)?, call.lend("out", out)?);
        let log_sum_exp = call.lend("log_sum_exp", log_sum_exp)?;
        let [grad_q, grad_k, grad_v] = gradients.each_ref().map(|result| call.lend("gradients", result));
        let (attention, q, k, v) = (attention(call, causal, scale, pattern)?, q.view(), k.view(), v.view());
        attention.fused_backward_into(
            [grad_q?.output()?, grad_k?.output()?, grad_v?.output()?],
            gradient.view(),
            q,
            k,
            v,
            out.view(),
            log_sum_exp.view(),
            &mut attention.training_scratch(q, k, v)?,
        )
    })
}
