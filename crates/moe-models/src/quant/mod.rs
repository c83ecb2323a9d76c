//! Quantised weights: finding their tensors, and rearranging them into the two planes of a [`Format`].
//!
//! The config gives each module a [`Scheme`], and each kind of scheme has a file here and a variant of [`Storage`].
//! `round` quantises dense weights instead.

mod config;
mod fp4;
mod fp8;
pub(crate) mod gguf;
mod integer;
pub(crate) mod round;
pub(crate) mod shuffle;

use moe_core::internal::{Format, gguf_planes};
use moe_core::{DType, Result, bf16};

use crate::container::{BlockTensors, Encoding, StoredTensor};
pub(crate) use config::{ModeloptFile, Quantization};

/// What reports call the weights of [`Storage::Decoded`].
const DECODED: &str = "mxfp8 as bf16";

/// The matrices that one name should hold.
#[derive(Clone, Copy)]
pub(crate) struct Expected {
    /// `[matrices, outputs, inputs]`.
    pub shape: [usize; 3],
    /// Whether the family stores its matrices `[inputs, outputs]`.
    pub is_transposed: bool,
    /// Whether the gate's rows are followed by the up projection's.
    pub has_gate_and_up: bool,
}

impl Expected {
    /// Checks a tensor that has one element for each weight.
    pub fn check(self, tensor: &StoredTensor) -> Result<()> {
        self.check_each(tensor, [self.shape[1], self.shape[2]])
    }

    /// Checks a tensor that has `[rows, columns]` elements for each matrix, and is transposed if the matrices are.
    fn check_each(self, tensor: &StoredTensor, [rows, columns]: [usize; 2]) -> Result<()> {
        let matrices = self.shape[0];
        let stored = if self.is_transposed { [matrices, columns, rows] } else { [matrices, rows, columns] };
        tensor.expect_shape(&stored[usize::from(matrices == 1)..])
    }

    /// Checks that the rows of `codes` are whole blocks of `format`.
    fn check_blocks(self, codes: &StoredTensor, format: Format) -> Result<()> {
        let (length, columns) = (format.block(), self.shape[2]);
        match columns.is_multiple_of(length) {
            true => Ok(()),
            false => {
                Err(codes.wrong(&format!("has blocks of {length}, but the config implies rows of {columns}")))
            }
        }
    }
}

/// How a config says that a module's weights are quantised.
#[derive(Clone)]
pub(crate) enum Scheme {
    Fp8(fp8::Fp8Scheme),
    Fp4(fp4::Fp4Layout),
    Integer(integer::IntegerScheme),
    /// One that we cannot read, and why.
    Unknown(String),
}

impl Scheme {
    /// The name of the format in memory of these matrices and their bytes, or why there is none.
    pub fn memory(&self, shape: [usize; 3], is_transposed: bool) -> Result<(&'static str, f64), &str> {
        let [matrices, rows, columns] = shape.map(|extent| extent as f64);
        let (format, rows_per_scale) = match self {
            Self::Fp8(scheme) => match scheme.rows_per_scale(shape, is_transposed) {
                Some(rows_per_scale) => (Format::Fp8, rows_per_scale),
                None => return Ok((DECODED, matrices * rows * columns * size_of::<bf16>() as f64)),
            },
            Self::Fp4(layout) => (layout.format(), 1),
            Self::Integer(scheme) => (scheme.format(shape[2]), 1),
            Self::Unknown(cause) => return Err(cause),
        };
        let codes = columns * format.code_bytes() as f64 / format.block() as f64;
        let scales = (format.scale_row_length(shape[2]) * format.row().scales.0.size()) as f64;
        Ok((format.name(), matrices * rows * (codes + scales / rows_per_scale as f64)))
    }
}

/// How a tensor of codes is stored, with the other tensors that it needs.
#[derive(Clone)]
pub(crate) enum Storage {
    GgufBlocks(Format),
    Fp8(fp8::Scales),
    /// MXFP8, which is dense in memory.
    Decoded(fp8::Scales),
    Fp4(fp4::Scales),
    Integer(Box<integer::Groups>),
}

/// The bytes of one matrix, as [`moe_core::Packed`] takes them.
pub(crate) struct Planes {
    pub codes: Vec<u8>,
    pub scales: Vec<u8>,
}

/// The names that the codes of the weights called `name` have, in one scheme or another.
fn names_of_codes(name: &str) -> [String; 4] {
    [format!("{name}_blocks"), format!("{name}_packed"), sibling(name, "qweight"), name.into()]
}

/// The name of the tensor `other` in the module of the weights called `name`.
fn sibling(name: &str, other: &str) -> String {
    format!("{}.{other}", name.strip_suffix(".weight").unwrap_or(name))
}

