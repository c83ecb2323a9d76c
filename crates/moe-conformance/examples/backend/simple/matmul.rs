//! Products and sums over groups of rows.

use std::ops::Range;

use moe_core::contract::*;
use moe_core::{OutputMode, Packed, Result, View, Weights};
use moe_cpu::reference;
use ndarray::{Array2, ArrayView2, Axis, s};

use super::host::*;
use super::permute::gathered;

/// The rows that `runs` reads from `x`, and their groups.
pub fn rows_of<B: Host>(
    x: View<'_, B>,
    weights: Option<View<'_, B>>,
    runs: Runs<'_, B>,
) -> (Array2<f32>, Vec<Range<usize>>) {
    match runs {
        Runs::Gathered(routing) => (gathered(&floats(x), weights, routing), groups_of(runs)),
        _ => (floats(x), groups_of(runs)),
    }
}

fn groups_of<B: Host>(runs: Runs<'_, B>) -> Vec<Range<usize>> {
    match runs {
        Runs::Groups(groups) => ranges(groups),
        Runs::Gathered(routing) => ranges(routing.groups()),
        Runs::Even { rows, count } => {
            let start = |group: usize| rows.min(group * rows.div_ceil(count));
            (0..count).map(|group| start(group)..start(group + 1)).collect()
        }
    }
}

/// The matrix of one group, `[outputs, inputs]`. The reference decodes every quantised format.
pub fn matrix<B: Host>(weights: Weights<'_, B>, group: usize) -> Result<Array2<f32>> {
    let packed = match weights {
        Weights::Dense(weights) => return Ok(floats(weights.select(group)?)),
        Weights::Packed(packed) => packed,
        _ => return Err(unsupported("grouped_matmul", "these weights")),
    };
    let [codes, scales] = [packed.codes(), packed.scales()].map(|part| on_cpu(part).narrow(0, group, 1));
    // One matrix of a stack may not start where `Packed::new` needs it to, but a copy does.
    let [codes, scales] =
        [codes?, scales?].map(|part| moe_core::convert(&moe_cpu::Cpu::new(), part, part.dtype()));
    let matrix = reference::unpack(Packed::new(packed.packing(), &codes?, &scales?)?)?.remove_axis(Axis(0));
    Ok(if packed.is_transposed() { matrix.reversed_axes() } else { matrix })
}

pub fn grouped_matmul<B: Host>(request: &mut MatmulRequest<'_, B>) -> Result<()> {
    let (x, _) = rows_of(request.x, None, request.runs);
    multiply(request, &x, |rows, weights| rows.dot(&weights.t()))
}

/// The request with the rows `x` in place of its own. `product` takes a group's rows and its matrix.
pub fn multiply<B: Host>(
    request: &mut MatmulRequest<'_, B>,
    x: &Array2<f32>,
    product: impl Fn(ArrayView2<'_, f32>, Array2<f32>) -> Array2<f32>,
) -> Result<()> {
    let groups = groups_of(request.runs);
    let mut out = floats(request.out.view());
    if request.mode == OutputMode::Replace {
        out.fill(0.0);
    }
    for (group, rows) in groups[request.local.clone()].iter().enumerate() {
        let rows = s![rows.clone(), ..];
        let mut results = product(x.slice(rows), matrix(request.weights, group)?);
        if let Some(bias) = request.bias {
            results += &floats(bias).row(group);
        }
        if request.mode == OutputMode::Add {
            results += &out.slice(rows);
        }
        out.slice_mut(rows).assign(&results);
    }
    store(&mut request.out, &out)
}

pub fn weight_gradient<B: Host>(request: &mut WeightGradientRequest<'_, B>) -> Result<()> {
    let ((gradient, groups), x) = (rows_of(request.gradient, None, request.runs), floats(request.x));
    let sums = reference::weight_gradient(gradient.view(), x.view(), &groups[request.local.clone()])?;
    for (group, sums) in sums.outer_iter().enumerate() {
        let mut out = request.out.view_mut().select(group)?;
        let results = if request.add { floats(out.view()) + sums } else { sums.to_owned() };
        store(&mut out, &results)?;
    }
    Ok(())
}

pub fn bias_gradient<B: Host>(request: &mut BiasGradientRequest<'_, B>) -> Result<()> {
    let (gradient, groups) = rows_of(request.gradient, request.weights, request.runs);
    let sums = reference::bias_gradient(gradient.view(), &groups[request.local.clone()])?;
    let results = if request.add { floats(request.out.view()) + sums } else { sums };
    store(&mut request.out, &results)
}
