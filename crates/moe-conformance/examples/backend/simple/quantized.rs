//! The two optional ops on quantised weights.

use moe_core::Result;
use moe_core::contract::*;

use super::host::*;
use super::matmul::{matrix, rows_of};

pub fn dequantize<B: Host>(request: &mut DequantizeRequest<'_, B>) -> Result<()> {
    (0..request.out.shape()[0]).try_for_each(|group| {
        store(&mut request.out.view_mut().select(group)?, &matrix(request.weights, group)?)
    })
}

pub fn reorder_columns<B: Host>(request: &mut ReorderRequest<'_, B>) -> Result<()> {
    let ((x, groups), order) = (rows_of(request.x, None, request.runs), integer_matrix(request.order));
    let mut out = floats(request.out.view());
    for (rows, order) in groups.into_iter().zip(order.rows()) {
        for (row, (column, &source)) in
            rows.flat_map(|row| order.indexed_iter().map(move |entry| (row, entry)))
        {
            let old = if request.add { out[[row, column]] } else { 0.0 };
            out[[row, column]] = old + x[[row, source as usize]];
        }
    }
    store(&mut request.out, &out)
}
