//! Checking a large result against the reference, on a sample of its rows.

use moe_core::{Backend, DType, Layer, Result, View, Weights, Workspace, convert};
use moe_cpu::reference;
use ndarray::{Array2, Axis};

use super::data::{download, download_rows, sample};
use super::wrong_result;

/// The largest error of a row relative to its norm, if that is within the tolerance for `dtype`.
pub(super) fn worst_row_error(results: &Array2<f32>, expected: &Array2<f32>, dtype: DType) -> Result<f32> {
    let tolerance = if dtype == DType::F32 { 1e-4 } else { 2e-2 };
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
/// Returns the largest error of a row relative to its norm. It fails above 1e-4 in f32, and 2e-2 in 16 bits.
pub fn verify_layer<B: Backend>(
    layer: &Layer<B>,
    x: View<'_, B>,
    y: View<'_, B>,
    workspace: &Workspace<B>,
    tokens: usize,
) -> Result<f32> {
    let (device, experts, top_k) = (layer.device(), layer.experts(), layer.gate().top_k());
    let shape = [workspace.routing().tokens(), experts.hidden()];
    let (x, y, tokens) = (x.reshape(&shape)?, y.reshape(&shape)?, sample(tokens, shape[0]));
    let inputs = download_rows(device, x, &tokens)?;

    // Near a tie the device may choose another expert, so its choice is judged by the weights, and then followed.
    let logits = reference::linear(inputs.view(), download(device, layer.router())?.view())?;
    let (best, weights) = reference::top_k(logits.view(), layer.gate(), None)?;
    worst_row_error(&download_rows(device, workspace.expert_weights(), &tokens)?, &weights, DType::F32)?;
    let ids = convert(device, workspace.expert_ids(), DType::I32)?.to_vec::<i32>()?;
    let mut pairs_of_expert = vec![Vec::new(); experts.count()];
    for ((line, choice), &best) in best.indexed_iter() {
        let (chosen, best_logit) =
            (ids[tokens[line] * top_k + choice] as usize, logits[[line, best as usize]]);
        if !logits
            .get([line, chosen])
            .is_some_and(|logit| (logit - best_logit).abs() <= 1e-4 * (1.0 + best_logit.abs()))
        {
            return Err(wrong_result(format!(
                "token {} went to expert {chosen} instead of {best}",
                tokens[line]
            )));
        }
        pairs_of_expert[chosen].push((line, weights[[line, choice]]));
    }

    // One expert at a time, so that a large layer need not fit on the host.
    let (Weights::Dense(gate_up), Weights::Dense(down)) = (experts.gate_up(), experts.down()) else {
        return Err(wrong_result("the reference takes only dense weights".into()));
    };
    let mut expected = Array2::zeros(inputs.dim());
    for (expert, pairs) in pairs_of_expert.iter().enumerate().filter(|(_, pairs)| !pairs.is_empty()) {
        let rows = inputs.select(Axis(0), &pairs.iter().map(|&(line, _)| line).collect::<Vec<_>>());
        let (gate_up, down) =
            (download(device, gate_up.select(expert)?)?, download(device, down.select(expert)?)?);
        let results = reference::mlp(rows.view(), gate_up.view(), down.view(), experts.activation())?;
        for (&(line, weight), result) in pairs.iter().zip(results.rows()) {
            expected.row_mut(line).scaled_add(weight, &result);
        }
    }
    worst_row_error(&download_rows(device, y, &tokens)?, &expected, y.dtype())
}
