//! The ops that move rows.

mod kernels;
mod packets;

use moe_core::contract::{
    CombineBackwardRequest, ConvertRequest, PairDotRequest, PermuteOps, PermuteRequest, ScalesRequest,
};
use moe_core::{Error, ErrorKind, Result, Routing, Scaled, ScaledMut, View};

use crate::Cuda;
use crate::ops::arguments::{Arguments, Matrix, Plan};
use crate::runtime::launch::blocks_for_warps;
#[cfg(test)]
pub(super) use kernels::programs;
use kernels::{Combine, Gather, PairDot, RowMover, Scales};
use packets::Operand;
pub(crate) use packets::{Packets, ScaledMatrix};

/// The blocks for `warps` of work on `plan`. There can be unused rows to clear even with none.
fn blocks_for_plan(plan: Plan, warps: usize) -> Result<usize> {
    blocks_for_items(warps.max((plan.rows as usize).div_ceil(32)))
}

/// The output and the input.
fn ends(
    arguments: Arguments<'_>,
    out: ScaledMut<'_, Cuda>,
    name: &str,
    x: Scaled<'_, Cuda>,
) -> Result<[Operand; 2]> {
    Ok([
        Operand::new(arguments, "out", out.values.view(), out.scales)?,
        Operand::new(arguments, name, x.values, x.scales)?,
    ])
}

/// See `for_each_item` in permute/rows.cuh.
pub(super) fn blocks_for_items(items: usize) -> Result<usize> {
    if items > i32::MAX as usize {
        let message =
            format!("these rows make {items} pieces of work, and the limit is 2^31; split the call");
        return Err(Error::new(ErrorKind::Unsupported, "cuda", message));
    }
    Ok(blocks_for_warps(items))
}

impl Cuda {
    fn launch_rows(
        &self,
        kernel: impl RowMover,
        [out, x]: [Operand; 2],
        weights: Matrix,
        plan: Plan,
    ) -> Result<()> {
        let blocks = blocks_for_plan(plan, plan.tokens as usize * kernel.chunks(x.columns))?;
        // SAFETY: the core checked the shapes against the routing, whose maps hold only rows below its `rows`, and the
        // packets suit the alignment.
        unsafe { self.launch(kernel, blocks, (out.matrix, x.matrix, weights, plan, x.columns as i32)) }
    }

    fn move_rows(&self, mut ends: [Operand; 2], weights: Matrix, plan: Plan) -> Result<()> {
        let [out, x] = ends;
        let copies = x.dtype == out.dtype && weights.data == 0 && !x.has_scales() && !out.has_scales();
        let packets = if copies { Packets::for_copying(&mut ends) } else { Packets::choose(&[x], out) };
        self.launch_rows(Gather(packets), ends, weights, plan)
    }

    /// A plain gather into scratch, for the op that `arguments` names.
    pub(crate) fn copy_rows(
        &self,
        arguments: Arguments<'_>,
        scratch: View<'_, Self>,
        x: View<'_, Self>,
        routing: &Routing<Self>,
    ) -> Result<()> {
        let ends =
            [Operand::new(arguments, "scratch", scratch, None)?, Operand::new(arguments, "x", x, None)?];
        self.move_rows(ends, Matrix::default(), Plan::new(arguments, routing)?)
    }

    /// [`PermuteOps::combine`] for the op that `arguments` names.
    pub(crate) fn sum_rows(
        &self,
        arguments: Arguments<'_>,
        out: ScaledMut<'_, Self>,
        rows: Scaled<'_, Self>,
        weights: Option<View<'_, Self>>,
        routing: &Routing<Self>,
        add: bool,
    ) -> Result<()> {
        let (ends, plan) = (ends(arguments, out, "rows", rows)?, Plan::new(arguments, routing)?);
        if plan.top_k == 1 && weights.is_none() && !add {
            // Nothing is summed, so it is a gather with the two maps swapped.
            let Plan { row_of_pair, pair_of_row, tokens, rows, .. } = plan;
            let inverse = Plan {
                row_of_pair: pair_of_row,
                pair_of_row: row_of_pair,
                tokens: rows,
                rows: tokens,
                ..plan
            };
            return self.move_rows(ends, Matrix::default(), inverse);
        }
        let packets = Packets::choose(&ends[1..], ends[0]);
        let kernel =
            Combine::new(packets, add, [routing.tokens(), ends[1].columns], self.context.multiprocessors);
        self.launch_rows(kernel, ends, arguments.optional("weights", weights)?, plan)
    }

