//! Grouped matmul: the problem as the kernels take it, and the choice between them.

use std::ops::Range;

use moe_core::contract::{
    BiasGradientRequest, Device, MatmulOps, MatmulRequest, Runs, WeightGradientRequest,
};
use moe_core::{Activation, DType, OutputMode, Result, View, Weights};

use crate::activation::is_gated;
use crate::context::{Context, Matrices};
use crate::launch::{Launch, THREADS};
use crate::operand::{BINDING_ALIGNMENT, has_quads};
use crate::permute::clearing_items;
use crate::shader::sources;
use crate::{Wgpu, unsupported};

/// The constants of tiles.wgsl.
const TILE: usize = 128;
const BAND: usize = 8;
/// `STEP` of cooperative.wgsl.
const COOPERATIVE_STEP: u32 = 32;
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

impl Matrices {
    /// A launch that has their types.
    pub(crate) fn launch<'a>(self, wgpu: &'a Wgpu, op: &'static str) -> Launch<'a> {
        let types =
            if self.size == 16 { sources!["matmul/matrices_16"] } else { sources!["matmul/matrices_8"] };
        wgpu.launch(op, sources!["matmul/cooperative_directives"]).with(types).using_subgroups()
    }

    /// `PARTS` and `PADDING` of cooperative.wgsl, if the device has the workgroup memory for it.
    fn tiling(self, context: &Context) -> Option<(u32, u32)> {
        let parts = (THREADS as u32 / self.subgroup_width.max(1)).clamp(4, 2 * TILE as u32 / self.size);
        let bytes =
            |padding| 4 * TILE as u32 * (COOPERATIVE_STEP + padding) + 8 * parts * self.size * self.size;
        let padding = [8, 0]
            .into_iter()
            .find(|&padding| bytes(padding) <= context.limits.max_compute_workgroup_storage_size);
        padding.map(|padding| (parts, padding))
    }
}

/// The problem of tiles.wgsl. It writes only the rows that belong to a group.
#[derive(Clone)]
pub(crate) struct Product<'a> {
    op: &'static str,
    out: View<'a, Wgpu>,
    /// As they are stored, with their names.
    factors: [(&'static str, View<'a, Wgpu>); 2],
    is_weight_gradient: bool,
    is_right_turned: bool,
    runs: Runs<'a, Wgpu>,
    gathered: Side,
    local: Range<usize>,
    bias: Option<View<'a, Wgpu>>,
    add: bool,
    activation: Option<Activation>,
    /// For the results as they are before the activation.
    kept: Option<View<'a, Wgpu>>,
}

fn is_transposed(matrices: View<'_, Wgpu>) -> bool {
    matches!(*matrices.layout().strides(), [_, 1, stride] if stride != 1)
}

