//! Finding the decoder of a weight format, which is the file of its name in `shaders/formats`.

use std::array;

use moe_core::internal::{Format, for_each_format};

use super::{Constant, Source, sources};
use crate::runtime::codebooks;

/// Formats that differ only in the size of a block share a file.
macro_rules! decoder_name {
    (int4_g32) => {
        "int4"
    };
    (int8_g32) => {
        "int8"
    };
    ($name:ident) => {
        stringify!($name)
    };
}

macro_rules! decoder_files {
    ($($variant:ident $name:ident),*) => {
        fn decoder_file(format: Format) -> Source {
            match format {
                $(Format::$variant => Source {
                    name: concat!("formats/", decoder_name!($name)),
                    text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/shaders/formats/", decoder_name!($name), ".wgsl")),
                },)*
            }
        }
    };
}
for_each_format!(decoder_files);

/// The weights that a decoder yields at a time.
pub(crate) const DECODED_WEIGHTS: usize = 16;

const _: () = {
    let mut index = 0;
    while index < Format::ALL.len() {
        let format = Format::ALL[index];
        assert!(format.block().is_multiple_of(DECODED_WEIGHTS), "a decoder cannot span two blocks");
        assert!(format.code_bytes().is_multiple_of(4), "a decoder loads codes in words");
        index += 1;
    }
};

/// What a shader needs to read weights of one format. See matmul/decoder.wgsl.
#[derive(Clone, Copy)]
pub(crate) struct Decoder {
    pub format: Format,
    pub(super) file: Source,
}

impl Decoder {
    pub fn of(format: Format) -> Self {
        Self { format, file: decoder_file(format) }
    }

    /// Whether it reads the texture of codebooks.
    pub fn has_large_codebook(self) -> bool {
        codebooks::first_row(self.format).is_some()
    }

    fn small_codebook(self) -> Option<[u32; 4]> {
        let bytes: &[u8; codebooks::SMALL_BYTES] = self.format.row().codebook.try_into().ok()?;
        Some(array::from_fn(|word| u32::from_le_bytes(bytes.as_chunks().0[word])))
    }

    /// Whether a load takes four words, for which every block of codes must start on a multiple of 16 bytes. Sixteen
    /// weights of a large codebook are a few scattered fields, so those are loaded by word.
    pub fn loads_quads(self) -> bool {
        self.format.code_bytes().is_multiple_of(16) && !self.has_large_codebook()
    }

    /// Whether the scales of a block are one quad of words.
    pub fn loads_scale_quads(self) -> bool {
        self.format.scale_bytes() == 16 && self.format.scale_header_bytes() == 0
    }

    pub fn sources(self) -> Vec<Source> {
        let mut all = vec![self.file];
        all.extend(sources!["matmul/decoder", "matmul/weights_quantized"]);
        if self.format.row().gguf.is_some() {
            all.extend(sources!["formats/common/gguf"]);
        }
        if self.has_large_codebook() {
            all.extend(sources!["formats/common/large_codebook"]);
        }
        if self.small_codebook().is_some() {
            all.extend(sources!["formats/common/small_codebook"]);
        }
        all
    }

    /// Whether the format's file replaces matmul/gemv_step.wgsl.
    pub fn has_own_gemv(self) -> bool {
        self.file.text.contains("\nfn gemv_dot(")
    }

    /// A plane that is bound in quads is one of words.
    pub fn constants(self, [codes_in_quads, scales_in_quads]: [bool; 2]) -> Vec<(&'static str, Constant)> {
        let (format, number) = (self.format, |value: usize| Constant::Number(value as u32));
        let mut all = vec![
            ("BLOCK", number(format.block())),
            ("CODE_BYTES", number(format.code_bytes())),
            ("SCALE_BYTES", number(format.scale_bytes())),
            ("SCALE_HEADER_BYTES", number(format.scale_header_bytes())),
            ("SCALE_ELEMENT_BYTES", number(if scales_in_quads { 4 } else { format.row().scales.0.size() })),
            ("CODES_IN_QUADS", codes_in_quads.into()),
            ("SCALES_IN_QUADS", scales_in_quads.into()),
        ];
        if let Some(row) = codebooks::first_row(format) {
            all.extend([("CODEBOOK_ROW", number(row)), ("CODEBOOK_WIDTH", number(codebooks::WIDTH))]);
        }
        all.extend(self.small_codebook().map(|words| ("CODEBOOK", Constant::Quad(words))));
        all
    }
}
