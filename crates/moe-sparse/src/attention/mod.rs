//! Attention on a pattern: a masked matmul, a softmax and a product, or all three fused.

mod builder;
mod fused;
mod operands;

use moe_core::contract::Device;
use moe_core::{DType, Result, Tensor, View};

use crate::check::Check;
use crate::masked_matmul::sampled_product;
use crate::matmul::product;
use crate::{
    Pattern, SoftmaxOptions, SparseBackend, SparseTensor, SparseView, softmax_backward, softmax_into,
};
pub use builder::AttentionBuilder;

/// `softmax(scale * queries * transpose(keys)) * values`, where a query sees the keys at its row's entries.
///
/// Queries are `[..., M, L]`, keys `[..., N, L]` and values `[..., N, D]`. Scores are f32. A query that sees
/// nothing gives zeros. [`fused`](Self::fused) stores no probabilities. [`forward`](Self::forward) runs
/// three ops, and also returns the probabilities, in the dtype of the values.
///
/// ```
/// # use moe_cpu as moekit;
/// use moekit::sparse::AttentionBuilder;
/// use moekit::{Cpu, DType, Tensor};
///
/// let device = Cpu::new();
/// let attention = AttentionBuilder::new(3).causal().sliding_window(1).csr(&device)?;
/// let zeros = Tensor::zeros(&device, DType::F32, &[1, 3, 4])?;
/// let values = Tensor::from_slice(&device, &[2.0f32, 4.0, 8.0], &[1, 3, 1])?;
/// let (output, _probabilities) = attention.forward(&zeros, &zeros, &values)?;
/// assert_eq!(output.to_vec::<f32>()?, [2.0, 3.0, 6.0]);
/// # Ok::<(), moekit::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Attention<B: Device> {
    pattern: Pattern<B>,
    scale: Option<f32>,
    options: SoftmaxOptions,
}

/// What [`Attention::backward`] and [`Attention::fused_backward`] give, each in the shape and dtype of its input.
#[derive(Debug)]
#[non_exhaustive]
pub struct AttentionGradients<B: Device> {
    /// `[..., M, L]`.
    pub queries: Tensor<B>,
    /// `[..., N, L]`.
    pub keys: Tensor<B>,
    /// `[..., N, D]`.
    pub values: Tensor<B>,
}

impl<B: SparseBackend> Attention<B> {
    /// On a pattern of your own. [`AttentionBuilder`] makes the usual ones.
    pub fn new(pattern: &Pattern<B>) -> Self {
        Self { pattern: pattern.clone(), scale: None, options: SoftmaxOptions::new() }
    }

    /// Query `i` sees no key past `i`, inside blocks too.
    #[must_use]
    pub fn causal(self) -> Self {
        Self { options: self.options.causal(), ..self }
    }

    /// A positive factor of the scores, instead of `1 / sqrt(L)`.
    #[must_use]
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Where scores are worked out.
    pub fn pattern(&self) -> &Pattern<B> {
        &self.pattern
    }

    /// Returns the output, `[..., M, D]` in the dtype of `values`, and the probabilities.
    pub fn forward<'q, 'k, 'v>(
        &self,
        queries: impl Into<View<'q, B>>,
        keys: impl Into<View<'k, B>>,
        values: impl Into<View<'v, B>>,
    ) -> Result<(Tensor<B>, SparseTensor<B>)> {
        let [queries, keys, values] =
            self.check(Check("attention"), [queries.into(), keys.into(), values.into()])?;
        let device = self.pattern.device();
        let scores = sampled_product(device, [queries, keys], &self.pattern, DType::F32)?;
        let mut probabilities = SparseTensor::empty(&self.pattern, values.dtype(), values.shape()[0])?;
        softmax_into(device, probabilities.values_mut(), &scores, self.options(queries))?;
        drop(scores);
        Ok((product(device, &probabilities.view(), values, values.dtype())?, probabilities))
    }

    /// From the `gradient` of the output, and what [`forward`](Self::forward) took and gave.
    pub fn backward<'g, 'q, 'k, 'v, 'p>(
        &self,
        gradient: impl Into<View<'g, B>>,
        queries: impl Into<View<'q, B>>,
        keys: impl Into<View<'k, B>>,
        values: impl Into<View<'v, B>>,
        probabilities: impl Into<SparseView<'p, B>>,
    ) -> Result<AttentionGradients<B>> {
        let (check, device, probabilities) =
            (Check("attention_backward"), self.pattern.device(), probabilities.into());
        let [queries, keys, values] = self.check(check, [queries.into(), keys.into(), values.into()])?;
        let axes = [("queries", Some(queries.shape()[2])), ("width", Some(values.shape()[3]))];
        let gradient =
            self.pattern.check_dense(check, "gradient", gradient.into(), Some(values.shape()[0]), axes)?;

        let grad_probabilities = sampled_product(device, [gradient, values], &self.pattern, DType::F32)?;
        SparseView::alike(check, [("self", &grad_probabilities.view()), ("probabilities", &probabilities)])?;
        let grad_scores =
            softmax_backward(device, &grad_probabilities, &probabilities, self.options(queries))?;
        drop(grad_probabilities);
        Ok(AttentionGradients {
            queries: product(device, &grad_scores.view(), keys, queries.dtype())?,
            keys: product(device, &grad_scores.view().transpose()?, queries, keys.dtype())?,
            values: product(device, &probabilities.transpose()?, gradient, values.dtype())?,
        })
    }

    /// Returns them with the four axes of a request.
    fn check<'a>(&self, check: Check, [queries, keys, values]: [View<'a, B>; 3]) -> Result<[View<'a, B>; 3]> {
        let (pattern, [rows, columns]) = (&self.pattern, self.pattern.matrix_shape().map(Some));
        let queries =
            pattern.check_dense(check, "queries", queries, None, [("queries", rows), ("inputs", None)])?;
        let (batch, inputs) = (Some(queries.shape()[0]), Some(queries.shape()[3]));
        let keys =
            pattern.check_dense(check, "keys", keys, batch, [("keys", columns), ("inputs", inputs)])?;
        Ok([
            queries,
            keys,
            pattern.check_dense(check, "values", values, batch, [("keys", columns), ("width", None)])?,
        ])
    }

    fn options(&self, queries: View<'_, B>) -> SoftmaxOptions {
        self.options.scale(self.scale.unwrap_or((queries.shape()[3].max(1) as f32).sqrt().recip()))
    }
}
