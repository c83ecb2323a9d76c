//! MXFP4 and NVFP4 in safetensors: E2M1 codes, low nibble first, and a scale of one byte for each block.
//!
//! NVFP4 also has a global scale for each tensor. We keep a copy with each row, so that gate and up can be joined.

use moe_core::internal::Format;
use moe_core::{DType, Result};

use super::shuffle::transpose;
use super::{Expected, Planes, fp8};
use crate::container::{BlockTensors, Encoding, StoredTensor};

/// Whose names the tensors have.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fp4Layout {
    GptOss,
    CompressedMxfp4,
    /// DeepSeek-V4's MXFP4. Its tensors have the names of FP8's, and its codes are declared as i8.
    DeepSeek,
    /// The weights are divided by the global scale.
    CompressedNvfp4,
    /// The weights are multiplied by the global scale.
    ModeloptNvfp4,
}

impl Fp4Layout {
    pub(super) fn format(self) -> Format {
        match self {
            Self::GptOss | Self::CompressedMxfp4 | Self::DeepSeek => Format::Mxfp4,
            Self::CompressedNvfp4 | Self::ModeloptNvfp4 => Format::Nvfp4,
        }
    }

    pub(super) fn name_of_codes(self, name: &str) -> String {
        match self {
            Self::GptOss => format!("{name}_blocks"),
            Self::CompressedMxfp4 | Self::CompressedNvfp4 => format!("{name}_packed"),
            Self::DeepSeek | Self::ModeloptNvfp4 => name.into(),
        }
    }

    /// The names of the blocks' scales and of the global scale, for the weights called `name`.
    fn names_of_scales(self, tensors: &BlockTensors, name: &str) -> (String, Option<String>) {
        let (of_blocks, global) = match self {
            Self::DeepSeek => return (fp8::name_of_scales(tensors, name, fp8::BLOCK_SUFFIX), None),
            Self::GptOss => ("_scales", None),
            Self::CompressedMxfp4 => ("_scale", None),
            Self::CompressedNvfp4 => ("_scale", Some("_global_scale")),
            Self::ModeloptNvfp4 if name.ends_with(".weight") => ("_scale", Some("_scale_2")),
            Self::ModeloptNvfp4 => ("_weight_scale", Some("_weight_scale_2")),
        };
        (format!("{name}{of_blocks}"), global.map(|suffix| format!("{name}{suffix}")))
    }
}

#[derive(Clone)]
pub(crate) struct Scales {
    layout: Fp4Layout,
    expected: Expected,
    of_blocks: StoredTensor,
    /// One for all the matrices, one for each, or one for each gate and each up projection.
    global: Option<StoredTensor>,
}

impl Scales {
    /// Checks the `codes` of the weights called `name`, and takes their scales from `tensors`.
    pub(super) fn take(
        tensors: &mut BlockTensors,
        name: &str,
        codes: &StoredTensor,
        mut expected: Expected,
        layout: Fp4Layout,
    ) -> Result<Self> {
        let (format, [matrices, rows, columns]) = (layout.format(), expected.shape);
        let (of_blocks, global) = layout.names_of_scales(tensors, name);
        let of_blocks = tensors.take(&of_blocks)?;
        let global = global.map(|name| tensors.take(&name)).transpose()?;

        let (bytes, blocks) = ([Encoding::Plain(DType::U8), Encoding::E8M0], columns / format.block());
        let signed = [Encoding::I8, Encoding::Plain(DType::U8)];
        codes.expect_encoding(if layout == Fp4Layout::DeepSeek { &signed } else { &bytes })?;
        expected.check_blocks(codes, format)?;
        if layout == Fp4Layout::GptOss {
            // Its quantised matrices are not transposed, although its dense ones are.
            expected.is_transposed = false;
            codes.expect_shape(&[matrices, rows, blocks, format.code_bytes()])?;
        } else {
            expected.check_each(codes, [rows, columns / 2])?;
        }
        expected.check_each(&of_blocks, [rows, blocks])?;
        match &global {
            None => of_blocks.expect_encoding(&bytes)?,
            Some(global) => {
                of_blocks.expect_encoding(&[Encoding::Plain(DType::F8E4M3)])?;
                global.expect_dense()?;
                if !(global.has_shape(&[]) || expected.has_gate_and_up && global.has_shape(&[matrices, 2])) {
                    global.expect_shape(&[matrices])?;
                }
            }
        }
        Ok(Self { layout, expected, of_blocks, global })
    }

    pub(super) fn format(&self) -> Format {
        self.layout.format()
    }

    pub(super) fn stored_bytes(&self) -> usize {
        self.global.iter().chain([&self.of_blocks]).map(|tensor| tensor.bytes.len()).sum()
    }

    /// Matrix number `index`, whose stored codes are `codes`.
    pub(super) fn read(&self, codes: &[u8], index: usize) -> Result<Planes> {
        let Expected { shape: [matrices, rows, columns], is_transposed, .. } = self.expected;
        let by_rows = |bytes: &[u8]| if is_transposed { transpose(bytes, rows) } else { bytes.to_vec() };
        let (codes, of_blocks) = (by_rows(codes), by_rows(&self.of_blocks.map(index, matrices)?));
        let Some(global) = &self.global else { return Ok(Planes { codes, scales: of_blocks }) };

        let globals =
            if global.has_shape(&[]) { global.floats(0, 1) } else { global.floats(index, matrices) }?;
        let (length, mut scales) = (self.format().scale_row_length(columns), Vec::new());
        for (row, own) in of_blocks.chunks(columns / self.format().block()).enumerate() {
            let global = globals[row * globals.len() / rows];
            let factor = if self.layout == Fp4Layout::CompressedNvfp4 { global.recip() } else { global };
            scales.extend(factor.to_le_bytes());
            scales.extend(own);
            scales.resize((row + 1) * length, 0);
        }
        Ok(Planes { codes, scales })
    }
}
