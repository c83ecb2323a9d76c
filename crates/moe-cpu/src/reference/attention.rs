//! One head of attention, where `seen[query]` lists the keys that a query attends to.

use moe_core::{Error, ErrorKind, Result};
use ndarray::{Array1, Array2, ArrayView1, ArrayView2};
use num_traits::Float;

use super::expect_shape;

/// The output, and the log-sum-exp of each query's scaled scores. A query that sees nothing gives zeros and -inf.
pub fn attention<F: Float + 'static>(
    inputs: [ArrayView2<'_, F>; 3],
    seen: &[Vec<usize>],
    scale: F,
) -> Result<(Array2<F>, Array1<F>)> {
    expect_inputs("attention", inputs, seen)?;
    let [queries, keys, values] = inputs;
    let (mut out, mut log_sum_exp) = (Array2::zeros((seen.len(), values.ncols())), Array1::zeros(seen.len()));
    for (query, own) in seen.iter().enumerate() {
        let scores = Array1::from_iter(own.iter().map(|&key| scale * queries.row(query).dot(&keys.row(key))));
        let largest = scores.fold(F::min_value(), |largest, &score| largest.max(score));
        let powers = scores.mapv(|score| (score - largest).exp());
        let total = powers.sum();
        log_sum_exp[query] = largest + total.ln();
        for (&key, &power) in own.iter().zip(&powers).filter(|_| !total.is_zero()) {
            out.row_mut(query).scaled_add(power / total, &values.row(key));
        }
    }
    Ok((out, log_sum_exp))
}

/// The gradients of the queries, keys and values, from that of the output and from what [`attention`] gave.
pub fn attention_backward<F: Float + 'static>(
    gradient: ArrayView2<'_, F>,
    inputs: [ArrayView2<'_, F>; 3],
    (out, log_sum_exp): (ArrayView2<'_, F>, ArrayView1<'_, F>),
    seen: &[Vec<usize>],
    scale: F,
) -> Result<[Array2<F>; 3]> {
    let (op, [queries, keys, values]) = ("attention_backward", inputs);
    expect_inputs(op, inputs, seen)?;
    expect_shape(op, "gradient", gradient.shape(), &[seen.len(), values.ncols()])?;
    expect_shape(op, "out", out.shape(), gradient.shape())?;
    expect_shape(op, "log_sum_exp", log_sum_exp.shape(), &[seen.len()])?;
    let [mut grad_queries, mut grad_keys, mut grad_values] = inputs.map(|input| Array2::zeros(input.dim()));
    for (query, own) in seen.iter().enumerate().filter(|&(query, _)| log_sum_exp[query] != F::neg_infinity())
    {
        let (row, grad_row) = (queries.row(query), gradient.row(query));
        let mean = grad_row.dot(&out.row(query));
        for &key in own {
            let probability = (scale * row.dot(&keys.row(key)) - log_sum_exp[query]).exp();
            let grad_score = scale * probability * (grad_row.dot(&values.row(key)) - mean);
            grad_queries.row_mut(query).scaled_add(grad_score, &keys.row(key));
            grad_keys.row_mut(key).scaled_add(grad_score, &row);
            grad_values.row_mut(key).scaled_add(probability, &grad_row);
        }
    }
    Ok([grad_queries, grad_keys, grad_values])
}

fn expect_inputs<F>(
    op: &'static str,
    [queries, keys, values]: [ArrayView2<'_, F>; 3],
    seen: &[Vec<usize>],
) -> Result<()> {
    expect_shape(op, "queries", queries.shape(), &[seen.len(), keys.ncols()])?;
    expect_shape(op, "values", values.shape(), &[keys.nrows(), values.ncols()])?;
    seen.iter().flatten().find(|&&key| key >= keys.nrows()).map_or(Ok(()), |key| {
        let message = format!("`seen` has {key}, but there are {} keys", keys.nrows());
        Err(Error::new(ErrorKind::InvalidArgument, op, message))
    })
}
