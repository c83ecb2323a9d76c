//! Finding the decoder of a weight format, which is the file of its name in `shaders/formats`.

use moe_core::internal::{Format, for_each_format};

use super::{Constant, Source, sources};

macro_rules! decoder_files {
    ($($variant:ident $name:ident),*) => {
        fn decoder_file(format: Format) -> Source {
            match format {
                $(Format::$variant => Source {
                    name: concat!("formats/", stringify!($name)),
                    text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/shaders/formats/", stringify!($name), ".wgsl")),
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

    /// Whether every block of codes starts on a multiple of 16 bytes, so that a load can take four words.
    pub fn loads_quads(self) -> bool {
        self.format.code_bytes().is_multiple_of(16)
    }

    pub fn sources(self) -> Vec<Source> {
        [&[self.file][..], sources!["matmul/decoder", "matmul/weights_quantized"]].concat()
    }

    /// Whether the format's file replaces matmul/gemv_step.wgsl.
    pub fn has_own_gemv(self) -> bool {
        self.file.text.contains("\nfn gemv_dot(")
    }

    pub fn constants(self, codes_in_quads: bool) -> [(&'static str, Constant); 5] {
        let (format, number) = (self.format, |value: usize| Constant::Number(value as u32));
        [
            ("BLOCK", number(format.block())),
            ("CODE_BYTES", number(format.code_bytes())),
            ("SCALE_BYTES", number(format.scale_bytes())),
            ("SCALE_ELEMENT_BYTES", number(format.row().scales.0.size())),
            ("CODES_IN_QUADS", codes_in_quads.into()),
        ]
    }
}
