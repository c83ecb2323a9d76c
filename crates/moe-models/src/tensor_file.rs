//! One safetensors file.

use std::path::Path;
use std::sync::Arc;

use moe_core::{Backend, DType, Result, Tensor, convert};
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use crate::file_error;
use crate::stored::{Encoding, OpenFile, Stored, missing};

/// A safetensors file whose header has been read and checked against its length.
pub struct TensorFile {
    file: Arc<OpenFile>,
    data_start: usize,
    metadata: Metadata,
}

impl TensorFile {
    /// Reads the header alone.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (file, bytes) = OpenFile::new(path)?;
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
        Ok(Self { file, data_start: size_of::<u64>() + header_bytes, metadata })
    }

    /// Whether it has a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.metadata.info(name).is_some()
    }

    /// The float tensor `name` on `device`, converted to `dtype`.
    pub fn load<B: Backend>(&self, device: &B, name: &str, dtype: DType) -> Result<Tensor<B>> {
        let stored = self.stored(name)?;
        let own = stored.load(device, (0..1, 1), &stored.shape)?;
        if own.dtype() == dtype { Ok(own) } else { convert(device, &own, dtype) }
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.metadata.offset_keys()
    }

    pub(crate) fn stored(&self, name: &str) -> Result<Stored> {
        let info = self.metadata.info(name).ok_or_else(|| missing(&self.file.path, name))?;
        let encoding = match info.dtype {
            Dtype::F32 => Encoding::Plain(DType::F32),
            Dtype::F16 => Encoding::Plain(DType::F16),
            Dtype::BF16 => Encoding::Plain(DType::BF16),
            Dtype::F8_E4M3 => Encoding::Plain(DType::F8E4M3),
            Dtype::F8_E5M2 => Encoding::Plain(DType::F8E5M2),
            Dtype::U8 => Encoding::Plain(DType::U8),
            Dtype::F64 => Encoding::F64,
            Dtype::F8_E8M0 => Encoding::E8M0,
            other => Encoding::Other(other.to_string()),
        };
        let bytes = self.data_start + info.data_offsets.0..self.data_start + info.data_offsets.1;
        Ok(Stored { file: self.file.clone(), name: name.into(), encoding, shape: info.shape.clone(), bytes })
    }
}
