//! The usual patterns of self-attention.

use std::ops::Range;

use moe_core::Result;

use super::Attention;
use crate::check::Check;
use crate::pattern::{Grid, Structure};
use crate::{Format, Pattern, SparseBackend};

/// Says which tokens see which. At first, each sees all.
#[derive(Clone, Debug)]
pub struct AttentionBuilder {
    tokens: usize,
    causal: bool,
    reach: usize,
    global: Vec<usize>,
}

impl AttentionBuilder {
    /// For a sequence of this length.
    pub fn new(tokens: usize) -> Self {
        Self { tokens, causal: false, reach: tokens, global: Vec::new() }
    }

    /// No token sees a later one, whatever else is set.
    #[must_use]
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// A token sees itself, and only `reach` tokens to each side.
    #[must_use]
    pub fn sliding_window(self, reach: usize) -> Self {
        Self { reach: reach.min(self.tokens), ..self }
    }

    /// These tokens see all and are seen by all, in spite of a window.
    #[must_use]
    pub fn global_tokens(mut self, tokens: impl IntoIterator<Item = usize>) -> Self {
        self.global.extend(tokens);
        self
    }

    /// On a CSR pattern, which follows the rules exactly.
    pub fn csr<B: SparseBackend>(&self, device: &B) -> Result<Attention<B>> {
        self.build(device, Grid::new(Format::Csr, "tokens", &[self.tokens; 2])?)
    }

    /// On `heads` equal layouts of blocks, whose size must divide the tokens.
    ///
    /// Windows and global tokens grow to whole blocks. The causal rule holds inside blocks too.
    pub fn blocks<B: SparseBackend>(&self, device: &B, heads: usize, block: usize) -> Result<Attention<B>> {
        self.build(device, Grid::new(Format::Blocks(block), "tokens", &[heads, self.tokens, self.tokens])?)
    }

    fn build<B: SparseBackend>(&self, device: &B, grid: Grid) -> Result<Attention<B>> {
        if let Some(token) = self.global.iter().find(|&&token| token >= self.tokens) {
            let message = format!("`global_tokens` has {token}, but there are {} tokens", self.tokens);
            return Err(Check("attention").error(message));
        }
        let block = grid.format.block();
        let mut global: Vec<usize> = self.global.iter().map(|token| token / block).collect();
        global.sort_unstable();
        global.dedup();
        let runs_of =
            |line: usize| self.runs(line % grid.rows, grid.rows, self.reach.div_ceil(block), &global);
        let attention = Attention::new(&Pattern::upload(device, Structure::from_runs(grid, runs_of)?)?);
        Ok(if self.causal { attention.causal() } else { attention })
    }

    /// The columns of `row`, with everything counted in blocks.
    fn runs(
        &self,
        row: usize,
        rows: usize,
        reach: usize,
        global: &[usize],
    ) -> impl Iterator<Item = Range<usize>> {
        let end = if self.causal { row + 1 } else { rows };
        let reach = if global.binary_search(&row).is_ok() { rows } else { reach };
        let window = row.saturating_sub(reach)..end.min(row + reach + 1);
        let among = move |columns: Range<usize>| {
            let [first, last] =
                [columns.start, columns.end].map(|bound| global.partition_point(|&column| column < bound));
            global[first..last].iter().map(|&column| column..column + 1)
        };
        among(0..window.start).chain([window.clone()]).chain(among(window.end..end))
    }
}
