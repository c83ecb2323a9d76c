use moe_core::DType;
use moe_sparse::{AttentionBuilder, Format, SparseBackend};
use proptest::prelude::*;
use proptest::sample::select;

use super::oracle::{Expected, Oracle};
use super::patterns::Sparsity;
use crate::random::Random;
use crate::suite::compare::{expect, rounding_error};
use crate::suite::data::{WIDE_FLOATS, extent};
use crate::suite::placed::{Placement, download};
use crate::suite::{Case, Outcome};

/// Both passes, on a pattern from the builder.
#[derive(Clone, Debug)]
pub struct Attention {
    format: Format,
    /// In blocks.
    length: usize,
    causal: bool,
    reach: Option<usize>,
    global: Vec<usize>,
    /// Of a key, and of a value.
    widths: [usize; 2],
    dtype: DType,
    placements: [Placement; 4],
}

impl Case for Attention {
    const OP: &'static str = "sparse_attention";

    fn examples() -> Vec<(&'static str, Self)> {
        let case = |format, length, causal, reach, global: &[usize]| Self {
            format,
            length,
            causal,
            reach,
            global: global.into(),
            widths: [64; 2],
            dtype: DType::BF16,
            placements: [Placement::Packed; 4],
        };
        vec![
            ("no_tokens", case(Format::Csr, 0, true, None, &[])),
            ("causal_blocks", case(Format::Blocks(64), 3, true, None, &[])),
            ("window_and_global_tokens", case(Format::Csr, 1200, false, Some(5), &[0, 700])),
            ("causal_window_of_blocks", case(Format::Blocks(32), 8, true, Some(33), &[1])),
        ]
    }

    fn strategy() -> impl Strategy<Value = Self> {
        let sizes = prop_oneof![(Just(Format::Csr), 1..60usize), (Just(Format::Blocks(16)), 1..6usize)];
        let rules = (
            any::<bool>(),
            proptest::option::weighted(0.8, 0..40usize),
            proptest::collection::vec(0..1000usize, 0..4),
        );
        (sizes, rules, [extent(40), extent(40)], select(&WIDE_FLOATS), Placement::strategy()).prop_map(
            |((format, length), (causal, reach, global), widths, dtype, placements)| {
                let global = global.iter().map(|token| token % (length * format.block())).collect();
                Self { format, length, causal, reach, global, widths, dtype, placements }
            },
        )
    }
}

impl Attention {
    pub fn check<B: SparseBackend>(&self, device: &B) -> Outcome {
        let (attention, oracle) = self.build(device)?;
        let (dtype, mut random) = (self.dtype, Random::new(self.length as u64));
        let dense = [0, 0, 1, 1].map(|kind| oracle.random_dense(&mut random, dtype, 0, self.widths[kind]));
        let placed = dense
            .iter()
            .zip(self.placements)
            .map(|(own, placement)| oracle.place_dense(device, dtype, own, placement));
        let (placed, [queries, keys, values, gradient]) = (placed.collect::<Outcome<Vec<_>>>()?, &dense);
        let views = [0, 1, 2, 3].map(|index| placed[index].view());

        let (output, probabilities) = attention.forward(views[0], views[1], views[2])?;
        let (scale, scores) = ((self.widths[0].max(1) as f32).sqrt().recip(), oracle.sampled(queries, keys)?);
        let error = scores.slack.fold(0.0, |worst, slack| slack.max(worst)) * f64::from(scale);
        let shares = download(device, probabilities.values())?;
        oracle.softmax(&scores.values, scale, self.causal, error)?.check("probabilities", dtype, &shares)?;
        let shares = Expected::exactly(shares.into_shape_with_order(scores.values.dim())?);
        oracle.product(&shares, values)?.check("output", dtype, &download(device, &output)?)?;

        let all = attention.backward(views[3], views[0], views[1], views[2], &probabilities)?;
        let mut grad_scores =
            oracle.softmax_backward(&oracle.sampled(gradient, values)?, &shares.values, scale)?;
        grad_scores.slack.zip_mut_with(&grad_scores.values, |slack, value| {
            *slack += rounding_error(dtype, value.abs() + *slack)
        });
        let transposed = oracle.transposed_if(true);
        oracle.product(&grad_scores, keys)?.check("queries", dtype, &download(device, &all.queries)?)?;
        transposed.product(&grad_scores, queries)?.check("keys", dtype, &download(device, &all.keys)?)?;
        transposed.product(&shares, gradient)?.check("values", dtype, &download(device, &all.values)?)
    }

    fn sees(&self, query: usize, key: usize) -> bool {
        let is_near = self.reach.is_none_or(|reach| query.abs_diff(key) <= reach);
        (is_near || self.global.contains(&query) || self.global.contains(&key))
            && !(self.causal && key > query)
    }

    /// Checks that the pattern has just the blocks in which some token sees another.
    fn build<B: SparseBackend>(&self, device: &B) -> Outcome<(moe_sparse::Attention<B>, Oracle)> {
        let (block, heads) = (self.format.block(), if self.format == Format::Csr { 1 } else { 2 });
        let builder = AttentionBuilder::new(self.length * block).global_tokens(self.global.iter().copied());
        let builder = if self.causal { builder.causal() } else { builder };
        let builder = self.reach.into_iter().fold(builder, AttentionBuilder::sliding_window);
        let attention =
            if block == 1 { builder.csr(device)? } else { builder.blocks(device, heads, block)? };

        let is_needed = |row: usize, column: usize| {
            (0..block * block)
                .any(|index| self.sees(row * block + index / block, column * block + index % block))
        };
        let line =
            |line: usize| (0..self.length).filter(|&column| is_needed(line % self.length, column)).collect();
        let lines: Vec<Vec<usize>> = (0..heads * self.length).map(line).collect();
        let places =
            lines.iter().enumerate().flat_map(|(line, own)| own.iter().map(move |&column| [line, column]));
        expect(attention.pattern().coordinates().eq(places), "the builder follows its rules")?;
        let sparsity = Sparsity { format: self.format, heads, ..Sparsity::csr(2, [self.length; 2], 0.0) };
        Ok((attention, Oracle::new(&sparsity, &lines)))
    }
}
