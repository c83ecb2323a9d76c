//! The grouped GEMM: one product for each group, blocked for the caches and computed by a micro-kernel.
//!
//! The blocking follows BLIS. Both operands are *lines* along the reduction: a token, or the weights of one output.
//! Lines are measured in 32-bit *words*, which hold one f32, or two adjacent bf16 where the BF16 dot product is used.
//! One operand plays the part of BLIS's B: it is packed into panels, with a line in each lane of a vector. The other
//! plays A: its words are broadcast, so it can be read where it lies.
//!
//! | BLIS | Here | Size | Where it stays |
//! |---|---|---|---|
//! | MC by NC | a [`Tile`], which is one thread's task | up to 192 tokens by 512 weight rows | accumulators in L2 |
//! | KC | a block of the reduction | up to 512 words | B's panel in L2 |
//! | MR by KC | a micro-panel of A | `Simd::MR` lines: 4 or 8 | L1 |
//! | MR by NR | the [`micro_kernel`]'s accumulators | NR is up to three vectors | registers |
//!
//! The layout of the weights decides which operand is B, so that weights are never transposed:
//!
//! - [`row_major`] weights, as checkpoints have them, are A. An expert sees few tokens, so packing its weights would
//!   cost as much as multiplying by them. Only the tokens are packed, and they are gathered on the way.
//! - [`column_major`] weights, as both gradients have them, are B.
//!
//! Unlike in BLIS, threads share no packed panel. [`schedule`] cuts all groups into tiles, and each thread [`pack`]s
//! what its own tile needs. Quantised weights are dequantised at that point, so the micro-kernel knows no format.
//! After the last block of the reduction, the [`epilogue`](mod@epilogue) adds the bias, applies the activation and
//! stores the results; [`lanes`] does that for tokens along the lanes. A product with few tokens goes to the
//! [GEMV](crate::gemv) instead.
//!
//! A tile that packs whole tokens keeps no accumulators in L2, and may be twice as wide.
//!
//! FP8 tokens are scaled as they are packed in f32. For the BF16 dot product, see [`scaled`].

#[cfg(target_arch = "x86_64")]
pub(crate) mod amx;
mod column_major;
mod epilogue;
mod lanes;
pub(crate) mod micro_kernel;
pub(crate) mod operand;
pub(crate) mod pack;
mod row_major;
mod rows;
mod scaled;
mod schedule;
mod tile;

use std::ops::Range;

use moe_core::{Result, View, Weights};

use crate::Cpu;
use crate::matrix::{Matrix, MatrixMut};
pub(crate) use epilogue::{CHUNK, Fusion, epilogue};
pub(crate) use lanes::{destinations, store_lanes};
use operand::Operand;
pub(crate) use rows::{Rows, Tokens};
pub(crate) use schedule::compute;
pub(crate) use tile::{BUFFER_FLOATS, MAX_ROWS, MAX_WEIGHT_ROWS, Tile};

/// One group's product: `out[r] = weights * x[r]` for each of `rows`.
#[derive(Clone)]
pub(crate) struct Product<'a> {
    pub out: MatrixMut<'a>,
    pub x: Operand<'a>,
    pub weights: Operand<'a>,
    /// The up half of a fused, gated activation, if it lies apart. `weights` is then the gate half alone.
    pub up: Option<Operand<'a>>,
    pub rows: Range<usize>,
    /// One row, added to each result.
    pub bias: Option<Matrix<'a>>,
    /// Whether results are added to the output. Never with a `fusion`.
    pub add: bool,
    pub fusion: Option<Fusion<'a>>,
    /// Whether `x` holds rows in [int8](crate::int8). A fused activation then leaves its results in that form too.
    pub is_int8: bool,
}

impl<'a> Product<'a> {
    pub fn new(out: MatrixMut<'a>, x: Operand<'a>, weights: Operand<'a>, rows: Range<usize>) -> Self {
        Self { out, x, weights, up: None, rows, bias: None, add: false, fusion: None, is_int8: false }
    }

    /// One for each matrix of `weights` whose group of `rows` has any.
    pub fn for_groups(
        out: MatrixMut<'a>,
        x: Matrix<'a>,
        weights: Weights<'a, Cpu>,
        bias: Option<View<'a, Cpu>>,
        rows: &Rows<'a>,
    ) -> Result<Vec<Self>> {
        let x = Operand::rows(x, rows.tokens);
        let halves = if let Weights::Composite(composite) = weights { composite.halves() } else { None };
        let groups = rows.ranges.iter().enumerate().filter(|(_, range)| !range.is_empty());
        // A product is large, so growing the list would cost more than counting.
        let mut products = Vec::with_capacity(groups.clone().count());
        for (group, range) in groups {
            let (weights, up) = match halves {
                Some([gate, up]) => (Operand::weights(gate, group)?, Some(Operand::weights(up, group)?)),
                None => (Operand::weights(weights, group)?, None),
            };
            let bias = bias.map(|bias| bias.select(group)).transpose()?.map(Matrix::new);
            products.push(Self { up, bias, ..Self::new(out, x, weights, range.clone()) });
        }
        Ok(products)
    }

    /// The weight rows behind each output: two if a gated activation is fused, or else one.
    pub fn halves(&self) -> usize {
        self.fusion.map_or(1, |fusion| fusion.activation.operands())
    }

    /// The weights that hold one of the [`halves`](Self::halves), and the line at which it starts.
    #[inline(always)]
    pub fn half(&self, half: usize) -> (&Operand<'a>, usize) {
        match &self.up {
            Some(up) if half == 1 => (up, 0),
            _ => (&self.weights, half * self.out.columns()),
        }
    }

    /// Whether `test` holds for the weights of each half.
    pub fn all_weights(&self, test: impl Fn(&Operand<'a>) -> bool) -> bool {
        test(&self.weights) && self.up.as_ref().is_none_or(test)
    }
}
