//! A token's pairs.

use moe_core::{Routing, View};

use crate::Cpu;
use crate::matrix::{Matrix, indices};

/// A pair that has a row.
#[derive(Clone, Copy)]
pub(super) struct Pair {
    pub choice: usize,
    pub row: usize,
    pub weight: f32,
    /// The row that will take this one's place in the next token, or else its own.
    pub upcoming: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Pairs<'a> {
    /// Without it, each token is its own only row.
    row_of_pair: Option<&'a [i32]>,
    pub top_k: usize,
    weights: Option<Matrix<'a>>,
}

impl<'a> Pairs<'a> {
    pub const IDENTITY: Self = Self { row_of_pair: None, top_k: 1, weights: None };

    pub fn new(routing: &'a Routing<Cpu>, weights: Option<View<'a, Cpu>>) -> Self {
        let row_of_pair = Some(indices(routing.row_of_pair()));
        Self { row_of_pair, top_k: routing.top_k(), weights: weights.map(Matrix::new) }
    }

    /// Fills `pairs` with those of `token`, and pairs them off with those of the token `next`.
    pub fn list(&self, [token, next]: [usize; 2], pairs: &mut Vec<Pair>) {
        pairs.clear();
        let Some(row_of_pair) = self.row_of_pair else {
            return pairs.push(Pair { choice: 0, row: token, weight: 1.0, upcoming: next });
        };
        let rows_of = |token: usize| row_of_pair[token * self.top_k..][..self.top_k].iter();
        let mut upcoming = rows_of(next).filter_map(|&row| usize::try_from(row).ok());
        for (choice, &row) in rows_of(token).enumerate() {
            if let Ok(row) = usize::try_from(row) {
                let weight = self.weights.map_or(1.0, |weights| weights.float(token, choice));
                pairs.push(Pair { choice, row, weight, upcoming: upcoming.next().unwrap_or(row) });
            }
        }
    }
}
