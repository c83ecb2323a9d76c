//! The expert MLP in three dispatches: gather + matmul + activation, matmul, combine.

use moe_core::contract::{Device, ExpertsInputs, ExpertsOps, ExpertsRequest, ExpertsShape, Runs};
use moe_core::{Layout, Result, ViewMut};

use crate::ops::matmul::Problem;
use crate::ops::permute::Move;
use crate::{Wgpu, unsupported};

impl ExpertsOps for Wgpu {
    fn experts_scratch(&self, shape: ExpertsShape) -> Result<Vec<Layout>> {
        Ok(vec![shape.rows_of(shape.width)?, shape.rows_of(shape.hidden)?])
    }

    fn experts(&self, request: ExpertsRequest<'_, Self>) -> Result<()> {
        const OP: &str = "experts";
        let ExpertsRequest { out, add, pre_activation, inputs, scratch, .. } = request;
        let ExpertsInputs { x, experts, weights, routing, .. } = inputs;
        let [activated, results] = scratch.as_slice() else { return Err(unsupported(OP, "this scratch")) };
        let (out, activated, results) = (out.view(), activated.view(), results.view());
        self.batch(|| {
            Problem::projection(
                OP,
                [activated, x],
                experts.gate_up(),
                experts.gate_up_bias(),
                Runs::Gathered(routing),
            )?
            .activated(experts.activation(), pre_activation.as_ref().map(ViewMut::view))
            .run(self)?;
            let groups = Runs::Groups(routing.groups());
            Problem::projection(OP, [results, activated], experts.down(), experts.down_bias(), groups)?
                .run(self)?;
            let (weights, routing) = (Some(weights), Some(routing));
            Move { op: OP, out, out_scales: None, x: results.into(), weights, routing }.combine(self, add)
        })
    }
}
