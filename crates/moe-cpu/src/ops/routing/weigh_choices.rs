//! The weights of choices that the caller has made.

use moe_core::Result;
use moe_core::contract::WeighChoicesRequest;

use super::scores::{Pointwise, softmax, weigh};
use crate::Cpu;
use crate::matrix::{Matrix, MatrixMut};
use crate::memory::zeroed;
use crate::parallel::try_for_each_range;
use crate::simd::Portable;

pub(super) fn weigh_choices(request: WeighChoicesRequest<'_, Cpu>) -> Result<()> {
    let WeighChoicesRequest { experts: known_ids, weights, logits, ids, rule, .. } = request;
    let pointwise = Pointwise::of("weigh_choices", rule.score)?;
    let ([known_ids, weights], [logits, ids]) =
        ([known_ids, weights].map(MatrixMut::new), [logits, ids].map(Matrix::new));
    let (experts, spans_all) = (logits.columns(), pointwise.is_none() && !rule.renormalize);
    let known = |id: i64| usize::try_from(id).ok().filter(|&id| id < experts);
    try_for_each_range(logits.rows(), 32 * experts, |tokens| {
        let (mut row, mut chosen) = (zeroed::<f32>(experts)?, zeroed::<i64>(rule.top_k)?);
        let mut values = zeroed::<f32>(rule.top_k)?;
        for token in tokens {
            logits.read(Portable, token, 0, &mut row);
            ids.read_integers(token, 0, &mut chosen);
            if spans_all {
                softmax(&mut row);
            }
            let absent = if spans_all { 0.0 } else { f32::NEG_INFINITY };
            for (value, &id) in values.iter_mut().zip(&chosen) {
                *value = known(id).map_or(absent, |id| row[id]);
            }
            weigh(pointwise, rule.renormalize, &mut values);
            // SAFETY: each token is in one range, and so has one thread.
            unsafe {
                known_ids.write_raw(token, 0, &chosen, |id| known(id).map_or(-1, |id| id as i32));
                weights.write_raw(token, 0, &values, |weight| weight * rule.scale);
            }
        }
        Ok(())
    })
}
