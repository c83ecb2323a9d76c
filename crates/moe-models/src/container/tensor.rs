//! A tensor as a file holds it, in either container.

use std::ops::Range;
use std::sync::Arc;

use memmap2::MmapMut;
use moe_core::internal::{Format, GgufOrder};
use moe_core::{Backend, DType, Error, Result, Tensor};

use super::file::OpenFile;
use crate::error::{file_error, unsupported};

/// The element type of a stored tensor.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Encoding {
    /// A float dtype, or u8.
    Plain(DType),
    F64,
    /// Powers of two, by their exponents.
    E8M0,
    /// GGUF's blocks, each with its codes and its scales.
    GgufBlocks(Format, GgufOrder),
    /// A type that we cannot read, by its name.
    Other(String),
}

/// Its bytes lie within its file and, unless its encoding is `Other`, are as many as its shape needs.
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

    pub fn wrong_type(&self, expected: &str) -> Error {
        unsupported(
            &self.file.path,
            format!("the tensor `{}` is {}, expected {expected}", self.name, self.format()),
        )
    }

    pub fn format(&self) -> String {
        match &self.encoding {
            Encoding::Plain(dtype) => dtype.to_string(),
            Encoding::F64 => "f64".into(),
            Encoding::E8M0 => "e8m0".into(),
            Encoding::GgufBlocks(format, _) => format.name().into(),
            Encoding::Other(name) => name.clone(),
        }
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
            Encoding::E8M0 | Encoding::GgufBlocks(..) | Encoding::Other(_) => None,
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
            let values: Vec<f32> =
                bytes.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes) as f32).collect();
            return Tensor::from_slice(device, &values, shape);
        }
        Tensor::adopt(device, dtype, bytes, shape)
    }
}
