//! Which rows each group has, and where a gathered one comes from.

use std::ops::Range;

use moe_core::contract::Runs;

use crate::Cpu;
use crate::matrix::{indices, row_ranges};

/// The pair of each row. Only rows that belong to a group have a token.
#[derive(Clone, Copy)]
pub(crate) struct Tokens<'a> {
    pub pair_of_row: &'a [i32],
    pub top_k: usize,
}

impl Tokens<'_> {
    #[inline(always)]
    pub fn of(&self, row: usize) -> usize {
        (self.pair_of_row[row] as u32 / self.top_k as u32) as usize
    }
}

/// The local groups of a request.
pub(crate) struct Rows<'a> {
    pub ranges: Vec<Range<usize>>,
    /// Set if the first input is gathered.
    pub tokens: Option<Tokens<'a>>,
}

impl<'a> Rows<'a> {
    pub fn new(runs: Runs<'a, Cpu>, local: Range<usize>) -> Self {
        let (all, tokens) = match runs {
            Runs::Groups(groups) => (row_ranges(groups), None),
            Runs::Gathered(routing) => (
                row_ranges(routing.groups()),
                Some(Tokens { pair_of_row: indices(routing.pair_of_row()), top_k: routing.top_k() }),
            ),
            Runs::Even { rows, count } => {
                let start = |group: usize| rows.min(group * rows.div_ceil(count));
                ((0..count).map(|group| start(group)..start(group + 1)).collect(), None)
            }
        };
        Self { ranges: all[local].to_vec(), tokens }
    }
}
