//! The expert MLP in three passes: gather + matmul + activation, matmul, combine.

use moe_core::contract::{ExpertsOps, ExpertsRequest, ExpertsShape};
use moe_core::{Activation, Layout, Result};

use crate::matmul::{Product, compute};
use crate::matrix::{MatrixMut, row_ranges};
use crate::permute::combine;
use crate::{Cpu, unsupported};

impl ExpertsOps for Cpu {
    fn experts_scratch(&self, shape: ExpertsShape) -> Result<Vec<Layout>> {
        [shape.width, shape.hidden]
            .into_iter()
            .map(|columns| Layout::contiguous(shape.dtype, &[shape.rows, columns]))
            .collect()
    }

    fn experts(&self, request: ExpertsRequest<'_, Self>) -> Result<()> {
        let ExpertsRequest { out, x, experts, weights, routing, mut scratch, .. } = request;
        let ([activated, results], Activation::SwiGlu) = (scratch.as_mut_slice(), experts.activation())
        else {
            return Err(unsupported("experts", "this activation"));
        };
        let ranges = row_ranges(routing.groups());
        let mut first =
            Product::for_groups(MatrixMut::new(activated.view_mut()), x, experts.gate_up(), &ranges)?;
        first.iter_mut().for_each(|product| product.fuse(routing));
        // SAFETY: groups do not overlap.
        unsafe { compute(self, &first) };
        let second = Product::for_groups(
            MatrixMut::new(results.view_mut()),
            activated.view(),
            experts.down(),
            &ranges,
        )?;
        // SAFETY: as above.
        unsafe { compute(self, &second) };
        combine(self, out.into(), results.view().into(), Some(weights), routing);
        Ok(())
    }
}
