//! Quantised weights: finding their tensors, and rearranging them into the two planes of a [`Format`].
//!
//! No value changes. Each way of storing them has a file here and a variant of [`Storage`].

mod config;
mod fp8;
mod gguf;
mod mxfp4;

use moe_core::internal::{Format, GgufOrder};
use moe_core::{DType, Result};

use crate::container::{BlockTensors, Encoding, StoredTensor};
pub(crate) use config::Quantization;

/// The matrices that one name should hold.
#[derive(Clone, Copy)]
pub(crate) struct Expected {
    /// `[matrices, outputs, inputs]`.
    pub shape: [usize; 3],
    /// Whether matrices with one element for each weight are stored `[inputs, outputs]`.
    pub is_transposed: bool,
    /// Whether the rows hold both the gate and the up projection.
    pub has_gate_and_up: bool,
}

impl Expected {
    /// Checks a tensor that has one element for each weight.
    pub fn check(self, tensor: &StoredTensor) -> Result<()> {
        let [matrices, rows, columns] = self.shape;
        let stored = if self.is_transposed { [matrices, columns, rows] } else { self.shape };
        tensor.expect_shape(&stored[usize::from(matrices == 1)..])
    }
}

/// How a tensor of codes is stored, with the other tensors that it needs.
pub(crate) enum Storage {
    GgufBlocks(Format, GgufOrder),
    Fp8(fp8::Scales),
    Mxfp4 { scales: StoredTensor },
}

/// The bytes of one matrix, as [`moe_core::Packed`] takes them.
pub(crate) struct Planes {
    pub codes: Vec<u8>,
    pub scales: Vec<u8>,
}

/// Takes the weights called `name` from `block`: their values, and how those are stored if they are quantised.
pub(crate) fn take_weights(
    block: &mut BlockTensors,
    name: &str,
    expected: Expected,
    quantization: &Quantization,
) -> Result<(StoredTensor, Option<Storage>)> {
    if block.contains(&mxfp4::codes_name(name)) {
        return mxfp4::take(block, name, expected).map(|(codes, storage)| (codes, Some(storage)));
    }
    let values = block.take(name)?;
    let storage = match values.encoding {
        _ if values.is_dense() => expected.check(&values).map(|()| None)?,
        Encoding::GgufBlocks(format, order) if expected.shape[2].is_multiple_of(format.block()) => {
            expected.check(&values).map(|()| Some(Storage::GgufBlocks(format, order)))?
        }
        Encoding::Plain(DType::F8E4M3) => {
            Some(Storage::Fp8(fp8::Scales::take(block, name, &values, expected, quantization.scale_block)?))
        }
        Encoding::Plain(_)
        | Encoding::F64
        | Encoding::E8M0
        | Encoding::GgufBlocks(..)
        | Encoding::Other(_) => {
            return Err(
                values.wrong_type(&format!("f32, f16, bf16, FP8 with scales, {}", gguf::format_names()))
            );
        }
    };
    Ok((values, storage))
}

/// Whether `has_tensor` finds the weights called `name`, in any way of storing them.
pub(crate) fn has_weights(name: &str, has_tensor: impl Fn(&str) -> Result<bool>) -> Result<bool> {
    Ok(has_tensor(name)? || has_tensor(&mxfp4::codes_name(name))?)
}

impl Storage {
    pub fn format(&self) -> Format {
        match self {
            Self::GgufBlocks(format, _) => *format,
            Self::Fp8(_) => Format::Fp8,
            Self::Mxfp4 { .. } => Format::Mxfp4,
        }
    }

    /// The bytes on disk beside the tensor of codes.
    pub fn extra_bytes(&self) -> usize {
        match self {
            Self::GgufBlocks(..) => 0,
            Self::Fp8(fp8::Scales { stored: scales, .. }) | Self::Mxfp4 { scales } => scales.bytes.len(),
        }
    }

    /// How many rows may share one row of scales in memory.
    pub fn rows_per_scale(&self) -> usize {
        match self {
            Self::Fp8(scales) => scales.rows_per_scale(),
            Self::GgufBlocks(..) | Self::Mxfp4 { .. } => 1,
        }
    }

    /// Matrix number `index` of the `matrices` in `codes`, with a row of scales for each `rows_per_scale` rows.
    pub fn read(
        &self,
        codes: &StoredTensor,
        index: usize,
        matrices: usize,
        rows_per_scale: usize,
    ) -> Result<Planes> {
        let bytes = codes.map(index, matrices)?;
        Ok(match self {
            Self::GgufBlocks(format, order) => gguf::split_blocks(*format, *order, &bytes),
            Self::Fp8(scales) => {
                Planes { codes: bytes.to_vec(), scales: scales.read(index, rows_per_scale)? }
            }
            Self::Mxfp4 { scales } => {
                Planes { codes: bytes.to_vec(), scales: scales.map(index, matrices)?.to_vec() }
            }
        })
    }
}
