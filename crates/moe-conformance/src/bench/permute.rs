//! Planning, and the ops that move rows.

use moe_core::{
    Backend, DType, Result, Routing, RoutingSpec, Tensor, combine_backward_into, combine_into, convert_into,
    gather_into,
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
    /// Whether the choices are a mask rather than ids.
    pub masked: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Plan,
    /// The yardstick: the tokens, copied in order.
    Copy,
    Gather,
    Scatter,
    Combine,
    CombineBackward,
}

type Run = Box<dyn FnMut() -> Result<()> + Send>;

impl Permutation {
    /// The choices on the device, their routing, and the reference's.
    fn plan<B: Backend>(&self, device: &B) -> Result<(Tensor<B>, Routing<B>, reference::Plan)> {
        let Self { tokens, experts, top_k, spec, masked, .. } = *self;
        let ids = random_ids(tokens, top_k, experts);
        let mut pair_ids = Array2::from_elem((tokens, if masked { experts } else { top_k }), -1);
        for (pair, &id) in ids.iter().enumerate() {
            pair_ids[[pair / top_k, if masked { id as usize } else { pair % top_k }]] = id.into();
        }
        let choices = if masked {
            Tensor::from_slice(
                device,
                &pair_ids.iter().map(|&id| u8::from(id >= 0)).collect::<Vec<_>>(),
                pair_ids.shape(),
            )?
        } else {
            Tensor::from_slice(device, &ids, pair_ids.shape())?
        };
        let routing = if masked {
            Routing::from_mask(device, &choices, spec)
        } else {
            Routing::new(device, &choices, spec)
        }?;
        let (plan, rows) =
            (reference::plan(pair_ids.view(), spec)?, routing.row_of_pair().to_vec::<i32>(device)?);
        if !rows.iter().map(|&row| usize::try_from(row).ok()).eq(plan.row_of_pair().iter().copied()) {
            return Err(wrong_result("the plan differs from the reference".into()));
        }
        Ok((choices, routing, plan))
    }

    pub fn prepare<B: Backend>(&self, device: &B, step: Step, dtype: DType) -> Result<Prepared> {
        let (Self { tokens, hidden, masked, .. }, device) = (*self, device.clone());
        let (choices, mut routing, plan) = self.plan(&device)?;
        let (rows, top_k, kept) =
            (routing.rows(), routing.top_k(), plan.pair_of_row().iter().flatten().count());
        let row_bytes = |rows: usize| rows * hidden * dtype.size();
        let matrices = |from: usize, to: usize| -> Result<_> {
            Ok((
                random_tensor(&device, dtype, &[from, hidden], 1.0, from as u64)?,
                Tensor::empty(&device, dtype, &[to, hidden])?,
            ))
        };
        let weights = random_tensor(&device, DType::F32, &[tokens, top_k], 1.0, 1)?;
        let factors = download(&device, weights.view())?;
        let term_of_row = |row: usize, weighted: bool| {
            let term = |pair: usize| {
                (pair / top_k, if weighted { factors[[pair / top_k, pair % top_k]] } else { 1.0 })
            };
            Vec::from_iter(plan.pair_of_row()[row].map(term))
        };

        let (run, bytes): (Run, _) = match step {
            Step::Plan => {
                let bytes = tokens * top_k * (choices.dtype().size() + 4) + 4 * rows;
                (
                    Box::new(move || {
                        if masked { routing.replan_from_mask(&choices) } else { routing.replan(&choices) }
                    }),
                    bytes,
                )
            }
            Step::Copy => {
                let (x, mut out) = matrices(tokens, tokens)?;
                convert_into(&device, &mut out, &x)?;
                verify(&out, &x, |row| vec![(row, 1.0)])?;
                (Box::new(move || convert_into(&device, &mut out, &x)), row_bytes(2 * tokens))
            }
            Step::Gather => {
                let (x, mut out) = matrices(tokens, rows)?;
                gather_into(&device, &mut out, &x, None, &routing)?;
                verify(&out, &x, |row| term_of_row(row, false))?;
                (
                    Box::new(move || gather_into(&device, &mut out, &x, None, &routing)),
                    row_bytes(tokens.min(kept) + rows),
                )
            }
            Step::Scatter | Step::Combine => {
                let ((x, mut out), weights) =
                    (matrices(rows, tokens)?, matches!(step, Step::Combine).then_some(weights));
                combine_into(&device, &mut out, &x, weights.as_ref().map(Tensor::view), &routing)?;
                verify(&out, &x, |token| {
                    terms_of_token(&plan, weights.as_ref().map(|_| factors.view()), token)
                })?;
                let run =
                    move || combine_into(&device, &mut out, &x, weights.as_ref().map(Tensor::view), &routing);
                (Box::new(run), row_bytes(kept + tokens))
            }
            Step::CombineBackward => {
                let ((gradient, mut out), (x, _)) = (matrices(tokens, rows)?, matrices(rows, 0)?);
                let mut dots = Tensor::empty(&device, DType::F32, weights.shape())?;
                combine_backward_into(&device, &mut out, &mut dots, &gradient, &x, &weights, &routing)?;
                verify(&out, &gradient, |row| term_of_row(row, true))?;
                verify_dots(&dots, &gradient, &x, &plan)?;
                let run = move || {
                    combine_backward_into(&device, &mut out, &mut dots, &gradient, &x, &weights, &routing)
                };
                (Box::new(run), row_bytes(tokens + kept + rows))
            }
        };
        Ok(Prepared::new(run, 0.0, bytes as f64))
    }
}

/// Checks the last token's.
fn verify_dots<B: Backend>(
    dots: &Tensor<B>,
    tokens: &Tensor<B>,
    rows: &Tensor<B>,
    plan: &reference::Plan,
) -> Result<()> {
    let last = tokens.shape()[0] - 1;
    let row_of = |tensor: &Tensor<B>, row| download_rows(tensor.device(), tensor.view(), &[row]);
    let (token, mut expected) = (row_of(tokens, last)?, Array2::zeros((1, dots.shape()[1])));
    for (dot, row) in expected.iter_mut().zip(plan.row_of_pair().row(last)) {
        *dot = row.map_or(Ok(0.0), |row| row_of(rows, row).map(|row| (row * &token).sum()))?;
    }
    worst_row_error(&row_of(dots, last)?, &expected, DType::F32).map(drop)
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
