//! The stable counting sort of `shaders/sort`, which the planner and the radix sort share.

use moe_core::{Result, View};

use crate::Wgpu;
use crate::launch::{Launch, THREADS};
use crate::shader::sources;

/// Many buckets get fewer tiles, so that the histograms stay about this long.
const MAX_COUNTERS: usize = 1 << 20;

fn max_tiles(entries: usize, buckets: usize) -> usize {
    entries.div_ceil(THREADS).min(THREADS).min(MAX_COUNTERS / buckets.max(1)).max(1)
}

/// A row of buckets for each tile, and one for their totals.
pub(crate) fn histograms_length(entries: usize, buckets: usize) -> usize {
    (max_tiles(entries, buckets) + 1).saturating_mul(buckets)
}

pub(crate) struct CountingSort<'a> {
    pub op: &'static str,
    pub entries: usize,
    pub buckets: usize,
    /// Contiguous i32: `reserved` elements of the problem's own, and then the histograms.
    pub scratch: View<'a, Wgpu>,
    pub reserved: usize,
    /// Outputs, with an element for each bucket.
    pub starts: View<'a, Wgpu>,
    pub lengths: View<'a, Wgpu>,
    pub counts: Option<View<'a, Wgpu>>,
    /// As in `PlanRule`.
    pub max_entries: usize,
    pub multiple: usize,
    pub capacity: Option<usize>,
}

impl<'a> CountingSort<'a> {
    /// `problem` adds its shader, operands and numbers to a launch of tiles.wgsl.
    pub fn run(&self, wgpu: &'a Wgpu, problem: impl Fn(Launch<'a>) -> Launch<'a>) -> Result<()> {
        let Self { op, entries, buckets, .. } = *self;
        let tiles = max_tiles(entries, buckets);
        let histograms =
            self.scratch.narrow(0, self.reserved, (tiles + 1) * buckets)?.reshape(&[tiles + 1, buckets])?;
        let scratch = self.scratch.narrow(0, 0, self.reserved + (tiles + 1) * buckets)?;
        let by_tile = |places: bool| {
            problem(wgpu.launch(op, sources!["sort/tiles"]))
                .threads(THREADS)
                .constant("PLACES", places)
                .update("scratch", scratch)
                .input("starts", self.starts)
                .input("lengths", self.lengths)
                .number("histograms", self.reserved)
                .number("entries", entries)
                .number("buckets", buckets)
                .number("tile_entries", entries.div_ceil(tiles).next_multiple_of(THREADS))
                .run(tiles)
        };
        by_tile(false)?;
        wgpu.launch(op, sources!["sort/scan_tiles"])
            .with_scan()
            .update("histograms", histograms)
            .number("tiles", tiles)
            .run(buckets)?;
        wgpu.launch(op, sources!["sort/lay_out"])
            .with_scan()
            .input("totals", histograms.select(tiles)?)
            .output("starts", self.starts)
            .output("lengths", self.lengths)
            .output("counts", self.counts)
            .number("buckets", buckets)
            .number("max_entries", self.max_entries)
            .number("multiple", self.multiple.min(i32::MAX as usize))
            .flag("has_capacity", self.capacity.is_some())
            .number("capacity", self.capacity.unwrap_or(0).min(i32::MAX as usize))
            .run(1)?;
        by_tile(true)
    }
}
