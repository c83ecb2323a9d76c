//! Bringing quantised tensors to the layouts of [`Packing`]. No value changes.

use std::ops::Range;

use moe_core::{Backend, DType, OwnedWeights, Packing, Result, Tensor, bf16, f16};

use crate::stack::{Lookup, Piece, Stack};
use crate::stored::{Encoding, Stored};

const FP8_BLOCK: usize = Packing::Fp8.block();

/// The scales of a piece, where they are a tensor of their own.
pub(crate) struct Scales {
    pub stored: Stored,
    /// The rows and the columns that share one.
    block: [usize; 2],
    /// Blocks start again after this many rows.
    period: usize,
}

/// GPT-OSS's two tensors.
pub(crate) fn find_mxfp4(
    block: &mut impl Lookup,
    name: &str,
    [matrices, rows, columns]: [usize; 3],
) -> Result<(Stored, Scales)> {
    let (codes, stored) = (block.get(&format!("{name}_blocks"))?, block.get(&format!("{name}_scales"))?);
    let is_bytes = |tensor: &Stored| matches!(tensor.encoding, Encoding::Plain(DType::U8) | Encoding::E8M0);
    if let Some(other) = [&codes, &stored].into_iter().find(|tensor| !is_bytes(tensor)) {
        return Err(other.wrong_type("u8"));
    }
    if !columns.is_multiple_of(32) {
        return Err(codes.wrong(&format!("has blocks of 32, but the config implies rows of {columns}")));
    }
    codes.expect_shape(&[matrices, rows, columns / 32, 16])?;
    stored.expect_shape(&[matrices, rows, columns / 32])?;
    Ok((codes, Scales { stored, block: [1, 32], period: rows }))
}

/// The block comes from the config, since the shapes cannot tell it where the last is partial.
pub(crate) fn find_fp8_scales(
    tensors: &mut impl Lookup,
    name: &str,
    [matrices, rows, columns]: [usize; 3],
    block: Option<[usize; 2]>,
    has_halves: bool,
) -> Result<Scales> {
    let (stored, block) = (tensors.get(&format!("{name}_scale_inv"))?, block.unwrap_or([rows, columns]));
    if !matches!(
        stored.encoding,
        Encoding::Plain(DType::F32 | DType::F16 | DType::BF16 | DType::U8) | Encoding::E8M0
    ) {
        return Err(stored.wrong_type("f32, f16, bf16 or e8m0"));
    }
    // Gate and up rows may have been quantised apart and then joined, or the other way round.
    let shape =
        |period: usize| [matrices, rows / period * period.div_ceil(block[0]), columns.div_ceil(block[1])];
    let were_apart = has_halves && stored.has_shape(&shape(rows / 2));
    if were_apart && stored.has_shape(&shape(rows)) && !(rows / 2).is_multiple_of(block[0]) {
        return Err(stored.wrong(
            "may or may not start a block at the first up row; save the model in its original format",
        ));
    }
    let period = if were_apart { rows / 2 } else { rows };
    stored.expect_shape(&shape(period)[usize::from(matrices == 1)..])?;
    Ok(Scales { stored, block, period })
}

