//! The shapes and the launches of the GEMV, and of its form that also combines the experts' results.

use moe_core::{Result, Routing, View};

use super::Problem;
use super::kernel::Kernel;
use crate::Wgpu;
use crate::launch::{Launch, THREADS};
use crate::shader::{Decoder, ShaderEnum, Source, sources};

/// The lines that a team of gemv_lanes.wgsl shares, and the inputs that a lane takes at a time.
const TEAM_LINES: usize = 4;
const LANE_INPUTS: usize = 16;
const MIN_LANES: usize = 4;
/// The most rows and lines of a tile.
const MAX_TILE: [usize; 2] = [4, 32];
/// With fewer threads than this, a large GPU has too few loads in flight.
const BUSY_THREADS: usize = 1 << 18;
/// With more choices, the teams of gemv_combine.wgsl would be too small.
const MAX_CHOICES: usize = 16;
/// With this many groups for each row, rows so seldom share one that each gets a tile of its own. With the second
/// number, the combine is fused too.
const SPARSE_GROUPS: usize = 2;
const COMBINED_GROUPS: usize = 4;

impl<'a> Problem<'a> {
    /// The lanes of a team: a power of two up to `most`. None if the GEMV cannot take these operands.
    fn lanes(&self, most: usize) -> Option<usize> {
        let inputs = self.inputs();
        let useful = most.min((inputs / LANE_INPUTS).next_power_of_two()).max(MIN_LANES);
        let divides = |&lanes: &usize| self.decoder().is_some() || inputs.is_multiple_of(LANE_INPUTS * lanes);
        let mut all = (MIN_LANES.ilog2()..=useful.ilog2()).rev().map(|power| 1 << power);
        all.find(divides).filter(|_| self.in_quads() && !self.is_right_transposed)
    }

    fn in_teams(&self, wgpu: &'a Wgpu, kernel: &[Source], [teams, lanes, rows]: [usize; 3]) -> Launch<'a> {
        let launch = wgpu.launch(self.op, kernel).with(sources!["matmul/gemv_lanes"]);
        let has_own_step = self.decoder().is_some_and(Decoder::has_own_gemv);
        let launch = if has_own_step { launch } else { launch.with(sources!["matmul/gemv_step"]) };
        launch.unrolled("$row", rows).threads(teams * lanes).size("LANES", lanes).number("lanes", lanes)
    }

    pub(super) fn gemv(&self, wgpu: &'a Wgpu) -> Option<Kernel<'a>> {
        let are_apart = self.out.shape()[0] <= (self.runs.count() / SPARSE_GROUPS).max(1);
        let rows = if are_apart { 1 } else { MAX_TILE[0] };
        let [blocks, across] = self.tiles([rows, MAX_TILE[1]]);
        let teams = blocks.saturating_mul(across).saturating_mul(MAX_TILE[1] / TEAM_LINES);
        // A tile has at least a team in each half. With several rows, workgroup memory holds the sums of fewer threads.
        let most = if rows == 1 { THREADS / 2 } else { THREADS / 4 };
        let fewest = if self.decoder().is_some() { 8 } else { 16 };
        let lanes = self.lanes((BUSY_THREADS / teams.max(1)).clamp(fewest, most))?;
        let teams = (THREADS / 2 / lanes).clamp(2, MAX_TILE[1] / TEAM_LINES);
        let launch = self.in_teams(wgpu, sources!["matmul/gemv", "matmul/tile_search"], [teams, lanes, rows]);
        let launch =
            if rows == 1 { launch.specialized(&["nonlinearity", "gathered", "add"]) } else { launch };
        Some(Kernel { launch, tile: [rows, teams * TEAM_LINES], band: 1 })
    }

    /// Writes the weighted sum of each token's results to `out`, and not the results themselves. Returns false, having
    /// done nothing, if a separate combine is faster or the only way.
    pub fn run_combined(
        &self,
        wgpu: &'a Wgpu,
        (out, add): (View<'a, Wgpu>, bool),
        routing: &'a Routing<Wgpu>,
        weights: View<'a, Wgpu>,
    ) -> Result<bool> {
        let (tokens, top_k, outputs) = (routing.tokens(), routing.top_k(), out.shape()[1]);
        let wins = tokens == 1 || tokens * top_k <= self.runs.count() / COMBINED_GROUPS;
        if !wins || !(1..=MAX_CHOICES).contains(&top_k) {
            return Ok(false);
        }
        let Some(lanes) = self.lanes(THREADS / top_k) else { return Ok(false) };
        let launch = self.in_teams(wgpu, sources!["matmul/gemv_combine"], [top_k, lanes, 1]);
        let launch = self
            .with_factors(launch)
            .unrolled("$choice", top_k)
            .input("starts", routing.groups().starts())
            .called("routing")
            .input("row_of_pair", routing.row_of_pair().reshape(&[tokens * top_k])?)
            .called("routing")
            .input("weights", weights)
            .output("out", out)
            .quads(&["out"], true)
            .size("TILE_ROWS", 1)
            .constant("RESULT_DTYPE", self.out.dtype().code())
            .number("groups", self.runs.count())
            .number("outputs", outputs)
            .number("across", outputs.div_ceil(TEAM_LINES))
            .flag("add", add)
            .specialized(&["add"]);
        launch.run_if_it_fits(tokens * outputs.div_ceil(TEAM_LINES))
    }
}
