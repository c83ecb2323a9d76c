//! What a kernel needs of a quantised format: its decoder, its codebook, and aligned memory.

use std::collections::BTreeSet;

use moe_core::internal::{Format, for_each_format};
use moe_core::{Packed, Result, Weights};

use super::repack::with_repacked_format;
use crate::Cuda;
use crate::jit::{Program, Source, source};
use crate::ops::arguments::{Arguments, Matrix, byte_stride};

pub(super) const DECODER_HEADER: Source = source!("formats/decoder.cuh");

macro_rules! decoder_files {
    ($($format:ident $name:ident),*) => {
        /// The file that defines a struct with the name of `format`.
        fn decoder_file(format: Format) -> Source {
            match format {
                $(Format::$format => source!(concat!("formats/", stringify!($name), ".cuh")),)*
            }
        }
    };
}
for_each_format!(decoder_files);

/// Whether formats/codebook.cuh reads this format's codebook. IQ4's has one entry for each value of a nibble instead.
pub(super) fn has_codebook_of_ranks(format: Format) -> bool {
    format.row().codebook.len() > 16
}

/// Each value as a nibble: its rank among the distinct ones.
fn ranks(codebook: &[u8]) -> Vec<u8> {
    let levels = BTreeSet::from_iter(codebook.iter().map(|value| value.cast_signed()));
    assert!(levels.len() <= 8, "a byte permute selects among eight");
    let rank = |value: u8| levels.range(..value.cast_signed()).count() as u8;
    codebook.as_chunks().0.iter().map(|&[low, high]| rank(low) | rank(high) << 4).collect()
}

/// Sets `WeightFormat`, and checks it against the core's table.
pub(super) fn with_format(mut program: Program, format: Format) -> Program {
    let codebook = format.row().codebook;
    if has_codebook_of_ranks(format) {
        program = program.set_table("CODEBOOK", &ranks(codebook));
    } else if !codebook.is_empty() {
        program = program.set_table("CODEBOOK", codebook);
    }
    // One format's file may build on another's.
    let decoders = Vec::from_iter(Format::ALL.iter().copied().map(decoder_file));
    program
        .headers(&[source!("formats/codebook.cuh"), source!("formats/fields.cuh")])
        .headers(&decoders)
        .set_type("WeightFormat", decoder_file(format), &format!("{format:?}"))
        .expect("WeightFormat::BLOCK", format.block())
        .expect("WeightFormat::CODE_BYTES", format.code_bytes())
        .expect("WeightFormat::SCALE_BYTES", format.scale_bytes())
        .expect("WeightFormat::SCALE_HEADER_BYTES", format.scale_header_bytes())
        .expect("WeightFormat::RAGGED_ROWS", has_ragged_rows(format).into())
}

/// [`with_format`] for weights that may be repacked.
pub(super) fn with_layout(program: Program, format: Format, is_repacked: bool) -> Program {
    if is_repacked {
        with_repacked_format(program, "WeightFormat", format)
    } else {
        with_format(program, format)
    }
}

/// Whether rows of this format may start at any address. In the others, each block is as aligned as its decoder needs.
pub(super) fn has_ragged_rows(format: Format) -> bool {
    format.alignment()[0] == 1
}

/// Quantised weights as the kernels find their rows.
pub(super) struct StoredWeights {
    pub format: Format,
    pub is_repacked: bool,
    /// The codes and the scales. Repacked weights have both in the first.
    pub planes: [Matrix; 2],
    /// For each plane, the bytes from one matrix to the next.
    pub matrix_strides: [i64; 2],
    pub rows_per_scale_log2: i32,
}

impl StoredWeights {
    pub fn new(arguments: Arguments<'_>, weights: Weights<'_, Cuda>) -> Result<Self> {
        match weights {
            Weights::Packed(packed) => Ok(Self {
                format: Format::of(packed.packing()),
                is_repacked: false,
                planes: planes(arguments, packed)?,
                matrix_strides: [packed.codes(), packed.scales()].map(|plane| byte_stride(plane, 0)),
                rows_per_scale_log2: packed.rows_per_scale().ilog2() as i32,
            }),
            Weights::Repacked(repacked) => {
                let (bytes, [_, rows, _]) = (repacked.bytes(), repacked.stored_shape());
                let row_stride = (bytes.shape()[1] / rows) as i64;
                Ok(Self {
                    format: Format::of(repacked.packing()),
                    is_repacked: true,
                    planes: [Matrix { row_stride, ..arguments.matrix("weights", bytes)? }, Matrix::default()],
                    matrix_strides: [rows as i64 * row_stride, 0],
                    rows_per_scale_log2: 0,
                })
            }
            _ => Err(arguments.unsupported("these weights")),
        }
    }
}

/// The codes and the scales, if they are as aligned as the decoders need.
pub(super) fn planes(arguments: Arguments<'_>, packed: Packed<'_, Cuda>) -> Result<[Matrix; 2]> {
    let planes = [arguments.matrix("weights", packed.codes())?, arguments.matrix("scales", packed.scales())?];
    // The core checked the offsets, but a caller's own memory may start anywhere.
    let alignments = Format::of(packed.packing()).alignment();
    for ((name, plane), alignment) in ["codes", "scales"].into_iter().zip(planes).zip(alignments) {
        if !plane.data.is_multiple_of(alignment as u64) && packed.codes().layout().element_count() > 0 {
            return Err(
                arguments.unsupported(&format!("`{name}` whose address is not a multiple of {alignment}"))
            );
        }
    }
    Ok(planes)
}
