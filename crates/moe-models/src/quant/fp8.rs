//! FP8 in safetensors: E4M3 weights, and a tensor with a scale for each block of rows and columns.

use moe_core::internal::Format;
use moe_core::{DType, Result, bf16, f16};

use super::Expected;
use crate::container::{BlockTensors, Encoding, Metadata, StoredTensor};

/// In memory, so many columns share a scale, and so many rows may.
const BLOCK: usize = Format::Fp8.block();

/// The weights that share a scale on disk. The shapes cannot tell it where the last block is partial.
#[derive(Clone, Copy)]
pub(super) enum ScaleBlock {
    Matrix,
    Tile { rows: usize, columns: usize },
}

impl Default for ScaleBlock {
    fn default() -> Self {
        Self::Tile { rows: BLOCK, columns: BLOCK }
    }
}

impl ScaleBlock {
    /// From the keys of `quantization_config`.
    pub fn from_config(config: &Metadata) -> Result<Self> {
        const KEY: &str = "weight_block_size";
        if config.is_null(KEY) {
            return Ok(Self::Matrix);
        }
        match config.get::<Vec<usize>>(KEY)?.as_deref() {
            None => Ok(Self::default()),
            Some(&[rows, columns]) if rows.min(columns) > 0 && columns.is_multiple_of(BLOCK) => {
                Ok(Self::Tile { rows, columns })
            }
            Some(_) => Err(config.wrong(KEY, &format!("[rows, a multiple of {BLOCK}]"))),
        }
    }
}

pub(crate) struct Scales {
    pub(super) stored: StoredTensor,
    /// Reads one element from the bytes of `stored`.
    element: fn(&[u8], usize) -> f32,
    /// The shape of the weights.
    shape: [usize; 3],
    /// The rows and the columns that share a scale.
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
        block: ScaleBlock,
    ) -> Result<Self> {
        if expected.is_transposed {
            return Err(codes.wrong_type("another type: FP8 cannot be read from [inputs, outputs]"));
        }
        expected.check(codes)?;
        let stored = tensors.take(&format!("{name}_scale_inv"))?;
        let element = element_reader(&stored)?;
        let shape @ [matrices, rows, columns] = expected.shape;
        let block = match block {
            ScaleBlock::Matrix => [rows, columns],
            ScaleBlock::Tile { rows, columns } => [rows, columns],
        };
        // Gate and up rows may have been quantised apart and then joined, or the other way round.
        let scales_shape =
            |period: usize| [matrices, rows / period * period.div_ceil(block[0]), columns.div_ceil(block[1])];
        let were_apart = expected.has_gate_and_up && stored.has_shape(&scales_shape(rows / 2));
        if were_apart && stored.has_shape(&scales_shape(rows)) && !(rows / 2).is_multiple_of(block[0]) {
            return Err(stored.wrong(
                "may or may not start a block at the first up row; save the model in its original format",
            ));
        }
        let period = if were_apart { rows / 2 } else { rows };
        stored.expect_shape(&scales_shape(period)[usize::from(matrices == 1)..])?;
        Ok(Self { stored, element, shape, block, period })
    }

    /// Where blocks are partial or of another height, each row gets its own scales.
    pub(super) fn rows_per_scale(&self) -> usize {
        if self.block[0].is_multiple_of(BLOCK) && self.period.is_multiple_of(BLOCK) { BLOCK } else { 1 }
    }

    /// The scales of matrix number `index` as f32, one for each `rows_per_scale` rows and [`BLOCK`] columns.
    pub(super) fn read(&self, index: usize, rows_per_scale: usize) -> Result<Vec<u8>> {
        let Self { element, shape: [matrices, rows, columns], block: [height, width], period, .. } = *self;
        let bytes = &*self.stored.map(index, matrices)?;
        let of_row = |row: usize| {
            let first =
                (row / period * period.div_ceil(height) + row % period / height) * columns.div_ceil(width);
            (0..columns)
                .step_by(BLOCK)
                .flat_map(move |column| element(bytes, first + column / width).to_le_bytes())
        };
        Ok((0..rows).step_by(rows_per_scale).flat_map(of_row).collect())
    }
}

fn element_reader(scales: &StoredTensor) -> Result<fn(&[u8], usize) -> f32> {
    Ok(match scales.encoding {
        Encoding::Plain(DType::F32) => |bytes, at| f32::from_le_bytes(bytes.as_chunks().0[at]),
        Encoding::Plain(DType::F16) => |bytes, at| f16::from_le_bytes(bytes.as_chunks().0[at]).to_f32(),
        Encoding::Plain(DType::BF16) => |bytes, at| bf16::from_le_bytes(bytes.as_chunks().0[at]).to_f32(),
        // The exponent 0 stands for 2^-127, which is subnormal in f32.
        Encoding::Plain(DType::U8) | Encoding::E8M0 => {
            |bytes, at| f32::from_bits((u32::from(bytes[at]) << 23).max(1 << 22))
        }
        Encoding::Plain(_) | Encoding::F64 | Encoding::GgufBlocks(..) | Encoding::Other(_) => {
            return Err(scales.wrong_type("f32, f16, bf16 or e8m0"));
        }
    })
}