pub(crate) fn load<B: Backend>(
    device: &B,
    stack: &Stack,
    packing: Packing,
    held: Range<usize>,
) -> Result<OwnedWeights<B>> {
    let (matrices, [_, rows, columns], [(of_codes, codes), (of_scales, scales)]) =
        (held.len(), stack.shape, packing.parts());
    let is_on_blocks = |scales: &Scales| {
        scales.block[0].is_multiple_of(FP8_BLOCK) && scales.period.is_multiple_of(FP8_BLOCK)
    };
    // Where blocks are partial or of another height, each row gets its own scales.
    let shares_rows = !stack.arrangement.is_interleaved
        && stack.pieces.iter().all(|piece| piece.scales.as_ref().is_some_and(is_on_blocks));
    let steps = [1, if shares_rows { FP8_BLOCK } else { 1 }];
    let mut tensors = [
        Tensor::empty(device, of_codes, &[matrices, rows, columns * codes / packing.block()])?,
        Tensor::empty(
            device,
            of_scales,
            &[matrices, rows / steps[1], columns.div_ceil(packing.block()) * scales],
        )?,
    ];
    for (piece, index, place) in stack.matrices(held) {
        let values = piece.values.map(index, piece.matrices)?;
        let parts = match &piece.scales {
            None => split_blocks(packing, &values),
            Some(scales) if packing == Packing::Fp8 => {
                [values.to_vec(), fp8_scales(piece, scales, index, [stack.rows, columns], steps[1])?]
            }
            Some(scales) => [values.to_vec(), scales.stored.map(index, piece.matrices)?.to_vec()],
        };
        for ((tensor, mut bytes), step) in tensors.iter_mut().zip(parts).zip(steps) {
            let row_bytes = tensor.shape()[2] * tensor.dtype().size();
            if stack.arrangement.is_interleaved {
                bytes = [0, 1]
                    .into_iter()
                    .flat_map(|turn| bytes.chunks(row_bytes).skip(turn).step_by(2))
                    .collect::<Vec<_>>()
                    .concat();
            }
            let first_row = (place * rows + piece.first_row) / step;
            device.write(tensor.view_mut().into_memory(), first_row * row_bytes, &bytes)?;
        }
    }
    let [codes, scales] = tensors;
    OwnedWeights::packed(packing, codes, scales)
}

/// The bytes of one of GGUF's blocks.
pub(crate) fn block_bytes(packing: Packing) -> usize {
    packing.parts().iter().map(|(dtype, count)| dtype.size() * count).sum()
}

/// GGUF's blocks, as their codes and their scales.
fn split_blocks(packing: Packing, blocks: &[u8]) -> [Vec<u8>; 2] {
    let ([(_, length), _], [mut all_codes, mut all_scales]) =
        (packing.parts(), [Vec::with_capacity(blocks.len()), Vec::new()]);
    for block in blocks.chunks_exact(block_bytes(packing)) {
        let (codes, scales) = match packing {
            Packing::Q6K => block.split_at(length),
            _ => (&block[block.len() - length..], &block[..block.len() - length]),
        };
        if packing == Packing::Mxfp4 {
            // GGUF has the first 16 codes in the low nibbles.
            all_codes.extend(codes.chunks(2).map(|two| two[0] & 0x0f | two[1] << 4));
            all_codes.extend(codes.chunks(2).map(|two| two[0] >> 4 | two[1] & 0xf0));
        } else {
            all_codes.extend(codes);
        }
        all_scales.extend(scales);
    }
    [all_codes, all_scales]
}

/// Those of one matrix as f32, for each `step` rows and 128 columns.
fn fp8_scales(
    piece: &Piece,
    scales: &Scales,
    index: usize,
    [rows, columns]: [usize; 2],
    step: usize,
) -> Result<Vec<u8>> {
    let (Scales { stored, block, period }, bytes) = (scales, scales.stored.map(index, piece.matrices)?);
    let value = |at: usize| match stored.encoding {
        Encoding::Plain(DType::F32) => f32::from_le_bytes(bytes.as_chunks().0[at]),
        Encoding::Plain(DType::F16) => f16::from_le_bytes(bytes.as_chunks().0[at]).to_f32(),
        Encoding::Plain(DType::BF16) => bf16::from_le_bytes(bytes.as_chunks().0[at]).to_f32(),
        _ => f32::from_bits((u32::from(bytes[at]) << 23).max(1 << 22)),
    };
    let of_row = |row: usize| {
        let first =
            (row / period * period.div_ceil(block[0]) + row % period / block[0]) * columns.div_ceil(block[1]);
        (0..columns).step_by(FP8_BLOCK).flat_map(move |column| value(first + column / block[1]).to_le_bytes())
    };
    Ok((0..rows).step_by(step).flat_map(of_row).collect())
}
