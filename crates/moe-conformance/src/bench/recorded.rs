//! The skewed choices of a real model, as an input and a router that make them again.

use moe_core::{Backend, DType, Result, Tensor, convert, convert_into};

use super::LayerShape;
use crate::random::Random;

/// What Granite chose for its 512 tokens, `[T, K]`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Recorded(&'static [u8]);

impl Recorded {
    pub const TEXTS: [(&str, Self); 2] = [
        ("prose", Self(include_bytes!("../../data/granite-layer12-prose.u8"))),
        ("code", Self(include_bytes!("../../data/granite-layer12-code.u8"))),
    ];

    /// The choices for `shape`, whose experts are a multiple of Granite's and whose `K` is no larger.
    ///
    /// The tokens repeat, and each keeps its best choices. A recorded expert's load is split at random among those that
    /// stand for it, so the skew stays.
    fn choices(self, shape: LayerShape) -> impl Iterator<Item = usize> {
        let (granite, mut random) = (LayerShape::GRANITE, Random::new(11));
        let split = shape.experts / granite.experts;
        let tokens = self.0.chunks(granite.top_k).cycle().take(shape.tokens);
        let recorded = tokens.flat_map(move |choices| &choices[..shape.top_k]);
        recorded.map(move |&expert| usize::from(expert) * split + random.below(split))
    }

    /// Writes logits that give these choices into the first columns of `x`, `[T, H]`.
    pub fn write_logits<B: Backend>(self, shape: LayerShape, x: &mut Tensor<B>) -> Result<()> {
        let LayerShape { tokens, experts, top_k, .. } = shape;
        let (device, mut logits) = (x.device().clone(), vec![0f32; tokens * experts]);
        for (pair, expert) in self.choices(shape).enumerate() {
            logits[pair / top_k * experts + expert] = 2.0 - (pair % top_k) as f32 / 8.0;
        }
        let logits = Tensor::from_slice(&device, &logits, &[tokens, experts])?;
        convert_into(&device, x.view_mut().narrow(1, 0, experts)?, &logits)
    }

    /// The router that reads those columns.
    pub fn router<B: Backend>(device: &B, shape: LayerShape, dtype: DType) -> Result<Tensor<B>> {
        let mut identity = vec![0f32; shape.experts * shape.hidden];
        identity.iter_mut().step_by(shape.hidden + 1).for_each(|one| *one = 1.0);
        convert(device, &Tensor::from_slice(device, &identity, &[shape.experts, shape.hidden])?, dtype)
    }
}
