//! The host side of routing/counting_sort.cuh: cutting entries into tiles.

use std::ffi::CStr;

use moe_core::Result;

use crate::Cuda;
use crate::jit::{Kernel, Program, Source, cuda_struct, source};

/// The threads in a block. A tile is a multiple of them.
pub(crate) const THREADS: usize = 1024;
/// Every block reads every tile's histogram, so more tiles would cost more than they gain.
const MAX_TILES: usize = 128;
/// Up to this many entries and rows, one block alone is faster than two launches.
const ONE_TILE: usize = 2048;

cuda_struct! {
    pub(crate) struct Sizes {
        histograms: u64,
        entries: i32,
        buckets: i32,
        tile_entries: i32,
        pub max_entries: i32,
        pub multiple: i32,
        pub capacity: i32,
    }
}

/// The function `entry` of `file`, which includes the counting sort.
pub(crate) fn program(file: Source, entry: &'static CStr) -> Program {
    Program::new(file, entry).headers(&[source!("routing/counting_sort.cuh")]).threads("THREADS", THREADS)
}

fn max_tiles(entries: usize) -> usize {
    entries.div_ceil(THREADS).clamp(1, MAX_TILES)
}

/// The i32 elements that the histograms of up to `entries` entries take.
pub(crate) fn histograms_length(entries: usize, buckets: usize) -> usize {
    max_tiles(entries) * buckets
}

impl Sizes {
    /// Rows without padding that keep every entry. `histograms` is the address of [`histograms_length`] elements.
    pub fn new(entries: usize, buckets: usize, rows: usize, histograms: u64) -> Self {
        let alone = entries.max(rows) <= ONE_TILE;
        let tiles = if alone { 1 } else { max_tiles(entries) };
        Self {
            histograms: if alone { 0 } else { histograms },
            entries: entries as i32,
            buckets: buckets as i32,
            tile_entries: entries.div_ceil(tiles).max(1).next_multiple_of(THREADS) as i32,
            max_entries: entries as i32,
            multiple: 1,
            capacity: -1,
        }
    }

    /// Queues the two kernels of a sort.
    ///
    /// # Safety
    /// `problem` must hold these sizes, and describe memory that is large enough.
    pub unsafe fn launch<P: Copy, K: Kernel<Parameters = (P,)>>(
        &self,
        cuda: &Cuda,
        [count, place]: [K; 2],
        problem: P,
    ) -> Result<()> {
        let tiles = (self.entries as usize).div_ceil(self.tile_entries as usize).max(1);
        // SAFETY: the caller's promise.
        unsafe {
            cuda.launch(count, if self.histograms == 0 { 0 } else { tiles }, (problem,))?;
            cuda.launch(place, tiles, (problem,))
        }
    }
}
