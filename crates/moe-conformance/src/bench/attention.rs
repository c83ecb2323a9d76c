//! Fused attention with heads of 128, forward and in training.

use moe_core::{DType, Result, Scratch, Tensor};
use moe_cpu::reference;
use moe_sparse::{Attention, AttentionBuilder, Pattern, SparseBackend};
use ndarray::{Array2, Axis};

use super::data::download;
use super::sparse::Sparsity;
use super::verify::worst_row_error;
use super::{Prepared, random_tensor};
use crate::random::Random;

const WIDTH: usize = 128;
const BLOCK: usize = 128;
const HEADS: usize = 8;
/// The queries, and the keys, whose results are checked.
const SAMPLES: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(super) enum Layout {
    /// That of the separate ops, with blocks of this size.
    Tenth(usize),
    /// A causal window of 1024 over this many tokens, of which every 4096th is global. The heads share it.
    Window(usize),
    /// A random 5% of the blocks of this many tokens, different in each head.
    Random(usize),
}

impl Layout {
    /// Also returns the batch and the heads.
    fn attention<B: SparseBackend>(self, device: &B) -> Result<(Attention<B>, [usize; 2])> {
        match self {
            Self::Tenth(block) => {
                let (pattern, batch) = Sparsity::Blocks(block).pattern(device)?;
                Ok((Attention::new(&pattern), [batch, 1]))
            }
            Self::Window(tokens) => {
                let builder = AttentionBuilder::new(tokens).causal().sliding_window(1024);
                Ok((builder.global_tokens((0..tokens).step_by(4096)).blocks(device, 1, BLOCK)?, [1, HEADS]))
            }
            Self::Random(tokens) => {
                let (mut random, side) = (Random::new(5), tokens / BLOCK);
                let flags = Vec::from_iter((0..HEADS * side * side).map(|_| u8::from(random.below(20) == 0)));
                let flags = Tensor::from_slice(device, &flags, &[HEADS, side, side])?;
                Ok((Attention::new(&Pattern::from_layout(device, &flags, BLOCK)?), [1, HEADS]))
            }
        }
    }

    pub(super) fn prepare<B: SparseBackend>(
        self,
        device: &B,
        trains: bool,
        dtype: DType,
    ) -> Result<Prepared> {
        let (attention, [batch, heads]) = self.attention(device)?;
        let (pattern, causal) = (attention.pattern().clone(), matches!(self, Self::Window(_)));
        let shape = [batch, heads, pattern.shape()[1], WIDTH];
        let random = |seed| random_tensor(device, dtype, &shape, 1.0, seed);
        let empty = || Tensor::empty(device, dtype, &shape);
        let inputs = [random(1)?, random(2)?, random(3)?];
        let [queries, keys, values] = &inputs;
        let (scratch, backward) = match trains {
            true => (
                attention.training_scratch(queries, keys, values)?,
                Some((random(4)?, [empty()?, empty()?, empty()?])),
            ),
            false => (attention.scratch(queries, keys, values)?, None),
        };
        let log_sum_exp = Tensor::empty(device, DType::F32, &shape[..3])?;
        let kept_bytes = Some(4 * shape[..3].iter().product::<usize>() + scratch.byte_count());
        let mut work = Work { attention, inputs, out: empty()?, log_sum_exp, backward, scratch };
        work.run()?;
        work.verify(causal)?;

        // The backward pass needs five products, of which one repeats the scores.
        let [products, tensors] = if trains { [7, 12] } else { [2, 4] };
        let scores = batch * heads / pattern.shape()[0] * pattern.entries() * pattern.format().block().pow(2);
        let bytes = tensors * shape.iter().product::<usize>() * dtype.size() + 4 * pattern.entries();
        let flops = (2 * products * scores * WIDTH) as f64;
        Ok(Prepared { kept_bytes, ..Prepared::new(move || work.run(), flops, bytes as f64) })
    }
}

struct Work<B: SparseBackend> {
    attention: Attention<B>,
    /// Queries, keys and values.
    inputs: [Tensor<B>; 3],
    out: Tensor<B>,
    log_sum_exp: Tensor<B>,
    /// In training, the gradient of the output and those of the inputs.
    backward: Option<(Tensor<B>, [Tensor<B>; 3])>,
    scratch: Scratch<B>,
}

impl<B: SparseBackend> Work<B> {
    fn run(&mut self) -> Result<()> {
        let Self { attention, inputs, out, log_sum_exp, backward, scratch } = self;
        let [queries, keys, values] = &*inputs;
        attention.fused_into(&mut *out, &mut *log_sum_exp, queries, keys, values, scratch)?;
        let Some((gradient, gradients)) = backward else { return Ok(()) };
        let (all, saved) = (gradients.each_mut(), [&*out, &*log_sum_exp]);
        attention.fused_backward_into(all, &*gradient, queries, keys, values, saved[0], saved[1], scratch)
    }

    /// Checks a few tokens of the last head, as queries and as keys.
    fn verify(&self, causal: bool) -> Result<()> {
        let (pattern, tokens, dtype) = (self.attention.pattern(), self.out.shape()[2], self.out.dtype());
        let last = |tensor: &Tensor<B>| {
            let (shape, view) = (tensor.shape(), tensor.view());
            let head = view.select(shape[0] - 1)?.select(shape[1] - 1)?;
            download(pattern.device(), head.reshape(&[tokens, shape.get(3).copied().unwrap_or(1)])?)
        };
        // The first is in a block of global tokens.
        let samples = Vec::from_iter((0..SAMPLES).map(|index| index * (tokens / SAMPLES + 9) + 37));
        let compare = |results: &Array2<f32>, expected: &Array2<f32>| {
            worst_row_error(&results.select(Axis(0), &samples), &expected.select(Axis(0), &samples), dtype)
                .map(drop)
        };
        let seen = seen_by_samples(pattern, causal, &samples);
        let (inputs, out) =
            ([last(&self.inputs[0])?, last(&self.inputs[1])?, last(&self.inputs[2])?], last(&self.out)?);
        let (inputs, scale) = (inputs.each_ref().map(|input| input.view()), (WIDTH as f32).sqrt().recip());
        compare(&out, &reference::sparse::attention(inputs, &seen, scale)?.0)?;

        let Some((gradient, gradients)) = &self.backward else { return Ok(()) };
        let (gradient, log_sum_exp) = (last(gradient)?, last(&self.log_sum_exp)?);
        let saved = (out.view(), log_sum_exp.column(0));
        let expected = reference::sparse::attention_backward(gradient.view(), inputs, saved, &seen, scale)?;
        gradients.iter().zip(&expected).try_for_each(|(results, expected)| compare(&last(results)?, expected))
    }
}

/// The keys that each query of the last head sees, where the query or the key is one of the `samples`.
fn seen_by_samples<B: SparseBackend>(
    pattern: &Pattern<B>,
    causal: bool,
    samples: &[usize],
) -> Vec<Vec<usize>> {
    let (shape, block, offsets) = (pattern.shape(), pattern.format().block(), pattern.offsets());
    let keys_of = |query: usize| {
        let line = ((shape[0] - 1) * shape[1] + query) / block;
        let columns = &pattern.columns()[offsets[line] as usize..offsets[line + 1] as usize];
        let keys = if samples.contains(&query) { (0..shape[2]).collect() } else { samples.to_vec() };
        let sees =
            |&key: &usize| columns.binary_search(&((key / block) as i32)).is_ok() && !(causal && key > query);
        keys.into_iter().filter(sees).collect()
    };
    (0..shape[1]).map(keys_of).collect()
}
