//! Checking a large result against the reference, on a sample of its rows.

use moe_core::internal::repacked_matrix;
use moe_core::{
    ActivationFormat, Backend, DType, Experts, Layer, Packed, Parameter, Result, RoutingSpec, Tape, Tensor,
    View, Weights, Workspace, dequantize,
};
use moe_cpu::{Cpu, reference};
use ndarray::{Array2, Array3, Axis, s};
use rayon::prelude::*;

use super::data::{download, download_rows, sample};
use super::wrong_result;

/// The largest error of a row relative to its norm, if that is within the tolerance for `dtype`.
pub(super) fn worst_row_error(results: &Array2<f32>, expected: &Array2<f32>, dtype: DType) -> Result<f32> {
    worst_row_error_within(results, expected, tolerance(dtype))
}

fn tolerance(dtype: DType) -> f32 {
    if dtype == DType::F32 { 1e-4 } else { 2e-2 }
}

/// With FP8 activations, a value near a rounding boundary may take either code. A result that was never quantised is
/// about 4e-2 away.
const FP8_TOLERANCE: f32 = 2e-2;
/// The backward pass rounds to 16 bits before it quantises, which takes more values across a boundary.
const FP8_GRADIENT_TOLERANCE: f32 = 3e-2;
/// As for FP8. A result that was never quantised is about 1e-2 away.
const INT8_TOLERANCE: f32 = 5e-3;

fn tolerance_of<B: Backend>(layer: &Layer<B>, dtype: DType, in_fp8: f32) -> f32 {
    match layer.activation_format() {
        ActivationFormat::Fp8 => in_fp8,
        ActivationFormat::Int8 => tolerance(dtype).max(INT8_TOLERANCE),
        _ => tolerance(dtype),
    }
}

fn worst_row_error_within(results: &Array2<f32>, expected: &Array2<f32>, tolerance: f32) -> Result<f32> {
    let norms = |matrix: &Array2<f32>| matrix.map_axis(Axis(1), |row| row.dot(&row).sqrt());
    let errors = norms(&(results - expected)) / norms(expected).mapv(|norm| norm.max(f32::MIN_POSITIVE));
    match errors.iter().find(|error| error.is_nan() || **error > tolerance) {
        Some(error) => Err(wrong_result(format!(
            "a row differs from the reference by {error:.1e}, above {tolerance:.0e}"
        ))),
        None => Ok(errors.fold(0.0, |worst, &error| error.max(worst))),
    }
}

/// Checks the last call of `layer`, from `x` to `y`, both `[T, H]`, on up to `tokens` evenly spaced tokens.
///
/// Returns the largest error of a row relative to its norm. It fails above 1e-4 in f32, and 2e-2 in 16 bits or FP8.
pub fn verify_layer<B: Backend>(
    layer: &Layer<B>,
    x: View<'_, B>,
    y: View<'_, B>,
    workspace: &Workspace<B>,
    tokens: usize,
) -> Result<f32> {
    let shape = [workspace.routing().tokens(), layer.experts().hidden()];
    let sample = Sample::new(
        layer,
        x.reshape(&shape)?,
        [workspace.expert_ids(), workspace.routing_weights()],
        tokens,
    )?;
    let parts =
        sample.map_experts(|expert, plan| expert.forward(sample.x.view(), sample.weights.view(), plan))?;
    let expected = parts.iter().fold(Array2::zeros(sample.x.dim()), |sum, part| sum + part);
    let results = download_rows(layer.device(), y.reshape(&shape)?, &sample.tokens)?;
    worst_row_error_within(&results, &expected, tolerance_of(layer, y.dtype(), FP8_TOLERANCE))
}

