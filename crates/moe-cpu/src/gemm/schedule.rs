//! Cutting products into tiles, so that one expert with every token still fills every thread.

use std::ops::Range;

use super::tile::{self, MAX_ROWS, MAX_WEIGHT_ROWS, Tile};
use super::{CHUNK, Product};
use crate::Cpu;
use crate::formats::MAX_BLOCK;
use crate::parallel::{Countdown, for_each_task};
use crate::simd::MAX_LANES;

/// With fewer tiles than this for each thread, threads idle at the end.
const TILES_PER_THREAD: usize = 8;

/// The tiles of products that have as many outputs each.
struct Tiles {
    /// The index of a product, and some of its rows.
    blocks: Vec<(usize, Range<usize>)>,
    outputs: usize,
    width: usize,
    /// For each product, the tiles that are not done.
    unfinished: Vec<Countdown>,
}

impl Tiles {
    fn new(cpu: &Cpu, products: &[Product<'_>]) -> Self {
        let (outputs, halves) =
            products.first().map_or((0, 1), |first| (first.out.columns(), first.halves()));
        let wanted = TILES_PER_THREAD * rayon::current_num_threads();

        // Large tiles pack and load the least. They narrow, and then shorten, only to feed every thread.
        let is_wide = 2 * products.iter().filter(|product| tile::takes_any_width(cpu, product)).count()
            > products.len();
        let (mut height, mut width) = (MAX_ROWS, (MAX_WEIGHT_ROWS << u8::from(is_wide)) / halves);
        // A tile that was narrower than a transposed block would decode all of it, and use a part.
        let is_transposed = products.first().is_some_and(|first| first.weights.transposed_blocks().is_some());
        let least_width = if is_transposed { MAX_BLOCK } else { CHUNK };
        let row_blocks =
            |height: usize| products.iter().map(|product| product.rows.len().div_ceil(height)).sum::<usize>();
        while row_blocks(height) * outputs.div_ceil(width) < wanted && height > 3 * MAX_LANES {
            if width > least_width { width /= 2 } else { height /= 2 }
        }
        let (mut blocks, mut unfinished) = (Vec::new(), Vec::with_capacity(products.len()));
        for (index, Product { rows, .. }) in products.iter().enumerate() {
            let step =
                rows.len().div_ceil(rows.len().div_ceil(height).max(1)).next_multiple_of(MAX_LANES).max(1);
            blocks.extend(rows.clone().step_by(step).map(|start| (index, start..rows.end.min(start + step))));
            unfinished.push(Countdown::new(rows.len().div_ceil(step) * outputs.div_ceil(width)));
        }
        Self { blocks, outputs, width, unfinished }
    }

    fn count(&self) -> usize {
        self.blocks.len() * self.outputs.div_ceil(self.width)
    }

    /// A tile, and the index of its product.
    fn nth(&self, index: usize) -> (usize, Tile) {
        let across = self.outputs.div_ceil(self.width);
        let ((product, rows), first) = (self.blocks[index / across].clone(), index % across * self.width);
        (product, Tile { rows, outputs: first..self.outputs.min(first + self.width) })
    }
}

/// Computes `stages` of as many products each. A product waits only for the one in its place in the stage before, so no
/// thread idles between stages.
///
/// # Safety
/// No two products may write the same element, and none may read what is written by one that it does not wait for.
pub(crate) unsafe fn compute<const STAGES: usize>(cpu: &Cpu, stages: [&[Product<'_>]; STAGES]) {
    let all = stages.map(|products| Tiles::new(cpu, products));
    for_each_task(all.iter().map(Tiles::count).sum(), |mut index| {
        let mut stage = 0;
        while index >= all[stage].count() {
            (index, stage) = (index - all[stage].count(), stage + 1);
        }
        let (product, tile) = all[stage].nth(index);
        let _done = all[stage].unfinished[product].on_drop();
        if stage > 0 {
            all[stage - 1].unfinished[product].wait();
        }
        // SAFETY: products do not overlap, so neither do tiles, and each has one thread.
        unsafe { tile::compute(cpu, &stages[stage][product], &tile) };
    });
}
