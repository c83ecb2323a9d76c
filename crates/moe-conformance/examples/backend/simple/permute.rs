//! Ops that move rows.

use moe_core::contract::*;
use moe_core::{Result, Routing, Tensor, View, convert_into};
use moe_cpu::Cpu;
use ndarray::Array2;

use super::host::*;

pub fn convert<B: Host>(request: &mut ConvertRequest<'_, B>) -> Result<()> {
    if !request.x.values.dtype().is_float() {
        return store_integers(&mut request.out.values, integers(request.x.values));
    }
    store_scaled(&mut request.out, real_values(request.x))
}

/// Each row that is in use, with its pair.
fn used_rows<B: Host>(routing: &Routing<B>) -> impl Iterator<Item = (usize, usize)> + use<B> {
    let pairs = integers(routing.pair_of_row()).into_iter().enumerate();
    pairs.filter_map(|(row, pair)| Some((row, usize::try_from(pair).ok()?)))
}

/// Each row's token times its pair's weight, and zeros in unused rows.
pub fn gathered<B: Host>(
    tokens: &Array2<f32>,
    weights: Option<View<'_, B>>,
    routing: &Routing<B>,
) -> Array2<f32> {
    let (weights, top_k) = (weights.map(floats), routing.top_k());
    let mut rows = Array2::zeros((routing.rows(), tokens.ncols()));
    for (row, pair) in used_rows(routing) {
        let weight = weights.as_ref().map_or(1.0, |weights| weights[[pair / top_k, pair % top_k]]);
        rows.row_mut(row).assign(&(&tokens.row(pair / top_k) * weight));
    }
    rows
}

pub fn gather<B: Host>(request: &mut PermuteRequest<'_, B>) -> Result<()> {
    let (x, routing) = (request.x, request.routing);
    if x.values.dtype().is_float() {
        return store_scaled(&mut request.out, gathered(&real_values(x), request.weights, routing));
    }
    let (cpu, mut out) = (Cpu::new(), on_cpu_mut(request.out.values.view_mut()));
    let zeros = Tensor::zeros(&cpu, out.dtype(), out.shape())?;
    convert_into(&cpu, &mut out, &zeros)?;
    used_rows(routing).try_for_each(|(row, pair)| {
        convert_into(&cpu, out.view_mut().select(row)?, on_cpu(x.values).select(pair / routing.top_k())?)
    })
}

pub fn combine<B: Host>(request: &mut PermuteRequest<'_, B>) -> Result<()> {
    let (rows, weights, routing) = (real_values(request.x), request.weights.map(floats), request.routing);
    let mut sums = match request.add {
        true => floats(request.out.values.view()),
        false => Array2::zeros((routing.tokens(), rows.ncols())),
    };
    // A dropped pair is skipped, since its weight may be NaN.
    for (pair, &row) in integer_matrix(routing.row_of_pair()).indexed_iter().filter(|&(_, &row)| row >= 0) {
        let weight = weights.as_ref().map_or(1.0, |weights| weights[pair]);
        sums.row_mut(pair.0).scaled_add(weight, &rows.row(row as usize));
    }
    store_scaled(&mut request.out, sums)
}

pub fn pair_dot<B: Host>(request: &mut PairDotRequest<'_, B>) -> Result<()> {
    let (rows, tokens) = (real_values(request.rows), real_values(request.tokens));
    let row_of_pair = integer_matrix(request.routing.row_of_pair());
    let dot = |pair: (usize, usize)| {
        usize::try_from(row_of_pair[pair]).map_or(0.0, |row| rows.row(row).dot(&tokens.row(pair.0)))
    };
    store(&mut request.out, &Array2::from_shape_fn(row_of_pair.dim(), dot))
}

pub fn scales<B: Host>(request: &mut ScalesRequest<'_, B>) -> Result<()> {
    let mut scales = Array2::from_elem((request.out.shape()[0], request.out.shape()[1]), f32::MIN_POSITIVE);
    for ((row, column), value) in floats(request.x).indexed_iter().filter(|(_, value)| value.is_finite()) {
        let scale = &mut scales[if request.whole_tensor { [0, 0] } else { [row, column / SCALE_BLOCK] }];
        *scale = scale.max(value.abs() / request.largest);
    }
    store(&mut request.out, &scales)
}
