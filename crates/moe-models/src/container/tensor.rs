//! A tensor as a file holds it, in either container.

use std::ops::Range;
use std::sync::Arc;

use memmap2::{Mmap, MmapMut};
use moe_core::internal::Format;
use moe_core::{Backend, DType, Error, Result, Tensor, bf16, f16};

use super::file::OpenFile;
use crate::error::{file_error, unsupported};

/// The element type of a stored tensor.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Encoding {
    /// A float dtype, or u8.
    Plain(DType),
    F64,
    I8,
    I32,
    I64,
    /// Powers of two, by their exponents.
    E8M0,
    /// GGUF's blocks, each with its codes and its scales.
    GgufBlocks(Format),
    /// A type that we cannot read, by its name.
    Other(String),
}

impl Encoding {
    fn name(&self) -> String {
        match self {
            Self::Plain(dtype) => dtype.to_string(),
            Self::F64 => "f64".into(),
            Self::I8 => "i8".into(),
            Self::I32 => "i32".into(),
            Self::I64 => "i64".into(),
            Self::E8M0 => "e8m0".into(),
            Self::GgufBlocks(format) => format.name().into(),
            Self::Other(name) => name.clone(),
        }
    }
}

/// Unless its encoding is `Other`, its bytes are as many as its shape needs.
#[derive(Clone)]
pub(crate) struct StoredTensor {
    pub file: Arc<OpenFile>,
    pub name: String,
    pub encoding: Encoding,
    pub shape: Vec<usize>,
    pub bytes: Range<usize>,
}

impl StoredTensor {
    pub fn wrong(&self, cause: &str) -> Error {
        file_error(&self.file.path, format!("the tensor `{}` {cause}", self.name))
    }

    pub fn unsupported(&self, cause: &str) -> Error {
        unsupported(&self.file.path, format!("the tensor `{}` {cause}", self.name))
    }

    pub fn wrong_type(&self, expected: &str) -> Error {
        self.unsupported(&format!("is {}, expected {expected}", self.format()))
    }

    pub fn format(&self) -> String {
        self.encoding.name()
    }

    /// An error names the first of `encodings`.
    pub fn expect_encoding(&self, encodings: &[Encoding]) -> Result<()> {
        if encodings.contains(&self.encoding) { Ok(()) } else { Err(self.wrong_type(&encodings[0].name())) }
    }

    pub fn expect_integers(&self) -> Result<()> {
        self.expect_encoding(&[Encoding::I32, Encoding::I64])
    }

    pub fn expect_dense(&self) -> Result<()> {
        if self.is_dense() { Ok(()) } else { Err(self.wrong_type("f32, f16 or bf16")) }
    }

    /// Axes of one element do not count, since writers differ on those.
    pub fn has_shape(&self, shape: &[usize]) -> bool {
        let long = |shape: &[usize]| shape.iter().copied().filter(|&extent| extent != 1).collect::<Vec<_>>();
        long(&self.shape) == long(shape)
    }

    pub fn expect_shape(&self, shape: &[usize]) -> Result<()> {
        match self.has_shape(shape) {
            true => Ok(()),
            false => {
                Err(self.wrong(&format!("has shape {:?}, but the config implies {shape:?}", self.shape)))
            }
        }
    }

    /// The dtype that it is loaded in, if it is of floats.
    pub fn float_dtype(&self) -> Option<DType> {
        match self.encoding {
            Encoding::Plain(dtype) => Some(dtype).filter(|dtype| dtype.is_float()),
            Encoding::F64 => Some(DType::F32),
            Encoding::I8
            | Encoding::I32
            | Encoding::I64
            | Encoding::E8M0
            | Encoding::GgufBlocks(..)
            | Encoding::Other(_) => None,
        }
    }

    /// Whether it holds floats that need no scales.
    pub fn is_dense(&self) -> bool {
        self.float_dtype().is_some_and(|dtype| dtype.size() > 1)
    }

    /// The `index`-th of `count` equal parts of its bytes. They are read only as they are touched.
    pub fn map(&self, index: usize, count: usize) -> Result<MmapMut> {
        self.map_parts(index..index + 1, count)
    }

    fn map_parts(&self, parts: Range<usize>, count: usize) -> Result<MmapMut> {
        let length = self.bytes.len() / count;
        self.file.map(self.bytes.start + parts.start * length, parts.len() * length)
    }

    /// The range `parts` of `count` equal parts, read-only.
    pub fn map_read_only(&self, parts: Range<usize>, count: usize) -> Result<Mmap> {
        let length = self.bytes.len() / count;
        self.file.map_read_only(self.bytes.start + parts.start * length, parts.len() * length)
    }

    /// The `index`-th of `count` equal parts of a tensor of scales. A u8 is taken as E8M0.
    pub fn floats(&self, index: usize, count: usize) -> Result<Vec<f32>> {
        let bytes = &self.map(index, count)?;
        Ok(match self.encoding {
            Encoding::Plain(DType::F32) => decode(bytes, f32::from_le_bytes),
            Encoding::Plain(DType::F16) => decode(bytes, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Encoding::Plain(DType::BF16) => decode(bytes, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            Encoding::F64 => decode(bytes, |bytes| f64::from_le_bytes(bytes) as f32),
            // The exponent 0 stands for 2^-127, which is subnormal in f32.
            Encoding::Plain(DType::U8) | Encoding::E8M0 => {
                decode(bytes, |[exponent]| f32::from_bits((u32::from(exponent) << 23).max(1 << 22)))
            }
            Encoding::Plain(_)
            | Encoding::I8
            | Encoding::I32
            | Encoding::I64
            | Encoding::GgufBlocks(..)
            | Encoding::Other(_) => {
                return Err(self.wrong_type("f32, f16, bf16 or e8m0"));
            }
        })
    }

    /// The same for a tensor of indices.
    pub fn integers(&self, index: usize, count: usize) -> Result<Vec<i64>> {
        self.expect_integers()?;
        let bytes = &self.map(index, count)?;
        Ok(match self.encoding == Encoding::I32 {
            true => decode(bytes, |bytes| i32::from_le_bytes(bytes).into()),
            false => decode(bytes, i64::from_le_bytes),
        })
    }

    /// The range `parts` of `count` equal parts, as floats of this shape.
    pub fn load<B: Backend>(
        &self,
        device: &B,
        parts: Range<usize>,
        count: usize,
        shape: &[usize],
    ) -> Result<Tensor<B>> {
        let dtype = self.float_dtype().ok_or_else(|| self.wrong_type("a float type"))?;
        let bytes = self.map_parts(parts, count)?;
        if self.encoding == Encoding::F64 {
            let values = decode(&bytes, |bytes| f64::from_le_bytes(bytes) as f32);
            return Tensor::from_slice(device, &values, shape);
        }
        Tensor::adopt(device, dtype, bytes, shape)
    }
}

fn decode<const SIZE: usize, T>(bytes: &[u8], element: impl Fn([u8; SIZE]) -> T) -> Vec<T> {
    bytes.as_chunks().0.iter().copied().map(element).collect()
}
