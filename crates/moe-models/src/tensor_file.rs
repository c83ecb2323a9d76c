//! One safetensors file.

use std::fs::File;
use std::path::{Path, PathBuf};

use memmap2::{Mmap, MmapOptions};
use moe_core::{Backend, DType, Result, Tensor, convert};
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use crate::json::{refuse_lfs_pointer, require_regular_file};
use crate::{file_error, unsupported};

/// A safetensors file whose header has been read and checked against its length.
pub struct TensorFile {
    path: PathBuf,
    file: File,
    data_start: usize,
    metadata: Metadata,
}

impl TensorFile {
    /// Reads the header alone.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        require_regular_file(path)?;
        let file = File::open(path).map_err(|error| file_error(path, error))?;
        // SAFETY: the crate's documentation asks that files do not change while they are in use.
        let bytes = unsafe { Mmap::map(&file) }.map_err(|error| file_error(path, error))?;
        refuse_lfs_pointer(path, &bytes)?;
        let (header_bytes, metadata) = SafeTensors::read_metadata(&bytes).map_err(|error| match error {
            SafeTensorError::MetadataIncompleteBuffer | SafeTensorError::InvalidHeaderLength => file_error(
                path,
                format!(
                    "its {} bytes are not what its header promises; was the download cut off?",
                    bytes.len()
                ),
            ),
            error => file_error(path, format!("it is not a safetensors file: {error}")),
        })?;
        Ok(Self { path: path.into(), file, data_start: size_of::<u64>() + header_bytes, metadata })
    }

    /// Whether it has a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.metadata.info(name).is_some()
    }

    /// The float tensor `name` on `device`, converted to `dtype`.
    pub fn load<B: Backend>(&self, device: &B, name: &str, dtype: DType) -> Result<Tensor<B>> {
        let stored = self.load_as_stored(device, name)?;
        if stored.dtype() == dtype { Ok(stored) } else { convert(device, &stored, dtype) }
    }

    pub(crate) fn load_as_stored<B: Backend>(&self, device: &B, name: &str) -> Result<Tensor<B>> {
        let (dtype, info) = (self.dtype(name)?, self.info(name)?);
        let (start, end) = info.data_offsets;
        let mut options = MmapOptions::new();
        options.offset((self.data_start + start) as u64).len(end - start).no_reserve_swap();
        // SAFETY: as in `open`. The mapping is private, so writing to it does not reach the file.
        let bytes = unsafe { options.map_copy(&self.file) }.map_err(|error| file_error(&self.path, error))?;
        if info.dtype == Dtype::F64 {
            let values: Vec<f32> =
                bytes.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes) as f32).collect();
            return Tensor::from_slice(device, &values, &info.shape);
        }
        Tensor::adopt(device, dtype, bytes, &info.shape)
    }

    /// The dtype that `name` is loaded in before any conversion.
    pub(crate) fn dtype(&self, name: &str) -> Result<DType> {
        match self.info(name)?.dtype {
            Dtype::F32 | Dtype::F64 => Ok(DType::F32),
            Dtype::F16 => Ok(DType::F16),
            Dtype::BF16 => Ok(DType::BF16),
            Dtype::F8_E4M3 => Ok(DType::F8E4M3),
            Dtype::F8_E5M2 => Ok(DType::F8E5M2),
            other => {
                Err(unsupported(&self.path, format!("the tensor `{name}` is {other}, expected a float type")))
            }
        }
    }

    /// Checks that `name` is a plain weight of this shape, and returns its dtype.
    pub(crate) fn expect_weight(&self, name: &str, shape: &[usize]) -> Result<DType> {
        let (dtype, stored) = (self.dtype(name)?, &self.info(name)?.shape);
        if dtype.size() == 1 {
            return Err(unsupported(
                &self.path,
                format!("the tensor `{name}` is quantised to {dtype}, which is not supported"),
            ));
        }
        if stored != shape {
            return Err(file_error(
                &self.path,
                format!("the tensor `{name}` has shape {stored:?}, but config.json implies {shape:?}"),
            ));
        }
        Ok(dtype)
    }

    fn info(&self, name: &str) -> Result<&TensorInfo> {
        self.metadata
            .info(name)
            .ok_or_else(|| file_error(&self.path, format!("the tensor `{name}` is missing")))
    }
}
