//! The dot product of each pair's row with its token.

use moe_core::contract::{PairDotRequest, SCALE_BLOCK};

use crate::Cpu;
use crate::floats::sum;
use crate::matrix::{Matrix, MatrixMut, indices};
use crate::parallel::for_each_range;
use crate::simd::{Simd, with_simd};

pub(crate) fn pair_dot(cpu: &Cpu, request: PairDotRequest<'_, Cpu>) {
    let PairDotRequest { out, rows, tokens, routing, .. } = request;
    let (out, row_of_pair, top_k) = (MatrixMut::new(out), indices(routing.row_of_pair()), routing.top_k());
    let [rows, tokens] = [rows, tokens].map(|x| (Matrix::new(x.values), x.scales.map(Matrix::new)));
    for_each_range(row_of_pair.len(), rows.0.columns * rows.0.dtype.size(), |pairs| {
        with_simd!(cpu, |simd| for pair in pairs {
            let (token, row) = (pair / top_k, row_of_pair[pair]);
            let result = if row < 0 { 0.0 } else { dot(simd, [(&rows, row as usize), (&tokens, token)]) };
            // SAFETY: each pair is in one range, and so has one thread.
            unsafe { out.write(simd, token, pair % top_k, &[result]) };
        });
    });
}

/// Values, and their scales if any.
type Operand<'a> = (Matrix<'a>, Option<Matrix<'a>>);

/// A block's width of partial sums keeps the additions independent, and the rounding error small.
#[inline(always)]
fn dot(simd: impl Simd, [(left, left_row), (right, right_row)]: [(&Operand<'_>, usize); 2]) -> f32 {
    let (mut partial, mut buffer) = ([0.0; SCALE_BLOCK], [0.0; SCALE_BLOCK]);
    for column in (0..left.0.columns).step_by(SCALE_BLOCK) {
        let scale = |operand: &Operand<'_>, row| {
            operand.1.map_or(1.0, |scales| scales.float(row, column / SCALE_BLOCK))
        };
        let (left_scale, right_scale) = (scale(left, left_row), scale(right, right_row));
        let products = &mut buffer[..SCALE_BLOCK.min(left.0.columns - column)];
        left.0.merge(simd, left_row, column, products, |_, value| value * left_scale);
        right.0.merge(simd, right_row, column, products, |left, value| left * (value * right_scale));
        partial.iter_mut().zip(products).for_each(|(sum, product)| *sum += *product);
    }
    sum(&mut partial)
}