/// Takes the weights called `name` from `block`: their values, and how those are stored if they are quantised.
pub(crate) fn take_weights(
    block: &mut BlockTensors,
    name: &str,
    expected: Expected,
    quantization: &Quantization,
) -> Result<(StoredTensor, Option<Storage>)> {
    let [blocks_name, ..] = &names_of_codes(name);
    let found = names_of_codes(name).into_iter().find(|name| block.contains(name));
    let found = found.as_deref().unwrap_or(name);
    let values = block.take(found)?;
    if found == name && values.is_dense() {
        return expected.check(&values).map(|()| (values, None));
    }
    if let Encoding::GgufBlocks(format) = values.encoding {
        expected.check(&values).and_then(|()| expected.check_blocks(&values, format))?;
        return Ok((values, Some(Storage::GgufBlocks(format))));
    }

    // These two have names of their own, and so need no settings.
    let (gpt_oss, block_fp8) = (Scheme::Fp4(fp4::Fp4Layout::GptOss), Scheme::Fp8(fp8::Fp8Scheme::default()));
    let has_block_scales =
        values.encoding == Encoding::Plain(DType::F8E4M3) && block.contains(&format!("{name}_scale_inv"));
    let scheme = match quantization.scheme(&block.whole_name(name)) {
        _ if found == blocks_name => &gpt_oss,
        Some(scheme) => scheme,
        None if has_block_scales => &block_fp8,
        None => {
            let known = format!("one of GGUF's {}", gguf::format_names());
            let described = "a format that `quantization_config` or hf_quant_config.json describes";
            return Err(values.wrong_type(&format!("f32, f16, bf16, {described}, or {known}")));
        }
    };
    let expect_name = |own: &str| match found == own {
        true => Ok(()),
        false => Err(values.wrong(&format!("does not fit the config, by which it would be `{own}`"))),
    };
    let storage = match scheme {
        Scheme::Fp8(scheme) => {
            expect_name(name)?;
            let scales = fp8::Scales::take(block, name, &values, expected, *scheme)?;
            if scales.has_short_blocks() { Storage::Decoded(scales) } else { Storage::Fp8(scales) }
        }
        Scheme::Fp4(layout) => {
            expect_name(&layout.name_of_codes(name))?;
            Storage::Fp4(fp4::Scales::take(block, name, &values, expected, *layout)?)
        }
        Scheme::Integer(scheme) => {
            expect_name(&scheme.layout.name_of_codes(name))?;
            Storage::Integer(integer::Groups::take(block, name, &values, expected, *scheme)?.into())
        }
        Scheme::Unknown(cause) => return Err(values.unsupported(&format!("is quantised, and {cause}"))),
    };
    Ok((values, Some(storage)))
}

/// Whether `has_tensor` finds the weights called `name`, in any way of storing them.
pub(crate) fn has_weights(name: &str, has_tensor: impl Fn(&str) -> Result<bool>) -> Result<bool> {
    names_of_codes(name).iter().try_fold(false, |found, name| Ok(found || has_tensor(name)?))
}

impl Storage {
    /// In memory. None if the weights are dense there.
    pub fn format(&self) -> Option<Format> {
        match self {
            Self::GgufBlocks(format) => Some(*format),
            Self::Fp8(_) => Some(Format::Fp8),
            Self::Decoded(_) => None,
            Self::Fp4(scales) => Some(scales.format()),
            Self::Integer(groups) => Some(groups.format()),
        }
    }

    pub fn format_name(&self) -> &'static str {
        self.format().map_or(DECODED, Format::name)
    }

    /// The bytes on disk of `codes` and the tensors that go with them, or in memory if they are decoded.
    pub fn bytes(&self, codes: &StoredTensor) -> usize {
        let others = match self {
            Self::GgufBlocks(..) => 0,
            Self::Fp8(scales) => scales.stored_bytes(),
            Self::Decoded(_) => return codes.bytes.len() * size_of::<bf16>(),
            Self::Fp4(scales) => scales.stored_bytes(),
            Self::Integer(groups) => groups.stored_bytes(),
        };
        codes.bytes.len() + others
    }

    /// How many rows may share one row of scales in memory.
    pub fn rows_per_scale(&self) -> usize {
        if let Self::Fp8(scales) = self { scales.rows_per_scale() } else { 1 }
    }

    /// The input that each column of [`read`](Self::read)'s matrix multiplies, unless they are in order.
    pub fn column_order(&self, index: usize) -> Result<Option<Vec<usize>>> {
        if let Self::Integer(groups) = self { Ok(groups.sorted_columns(index)?.order) } else { Ok(None) }
    }

    /// Matrix number `index` of the `matrices` in `codes`, with a row of scales for each `rows_per_scale` rows.
    pub fn read(
        &self,
        codes: &StoredTensor,
        index: usize,
        matrices: usize,
        rows_per_scale: usize,
    ) -> Result<Planes> {
        let codes = codes.map(index, matrices)?;
        match self {
            Self::GgufBlocks(format) => {
                let [codes, scales] = gguf_planes(*format, &codes);
                Ok(Planes { codes, scales })
            }
            Self::Fp8(scales) => scales.read(&codes, index, rows_per_scale),
            Self::Decoded(_) => unreachable!("it has no format, and so no planes"),
            Self::Fp4(scales) => scales.read(&codes, index),
            Self::Integer(groups) => groups.read(&codes, index),
        }
    }
}