impl<'a> Product<'a> {
    /// Rows times weights, plus a bias if there is one.
    pub fn projection(
        op: &'static str,
        [out, x]: [View<'a, Wgpu>; 2],
        weights: Weights<'a, Wgpu>,
        bias: Option<View<'a, Wgpu>>,
        runs: Runs<'a, Wgpu>,
    ) -> Result<Self> {
        let Weights::Dense(weights) = weights else { return Err(unsupported(op, "these weights")) };
        let is_right_turned = is_transposed(weights);
        Ok(Self {
            op,
            out,
            factors: [
                ("x", x),
                ("weights", if is_right_turned { weights.transpose(1, 2)? } else { weights }),
            ],
            is_weight_gradient: false,
            is_right_turned,
            runs,
            gathered: Side::Left,
            local: 0..runs.count(),
            bias,
            add: false,
            activation: None,
            kept: None,
        })
    }

    pub fn activated(self, activation: Activation, kept: Option<View<'a, Wgpu>>) -> Self {
        Self { activation: Some(activation), kept, ..self }
    }

    /// Takes as many groups at a time as have their matrices in one binding, which spares the kernel a choice of pages.
    pub fn run(&self, wgpu: &'a Wgpu) -> Result<()> {
        let matrices = if self.is_weight_gradient { self.out } else { self.factors[1].1 };
        let matrix_bytes = matrices.layout().strides()[0].saturating_mul(matrices.dtype().size()) as u64;
        let room = wgpu.context.limits.max_storage_buffer_binding_size.min(u32::MAX.into())
            - BINDING_ALIGNMENT as u64;
        let are_apart =
            matrices.layout().strides().iter().all(|&stride| stride <= matrices.layout().strides()[0]);
        let at_once = room
            .checked_div(matrix_bytes)
            .filter(|_| are_apart)
            .map_or(usize::MAX, |count| count.max(1) as usize);
        let run_from = |first: usize| {
            let (count, mut part) = (at_once.min(self.local.len() - first), self.clone());
            part.local = self.local.start + first..self.local.start + first + count;
            part.bias = self.bias.map(|bias| bias.narrow(0, first, count)).transpose()?;
            *(if self.is_weight_gradient { &mut part.out } else { &mut part.factors[1].1 }) =
                matrices.narrow(0, first, count)?;
            part.launch(wgpu)
        };
        wgpu.batch(|| (0..self.local.len().max(1)).step_by(at_once).try_for_each(run_from))
    }

    fn launch(&self, wgpu: &'a Wgpu) -> Result<()> {
        let Self { op, out, factors: [(left_name, left), (right_name, right)], .. } = *self;
        let (outputs, is_gated) = (out.shape()[out.shape().len() - 1], is_gated(self.activation));
        // The up half of a row must start on a quad too.
        let in_quads = has_quads(left) && has_quads(right) && (!is_gated || outputs.is_multiple_of(4));
        let matrices =
            wgpu.context.matrices.filter(|_| in_quads && [left.dtype(), right.dtype()] == [DType::F16; 2]);
        let launch = match matrices.and_then(|matrices| Some((matrices, matrices.tiling(&wgpu.context)?))) {
            Some((matrices, (parts, padding))) => matrices
                .launch(wgpu, op)
                .with(sources!["matmul/cooperative"])
                .unrolled("$down", 2 * TILE / (parts * matrices.size) as usize)
                .unrolled("$column", TILE / 2 / matrices.size as usize)
                .unrolled("$slice", (COOPERATIVE_STEP / matrices.size) as usize)
                .unrolled("$row", 4)
                .unrolled("$element", 4)
                .constant("PARTS", parts)
                .constant("PADDING", padding),
            None => wgpu.launch(op, sources!["matmul/portable"]),
        };
        let (groups, across) = (self.local.len(), outputs.div_ceil(if is_gated { TILE / 2 } else { TILE }));
        let blocks = match self.is_weight_gradient {
            true => groups * left.shape()[1].div_ceil(TILE),
            false if groups == 0 => 0,
            false => out.shape()[0] / TILE + groups,
        };
        launch
            .with(sources!["matmul/tiles"])
            .activating(op, self.activation)?
            .grouped(self.runs, self.local.clone())?
            .gathering(self.runs, self.gathered)
            .input("left", left)
            .called(left_name)
            .input("right", right)
            .called(right_name)
            .input("bias", self.bias)
            .output("out", out)
            .output("kept", self.kept)
            .called("pre_activation")
            .quads(&["left", "right"], in_quads)
            .quads(&["out", "kept"], in_quads)
            .constant("WEIGHT_GRADIENT", self.is_weight_gradient)
            .constant("RIGHT_TURNED", self.is_right_turned)
            .constant("ACTIVATED", self.activation.is_some())
            .number("inputs", left.shape()[1])
            .number("height", left.shape()[1])
            .number("outputs", outputs)
            .number("across", across)
            .flag("add", self.add)
            .run(blocks.next_multiple_of(BAND).saturating_mul(across))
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
