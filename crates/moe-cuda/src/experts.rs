//! The expert MLP in three launches: gather + matmul + activation, matmul, combine.

use moe_core::contract::{ExpertsOps, ExpertsRequest, ExpertsShape};
use moe_core::{Layout, Result};

use crate::Cuda;
use crate::matmul::Product;

impl ExpertsOps for Cuda {
    fn experts_scratch(&self, shape: ExpertsShape) -> Result<Vec<Layout>> {
        // Rows start on 16 bytes whatever their width, so that the fast kernels can take them.
        let padded = |columns: usize| {
            Layout::strided(shape.dtype, &[shape.rows, columns], &[columns.next_multiple_of(8), 1], 0)
        };
        Ok(vec![padded(shape.width)?, padded(shape.hidden)?])
    }

    fn experts(&self, request: ExpertsRequest<'_, Self>) -> Result<()> {
        let ExpertsRequest { out, x, experts, weights, routing, mut scratch, .. } = request;
        let arguments = self.arguments("experts");
        let [activated, results] = scratch.as_mut_slice() else {
            return Err(arguments.unsupported("this scratch"));
        };
        Product::fused(arguments, activated, x, experts, routing)?.launch(self)?;
        let groups = arguments.groups(routing.groups())?;
        Product::plain(arguments, results, activated.view(), ("down", experts.down()), groups)?
            .launch(self)?;
        self.sum_rows(arguments, out.into(), results.view().into(), Some(weights), routing)
    }
}
