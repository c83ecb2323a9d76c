//! What a kernel needs of a quantised format: its decoder, its codebook, and aligned memory.

use moe_core::internal::{Format, for_each_format};
use moe_core::{Packed, Result};

use crate::Cuda;
use crate::jit::{Program, Source, source};
use crate::ops::arguments::{Arguments, Matrix};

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

/// Sets `WeightFormat`, and checks it against the core's table.
pub(super) fn with_format(mut program: Program, format: Format) -> Program {
    let codebook = format.row().codebook;
    if !codebook.is_empty() {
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

/// Whether rows of this format may start at any address. In the others, each block is as aligned as its decoder needs.
pub(super) fn has_ragged_rows(format: Format) -> bool {
    format.alignment()[0] == 1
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
