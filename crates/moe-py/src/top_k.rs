//! The router's choice.

use moe_core::{BiasedGate, Gate, GroupScore, Result, top_k_backward_into, top_k_into};
use pyo3::prelude::*;

use crate::count;
use crate::device::on_device;
use crate::error::{invalid, to_python};
use crate::tensor::Foreign;

fn parse_gate(k: i64, score: &str, renormalize: bool, scale: f32) -> Result<Gate> {
    let gate = match score {
        "softmax" => Gate::softmax(count("k", k)?),
        "sigmoid" => Gate::sigmoid(count("k", k)?),
        "sqrt_softplus" => Gate::sqrt_softplus(count("k", k)?),
        _ => {
            let known = r#""softmax", "sigmoid" or "sqrt_softplus""#;
            return Err(invalid(format!("`score` is {score:?}, expected {known}")));
        }
    };
    Ok(if renormalize { gate.renormalize() } else { gate }.scale(scale))
}

fn with_groups(gate: Gate, groups: i64, kept_groups: i64, group_score: &str) -> Result<Gate> {
    let group_score = match group_score {
        "best" => GroupScore::Best,
        "best_two" => GroupScore::BestTwo,
        _ => {
            return Err(invalid(format!(
                "`group_score` is {group_score:?}, expected \"best\" or \"best_two\""
            )));
        }
    };
    if groups == 1 {
        return Ok(gate);
    }
    Ok(gate.groups(count("groups", groups)?, count("kept_groups", kept_groups)?, group_score))
}

/// Raises what [`top_k`] would for these settings.
#[pyfunction]
pub fn check_rule(
    experts: usize,
    k: i64,
    score: &str,
    scale: f32,
    groups: i64,
    kept_groups: i64,
    group_score: &str,
) -> PyResult<()> {
    let gate = parse_gate(k, score, false, scale)
        .and_then(|gate| with_groups(gate, groups, kept_groups, group_score));
    gate.and_then(|gate| gate.rule(experts)).map(drop).map_err(to_python)
}

#[pyfunction]
pub fn top_k(
    py: Python<'_>,
    weights: Foreign,
    ids: Foreign,
    logits: Foreign,
    bias: Option<Foreign>,
    k: i64,
    score: &str,
    renormalize: bool,
    scale: f32,
    groups: i64,
    kept_groups: i64,
    group_score: &str,
) -> PyResult<()> {
    on_device!(py, logits, |call| {
        let gate = with_groups(parse_gate(k, score, renormalize, scale)?, groups, kept_groups, group_score)?;
        let (logits, bias) = (call.lend("logits", &logits)?, call.optional("bias", &bias)?);
        let gate = bias.as_ref().map_or(BiasedGate::from(gate), |bias| gate.with_selection_bias(bias.view()));
        let (mut ids, mut weights) = (call.lend("ids", &ids)?, call.lend("weights", &weights)?);
        top_k_into(&call.device, ids.output()?, weights.output()?, logits.view(), gate)
    })
}

#[pyfunction]
pub fn top_k_backward(
    py: Python<'_>,
    out: Foreign,
    gradient: Foreign,
    logits: Foreign,
    ids: Foreign,
    k: i64,
    score: &str,
    renormalize: bool,
    scale: f32,
) -> PyResult<()> {
    on_device!(py, logits, |call| {
        let (gradient, logits, ids) =
            (call.lend("gradient", &gradient)?, call.lend("logits", &logits)?, call.lend("ids", &ids)?);
        let (mut out, gate) = (call.lend("out", &out)?, parse_gate(k, score, renormalize, scale)?);
        top_k_backward_into(&call.device, out.output()?, gradient.view(), logits.view(), ids.view(), gate)
    })
}
