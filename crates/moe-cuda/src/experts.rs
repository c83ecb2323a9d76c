//! The expert MLP in three launches: gather + matmul + activation, matmul, combine.

use moe_core::contract::{ExpertsInputs, ExpertsOps, ExpertsRequest, ExpertsShape, Runs};
use moe_core::{Layout, Result, ViewMut};

use crate::Cuda;
use crate::matmul::Product;

impl ExpertsOps for Cuda {
    fn experts_scratch(&self, shape: ExpertsShape) -> Result<Vec<Layout>> {
        Ok(vec![shape.rows_of(shape.width)?, shape.rows_of(shape.hidden)?])
    }

    fn experts(&self, request: ExpertsRequest<'_, Self>) -> Result<()> {
        let ExpertsRequest { out, add, pre_activation, inputs, scratch, .. } = request;
        let (arguments, ExpertsInputs { x, experts, weights, routing, .. }) =
            (self.arguments("experts"), inputs);
        let [activated, results] = scratch.as_slice() else {
            return Err(arguments.unsupported("this scratch"));
        };
        let (activated, results, all) = (activated.view(), results.view(), || 0..experts.count());
        let first = Product::projection(
            arguments,
            [activated, x],
            experts.gate_up(),
            experts.gate_up_bias(),
            Runs::Gathered(routing),
            all(),
        )?
        .activated(arguments, experts.activation(), pre_activation.as_ref().map(ViewMut::view))?;
        let second = Product::projection(
            arguments,
            [results, activated],
            experts.down(),
            experts.down_bias(),
            Runs::Groups(routing.groups()),
            all(),
        )?;
        first.launch(self)?;
        second.launch(self)?;
        self.sum_rows(arguments, out.into(), results.into(), Some(weights), routing, add)
    }
}