/// Checks the gradient `grad_x` on up to `tokens` tokens, as [`verify_layer`] checks the output.
pub(super) fn verify_input_gradient<B: Backend>(
    layer: &Layer<B>,
    [x, gradient, grad_x]: [View<'_, B>; 3],
    tape: &Tape<B>,
    tokens: usize,
) -> Result<f32> {
    let sample = Sample::new(layer, x, [tape.expert_ids(), tape.routing_weights()], tokens)?;
    let (device, gradient) = (layer.device(), download_rows(layer.device(), gradient, &sample.tokens)?);
    let (mut expected, mut grad_weights) =
        (Array2::zeros(sample.x.dim()), Array2::zeros(sample.weights.dim()));
    let is_frozen = layer.experts().fp8_copy(Parameter::Down).is_none();
    let parts = sample.map_experts(|expert, plan| {
        let saved = expert.pre_activation(sample.x.view(), plan)?;
        let expert = if is_frozen { expert.with_activation_format(ActivationFormat::Float) } else { expert };
        let own =
            expert.backward(gradient.view(), saved.view(), sample.x.view(), sample.weights.view(), plan)?;
        Ok([own.x, own.weights])
    })?;
    for [own_x, own_weights] in &parts {
        expected += own_x;
        grad_weights += own_weights;
    }
    let grad_logits = reference::top_k_backward(
        grad_weights.view(),
        sample.logits.view(),
        sample.ids.view(),
        layer.gate(),
    )?;
    expected += &grad_logits.dot(&download(device, layer.router())?);
    let results = download_rows(device, grad_x, &sample.tokens)?;
    worst_row_error_within(&results, &expected, tolerance_of(layer, grad_x.dtype(), FP8_GRADIENT_TOLERANCE))
}

/// Checks the gradients of both projections at the last unit of the last expert, which is an MLP of width one.
pub(super) fn verify_weight_gradients<B: Backend>(
    layer: &Layer<B>,
    [x, gradient, grad_gate_up, grad_down]: [View<'_, B>; 4],
    tape: &Tape<B>,
) -> Result<f32> {
    let (device, experts) = (layer.device(), layer.experts());
    let (last, width) = (experts.count() - 1, experts.width());
    let rows: Vec<_> = (1..=experts.activation().operands()).map(|half| half * width - 1).collect();
    let unit = |gate_up: View<'_, B>, down: View<'_, B>| {
        let gate_up = download_rows(device, gate_up.select(last)?, &rows)?;
        Ok::<_, moe_core::Error>([gate_up, download(device, down.select(last)?.narrow(1, width - 1, 1)?)?])
    };
    let [gate_up, down] = projections(layer)?.map(|weights| download_expert(device, weights, last));
    let (gate_up, down) = (gate_up?.select(Axis(1), &rows), down?.select(Axis(2), &[width - 1]));
    let expert = reference::Experts::new(gate_up.view(), down.view(), experts.activation())
        .with_activation_format(experts.activation_format());
    let plan = plan_of_one(&download_ids(device, tape.expert_ids())?, last)?;
    let (x, gradient, weights) =
        (download(device, x)?, download(device, gradient)?, download(device, tape.routing_weights())?);
    let saved = expert.pre_activation(x.view(), &plan)?;
    let expected = expert.backward(gradient.view(), saved.view(), x.view(), weights.view(), &plan)?;
    let ([own_gate_up, own_down], dtype) = (unit(grad_gate_up, grad_down)?, grad_down.dtype());
    let first = worst_row_error(&own_gate_up, &expected.gate_up.remove_axis(Axis(0)), dtype)?;
    Ok(first.max(worst_row_error(&own_down.reversed_axes(), &expected.down.remove_axis(Axis(2)), dtype)?))
}

/// Checks the first 128 rows of the last expert in each FP8 copy, and the same weights in its transpose.
pub(super) fn verify_fp8_copies<B: Backend>(layer: &Layer<B>) -> Result<()> {
    let (device, experts) = (layer.device(), layer.experts());
    let last = experts.count() - 1;
    for (parameter, weights) in layer.parameters() {
        let Some(copies) = experts.fp8_copy(parameter) else { continue };
        let rows = weights.shape()[1].min(128);
        let dense = download(device, weights.select(last)?.narrow(0, 0, rows)?)?;
        let expected = reference::Fp8Matrix::of_weights(dense.view()).values();
        let [copy, transposed] = copies.map(|copy| download_expert(device, copy.into(), last));
        for matrix in [copy?, transposed?.permuted_axes([0, 2, 1])] {
            worst_row_error(&matrix.slice(s![0, ..rows, ..]).to_owned(), &expected, DType::F32)?;
        }
    }
    Ok(())
}

/// Some tokens of a call, on the host.
struct Sample<'a, B: Backend> {
    layer: &'a Layer<B>,
    tokens: Vec<usize>,
    x: Array2<f32>,
    logits: Array2<f32>,
    ids: Array2<i64>,
    weights: Array2<f32>,
}

impl<'a, B: Backend> Sample<'a, B> {
    /// Near a tie the device may choose another expert, so its choice is judged by the logits, and then followed.
    fn new(
        layer: &'a Layer<B>,
        x: View<'_, B>,
        [ids, weights]: [View<'_, B>; 2],
        count: usize,
    ) -> Result<Self> {
        let (device, tokens) = (layer.device(), sample(count, x.shape()[0]));
        let (x, ids) =
            (download_rows(device, x, &tokens)?, download_ids(device, ids)?.select(Axis(0), &tokens));
        let logits = reference::linear(x.view(), download(device, layer.router())?.view())?;
        let (best, expected) = reference::top_k(logits.view(), layer.gate(), None)?;
        worst_row_error(&download_rows(device, weights, &tokens)?, &expected, DType::F32)?;
        for (((line, _), &best), &chosen) in best.indexed_iter().zip(&ids) {
            let best_logit = logits[[line, best as usize]];
            let is_near = |logit: &f32| (logit - best_logit).abs() <= 1e-4 * (1.0 + best_logit.abs());
            if !logits.get([line, chosen as usize]).is_some_and(is_near) {
                return Err(wrong_result(format!(
                    "token {} went to expert {chosen} instead of {best}",
                    tokens[line]
                )));
            }
        }
        Ok(Self { layer, tokens, x, logits, ids, weights: expected })
    }

    /// Visits each chosen expert. A thread holds only one at a time, so a large layer need not fit on the host.
    fn map_experts<T: Send>(
        &self,
        visit: impl Fn(reference::Experts<'_, f32>, &reference::Plan) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let experts = self.layer.experts();
        let chosen = (0..experts.count()).filter(|&expert| self.ids.iter().any(|&id| id == expert as i64));
        let (activation, projections) = (experts.activation(), projections(self.layer)?);
        let format = experts.activation_format();
        let results = Vec::from_iter(chosen).into_par_iter().map(|expert| {
            let own = |index: usize| download_expert(self.layer.device(), projections[index], expert);
            let (gate_up, down) = rayon::join(|| own(0), || own(1));
            let plan = plan_of_one(&self.ids, expert)?;
            visit(
                reference::Experts::new(gate_up?.view(), down?.view(), activation)
                    .with_activation_format(format),
                &plan,
            )
        });
        results.collect()
    }
}

fn projections<B: Backend>(layer: &Layer<B>) -> Result<[Weights<'_, B>; 2]> {
    use Parameter::*;
    let is_plain = layer.parameters().all(|(parameter, _)| matches!(parameter, Router | GateUp | Down));
    if !is_plain || layer.shared_expert().is_some() {
        return Err(wrong_result("only a layer with no biases and no shared expert can be checked".into()));
    }
    Ok(multiplied_weights(&layer.experts()))
}

/// Each projection, or its FP8 copy if it has one.
pub(super) fn multiplied_weights<'a, B: Backend>(experts: &Experts<'a, B>) -> [Weights<'a, B>; 2] {
    [(Parameter::GateUp, experts.gate_up()), (Parameter::Down, experts.down())]
        .map(|(parameter, own)| experts.fp8_copy(parameter).map_or(own, |[copy, _]| copy.into()))
}

/// `[1, outputs, inputs]`.
pub(super) fn download_expert<B: Backend>(
    device: &B,
    weights: Weights<'_, B>,
    expert: usize,
) -> Result<Array3<f32>> {
    let packed = match weights {
        Weights::Dense(all) => return Ok(download(device, all.select(expert)?)?.insert_axis(Axis(0))),
        Weights::Packed(packed) => packed,
        // Only the device can read these. The suite holds its decoding to the reference's.
        Weights::Repacked(all) => {
            let one = Weights::Repacked(repacked_matrix(all, expert)?);
            return Ok(download(device, dequantize(device, one, DType::F32)?.view().select(0)?)?
                .insert_axis(Axis(0)));
        }
        _ => return Err(wrong_result("these weights cannot be checked".into())),
    };
    let [codes, scales] = [packed.codes(), packed.scales()].map(|all| {
        let part = all.narrow(0, expert, 1)?;
        let mut host = Tensor::empty(&Cpu::new(), part.dtype(), part.shape())?;
        device.read(part.memory(), part.layout().byte_offset(), host.view_mut().into_memory())?;
        Ok::<_, moe_core::Error>(host)
    });
    reference::unpack(Packed::new(packed.packing(), &codes?, &scales?)?)
}

pub(super) fn download_ids<B: Backend>(device: &B, ids: View<'_, B>) -> Result<Array2<i64>> {
    let (values, top_k) = (ids.to_vec::<i32>(device)?, ids.shape()[1]);
    Ok(Array2::from_shape_fn((ids.shape()[0], top_k), |(token, choice)| {
        values[token * top_k + choice].into()
    }))
}

/// The pairs of `expert`, as if it were the only one.
pub(super) fn plan_of_one(ids: &Array2<i64>, expert: usize) -> Result<reference::Plan> {
    let ids = ids.mapv(|id| id - expert as i64);
    reference::plan(ids.view(), RoutingSpec::new(1).max_pairs(ids.iter().filter(|&&id| id == 0).count()))
}
