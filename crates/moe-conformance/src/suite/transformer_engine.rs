//! The parameters and tolerances of TransformerEngine's own permutation test: both ops, and their gradients.
//!
//! The tensors are large, so they stay f32 on the host, and the reference takes a slab of columns at a time.

use moe_core::{
    Backend, DType, Routing, RoutingSpec, Tensor, combine, combine_backward, convert, gather, scatter,
};
use moe_cpu::reference;
use ndarray::{Array2, ArrayView2, s};

use super::Outcome;
use crate::random::Random;

const SLAB: usize = 128;

#[derive(Clone, Copy, Debug)]
pub struct Permutation {
    dtype: DType,
    tokens: usize,
    experts: usize,
    hidden: usize,
    top_k: usize,
    kept: Option<usize>,
    with_probabilities: bool,
}

/// Every case. All but a sample are named as slow.
pub fn grid() -> Vec<(String, Permutation)> {
    let small = Permutation {
        dtype: DType::F8E5M2,
        tokens: 10,
        experts: 4,
        hidden: 16,
        top_k: 2,
        kept: Some(19),
        with_probabilities: true,
    };
    let mut cases = vec![small];
    for dtype in [DType::F32, DType::F16, DType::BF16, DType::F8E4M3, DType::F8E5M2] {
        for experts in [8, 16] {
            let base = Permutation {
                dtype,
                tokens: if dtype.size() == 1 { 2048 } else { 4096 },
                experts,
                hidden: 4096,
                ..small
            };
            cases.extend(
                [1, 2, 5]
                    .into_iter()
                    .flat_map(|top_k| [None, Some(2039)].map(|kept| Permutation { top_k, kept, ..base })),
            );
            cases.extend((dtype.size() > 1).then_some(Permutation {
                top_k: 1,
                kept: None,
                with_probabilities: false,
                ..base
            }));
        }
    }
    let name = |case: &Permutation| {
        let Permutation { dtype, tokens, experts, top_k, kept, with_probabilities, .. } = *case;
        let sampled = tokens == 10
            || (matches!(dtype, DType::F32 | DType::F8E4M3) && (experts, top_k) == (16, 5) && kept.is_some());
        let suffixes =
            [(kept.is_some(), "_capped"), (!with_probabilities, "_unweighted"), (!sampled, "_slow")];
        suffixes
            .iter()
            .filter(|(applies, _)| *applies)
            .fold(format!("{dtype}_t{tokens}_e{experts}_k{top_k}"), |name, (_, suffix)| name + suffix)
    };
    cases.into_iter().map(|case| (name(&case), case)).collect()
}

fn to_host<B: Backend>(tensor: &Tensor<B>) -> Outcome<Array2<f32>> {
    let values = convert(tensor.device(), tensor, DType::F32)?.to_vec()?;
    Ok(Array2::from_shape_vec((tensor.shape()[0], tensor.shape()[1]), values)?)
}

fn expect_within(
    name: &str,
    results: ArrayView2<'_, f32>,
    expected: &Array2<f64>,
    [relative, absolute]: [f64; 2],
) -> Outcome {
    let is_close = |result: f32, expected: f64| {
        (f64::from(result) - expected).abs() <= absolute + relative * expected.abs()
    };
    match results.iter().zip(expected).find(|&(&result, &expected)| !is_close(result, expected)) {
        Some((result, expected)) => Err(format!("{name} has {result}, expected {expected}").into()),
        None => Ok(()),
    }
}

impl Permutation {
    /// Relative and absolute. Those for FP8 are tighter than upstream's 0.2 and 0.1: one rounding.
    fn tolerance(&self) -> [f64; 2] {
        match self.dtype {
            DType::F32 => [1e-6, 1e-6],
            DType::F16 => [3e-3, 1e-5],
            DType::BF16 => [2e-2, 1e-5],
            DType::F8E4M3 => [0.0626, 1e-3],
            _ => [0.1251, 1e-5],
        }
    }

    pub fn check<B: Backend>(&self, device: &B) -> Outcome {
        let (Self { dtype, tokens, experts, hidden, top_k, .. }, mut random) = (*self, Random::new(1234));
        let ids: Vec<i64> =
            (0..tokens).flat_map(|_| random.distinct(top_k, experts)).map(|id| id as i64).collect();
        let spec = RoutingSpec::new(experts).max_pairs(self.kept.unwrap_or(usize::MAX));
        let routing = Routing::new(device, &Tensor::from_slice(device, &ids, &[tokens, top_k])?, spec)?;
        let plan = reference::plan(Array2::from_shape_vec((tokens, top_k), ids)?.view(), spec)?;

        let mut uniform = |count: usize| (0..count).map(|_| random.uniform()).collect::<Vec<_>>();
        let mut probabilities = uniform(tokens * top_k);
        for row in probabilities.chunks_mut(top_k) {
            let sum: f32 = row.iter().sum();
            row.iter_mut().for_each(|probability| *probability /= sum);
        }
        let probabilities = Tensor::from_slice(device, &probabilities, &[tokens, top_k])?;
        let mut draw = |rows| {
            convert(device, &Tensor::from_slice(device, &uniform(rows * hidden), &[rows, hidden])?, dtype)
        };
        let (x, rows_gradient, y_gradient) = (draw(tokens)?, draw(routing.rows())?, draw(tokens)?);

        let rows = gather(device, &x, &routing)?;
        let x_gradient = scatter(device, &rows_gradient, &routing)?;
        let (y, back, probabilities_gradient) = if self.with_probabilities {
            let gradients = combine_backward(device, &y_gradient, &rows, &probabilities, &routing)?;
            (combine(device, &rows, &probabilities, &routing)?, gradients.rows, Some(gradients.weights))
        } else {
            (scatter(device, &rows, &routing)?, gather(device, &y_gradient, &routing)?, None)
        };

        let weights = to_host(&probabilities)?.mapv(f64::from);
        let (weights, tolerance) = (self.with_probabilities.then(|| weights.view()), self.tolerance());
        let inputs = [to_host(&x)?, to_host(&rows_gradient)?, to_host(&y_gradient)?];
        let results = [to_host(&rows)?, to_host(&x_gradient)?, to_host(&y)?, to_host(&back)?];
        let mut dots = Array2::zeros((tokens, top_k));
        for first in (0..hidden).step_by(SLAB) {
            let slab = s![.., first..hidden.min(first + SLAB)];
            let [x, rows_gradient, y_gradient] =
                inputs.each_ref().map(|input| input.slice(slab).mapv(f64::from));
            let rows = reference::gather(x.view(), None, &plan)?;
            let expected = [
                ("the permuted rows", rows.clone(), [0.0; 2]),
                (
                    "the gradient of permuting",
                    reference::combine(rows_gradient.view(), None, &plan)?,
                    tolerance,
                ),
                ("the unpermuted tokens", reference::combine(rows.view(), weights, &plan)?, tolerance),
                (
                    "the gradient of unpermuting",
                    reference::gather(y_gradient.view(), weights, &plan)?,
                    tolerance,
                ),
            ];
            for (result, (name, expected, tolerance)) in results.iter().zip(expected) {
                expect_within(name, result.slice(slab), &expected, tolerance)?;
            }
            dots += &reference::pair_dot(rows.view(), y_gradient.view(), &plan)?;
        }
        probabilities_gradient.map_or(Ok(()), |gradient| {
            expect_within("the probabilities' gradient", to_host(&gradient)?.view(), &dots, [1e-6; 2])
        })
    }
}
