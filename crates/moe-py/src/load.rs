//! A checkpoint's MoE block, as the settings and the tensors that Python builds a module from.

use std::path::PathBuf;

use moe_core::contract::Score;
use moe_core::{DType, Experts, GroupScore, Layer, Result, Weights, internal};
use moe_cpu::Cpu;
use moe_models::Checkpoint;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::activation::describe_activation;
use crate::count;
use crate::error::to_python;
use crate::export::{bytes_to_torch, planes_to_torch, to_torch};
use crate::tensor::dtype_of;

/// A layer, and the experts of each token id if it routes by those.
fn read(model: PathBuf, layer: i64, dtype: Option<DType>) -> Result<(Layer<Cpu>, Option<Vec<i32>>)> {
    let (checkpoint, layer) = (Checkpoint::open(model)?, count("layer", layer)?);
    let table = checkpoint.parts(layer)?.into_iter().find(|part| part.name == "token_experts");
    let every_token = table.map(|table| Vec::from_iter(0..table.shape[0] as u32));
    let table = every_token.map(|tokens| checkpoint.experts_of_tokens(layer, &tokens)).transpose()?;
    Ok((checkpoint.load(&Cpu::new(), layer, dtype)?, table))
}

/// The keys are those that `LoadedMoE` reads.
#[pyfunction]
pub fn load<'py>(
    py: Python<'py>,
    model: PathBuf,
    layer: i64,
    dtype: Option<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyDict>> {
    let dtype = dtype.as_ref().map(dtype_of).transpose()?;
    let (mut layer, table) = crate::pool::run(py, || read(model, layer, dtype)).map_err(to_python)?;
    let (block, tensors, epsilons) = (PyDict::new(py), PyDict::new(py), PyDict::new(py));
    for (parameter, values) in layer.parameters().filter(|(_, values)| values.shape().len() < 3) {
        let name = internal::parameter_name(parameter);
        tensors.set_item(name, to_torch(py, values)?)?;
        epsilons.set_item(name, internal::norm_epsilon(&layer, parameter))?;
    }
    if let Some(bias) = layer.selection_bias_mut() {
        tensors.set_item("selection_bias", to_torch(py, bias.view())?)?;
    }
    let rule = layer.gate().rule(layer.experts().count()).map_err(to_python)?;
    if let Some(table) = table {
        let bytes = Vec::from_iter(table.iter().flat_map(|expert| expert.to_ne_bytes()));
        let shape = [table.len() / rule.top_k, rule.top_k];
        tensors.set_item("token_experts", bytes_to_torch(py, &bytes, DType::I32, &shape)?)?;
    }
    let score = match rule.score {
        Score::Softmax => "softmax",
        Score::Sigmoid => "sigmoid",
        _ => "sqrt_softplus",
    };
    let groups = rule.groups.map_or((1, 1, "best"), |groups| {
        (groups.count, groups.keep, if groups.score == GroupScore::Best { "best" } else { "best_two" })
    });
    block.set_item("rule", (rule.top_k, score, rule.renormalize, rule.scale, groups))?;
    block.set_item("tensors", tensors)?;
    block.set_item("epsilons", epsilons)?;
    block.set_item("experts", describe_experts(py, &layer.experts())?)?;
    block
        .set_item("shared", layer.shared_expert().map(|shared| describe_experts(py, &shared)).transpose()?)?;
    block.set_item("weighs_inputs", internal::weighs_inputs(&layer.experts()))?;
    block.set_item("sequence_capacity", layer.sequence_capacity())?;
    Ok(block)
}

/// Each stack of a projection, with its column order if it has one.
type Stacks<'py> = Vec<(Bound<'py, PyAny>, Option<Bound<'py, PyAny>>)>;

fn describe_experts<'py>(
    py: Python<'py>,
    experts: &Experts<'_, Cpu>,
) -> PyResult<((&'static str, f32, f32), Stacks<'py>, Stacks<'py>)> {
    let stacks = |weights: Weights<'_, Cpu>| -> PyResult<Stacks<'py>> {
        let stacks = internal::stacks(weights).into_iter().map(|(weights, order)| {
            Ok((planes_to_torch(py, weights)?, order.map(|order| to_torch(py, order)).transpose()?))
        });
        stacks.collect()
    };
    Ok((describe_activation(experts.activation()), stacks(experts.gate_up())?, stacks(experts.down())?))
}
