//! The expert MLP in three dispatches: gather + matmul + activation, matmul, combine. For few tokens the last two are
//! one.
//!
//! With FP8 activations, a dispatch before each matmul rounds its rows. It leaves them as f32 with their scales applied:
//! a gathered matmul with a bias has no binding to spare for scales under WebGPU's default limits.

use moe_core::contract::{
    Device, ExpertsInputs, ExpertsOps, ExpertsRequest, ExpertsShape, QuantizeRowsRequest, Runs,
};
use moe_core::{DType, Layout, Result, View, ViewMut};

use crate::ops::matmul::Problem;
use crate::ops::permute::Move;
use crate::ops::quantize;
use crate::{Wgpu, unsupported};

const OP: &str = "experts";

impl ExpertsOps for Wgpu {
    fn experts_scratch(&self, shape: ExpertsShape) -> Result<Vec<Layout>> {
        Ok(vec![shape.rows_of(shape.width)?, shape.rows_of(shape.hidden)?])
    }

    fn experts(&self, request: ExpertsRequest<'_, Self>) -> Result<()> {
        let [activated, results] = request.scratch.as_slice() else {
            return Err(unsupported(OP, "this scratch"));
        };
        self.run_experts(&request, [activated.view(), results.view()], [None; 2])
    }

    fn fp8_experts_scratch(&self, shape: ExpertsShape) -> Result<Vec<Layout>> {
        let activated = Layout::contiguous(DType::F32, &[shape.rows, shape.width])?;
        let tokens = Layout::contiguous(DType::F32, &[shape.tokens, shape.hidden])?;
        Ok(vec![activated, shape.rows_of(shape.hidden)?, activated, tokens])
    }

    fn fp8_experts(&self, request: ExpertsRequest<'_, Self>) -> Result<()> {
        let [activated, results, rows, tokens] = request.scratch.as_slice() else {
            return Err(unsupported(OP, "this scratch"));
        };
        self.run_experts(
            &request,
            [activated.view(), results.view()],
            [Some(tokens.view()), Some(rows.view())],
        )
    }

    fn quantize_rows(&self, request: QuantizeRowsRequest<'_, Self>) -> Result<()> {
        quantize::rows(self, request.values.view(), Some(request.scales.view()), request.x)
    }
}

impl Wgpu {
    /// With FP8 activations, `rounded` is scratch for the input of each matmul.
    fn run_experts<'a>(
        &'a self,
        request: &'a ExpertsRequest<'_, Self>,
        [activated, results]: [View<'a, Self>; 2],
        rounded: [Option<View<'a, Self>>; 2],
    ) -> Result<()> {
        let ExpertsInputs { x, experts, weights, routing, .. } = request.inputs;
        let input_of = |matmul: usize, rows| match rounded[matmul] {
            Some(out) => quantize::rows(self, out, None, rows).map(|()| out),
            None => Ok(rows),
        };
        self.batch(|| {
            let (x, gathered) = (input_of(0, x)?, Runs::Gathered(routing));
            Problem::projection(OP, [activated, x], experts.gate_up(), experts.gate_up_bias(), gathered)?
                .activated(experts.activation(), request.pre_activation.as_ref().map(ViewMut::view))
                .run(self)?;
            let (rows, groups) = (input_of(1, activated)?, Runs::Groups(routing.groups()));
            let down = Problem::projection(OP, [results, rows], experts.down(), experts.down_bias(), groups)?;
            if down.run_combined(self, (request.out.view(), request.add), routing, weights)? {
                return Ok(());
            }
            down.run(self)?;
            let (out, weights, routing) = (request.out.view(), Some(weights), Some(routing));
            Move { op: OP, out, out_scales: None, x: results.into(), weights, routing }
                .combine(self, request.add)
        })
    }
}
