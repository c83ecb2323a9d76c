//! The expert MLP in three launches: a GEMM with the gather and the activation fused, a second GEMM,
//! and the combine. For a few tokens the last two are one. On Hopper, the activation's gradient is fused too.

use moe_core::contract::{
    ActivateBackwardRequest, ExpertsInputs, ExpertsOps, ExpertsRequest, ExpertsShape, LoraActivationRequest,
    LoraGradientRequest, LoraMatmulRequest, LowRank, PreActivationGradientRequest, QuantizeRowsRequest, Runs,
};
use moe_core::{DType, Layout, Result, ViewMut, Weights};

use crate::Cuda;
use crate::jit::{DTypeCode, Program, fixed_kernel, source};
use crate::ops::activation::ActivationKind;
use crate::ops::arguments::Matrix;
use crate::ops::gemm::Product;
use crate::ops::gemm::sm90::{Epilogue, EpilogueArguments, Tiling};
use crate::ops::{fp8, fp8_experts};
use crate::runtime::launch::blocks_for_threads;

/// From these sizes on, a tile's gather is repeated so often that one copy, read by TMA, costs less.
const GATHERED_WIDTH: usize = 4096;
const GATHERED_ROWS: usize = 2048;

fixed_kernel!(
    PairSums(Matrix, Matrix, Matrix, u64, i32, i32, i32) =
        Program::new(source!("gemm/pair_sums.cu"), c"pair_sums")
);

impl Cuda {
    fn copying_pays(&self, rows: usize, width: usize) -> bool {
        self.context.target.has_wgmma() && width >= GATHERED_WIDTH && rows >= GATHERED_ROWS
    }
}

impl ExpertsOps for Cuda {
    fn gathers_beforehand(&self, shape: ExpertsShape) -> bool {
        self.copying_pays(shape.rows, shape.width)
    }

    fn experts_scratch(&self, shape: ExpertsShape) -> Result<Vec<Layout>> {
        let counters = Layout::contiguous(DType::I32, &[shape.rows + 1])?;
        Ok(vec![shape.rows_of(shape.width)?, shape.rows_of(shape.hidden)?, counters])
    }

    fn experts(&self, request: ExpertsRequest<'_, Self>) -> Result<()> {
        let ExpertsRequest { mut out, add, pre_activation, inputs, scratch, .. } = request;
        let (arguments, ExpertsInputs { x, experts, weights, routing, .. }) =
            (self.arguments("experts"), inputs);
        let [activated, results, counters] = scratch.as_slice() else {
            return Err(arguments.unsupported("this scratch"));
        };
        let (activated, results, all) = (activated.view(), results.view(), || 0..experts.count());
        let groups = Runs::Groups(routing.groups());
        // Only dense weights have a kernel that reads its rows by TMA.
        let is_dense = matches!(experts.gate_up(), Weights::Dense(_));
        let (rows, runs) = if is_dense && self.copying_pays(routing.rows(), experts.width()) {
            // Nothing else is written to `results` until the second product.
            self.copy_rows(arguments, results, x, routing)?;
            (results, groups)
        } else {
            (x, Runs::Gathered(routing))
        };
        let first = Product::projection(
            arguments,
            [activated, rows],
            experts.gate_up(),
            experts.gate_up_bias(),
            runs,
            all(),
        )?
        .activated(arguments, experts.activation(), pre_activation.as_ref().map(ViewMut::view))?;
        let second = Product::projection(
            arguments,
            [results, activated],
            experts.down(),
            experts.down_bias(),
            groups,
            all(),
        )?;
        if first.suits_few_tokens(self, &second, routing) {
            // SAFETY: that was just checked.
            return unsafe {
                first.launch_few_tokens((self, arguments), second, [out.view(), weights], routing, add)
            };
        }
        if first.fuses_with(self, &second) {
            // SAFETY: that was just checked, and `experts_scratch` gave the counters their size.
            unsafe { first.launch_fused(self, &second, arguments.address("scratch", counters.view())?)? };
        } else if second.suits_combine(self, routing) {
            // SAFETY: that was just checked.
            return unsafe {
                second.launch_combined((self, arguments), &first, [out.view(), weights], routing, add)
            };
        } else {
            // SAFETY: the first product uses `results` only if its weights are dense.
            unsafe { first.launch_with_room((self, arguments), results)? };
            if let Some(halves) = second.in_halves((self, arguments), results)? {
                return halves.launch(self, |columns, results| {
                    let out = out.view_mut().narrow(1, columns.start, columns.len())?;
                    self.sum_rows(arguments, out.into(), results.into(), Some(weights), routing, add)
                });
            }
            second.launch(self)?;
        }
        self.sum_rows(arguments, out.into(), results.into(), Some(weights), routing, add)
    }

    fn fp8_experts_scratch(&self, shape: ExpertsShape) -> Result<Vec<Layout>> {
        fp8_experts::scratch(shape)
    }

