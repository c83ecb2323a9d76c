//! The balance loss and the z-loss.

use moe_core::contract::{LossOps, LossesBackwardRequest, LossesRequest, ScoredTokens};
use moe_core::{DType, Layout, Result};
use rayon::prelude::*;

use crate::matrix::{Matrix, MatrixMut, elements, elements_mut};
use crate::memory::zeroed;
use crate::ops::routing::scores::{Pointwise, divisor_of, long_sum, softmax};
use crate::parallel::try_for_each_range;
use crate::simd::Portable;
use crate::{Cpu, unsupported};

/// The tokens are summed in this many parts, however many threads there are, so that the bits never change.
const PARTS: usize = 32;

struct Tokens<'a> {
    logits: Matrix<'a>,
    mask: Option<Matrix<'a>>,
    pointwise: Option<Pointwise>,
}

/// One token's scores.
struct Scores {
    softmax: Vec<f32>,
    /// The pointwise scores, or the softmax again. Over `divisor`, they are the probabilities.
    shares: Vec<f32>,
    divisor: f32,
    log_sum: f32,
}

impl<'a> Tokens<'a> {
    fn new(tokens: ScoredTokens<'a, Cpu>) -> Result<Self> {
        let pointwise = Pointwise::of("router_losses", tokens.score)?;
        Ok(Self { logits: Matrix::new(tokens.logits), mask: tokens.mask.map(Matrix::new), pointwise })
    }

    fn counts(&self, token: usize) -> bool {
        self.mask.is_none_or(|mask| mask.integer(0, token) != 0)
    }

    fn buffers(&self) -> Result<Scores> {
        let experts = self.logits.columns();
        Ok(Scores { softmax: zeroed(experts)?, shares: zeroed(experts)?, divisor: 1.0, log_sum: 0.0 })
    }

    fn score(&self, token: usize, scores: &mut Scores) {
        self.logits.read(Portable, token, 0, &mut scores.softmax);
        scores.log_sum = softmax(&mut scores.softmax);
        if let Some(pointwise) = self.pointwise {
            self.logits.read(Portable, token, 0, &mut scores.shares);
            pointwise.apply(&mut scores.shares);
            scores.divisor = divisor_of(&scores.shares);
        } else {
            scores.shares.copy_from_slice(&scores.softmax);
        }
    }
}

impl LossOps for Cpu {
    fn losses_scratch(&self, experts: usize) -> Result<Vec<Layout>> {
        Ok(vec![Layout::contiguous(DType::F32, &[PARTS, experts + 1])?])
    }

    fn losses(&self, request: LossesRequest<'_, Self>) -> Result<()> {
        let LossesRequest { losses, counts, sums, add, tokens, ids, mut scratch, .. } = request;
        let (tokens, ids) = (Tokens::new(tokens)?, Matrix::new(ids));
        let (experts, step) = (tokens.logits.columns(), ids.rows().div_ceil(PARTS));
        let parts: &mut [f32] =
            elements_mut(scratch.pop().ok_or_else(|| unsupported("router_losses", "this scratch"))?);
        parts.par_chunks_mut(experts + 1).enumerate().try_for_each(|(part, sums)| {
            let mut scores = tokens.buffers()?;
            sums.fill(0.0);
            for token in
                (part * step..ids.rows().min((part + 1) * step)).filter(|&token| tokens.counts(token))
            {
                tokens.score(token, &mut scores);
                sums.iter_mut().zip(&scores.shares).for_each(|(sum, share)| *sum += share / scores.divisor);
                sums[experts] += scores.log_sum * scores.log_sum;
            }
            Ok(())
        })?;

        let (counts, sums): (&mut [i64], &mut [f32]) = (elements_mut(counts), elements_mut(sums));
        if !add {
            counts.fill(0);
            sums.fill(0.0);
        }
        for (index, sum) in sums.iter_mut().enumerate() {
            *sum += long_sum(parts[index..].iter().step_by(experts + 1).copied());
        }
        for token in (0..ids.rows()).filter(|&token| tokens.counts(token)) {
            let chosen =
                (0..ids.columns()).filter_map(|choice| usize::try_from(ids.integer(token, choice)).ok());
            chosen.filter(|&expert| expert < experts).chain([experts]).for_each(|index| counts[index] += 1);
        }
        let total = counts[experts].max(1) as f32;
        let products =
            counts[..experts].iter().zip(&*sums).map(|(&count, sum)| count as f32 / total * (sum / total));
        elements_mut(losses).copy_from_slice(&[experts as f32 * long_sum(products), sums[experts] / total]);
        Ok(())
    }

    fn losses_backward(&self, request: LossesBackwardRequest<'_, Self>) -> Result<()> {
        let LossesBackwardRequest { out, tokens, counts, factors: [balance, z], .. } = request;
        let (out, tokens, counts) = (MatrixMut::new(out), Tokens::new(tokens)?, elements::<i64>(counts));
        let experts = out.columns();
        let total = counts[experts] as f32;
        let pull = |expert: usize| balance * experts as f32 / total * (counts[expert] as f32 / total);
        try_for_each_range(out.rows(), 64 * experts, |range| {
            let mut scores = tokens.buffers()?;
            for token in range {
                if total > 0.0 && tokens.counts(token) {
                    tokens.score(token, &mut scores);
                    let Scores { softmax, shares, divisor, log_sum } = &mut scores;
                    let mean = long_sum(
                        shares.iter().enumerate().map(|(expert, share)| share / *divisor * pull(expert)),
                    );
                    for (expert, (result, &share)) in softmax.iter_mut().zip(&*shares).enumerate() {
                        let derivative = tokens
                            .pointwise
                            .map_or(share, |own| share / *divisor * own.log_derivative(share));
                        // A logit of -inf has no part in the z-loss, even if that is infinite.
                        let grad_z = if *result == 0.0 { 0.0 } else { 2.0 * z / total * *log_sum * *result };
                        *result = derivative * (pull(expert) - mean) + grad_z;
                    }
                } else {
                    scores.softmax.fill(0.0);
                }
                // SAFETY: each token is in one range, and so has one thread.
                unsafe { out.write(Portable, token, 0, &scores.softmax) };
            }
            Ok(())
        })
    }
}
