//! Grouped matmul and its gradients.

mod dequantize;
mod gemm;
mod gemv;
mod kernel;
mod problem;
mod quantized_gemm;
mod weights;

use std::ops::Range;

use moe_core::contract::{
    BiasGradientRequest, DequantizeRequest, Device, Int8MatmulRequest, MatmulOps, MatmulRequest,
    QuantizeWeightsRequest, ReorderRequest, Runs, ScaledMatmulRequest, WeightGradientRequest,
};
use moe_core::{OutputMode, Result, View, Weights};

use crate::launch::{Launch, SLICE_COLUMNS, THREADS};
use crate::ops::permute::clearing_items;
use crate::shader::{ShaderEnum, shader_enum, sources};
use crate::{Wgpu, unsupported};
use problem::is_transposed;
pub(crate) use problem::{Problem, matrices_per_binding};

shader_enum! {
    /// The operand whose rows are gathered through a routing.
    enum Side { Neither, Left, Right }
}

impl<'a> Launch<'a> {
    /// Adds groups.wgsl, for the `local` groups of `runs`.
    pub(crate) fn with_groups(self, runs: Runs<'a, Wgpu>, local: Range<usize>) -> Result<Self> {
        let (groups, rows) = match runs {
            Runs::Groups(groups) => (Some(groups), groups.rows()),
            Runs::Gathered(routing) => (Some(routing.groups()), routing.rows()),
            Runs::Even { rows, .. } => (None, rows),
        };
        let own =
            |all: Option<View<'a, Wgpu>>| all.map(|all| all.narrow(0, local.start, local.len())).transpose();
        Ok(self
            .with(sources!["common/groups"])
            .input("starts", own(groups.map(|groups| groups.starts()))?)
            .called("groups")
            .input("lengths", own(groups.map(|groups| groups.lengths()))?)
            .number("groups", local.len())
            .number("rows", rows)
            .number("first_group", local.start)
            .number("even_length", rows.div_ceil(runs.count().max(1))))
    }

    fn with_gather(self, runs: Runs<'a, Wgpu>, side: Side) -> Self {
        let routing = if let Runs::Gathered(routing) = runs { Some(routing) } else { None };
        self.input("pair_of_row", routing.map(|routing| routing.pair_of_row()))
            .called("routing")
            .number("top_k", routing.map_or(1, |routing| routing.top_k()))
            .with_enum::<Side>()
            .bits("gathered", routing.map_or(Side::Neither, |_| side).code())
    }
}

impl Wgpu {
    /// `row_scales` are those of an `x` in FP8.
    fn project(&self, request: MatmulRequest<'_, Self>, row_scales: Option<View<'_, Self>>) -> Result<()> {
        let MatmulRequest { out, x, weights, runs, local, bias, mode, .. } = request;
        let (out, has_gaps) = (out.view(), !matches!(runs, Runs::Even { .. }));
        let op = match row_scales {
            Some(_) => "scaled_matmul",
            None if has_gaps => "grouped_matmul",
            None => "linear",
        };
        if !matches!(mode, OutputMode::Replace | OutputMode::ReplaceLocal | OutputMode::Add) {
            return Err(unsupported(op, "this output mode"));
        }
        let problem = Problem::projection(op, [out, x], weights, bias, runs)?;
        self.batch(|| {
            Problem { local: local.clone(), add: mode == OutputMode::Add, row_scales, ..problem }
                .run(self)?;
            self.launch(op, sources!["matmul/zero_gaps"])
                .threads(THREADS)
                .with_clearing()
                .with_groups(runs, local)?
                .output("out", out)
                .quads(&["out"], true)
                .number("columns", out.shape()[1])
                .run(if has_gaps && mode == OutputMode::Replace {
                    clearing_items(out.shape()[0], THREADS)
                } else {
                    0
                })
        })
    }
}

impl MatmulOps for Wgpu {
    fn grouped_matmul(&self, request: MatmulRequest<'_, Self>) -> Result<()> {
        self.project(request, None)
    }

    fn check_fp8(&self) -> Result<()> {
        Ok(())
    }

    fn scaled_matmul(&self, request: ScaledMatmulRequest<'_, Self>) -> Result<()> {
        self.project(request.product, Some(request.scales))
    }

    fn check_int8(&self) -> Result<()> {
        Ok(())
    }

    fn int8_matmul(&self, request: Int8MatmulRequest<'_, Self>) -> Result<()> {
        request.in_floats(self, |out, x| super::quantize::round_to_int8(self, out.view(), x))
    }

    fn quantize_weights(&self, request: QuantizeWeightsRequest<'_, Self>) -> Result<()> {
        super::quantize::weights(self, request)
    }

    fn weight_gradient(&self, request: WeightGradientRequest<'_, Self>) -> Result<()> {
        let WeightGradientRequest { out, gradient, x, runs, local, add, .. } = request;
        let (mut out, mut factors, mut gathered) =
            (out.view(), [("gradient", gradient), ("x", x)], Side::Left);
        // Results are stored along the right operand's lines.
        if is_transposed(out) {
            (out, gathered) = (out.transpose(1, 2)?, Side::Right);
            factors.reverse();
        }
        let problem = Problem {
            op: "weight_gradient",
            out,
            factors,
            quantized: None,
            row_scales: None,
            is_weight_gradient: true,
            is_right_transposed: true,
            runs,
            gathered,
            local,
            bias: None,
            add,
            activation: None,
            pre_activation: None,
        };
        problem.run(self)
    }

    fn bias_gradient(&self, request: BiasGradientRequest<'_, Self>) -> Result<()> {
        let BiasGradientRequest { out, gradient, weights, runs, local, add, .. } = request;
        let (groups, columns) = (local.len(), gradient.shape()[1]);
        self.launch("bias_gradient", sources!["matmul/bias_gradient"])
            .threads(THREADS)
            .with_slices()
            .with_groups(runs, local)?
            .with_gather(runs, Side::Left)
            .input("gradient", gradient)
            .input("weights", weights)
            .output("out", out.view())
            .quads(&["gradient"], true)
            .number("columns", columns)
            .flag("add", add)
            .run(groups * columns.div_ceil(SLICE_COLUMNS))
    }

    fn dequantize(&self, request: DequantizeRequest<'_, Self>) -> Result<()> {
        match request.weights {
            Weights::Packed(packed) => dequantize::run(self, request.out.view(), packed),
            _ => Err(unsupported(dequantize::OP, "these weights")),
        }
    }

    fn reorder_columns(&self, request: ReorderRequest<'_, Self>) -> Result<()> {
        let ReorderRequest { out, x, order, runs, add, .. } = request;
        let (rows, columns) = (out.view().shape()[0], x.shape()[1]);
        self.launch("reorder_columns", sources!["matmul/reorder_columns"])
            .with_groups(runs, 0..runs.count())?
            .with_gather(runs, Side::Left)
            .input("x", x)
            .input("order", order)
            .output("out", out.view())
            .quads(&["order", "out"], true)
            .number("columns", columns)
            .flag("add", add)
            .run_flat(rows, columns.div_ceil(4))
    }
}
