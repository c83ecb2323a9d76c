//! Putting the columns of each group's rows into that group's own order.

use moe_core::contract::ReorderRequest;

use crate::Cpu;
use crate::gemm::Rows;
use crate::matrix::{Matrix, MatrixMut, indices};
use crate::parallel::for_each_range;
use crate::simd::with_simd;

pub(super) fn reorder_columns(cpu: &Cpu, request: ReorderRequest<'_, Cpu>) {
    let ReorderRequest { out, x, order, runs, add, .. } = request;
    let (out, x, orders) = (MatrixMut::new(out), Matrix::new(x), indices(order));
    let (Rows { ranges, tokens }, columns) = (Rows::new(runs, 0..runs.count()), out.columns());
    for_each_range(out.rows(), 2 * columns * size_of::<f32>(), |own| {
        // f32 holds every value of the narrower dtypes, so the trip through it changes none.
        let (mut source, mut reordered) = (vec![0.0; columns], vec![0.0; columns]);
        with_simd!(cpu, |simd| for (group, rows) in ranges.iter().enumerate() {
            for row in rows.start.max(own.start)..rows.end.min(own.end) {
                x.read(simd, tokens.map_or(row, |tokens| tokens.of(row)), 0, &mut source);
                for (value, &column) in reordered.iter_mut().zip(&orders[group * columns..]) {
                    *value = source[column as usize];
                }
                // SAFETY: each row is in one range, and so has one thread.
                unsafe {
                    if add {
                        out.add_to(simd, row, 0, &mut reordered);
                    }
                    out.write(simd, row, 0, &reordered);
                }
            }
        });
    });
}
