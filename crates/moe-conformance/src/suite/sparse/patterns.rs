//! Random patterns.

use moe_core::contract::Device;
use moe_sparse::{Format, Pattern};
use proptest::prelude::*;
use proptest::sample::select;

use super::oracle::Oracle;
use crate::random::Random;
use crate::suite::Outcome;
use crate::suite::data::extent;

#[derive(Clone, Copy, Debug)]
pub struct Sparsity {
    pub format: Format,
    pub batch: usize,
    pub heads: usize,
    /// In blocks.
    pub grid: [usize; 2],
    /// The chance of an entry.
    pub density: f32,
    /// Whether a few rows are full or nearly so, and some are empty.
    pub skewed: bool,
    pub seed: u64,
}

impl Sparsity {
    pub fn csr(batch: usize, grid: [usize; 2], density: f32) -> Self {
        Self { format: Format::Csr, batch, heads: 1, grid, density, skewed: false, seed: 1 }
    }

    pub fn blocks(block: usize, heads: usize, grid: [usize; 2]) -> Self {
        Self { format: Format::Blocks(block), heads, ..Self::csr(2, grid, 0.5) }
    }

    pub fn skewed(self) -> Self {
        Self { skewed: true, ..self }
    }

    /// The two tensors of xformers' tests.
    pub fn xformers(density: f32) -> [(&'static str, Self); 2] {
        let blocks = Self { batch: 8, ..Self::blocks(16, 2, [4, 4]) };
        [("xformers_csr", Self::csr(2, [64, 64], density)), ("xformers_blocks", blocks)]
    }

    /// Those that every op should meet.
    pub fn awkward() -> [(&'static str, Self); 9] {
        [
            ("no_entries", Self::csr(1, [2, 3], 0.0)),
            ("no_blocks", Self { density: 0.0, ..Self::blocks(32, 2, [2, 1]) }),
            ("no_batch", Self::csr(0, [3, 3], 0.5)),
            ("no_columns", Self::csr(2, [3, 0], 0.5)),
            ("batch_of_65537", Self::csr(65_537, [2, 2], 0.8)),
            ("a_few_long_rows", Self::csr(2, [40, 5000], 0.002).skewed()),
            ("long_block_rows", Self { density: 0.1, ..Self::blocks(16, 2, [3, 80]).skewed() }),
            ("wide_blocks_of_64", Self::blocks(64, 3, [2, 3])),
            ("tall_blocks_of_128", Self::blocks(128, 2, [3, 2])),
        ]
    }

    pub fn strategy() -> impl Strategy<Value = Self> {
        let csr = prop_oneof![3 => [extent(40), extent(300)], 1 => [extent(8), extent(2500)]]
            .prop_map(|grid| (Format::Csr, 1, grid));
        let blocks = select(&[16usize, 16, 32, 32, 64, 128]).prop_flat_map(|block| {
            let side = || 1..=(96 / block).max(2);
            (Just(Format::Blocks(block)), 1..=(64 / block).clamp(1, 3), [side(), side()])
        });
        (
            prop_oneof![csr, blocks],
            1..3usize,
            select(&[0.02, 0.2, 0.5, 0.5, 1.0]),
            any::<bool>(),
            any::<u64>(),
        )
            .prop_map(|((format, heads, grid), batch, density, skewed, seed)| Self {
                format,
                batch,
                heads,
                grid,
                density,
                skewed,
                seed,
            })
    }

    /// Each line's columns.
    pub fn lines(&self) -> Vec<Vec<usize>> {
        let mut random = Random::new(self.seed);
        let line = |line: usize| {
            let density = match (self.skewed, line % 16) {
                (true, 1) => 1.0,
                (true, 2 | 9) => 0.0,
                (true, 4) => 0.15f32.max(self.density),
                _ => self.density,
            };
            (0..self.grid[1]).filter(|_| random.uniform() < density).collect()
        };
        (0..self.heads * self.grid[0]).map(line).collect()
    }

    pub fn build<B: Device>(&self, device: &B) -> Outcome<(Pattern<B>, Oracle)> {
        let (lines, mut offsets) = (self.lines(), vec![0]);
        lines.iter().for_each(|line| offsets.push(offsets[offsets.len() - 1] + line.len()));
        let oracle = Oracle::new(self, &lines);
        let shape = oracle.dense_shape(oracle.shape);
        Ok((Pattern::new(device, self.format, &shape[1..], &offsets, &lines.concat())?, oracle))
    }
}
