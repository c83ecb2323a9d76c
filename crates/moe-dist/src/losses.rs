//! The router's losses over the tokens of all ranks.

use moe_core::internal::change_totals;
use moe_core::{Backend, Result, RouterLosses};

use crate::Ranks;
use crate::agreement::{Statement, decode, encode, settle};

/// Adds every other rank's totals to `losses`. Call it once, after the last `measure` or `pool`.
///
/// The losses, and their gradient for this rank's logits, are then those of one process with all the tokens.
pub fn pool_losses<B: Backend>(ranks: &dyn Ranks, losses: &mut RouterLosses<B>) -> Result<()> {
    const STEP: &str = "`pool_losses`";
    let mut has_spoken = false;
    let result = change_totals(losses, |counts, sums| {
        has_spoken = true;
        let (length, bits) = (counts.len(), sums.iter().map(|sum| sum.to_bits() as usize));
        let statement = Statement {
            terms: vec![("the number of experts", (length - 1).to_string())],
            data: encode(counts.iter().map(|&count| count as usize).chain(bits)),
        };
        let all = decode(&settle(ranks, STEP, Ok(((), statement)))?.1, 2 * length)?;
        for (index, (count, sum)) in counts.iter_mut().zip(sums).enumerate() {
            *count = all.iter().map(|own| own[index] as i64).sum();
            *sum = all.iter().map(|own| f64::from(f32::from_bits(own[length + index] as u32))).sum::<f64>()
                as f32;
        }
        Ok(())
    });
    match result {
        // The totals could not be read, and the other ranks are waiting for them.
        Err(error) if !has_spoken => settle::<()>(ranks, STEP, Err(error)).map(drop),
        result => result,
    }
}
