//! The expert MLP in three passes: gather + matmul + activation, matmul, combine.

use moe_core::contract::{ExpertsOps, ExpertsRequest, ExpertsShape};
use moe_core::{Activation, Layout, Result};

use crate::matmul::Product;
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
        let groups = Some(routing.groups());
        Product::fused(activated.view_mut(), x, routing).compute(self, experts.gate_up(), groups)?;
        Product::plain(results.view_mut(), activated.view()).compute(self, experts.down(), groups)?;
        combine(self, out.into(), results.view().into(), Some(weights), routing);
        Ok(())
    }
}