    fn fp8_experts(&self, request: ExpertsRequest<'_, Self>) -> Result<()> {
        fp8_experts::forward(self, request)
    }

    fn quantize_rows(&self, request: QuantizeRowsRequest<'_, Self>) -> Result<()> {
        fp8::quantize_rows(self, request)
    }

    fn activate_backward_quantized(
        &self,
        request: ActivateBackwardRequest<'_, Self>,
        values: ViewMut<'_, Self>,
        scales: ViewMut<'_, Self>,
    ) -> Result<()> {
        self.back_through_activation(request, Some([values.view(), scales.view()]))
    }

    fn lora_matmul(&self, request: LoraMatmulRequest<'_, Self>) -> Result<()> {
        match Product::adapted(self, &request, None)? {
            Some(product) => product.launch(self),
            None => request.in_steps(self),
        }
    }

    fn lora_activation(&self, request: LoraActivationRequest<'_, Self>) -> Result<()> {
        match Product::adapted(self, &request.projection, Some((request.out.view(), request.activation)))? {
            Some(product) => product.launch(self),
            None => request.in_steps(self),
        }
    }

    fn lora_pre_activation_gradient(&self, request: LoraGradientRequest<'_, Self>) -> Result<()> {
        if self.fuse_pre_activation_gradient(&request.base, Some(&request.low_rank))? {
            Ok(())
        } else {
            request.in_steps(self)
        }
    }

    fn pre_activation_gradient(&self, request: PreActivationGradientRequest<'_, Self>) -> Result<()> {
        if self.fuse_pre_activation_gradient(&request, None)? { Ok(()) } else { request.in_two_steps(self) }
    }
}

impl Cuda {
    /// Queues the product with the activation's gradient in its epilogue, if the Hopper GEMM takes it, and says so.
    fn fuse_pre_activation_gradient(
        &self,
        request: &PreActivationGradientRequest<'_, Self>,
        low_rank: Option<&LowRank<'_, Self>>,
    ) -> Result<bool> {
        let PreActivationGradientRequest {
            out, gradient, runs, down, pre_activation, routed, scratch, ..
        } = request;
        // The kernel has no registers for both this epilogue and a decoder.
        if !matches!(down, Weights::Dense(_)) {
            return Ok(false);
        }
        let (arguments, routing) = (self.arguments("experts_backward"), routed.routing);
        let product =
            Product::projection(arguments, [scratch.view(), *gradient], *down, None, *runs, 0..runs.count())?;
        let (saved, width) = (arguments.matrix("pre_activation", *pre_activation)?, scratch.shape()[1]);
        let is_aligned = saved.aligned != 0 && width.is_multiple_of(8) && gradient.dtype() == out.dtype();
        let Some(mut product) = product.on_hopper_with((self, arguments), low_rank)?.filter(|_| is_aligned)
        else {
            return Ok(false);
        };

        // The product itself never leaves the kernel, so its scratch is free for a part of the dots from each tile.
        let tiling = Tiling::choose(&product, self.context.multiprocessors);
        let parts = width.div_ceil(tiling.weights);
        let [row_stride, column_stride] = [4, 4 * routing.rows() as i64];
        let dots =
            Matrix { row_stride, column_stride, dtype: DTypeCode::of(DType::F32), ..product.problem.out };
        let (activation, constants) = ActivationKind::split(request.activation);
        let problem = &mut product.problem;
        (problem.out, problem.pre_activation, problem.activation) =
            (arguments.matrix("scratch", out.view())?, saved, constants);
        (problem.pair_of_row, problem.top_k) =
            (arguments.address("routing", routing.pair_of_row())?, routing.top_k().max(1) as i32);
        let outputs = EpilogueArguments::routed(
            arguments.matrix("weights", routed.weights)?,
            arguments.optional("scratch", routed.weighted.as_ref().map(ViewMut::view))?,
            dots,
        );
        let grad_weights = arguments.optional("out", routed.weights_gradient.as_ref().map(ViewMut::view))?;
        let offsets = arguments.optional("scratch", routed.offsets)?;
        let row_of_pair = arguments.address("routing", routing.row_of_pair())?;
        let pairs = if routed.weights_gradient.is_some() { routing.tokens() * routing.top_k() } else { 0 };
        let [count, top_k, parts] = [pairs, routing.top_k(), parts].map(|size| size as i32);
        // SAFETY: every matrix of rows is aligned and of one dtype, and a row's parts take less room than its 8 or more
        // values would.
        unsafe {
            product.launch_sm90(self, tiling, Epilogue::back_through(activation), outputs)?;
            self.launch(
                PairSums,
                blocks_for_threads(pairs),
                (grad_weights, dots, offsets, row_of_pair, count, top_k, parts),
            )?;
        }
        Ok(true)
    }
}

#[cfg(test)]
pub(super) fn programs() -> Vec<Program> {
    vec![Program::of(PairSums)]
}
