//! Planning, and the ops that move rows.

use moe_core::{
    Backend, DType, Result, Routing, RoutingSpec, Tensor, combine_into, convert, convert_into, gather_into,
};
use moe_cpu::reference;
use ndarray::{Array2, ArrayView2};

use super::data::{download, download_rows, random_ids, sample};
use super::verify::worst_row_error;
use super::{Prepared, random_tensor, wrong_result};

/// The rows that a check looks at.
const CHECKED_ROWS: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Permutation {
    pub tokens: usize,
    pub hidden: usize,
    pub experts: usize,
    pub top_k: usize,
    pub spec: RoutingSpec,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Plan,
    /// The yardstick: the tokens, copied in order.
    Copy,
    Gather,
    Scatter,
    Combine,
}

impl Permutation {
    pub fn prepare<B: Backend>(&self, device: &B, step: Step, dtype: DType) -> Result<Prepared> {
        let Self { tokens, hidden, experts, top_k, spec } = *self;
        let host_ids = random_ids(tokens, top_k, experts);
        let plan = reference::plan(
            Array2::from_shape_fn((tokens, top_k), |(t, k)| host_ids[t * top_k + k].into()).view(),
            spec,
        )?;
        let ids = Tensor::from_slice(device, &host_ids, &[tokens, top_k])?;
        let mut routing = Routing::new(device, &ids, spec)?;
        let planned = convert(device, routing.row_of_pair(), DType::I32)?.to_vec::<i32>()?;
        if !planned.iter().map(|&row| usize::try_from(row).ok()).eq(plan.row_of_pair().iter().copied()) {
            return Err(wrong_result("the plan differs from the reference".into()));
        }

        let (device, rows, kept) =
            (device.clone(), routing.rows(), plan.pair_of_row().iter().flatten().count());
        let row_bytes = |rows: usize| (rows * hidden * dtype.size()) as f64;
        let matrices = |from: usize, to: usize| -> Result<_> {
            Ok((
                random_tensor(&device, dtype, &[from, hidden], 1.0, 0)?,
                Tensor::empty(&device, dtype, &[to, hidden])?,
            ))
        };
        let (run, bytes): (Box<dyn FnMut() -> Result<()> + Send>, _) = match step {
            Step::Plan => (Box::new(move || routing.replan(&ids)), (4 * (2 * tokens * top_k + rows)) as f64),
            Step::Copy => {
                let (x, mut out) = matrices(tokens, tokens)?;
                convert_into(&device, &mut out, &x)?;
                verify(&out, &x, |row| vec![(row, 1.0)])?;
                (Box::new(move || convert_into(&device, &mut out, &x)), row_bytes(2 * tokens))
            }
            Step::Gather => {
                let (x, mut out) = matrices(tokens, rows)?;
                gather_into(&device, &mut out, &x, None, &routing)?;
                verify(&out, &x, |row| {
                    plan.pair_of_row()[row].map(|pair| (pair / top_k, 1.0)).into_iter().collect()
                })?;
                (
                    Box::new(move || gather_into(&device, &mut out, &x, None, &routing)),
                    row_bytes(tokens.min(kept) + rows),
                )
            }
            Step::Scatter | Step::Combine => {
                let (x, mut out) = matrices(rows, tokens)?;
                let weighted = matches!(step, Step::Combine);
                let weights = weighted
                    .then(|| random_tensor(&device, DType::F32, &[tokens, top_k], 1.0, 1))
                    .transpose()?;
                combine_into(&device, &mut out, &x, weights.as_ref().map(Tensor::view), &routing)?;
                let factors =
                    weights.as_ref().map(|weights| download(&device, weights.view())).transpose()?;
                verify(&out, &x, |token| {
                    terms_of_token(&plan, factors.as_ref().map(|array| array.view()), token)
                })?;
                let run =
                    move || combine_into(&device, &mut out, &x, weights.as_ref().map(Tensor::view), &routing);
                (Box::new(run), row_bytes(kept + tokens))
            }
        };
        Ok(Prepared { run, flops: 0.0, bytes })
    }
}

fn terms_of_token(
    plan: &reference::Plan,
    weights: Option<ArrayView2<'_, f32>>,
    token: usize,
) -> Vec<(usize, f32)> {
    let rows = plan.row_of_pair();
    let term =
        |choice| Some((rows[[token, choice]]?, weights.map_or(1.0, |weights| weights[[token, choice]])));
    (0..rows.ncols()).filter_map(term).collect()
}

/// Checks some rows of `out`, each the sum of the rows of `x` that `terms_of` lists with their factors.
fn verify<B: Backend>(
    out: &Tensor<B>,
    x: &Tensor<B>,
    terms_of: impl Fn(usize) -> Vec<(usize, f32)>,
) -> Result<()> {
    let rows = sample(CHECKED_ROWS, out.shape()[0]);
    let mut expected = Array2::zeros((rows.len(), out.shape()[1]));
    for (mut sum, &row) in expected.rows_mut().into_iter().zip(&rows) {
        for (source, factor) in terms_of(row) {
            sum.scaled_add(factor, &download_rows(x.device(), x.view(), &[source])?.row(0));
        }
    }
    worst_row_error(&download_rows(out.device(), out.view(), &rows)?, &expected, out.dtype()).map(drop)
}
