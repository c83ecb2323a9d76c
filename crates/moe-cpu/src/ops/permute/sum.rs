//! Each token as the weighted sum of its rows.

use super::operands::{Chunk, Input, Output, chunks};
use super::pairs::{Pair, Pairs};
use crate::Cpu;
use crate::parallel::for_each_range;
use crate::simd::{Simd, finish_streaming, with_simd};

/// The vectors of accumulators that stay in registers.
const VECTORS: usize = 8;

/// With `add`, a sum starts from the output's old value.
pub(super) fn sum_rows(cpu: &Cpu, out: Output<'_>, rows: Input<'_>, all: Pairs<'_>, add: bool) {
    for_each_range(out.values.rows(), rows.row_bytes().saturating_mul(all.top_k), |tokens| {
        let (mut accumulators, mut staging, mut pairs) = (Chunk::ZERO, Chunk::ZERO, Vec::new());
        with_simd!(cpu, |simd| for token in tokens.clone() {
            all.list([token, (token + 1).min(tokens.end - 1)], &mut pairs);
            if !add && pairs.is_empty() {
                // SAFETY: each token is in one range, and so has one thread.
                unsafe { out.values.clear_row(token) };
                continue;
            }
            for columns in chunks(rows.values.columns()) {
                // Adding to -0 changes nothing, not even a zero's sign.
                accumulators.0[..columns.len()].fill(-0.0);
                if add {
                    // SAFETY: as above.
                    unsafe {
                        out.values.add_to(simd, token, columns.start, &mut accumulators.0[..columns.len()])
                    };
                }
                let done = add_in_registers(
                    simd,
                    &mut accumulators.0[..columns.len()],
                    &rows,
                    &pairs,
                    columns.start,
                );
                for pair in pairs.iter().filter(|_| done < columns.len()) {
                    let (weight, accumulators) =
                        (simd.splat(pair.weight), accumulators.0[done..].as_mut_ptr());
                    rows.for_each_vector(
                        simd,
                        [pair.row, pair.upcoming],
                        columns.start + done..columns.end,
                        &mut staging,
                        // SAFETY: the vectors lie inside a chunk.
                        #[inline(always)]
                        |index, values| unsafe {
                            simd.store(
                                accumulators.add(index),
                                simd.multiply_add(weight, values, simd.load(accumulators.add(index))),
                            );
                        },
                    );
                }
                // SAFETY: as above.
                unsafe { out.write(simd, token, columns, &mut accumulators) };
            }
        });
        finish_streaming();
    });
}

/// Adds the pairs' rows, from `column` on, to as many of `accumulators` as it can, and returns how many those were. All
/// rows advance together, which also keeps more loads in flight.
#[inline(always)]
fn add_in_registers<S: Simd>(
    simd: S,
    accumulators: &mut [f32],
    rows: &Input<'_>,
    pairs: &[Pair],
    column: usize,
) -> usize {
    let (length, mut done) = (VECTORS * S::LANES, 0);
    for accumulators in accumulators.chunks_exact_mut(length) {
        let mut registers = [simd.splat(0.0); VECTORS];
        for (register, accumulators) in registers.iter_mut().zip(accumulators.chunks_exact(S::LANES)) {
            // SAFETY: the chunk is a vector.
            *register = unsafe { simd.load(accumulators.as_ptr()) };
        }
        for pair in pairs {
            let Some(slice) = rows.plain::<S>(pair.row, column + done, length) else { return done };
            let weight = simd.splat(pair.weight);
            slice.for_each_vector(
                simd,
                Some(rows.values.address(pair.upcoming, column + done, 0)),
                #[inline(always)]
                |index, values| {
                    registers[index / S::LANES] =
                        simd.multiply_add(weight, values, registers[index / S::LANES]);
                },
            );
        }
        for (register, accumulators) in registers.into_iter().zip(accumulators.chunks_exact_mut(S::LANES)) {
            // SAFETY: as above.
            unsafe { simd.store(accumulators.as_mut_ptr(), register) };
        }
        done += length;
    }
    done
}
