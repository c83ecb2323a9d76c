//! The gradient of the router's weights, carried back to its logits.

use moe_core::Result;
use moe_core::contract::TopKBackwardRequest;

use super::scores::{Pointwise, divisor_of, long_sum, softmax};
use crate::Cpu;
use crate::matrix::{Matrix, MatrixMut};
use crate::memory::zeroed;
use crate::parallel::try_for_each_range;
use crate::simd::with_simd;

pub(super) fn top_k_backward(cpu: &Cpu, request: TopKBackwardRequest<'_, Cpu>) -> Result<()> {
    let TopKBackwardRequest { out, base, gradient, logits, experts: ids, rule, .. } = request;
    let pointwise = Pointwise::of("top_k_backward", rule.score)?;
    let (out, base, [gradient, logits, ids]) =
        (MatrixMut::new(out), base.map(Matrix::new), [gradient, logits, ids].map(Matrix::new));
    let (experts, spans_all) = (logits.columns(), pointwise.is_none() && !rule.renormalize);
    try_for_each_range(logits.rows(), 32 * experts, |tokens| {
        let (mut row, mut chosen) = (zeroed::<f32>(experts)?, zeroed::<i64>(rule.top_k)?);
        let (mut scores, mut gradients) = (zeroed::<f32>(rule.top_k)?, zeroed::<f32>(rule.top_k)?);
        with_simd!(cpu, |simd| for token in tokens {
            logits.read(simd, token, 0, &mut row);
            ids.read_integers(token, 0, &mut chosen);
            gradient.merge(simd, token, 0, &mut gradients, |_, gradient| gradient * rule.scale);
            if spans_all {
                softmax(&mut row);
            }
            let absent = if spans_all { 0.0 } else { f32::NEG_INFINITY };
            for ((score, gradient), &id) in scores.iter_mut().zip(&mut gradients).zip(&chosen) {
                // The gradient of an id that names no expert is ignored, even if it is NaN.
                (*score, *gradient) = usize::try_from(id)
                    .ok()
                    .and_then(|id| row.get(id))
                    .map_or((absent, 0.0), |&value| (value, *gradient));
            }
            if let Some(pointwise) = pointwise {
                pointwise.apply(&mut scores);
            } else if rule.renormalize {
                softmax(&mut scores);
            }

            // Raising one logit lowers the weights that share its divisor, by their mean gradient.
            let divisor = if pointwise.is_some() && rule.renormalize { divisor_of(&scores) } else { 1.0 };
            let mean =
                long_sum(scores.iter().zip(&gradients).map(|(score, gradient)| score / divisor * gradient));
            row.iter_mut().for_each(|score| *score = if spans_all { -mean * *score } else { 0.0 });
            for ((&id, &score), &gradient) in chosen.iter().zip(&scores).zip(&gradients) {
                if let Some(slot) = usize::try_from(id).ok().and_then(|id| row.get_mut(id)) {
                    let derivative =
                        pointwise.map_or(score, |own| score / divisor * own.log_derivative(score));
                    *slot += derivative * if rule.renormalize { gradient - mean } else { gradient };
                }
            }
            if let Some(base) = &base {
                base.merge(simd, token, 0, &mut row, |result, base| result + base);
            }
            // SAFETY: each token is in one range, and so has one thread.
            unsafe { out.write(simd, token, 0, &row) };
        });
        Ok(())
    })
}
