//! Grouped matmul and its gradients.

mod kernel;
mod product;

use std::ops::Range;

use moe_core::contract::{
    BiasGradientRequest, Device, MatmulOps, MatmulRequest, Runs, WeightGradientRequest,
};
use moe_core::{OutputMode, Result, View};

use crate::launch::{Launch, THREADS};
use crate::permute::clearing_items;
use crate::shader::sources;
use crate::{Wgpu, unsupported};
pub(crate) use product::Product;
use product::is_transposed;

/// The columns of a workgroup of bias_gradient.wgsl.
const BIAS_COLUMNS: usize = 128;

/// The operand whose rows are read through a routing. The values of `given.gathered`.
#[derive(Clone, Copy)]
enum Side {
    Left = 1,
    Right,
}

impl<'a> Launch<'a> {
    /// Adds groups.wgsl, for the `local` groups of `runs`.
    pub(crate) fn grouped(self, runs: Runs<'a, Wgpu>, local: Range<usize>) -> Result<Self> {
        let (groups, rows) = match runs {
            Runs::Groups(groups) => (Some(groups), groups.rows()),
            Runs::Gathered(routing) => (Some(routing.groups()), routing.rows()),
            Runs::Even { rows, .. } => (None, rows),
        };
        let own =
            |all: Option<View<'a, Wgpu>>| all.map(|all| all.narrow(0, local.start, local.len())).transpose();
        Ok(self
            .with(sources!["groups"])
            .input("starts", own(groups.map(|groups| groups.starts()))?)
            .called("groups")
            .input("lengths", own(groups.map(|groups| groups.lengths()))?)
            .number("groups", local.len())
            .number("rows", rows)
            .number("first_group", local.start)
            .number("even_length", rows.div_ceil(runs.count().max(1))))
    }

    fn gathering(self, runs: Runs<'a, Wgpu>, side: Side) -> Self {
        let routing = if let Runs::Gathered(routing) = runs { Some(routing) } else { None };
        self.input("pair_of_row", routing.map(|routing| routing.pair_of_row()))
            .called("routing")
            .number("top_k", routing.map_or(1, |routing| routing.top_k()))
            .bits("gathered", routing.map_or(0, |_| side as u32))
    }
}

impl MatmulOps for Wgpu {
    fn grouped_matmul(&self, request: MatmulRequest<'_, Self>) -> Result<()> {
        let MatmulRequest { out, x, weights, runs, local, bias, mode, .. } = request;
        let (out, has_gaps) = (out.view(), !matches!(runs, Runs::Even { .. }));
        let op = if has_gaps { "grouped_matmul" } else { "linear" };
        if !matches!(mode, OutputMode::Replace | OutputMode::ReplaceLocal | OutputMode::Add) {
            return Err(unsupported(op, "this output mode"));
        }
        let product = Product::projection(op, [out, x], weights, bias, runs)?;
        self.batch(|| {
            Product { local: local.clone(), add: mode == OutputMode::Add, ..product }.run(self)?;
            self.launch(op, sources!["matmul/zero_gaps", "permute/unused_rows"])
                .grouped(runs, local)?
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

    fn weight_gradient(&self, request: WeightGradientRequest<'_, Self>) -> Result<()> {
        let WeightGradientRequest { out, gradient, x, runs, local, add, .. } = request;
        let (mut out, mut factors, mut gathered) =
            (out.view(), [("gradient", gradient), ("x", x)], Side::Left);
        // Results are stored along the right operand's lines.
        if is_transposed(out) {
            (out, gathered) = (out.transpose(1, 2)?, Side::Right);
            factors.reverse();
        }
        let product = Product {
            op: "weight_gradient",
            out,
            factors,
            scales: None,
            is_weight_gradient: true,
            is_right_turned: true,
            runs,
            gathered,
            local,
            bias: None,
            add,
            activation: None,
            kept: None,
        };
        product.run(self)
    }

    fn bias_gradient(&self, request: BiasGradientRequest<'_, Self>) -> Result<()> {
        let BiasGradientRequest { out, gradient, weights, runs, local, add, .. } = request;
        let (groups, columns) = (local.len(), gradient.shape()[1]);
        self.launch("bias_gradient", sources!["matmul/bias_gradient", "slices"])
            .grouped(runs, local)?
            .gathering(runs, Side::Left)
            .input("gradient", gradient)
            .input("weights", weights)
            .output("out", out.view())
            .quads(&["gradient"], true)
            .number("columns", columns)
            .flag("add", add)
            .run(groups * columns.div_ceil(BIAS_COLUMNS))
    }
}
