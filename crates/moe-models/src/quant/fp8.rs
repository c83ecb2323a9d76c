//! FP8 in safetensors: E4M3 weights, and a tensor with a scale for each matrix, row or block.
//!
//! No packing has MXFP8's short blocks. Its scales are powers of two, so bf16 holds its weights exactly, and they are
//! decoded as they are loaded.

use moe_core::internal::Format;
use moe_core::{DType, F8E4M3, Result, bf16};
use rayon::prelude::*;

use super::shuffle::transpose;
use super::{Expected, Planes, sibling};
use crate::container::{BlockTensors, Encoding, Metadata, StoredTensor};

/// In memory, so many columns share a scale, and so many rows may.
const BLOCK: usize = Format::Fp8.block();
/// What transformers adds to the name of the weights for that of their scales. Despite it, they multiply the codes.
pub(super) const BLOCK_SUFFIX: &str = "_scale_inv";
/// What other exporters add.
const OTHER_SUFFIXES: [&str; 2] = ["_scale", "_weight_scale"];
/// What DeepSeek and Mistral call the scales within a module. transformers takes both for its own.
const SIBLINGS: [&str; 2] = ["scale", "qscale_weight"];

/// The name that `tensors` has for the scales of the weights called `name`, or else that with the `usual` suffix.
pub(super) fn name_of_scales(tensors: &BlockTensors, name: &str, usual: &str) -> String {
    let suffixed = [BLOCK_SUFFIX].into_iter().chain(OTHER_SUFFIXES).map(|suffix| format!("{name}{suffix}"));
    let mut names = suffixed.chain(SIBLINGS.map(|other| sibling(name, other)));
    names.find(|name| tensors.contains(name)).unwrap_or_else(|| format!("{name}{usual}"))
}

#[derive(Clone, Copy)]
pub(crate) struct Fp8Scheme {
    /// The exporter's usual one, under which missing scales are reported.
    pub suffix: &'static str,
    /// None if the config is silent. `_scale_inv` is then for square blocks, and AutoFP8's `_scale` for a matrix.
    pub block: Option<ScaleBlock>,
}

impl Default for Fp8Scheme {
    fn default() -> Self {
        Self { suffix: BLOCK_SUFFIX, block: None }
    }
}

impl Fp8Scheme {
    /// [`Scales::rows_per_scale`] by the config alone, or none if the weights will be decoded.
    pub(super) fn rows_per_scale(self, [_, rows, columns]: [usize; 3], is_transposed: bool) -> Option<usize> {
        let [height, width] = self.block.unwrap_or(ScaleBlock::SQUARE).size(rows, columns, is_transposed);
        (!is_short(width, columns)).then(|| rows_per_scale(height, rows))
    }
}

/// Whether blocks of this `width` would need more than one scale for some block in memory.
fn is_short(width: usize, columns: usize) -> bool {
    width < columns && !width.is_multiple_of(BLOCK)
}

/// Where blocks are partial or of another height, each row gets its own scales.
fn rows_per_scale(height: usize, period: usize) -> usize {
    if height.is_multiple_of(BLOCK) && period.is_multiple_of(BLOCK) { BLOCK } else { 1 }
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
    pub const MICROSCALED: Self = Self::Tile { rows: 1, columns: 32 };

    /// Its outputs and its inputs, in a matrix of this size.
    fn size(self, rows: usize, columns: usize, is_transposed: bool) -> [usize; 2] {
        match self {
            Self::Matrix => [rows, columns],
            Self::Channel => [1, columns],
            Self::Tile { rows, columns } if is_transposed => [columns, rows],
            Self::Tile { rows, columns } => [rows, columns],
        }
    }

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
        let stored = tensors.take(&name_of_scales(tensors, name, scheme.suffix))?;
        let are_powers_of_two = matches!(stored.encoding, Encoding::Plain(DType::U8) | Encoding::E8M0);
        if !are_powers_of_two {
            stored.expect_dense()?;
        }
        let is_of_others = OTHER_SUFFIXES.iter().any(|suffix| stored.name.ends_with(suffix));
        let implied = if is_of_others { ScaleBlock::Matrix } else { ScaleBlock::SQUARE };
        let (kind, [_, rows, columns]) = (scheme.block.unwrap_or(implied), expected.shape);
        let block @ [height, width] = kind.size(rows, columns, expected.is_transposed);
        if is_short(width, columns) && !are_powers_of_two {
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

    /// Whether the weights must be [`decode`](Self::decode)d.
    pub(super) fn has_short_blocks(&self) -> bool {
        is_short(self.block[1], self.expected.shape[2])
    }

    pub(super) fn rows_per_scale(&self) -> usize {
        rows_per_scale(self.block[0], self.period)
    }

    /// A function that gives the scale of a row and a column of matrix number `index`.
    fn of_matrix(&self, index: usize) -> Result<impl Fn(usize, usize) -> f32> {
        let Self { expected, block: [height, width], period, ref stored } = *self;
        let (matrices, across) = (expected.shape[0], expected.shape[2].div_ceil(width));
        let grid = if stored.has_shape(&[]) { stored.floats(0, 1) } else { stored.floats(index, matrices) }?;
        let grid = if expected.is_transposed { transpose(&grid, grid.len() / across) } else { grid };
        Ok(move |row: usize, column: usize| {
            grid[(row / period * period.div_ceil(height) + row % period / height) * across + column / width]
        })
    }

    /// Matrix number `index`, with an f32 scale for each `rows_per_scale` rows and [`BLOCK`] columns.
    pub(super) fn read(&self, codes: &[u8], index: usize, rows_per_scale: usize) -> Result<Planes> {
        let ([_, rows, columns], scale) = (self.expected.shape, &self.of_matrix(index)?);
        let codes = if self.expected.is_transposed { transpose(codes, rows) } else { codes.to_vec() };
        let of_row =
            |row| (0..columns).step_by(BLOCK).flat_map(move |column| scale(row, column).to_le_bytes());
        Ok(Planes { codes, scales: (0..rows).step_by(rows_per_scale).flat_map(of_row).collect() })
    }

    /// The weights of matrix number `index` in `codes`, in the order in which they are stored.
    pub fn decode(&self, codes: &StoredTensor, index: usize) -> Result<Vec<bf16>> {
        let Expected { shape: [matrices, rows, columns], is_transposed, .. } = self.expected;
        let (codes, scale) = (codes.map(index, matrices)?, self.of_matrix(index)?);
        let values: [f32; 256] = std::array::from_fn(|code| F8E4M3::from_bits(code as u8).to_f32());
        let weight = |(at, &code): (usize, &u8)| {
            let scale =
                if is_transposed { scale(at % rows, at / rows) } else { scale(at / columns, at % columns) };
            bf16::from_f32(values[usize::from(code)] * scale)
        };
        Ok(codes.par_iter().enumerate().map(weight).collect())
    }
}
