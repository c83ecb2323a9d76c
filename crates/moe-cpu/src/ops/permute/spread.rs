//! Each token read once, for all its pairs: to be multiplied into their rows, dotted with other rows, or both.

use super::operands::{Chunk, Input, Output, chunks};
use super::pairs::Pairs;
use crate::Cpu;
use crate::matrix::MatrixMut;
use crate::parallel::for_each_range;
use crate::simd::{Simd, finish_streaming, with_simd};

/// `[T, K]` gets the dot product of each pair's token with its row of `rows`, or zero if it has none.
#[derive(Clone, Copy)]
pub(super) struct Dots<'a> {
    pub out: MatrixMut<'a>,
    pub rows: Input<'a>,
}

/// Each pair's row of `out` gets its weight times its token.
pub(super) fn spread(
    cpu: &Cpu,
    out: Option<Output<'_>>,
    dots: Option<Dots<'_>>,
    x: Input<'_>,
    all: Pairs<'_>,
) {
    for_each_range(x.values.rows(), x.row_bytes().saturating_mul(all.top_k), |tokens| {
        let (mut own, mut staging, mut pairs) = (Chunk::ZERO, Chunk::ZERO, Vec::new());
        let mut totals = vec![0.0; if dots.is_some() { all.top_k } else { 0 }];
        with_simd!(cpu, |simd| for token in tokens.clone() {
            let next = (token + 1).min(tokens.end - 1);
            all.list([token, next], &mut pairs);
            totals.fill(0.0);
            for columns in chunks(if pairs.is_empty() { 0 } else { x.values.columns() }) {
                let values = own.0.as_mut_ptr();
                x.for_each_vector(
                    simd,
                    [token, next],
                    columns.clone(),
                    &mut staging,
                    // SAFETY: the vectors lie inside a chunk.
                    #[inline(always)]
                    |index, vector| unsafe { simd.store(values.add(index), vector) },
                );
                // The two sides may be padded to different lengths.
                own.0[columns.len()..].fill(0.0);
                for pair in &pairs {
                    if let Some(Dots { rows, .. }) = &dots {
                        let mut accumulators = [simd.splat(0.0); 4];
                        rows.for_each_vector(
                            simd,
                            [pair.row, pair.upcoming],
                            columns.clone(),
                            &mut staging,
                            #[inline(always)]
                            |index, vector| {
                                // SAFETY: as above.
                                let values = unsafe { simd.load(own.0.as_ptr().add(index)) };
                                accumulators = [
                                    accumulators[1],
                                    accumulators[2],
                                    accumulators[3],
                                    simd.multiply_add(values, vector, accumulators[0]),
                                ];
                            },
                        );
                        totals[pair.choice] += simd.sum(simd.add(
                            simd.add(accumulators[0], accumulators[1]),
                            simd.add(accumulators[2], accumulators[3]),
                        ));
                    }
                    if let Some(out) = &out {
                        for (weighted, value) in staging.0.iter_mut().zip(&own.0[..columns.len()]) {
                            *weighted = pair.weight * value;
                        }
                        // SAFETY: a row has one pair, and so one token and one thread.
                        unsafe { out.write(simd, pair.row, columns.clone(), &mut staging) };
                    }
                }
            }
            if let Some(dots) = &dots {
                // SAFETY: each token is in one range, and so has one thread.
                unsafe { dots.out.write(simd, token, 0, &totals) };
            }
        });
        finish_streaming();
    });
}
