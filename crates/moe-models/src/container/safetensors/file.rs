//! One safetensors file.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use moe_core::{Backend, DType, Result, Tensor, convert};
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde::de::IgnoredAny;

use crate::container::file::OpenFile;
use crate::container::json::Entries;
use crate::container::{Encoding, StoredTensor};
use crate::error::{file_error, missing_tensor, repeated_tensor};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// A safetensors file whose header has been read and checked against its length.
pub struct TensorFile {
    file: Arc<OpenFile>,
    data_start: usize,
    metadata: Metadata,
    /// Sorted, so that those of one block lie together.
    names: Vec<String>,
}

impl TensorFile {
    /// Reads the header alone.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (file, bytes) = OpenFile::new(path)?;
        if let Some(name) = repeated_name(&bytes) {
            return Err(repeated_tensor(path, &name));
        }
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
        let mut names = metadata.offset_keys();
        names.sort_unstable();
        Ok(Self { file, data_start: size_of::<u64>() + header_bytes, metadata, names })
    }

    /// Whether it has a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.metadata.info(name).is_some()
    }

    /// The shape of the tensor `name`, which must be of floats.
    pub fn float_shape(&self, name: &str) -> Result<Vec<usize>> {
        let stored = self.stored(name)?;
        stored.float_dtype().ok_or_else(|| stored.wrong_type("a float type"))?;
        Ok(stored.shape)
    }

    /// The float tensor `name` on `device`, converted to `dtype`.
    pub fn load<B: Backend>(&self, device: &B, name: &str, dtype: DType) -> Result<Tensor<B>> {
        let stored = self.stored(name)?;
        let own = stored.load(device, 0..1, 1, &stored.shape)?;
        if own.dtype() == dtype { Ok(own) } else { convert(device, &own, dtype) }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.file.path
    }

    /// In sorted order.
    pub(crate) fn names_under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        let first = self.names.partition_point(|name| name.as_str() < prefix);
        self.names[first..].iter().map(String::as_str).take_while(move |name| name.starts_with(prefix))
    }

    pub(crate) fn stored(&self, name: &str) -> Result<StoredTensor> {
        let info = self.metadata.info(name).ok_or_else(|| missing_tensor(&self.file.path, name))?;
        let encoding = match info.dtype {
            Dtype::F32 => Encoding::Plain(DType::F32),
            Dtype::F16 => Encoding::Plain(DType::F16),
            Dtype::BF16 => Encoding::Plain(DType::BF16),
            Dtype::F8_E4M3 => Encoding::Plain(DType::F8E4M3),
            Dtype::F8_E5M2 => Encoding::Plain(DType::F8E5M2),
            Dtype::U8 => Encoding::Plain(DType::U8),
            Dtype::I8 => Encoding::I8,
            Dtype::I32 => Encoding::I32,
            Dtype::I64 => Encoding::I64,
            Dtype::F64 => Encoding::F64,
            Dtype::F8_E8M0 => Encoding::E8M0,
            other => Encoding::Other(other.to_string()),
        };
        let bytes = self.data_start + info.data_offsets.0..self.data_start + info.data_offsets.1;
        Ok(StoredTensor {
            file: self.file.clone(),
            name: name.into(),
            encoding,
            shape: info.shape.clone(),
            bytes,
        })
    }
}

/// The safetensors crate would keep the last of two entries with one name. It reports any other damage.
fn repeated_name(file: &[u8]) -> Option<String> {
    let (length, rest) = file.split_first_chunk()?;
    let header = rest.get(..u64::from_le_bytes(*length).min(MAX_HEADER_BYTES) as usize)?;
    let Entries::<IgnoredAny>(entries) = serde_json::from_slice(header).ok()?;
    let mut seen = HashSet::new();
    entries.iter().map(|(name, _)| name).find(|&name| !seen.insert(name)).cloned()
}
