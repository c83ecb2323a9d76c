//! A tensor as a file holds it, in either format.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::{Mmap, MmapMut, MmapOptions};
use moe_core::{Backend, DType, Error, Packing, Result, Tensor};

use crate::json::{refuse_lfs_pointer, require_regular_file};
use crate::{file_error, unsupported};

pub(crate) struct OpenFile {
    pub path: PathBuf,
    file: File,
}

impl OpenFile {
    /// And all its bytes, to read a header from.
    pub fn new(path: &Path) -> Result<(Arc<Self>, Mmap)> {
        require_regular_file(path)?;
        let file = File::open(path).map_err(|error| file_error(path, error))?;
        // SAFETY: the crate's documentation asks that files do not change while they are in use.
        let bytes = unsafe { Mmap::map(&file) }.map_err(|error| file_error(path, error))?;
        refuse_lfs_pointer(path, &bytes)?;
        Ok((Arc::new(Self { path: path.into(), file }), bytes))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Encoding {
    /// A float dtype, or u8.
    Plain(DType),
    F64,
    /// Powers of two, by their exponents.
    E8M0,
    /// GGUF's blocks, each with its codes and its scales.
    Blocks(Packing),
    /// By its name.
    Other(String),
}

/// Its bytes lie within its file and, unless its encoding is another, are as many as its shape needs.
#[derive(Clone)]
pub(crate) struct Stored {
    pub file: Arc<OpenFile>,
    pub name: String,
    pub encoding: Encoding,
    pub shape: Vec<usize>,
    pub bytes: Range<usize>,
}

impl Stored {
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
            Encoding::Blocks(packing) => packing.to_string(),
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
            _ => None,
        }
    }

    /// The `index`-th of `count` equal parts of its bytes. They are read only as they are touched.
    pub fn map(&self, index: usize, count: usize) -> Result<MmapMut> {
        self.map_parts(index..index + 1, count)
    }

    fn map_parts(&self, parts: Range<usize>, count: usize) -> Result<MmapMut> {
        let (length, mut options) = (self.bytes.len() / count, MmapOptions::new());
        options
            .offset((self.bytes.start + parts.start * length) as u64)
            .len(parts.len() * length)
            .no_reserve_swap();
        // SAFETY: as in `OpenFile::new`. The mapping is private, so writing to it does not reach the file.
        unsafe { options.map_copy(&self.file.file) }.map_err(|error| file_error(&self.file.path, error))
    }

    /// Some of those parts as floats of this shape.
    pub fn load<B: Backend>(
        &self,
        device: &B,
        (parts, count): (Range<usize>, usize),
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

/// The tensors of all a checkpoint's files.
pub(crate) trait Tensors {
    fn names(&self) -> Vec<String>;

    fn contains(&self, name: &str) -> bool;

    fn get(&mut self, name: &str) -> Result<Stored>;
}

pub(crate) fn missing(path: &Path, name: &str) -> Error {
    file_error(path, format!("the tensor `{name}` is missing"))
}