    /// With `gathered`, an output and its weights, the same pass gathers the tokens.
    fn dot_rows(
        &self,
        arguments: Arguments<'_>,
        request: PairDotRequest<'_, Self>,
        gathered: Option<(Operand, Matrix)>,
    ) -> Result<()> {
        let PairDotRequest { out: dots, rows, tokens, routing, .. } = request;
        let (dots, plan) = (arguments.matrix("out", dots.view())?, Plan::new(arguments, routing)?);
        let x = Operand::new(arguments, "tokens", tokens.values, tokens.scales)?;
        let y = Operand::new(arguments, "rows", rows.values, rows.scales)?;
        let kernel = PairDot(Packets::choose(&[x, y], gathered.map_or(x, |(out, _)| out)));
        let (out, weights) = gathered.map(|(out, weights)| (out.matrix, weights)).unwrap_or_default();
        let sharers = routing.rows().div_ceil(routing.tokens().max(1)).min(routing.top_k()).max(1);
        let blocks = blocks_for_plan(plan, routing.tokens() * sharers)?;
        self.load(kernel)?;
        // SAFETY: as in `launch_rows`.
        unsafe {
            if plan.lists != 0 {
                self.fill(dots, [routing.tokens(), routing.top_k()], 0)?;
            }
            self.launch(
                kernel,
                blocks,
                (dots, out, x.matrix, y.matrix, weights, plan, x.columns as i32, sharers as i32),
            )
        }
    }
}

impl PermuteOps for Cuda {
    fn convert(&self, request: ConvertRequest<'_, Self>) -> Result<()> {
        let identity = Plan::identity(request.x.values.shape()[0] as i32);
        self.move_rows(
            ends(self.arguments("convert"), request.out, "x", request.x)?,
            Matrix::default(),
            identity,
        )
    }

    fn gather(&self, request: PermuteRequest<'_, Self>) -> Result<()> {
        let arguments = self.arguments("gather");
        let (weights, plan) =
            (arguments.optional("weights", request.weights)?, Plan::new(arguments, request.routing)?);
        self.move_rows(ends(arguments, request.out, "x", request.x)?, weights, plan)
    }

    fn combine(&self, request: PermuteRequest<'_, Self>) -> Result<()> {
        self.sum_rows(
            self.arguments("combine"),
            request.out,
            request.x,
            request.weights,
            request.routing,
            request.add,
        )
    }

    fn pair_dot(&self, request: PairDotRequest<'_, Self>) -> Result<()> {
        self.dot_rows(self.arguments("pair_dot"), request, None)
    }

    fn combine_backward(&self, request: CombineBackwardRequest<'_, Self>) -> Result<()> {
        let (arguments, out) = (self.arguments("combine_backward"), request.rows_gradient);
        let out = Operand::new(arguments, "rows_gradient", out.values.view(), out.scales)?;
        self.dot_rows(arguments, request.dot, Some((out, arguments.matrix("weights", request.weights)?)))
    }

    fn scales(&self, request: ScalesRequest<'_, Self>) -> Result<()> {
        let (arguments, ScalesRequest { whole_tensor, largest, .. }) = (self.arguments("quantize"), &request);
        let (out, x) =
            (arguments.matrix("scales", request.out.view())?, Operand::new(arguments, "x", request.x, None)?);
        let (packets, rows) = (Packets::choose(&[x], x), request.x.shape()[0]);
        let kernel = Scales(packets);
        let mut blocks = blocks_for_items(rows * packets.chunks(Packets::DEPTH, x.columns))?;
        self.load(kernel)?;
        // SAFETY: the core checked the shapes.
        unsafe {
            if *whole_tensor {
                self.fill(out, [1, 1], f32::MIN_POSITIVE.to_bits().into())?;
                // Every warp ends with an atomic on the one scale.
                blocks = blocks.min(8 * self.context.multiprocessors);
            }
            self.launch(
                kernel,
                blocks,
                (out, x.matrix.values, rows as i32, x.columns as i32, i32::from(*whole_tensor), *largest),
            )
        }
    }
}
