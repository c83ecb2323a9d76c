//! FP8 in safetensors: E4M3 weights, and a tensor with a scale for each matrix, row or block.

use moe_core::internal::Format;
use moe_core::{DType, Result};

use super::shuffle::transpose;
use super::{Expected, Planes};
use crate::container::{BlockTensors, Encoding, Metadata, StoredTensor};

/// In memory, so many columns share a scale, and so many rows may.
const BLOCK: usize = Format::Fp8.block();
/// What the name of the scales may add to that of the weights. Despite the first, all multiply the codes.
const SUFFIXES: [&str; 3] = ["_scale_inv", "_scale", "_weight_scale"];

#[derive(Clone, Copy)]
pub(crate) struct Fp8Scheme {
    /// The exporter's usual one of [`SUFFIXES`].
    pub suffix: &'static str,
    /// None if the config is silent. `_scale_inv` is then for square blocks, and AutoFP8's `_scale` for a matrix.
    pub block: Option<ScaleBlock>,
}

impl Default for Fp8Scheme {
    fn default() -> Self {
        Self { suffix: SUFFIXES[0], block: None }
    }
}

/// The weights that share a scale on disk. The shapes cannot tell it where the last block is partial.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ScaleBlock {
    Matrix,
    /// Those of one output.
    Channel,
    /// Of the matrix as it is stored, which may be transposed.
    Tile {
        rows: usize,
        columns: usize,
    },
}

impl ScaleBlock {
    pub const SQUARE: Self = Self::Tile { rows: BLOCK, columns: BLOCK };

    /// The tile that `key` gives, if it has a value.
    pub fn tile(config: &Metadata, key: &str) -> Result<Option<Self>> {
        match config.get_nullable::<Vec<usize>>(key)?.as_deref() {
            None => Ok(None),
            Some(&[rows, columns]) if rows.min(columns) > 0 => Ok(Some(Self::Tile { rows, columns })),
            Some(_) => Err(config.wrong(key, "[rows, columns]")),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Scales {
    stored: StoredTensor,
    expected: Expected,
    /// The outputs and the inputs that share a scale.
    block: [usize; 2],
    /// Blocks start again after this many rows.
    period: usize,
}

impl Scales {
    /// Checks the `codes` called `name`, and takes their scales from `tensors`.
    pub(super) fn take(
        tensors: &mut BlockTensors,
        name: &str,
        codes: &StoredTensor,
        expected: Expected,
        scheme: Fp8Scheme,
    ) -> Result<Self> {
        codes.expect_encoding(&[Encoding::Plain(DType::F8E4M3)])?;
        expected.check(codes)?;
        let found = SUFFIXES.into_iter().find(|suffix| tensors.contains(&format!("{name}{suffix}")));
        let suffix = found.unwrap_or(scheme.suffix);
        let stored = tensors.take(&format!("{name}{suffix}"))?;
        if !matches!(stored.encoding, Encoding::Plain(DType::U8) | Encoding::E8M0) {
            stored.expect_dense()?;
        }
        let implied = if suffix == SUFFIXES[0] { ScaleBlock::SQUARE } else { ScaleBlock::Matrix };
        let (kind, [_, rows, columns]) = (scheme.block.unwrap_or(implied), expected.shape);
        let block @ [height, width] = match kind {
            ScaleBlock::Matrix => [rows, columns],
            ScaleBlock::Channel => [1, columns],
            ScaleBlock::Tile { rows, columns } if expected.is_transposed => [columns, rows],
            ScaleBlock::Tile { rows, columns } => [rows, columns],
        };
        if width < columns && !width.is_multiple_of(BLOCK) {
            let cause = format!("has a scale for each {width} inputs, expected a multiple of {BLOCK}");
            return Err(stored.unsupported(&cause));
        }
        // modelopt has one scale for a whole stack.
        if kind == ScaleBlock::Matrix && stored.has_shape(&[]) {
            return Ok(Self { stored, expected, block, period: rows });
        }
        // Gate and up rows may have been quantised apart and then joined, or the other way round.
        let grid = |period: usize| [rows / period * period.div_ceil(height), columns.div_ceil(width)];
        let fits = |period| expected.check_each(&stored, grid(period)).is_ok();
        let were_apart = expected.has_gate_and_up && fits(rows / 2);
        if were_apart && fits(rows) && !(rows / 2).is_multiple_of(height) {
            return Err(stored.wrong(
                "may or may not start a block at the first up row; save the model in its original format",
            ));
        }
        let period = if were_apart { rows / 2 } else { rows };
        expected.check_each(&stored, grid(period))?;
        Ok(Self { stored, expected, block, period })
    }

    pub(super) fn stored_bytes(&self) -> usize {
        self.stored.bytes.len()
    }

    /// Where blocks are partial or of another height, each row gets its own scales.
    pub(super) fn rows_per_scale(&self) -> usize {
        if self.block[0].is_multiple_of(BLOCK) && self.period.is_multiple_of(BLOCK) { BLOCK } else { 1 }
    }

    /// Matrix number `index`, with an f32 scale for each `rows_per_scale` rows and [`BLOCK`] columns.
    pub(super) fn read(&self, codes: &[u8], index: usize, rows_per_scale: usize) -> Result<Planes> {
        let Self { expected, block: [height, width], period, ref stored } = *self;
        let ([matrices, rows, columns], across) = (expected.shape, expected.shape[2].div_ceil(width));
        let grid = if stored.has_shape(&[]) { stored.floats(0, 1) } else { stored.floats(index, matrices) }?;
        let (codes, grid) = match expected.is_transposed {
            true => (transpose(codes, rows), &transpose(&grid, grid.len() / across)),
            false => (codes.to_vec(), &grid),
        };
        let of_row = |row: usize| {
            let first = (row / period * period.div_ceil(height) + row % period / height) * across;
            (0..columns).step_by(BLOCK).flat_map(move |column| grid[first + column / width].to_le_bytes())
        };
        Ok(Planes { codes, scales: (0..rows).step_by(rows_per_scale).flat_map(of_row).collect() })
    }
}
