//! Each token as the weighted sum of its rows.

use super::operands::{Chunk, Input, Output, chunks};
use super::pairs::Pairs;
use crate::Cpu;
use crate::parallel::for_each_range;
use crate::simd::{Simd, finish_streaming, with_simd};

/// With `add`, a sum starts from the output's old value.
pub(super) fn sum_rows(cpu: &Cpu, out: Output<'_>, rows: Input<'_>, all: Pairs<'_>, add: bool) {
    for_each_range(out.values.rows(), rows.row_bytes().saturating_mul(all.top_k), |tokens| {
        let (mut sums, mut staging, mut pairs) = (Chunk::ZERO, Chunk::ZERO, Vec::new());
        with_simd!(cpu, |simd| for token in tokens.clone() {
            all.list([token, (token + 1).min(tokens.end - 1)], &mut pairs);
            if !add && pairs.is_empty() {
                // SAFETY: each token is in one range, and so has one thread.
                unsafe { out.values.clear_row(token) };
                continue;
            }
            for columns in chunks(rows.values.columns) {
                // Adding to -0 changes nothing, not even a zero's sign.
                sums.0[..columns.len()].fill(-0.0);
                if add {
                    // SAFETY: as above.
                    unsafe { out.values.add_to(simd, token, columns.start, &mut sums.0[..columns.len()]) };
                }
                for pair in &pairs {
                    let (weight, sums) = (simd.splat(pair.weight), sums.0.as_mut_ptr());
                    rows.for_each_vector(
                        simd,
                        [pair.row, pair.upcoming],
                        columns.clone(),
                        &mut staging,
                        // SAFETY: the vectors lie inside a chunk.
                        #[inline(always)]
                        |index, values| unsafe {
                            simd.store(
                                sums.add(index),
                                simd.multiply_add(weight, values, simd.load(sums.add(index))),
                            );
                        },
                    );
                }
                // SAFETY: as above.
                unsafe { out.write(simd, token, columns, &mut sums) };
            }
        });
        finish_streaming();
    });
}
