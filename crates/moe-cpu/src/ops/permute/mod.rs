//! Moving rows: convert, gather, combine and their gradients.

mod operands;
mod pairs;
mod spread;
mod sum;

use moe_core::contract::{
    CombineBackwardRequest, ConvertRequest, PairDotRequest, PermuteOps, PermuteRequest, ScalesRequest,
};
use moe_core::{Result, Routing, Scaled, ScaledMut, View};

use crate::Cpu;
use crate::matrix::{MatrixMut, indices};
use crate::parallel::for_each_range;
use crate::simd::{finish_streaming, with_simd};
use operands::{Input, Output};
use pairs::Pairs;
use spread::{Dots, spread};
use sum::sum_rows;

/// Copies each row of `x` to the rows that `targets` gives it: `count` each, or itself if there are none.
///
/// Reading in order is faster than writing in order, since only loads are waited for.
///
/// # Safety
/// No target may appear twice, unless it is negative.
unsafe fn copy_rows(cpu: &Cpu, out: Output<'_>, x: Input<'_>, targets: Option<&[i32]>, count: usize) {
    for_each_range(x.values.rows(), x.row_bytes().saturating_mul(count), |sources| {
        with_simd!(cpu, |simd| for source in sources {
            for index in source * count..(source + 1) * count {
                if let Ok(row) = targets.map_or(Ok(source), |targets| usize::try_from(targets[index])) {
                    // SAFETY: the caller's promise.
                    unsafe { out.values.copy_row(simd, row, &x.values, source) };
                }
            }
        });
        finish_streaming();
    });
}

/// Zeroes each row whose source is negative.
fn clear_unused(out: Output<'_>, sources: &[i32]) {
    for_each_range(sources.len(), out.values.columns(), |rows| {
        // SAFETY: each row is in one range, and so has one thread.
        rows.filter(|&row| sources[row] < 0).for_each(|row| unsafe { out.values.clear_row(row) });
    });
}

/// [`PermuteOps::combine`], which the experts end with too.
pub(crate) fn combine(
    cpu: &Cpu,
    out: ScaledMut<'_, Cpu>,
    rows: Scaled<'_, Cpu>,
    weights: Option<View<'_, Cpu>>,
    routing: &Routing<Cpu>,
    add: bool,
) {
    let (out, rows) = (Output::new(out), Input::new(rows));
    if routing.top_k() == 1 && weights.is_none() && !add && out.takes_bits_of(&rows) {
        // SAFETY: a pair has one row, and here each token is a pair.
        unsafe { copy_rows(cpu, out, rows, Some(indices(routing.pair_of_row())), 1) };
        return clear_unused(out, indices(routing.row_of_pair()));
    }
    sum_rows(cpu, out, rows, Pairs::new(routing, weights), add);
}

impl PermuteOps for Cpu {
    fn convert(&self, request: ConvertRequest<'_, Self>) -> Result<()> {
        let (out, x) = (Output::new(request.out), Input::new(request.x));
        if out.takes_bits_of(&x) {
            // SAFETY: each row is its own target.
            unsafe { copy_rows(self, out, x, None, 1) };
        } else {
            sum_rows(self, out, x, Pairs::IDENTITY, false);
        }
        Ok(())
    }

    fn gather(&self, request: PermuteRequest<'_, Self>) -> Result<()> {
        let PermuteRequest { out, x, weights, routing, .. } = request;
        let (out, x) = (Output::new(out), Input::new(x));
        if weights.is_none() && out.takes_bits_of(&x) {
            // SAFETY: a row has one pair.
            unsafe { copy_rows(self, out, x, Some(indices(routing.row_of_pair())), routing.top_k()) };
        } else {
            spread(self, Some(out), None, x, Pairs::new(routing, weights));
        }
        clear_unused(out, indices(routing.pair_of_row()));
        Ok(())
    }

    fn combine(&self, request: PermuteRequest<'_, Self>) -> Result<()> {
        combine(self, request.out, request.x, request.weights, request.routing, request.add);
        Ok(())
    }

    fn pair_dot(&self, request: PairDotRequest<'_, Self>) -> Result<()> {
        let dots = Dots { out: MatrixMut::new(request.out), rows: Input::new(request.rows) };
        spread(self, None, Some(dots), Input::new(request.tokens), Pairs::new(request.routing, None));
        Ok(())
    }

    fn combine_backward(&self, request: CombineBackwardRequest<'_, Self>) -> Result<()> {
        let CombineBackwardRequest { dot, rows_gradient, weights, .. } = request;
        let (out, pairs) = (Output::new(rows_gradient), Pairs::new(dot.routing, Some(weights)));
        let dots = Dots { out: MatrixMut::new(dot.out), rows: Input::new(dot.rows) };
        spread(self, Some(out), Some(dots), Input::new(dot.tokens), pairs);
        clear_unused(out, indices(dot.routing.pair_of_row()));
        Ok(())
    }

    fn scales(&self, request: ScalesRequest<'_, Self>) -> Result<()> {
        crate::ops::scales::scales(self, request);
        Ok(())
    }
}
