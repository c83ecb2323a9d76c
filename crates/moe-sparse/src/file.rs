//! A sparse tensor as a safetensors file.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use moe_core::contract::Device;
use moe_core::{DType, Error, ErrorKind, Result, Tensor};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::{Format, Pattern, SparseTensor};

const VERSION_KEY: &str = "moekit_sparse_version";
const VERSION: &str = "1";
const DTYPES: [(DType, Dtype); 3] =
    [(DType::F32, Dtype::F32), (DType::F16, Dtype::F16), (DType::BF16, Dtype::BF16)];

type Cause = Box<dyn std::error::Error>;

impl<B: Device> SparseTensor<B> {
    /// Writes a safetensors file, which appears whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (path, values) = (path.as_ref(), self.values().to_bytes()?);
        self.write(path, &values).map_err(|cause| file_error("save", path, cause))
    }

    fn write(&self, path: &Path, values: &[u8]) -> Result<(), Cause> {
        let pattern = self.pattern();
        let indices =
            |indices| TensorView::new(Dtype::I32, vec![<[i32]>::len(indices)], bytemuck::cast_slice(indices));
        let (_, dtype) = DTYPES.into_iter().find(|(own, _)| *own == self.dtype()).ok_or("unknown dtype")?;
        let tensors = [
            ("offsets", indices(pattern.offsets())?),
            ("columns", indices(pattern.columns())?),
            ("values", TensorView::new(dtype, self.values().shape().to_vec(), values)?),
        ];
        let shape: Vec<String> = pattern.shape().iter().map(usize::to_string).collect();
        let metadata = [
            (VERSION_KEY, VERSION.into()),
            ("block", pattern.format().block().to_string()),
            ("shape", shape.join(",")),
        ];
        let metadata = metadata.into_iter().map(|(key, value)| (key.into(), value)).collect();
        Ok(replace(path, &safetensors::serialize(tensors, Some(metadata))?)?)
    }

    /// Reads what [`save`](Self::save) wrote, and checks its pattern.
    pub fn load(device: &B, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::read(device, path).map_err(|cause| match cause.downcast::<Error>() {
            Ok(error) if error.kind() != ErrorKind::InvalidArgument => *error,
            Ok(error) => file_error("load", path, error),
            Err(cause) => file_error("load", path, cause),
        })
    }

    fn read(device: &B, path: &Path) -> Result<Self, Cause> {
        require_regular_file(path)?;
        let bytes = fs::read(path)?;
        let not_safetensors = |error| format!("it is not a whole safetensors file: {error}");
        let (_, header) = SafeTensors::read_metadata(&bytes).map_err(not_safetensors)?;
        let (format, shape) = describe(&header.metadata().clone().unwrap_or_default())?;
        let tensors = SafeTensors::deserialize(&bytes).map_err(not_safetensors)?;
        let tensor = |name| tensors.tensor(name).map_err(|_| format!("the tensor `{name}` is missing"));
        let indices = |name| match tensor(name)? {
            own if own.dtype() == Dtype::I32 && own.shape().len() == 1 => {
                Ok(bytemuck::pod_collect_to_vec::<u8, i32>(own.data()))
            }
            own => Err(format!("`{name}` is {} {:?}, expected a vector of I32", own.dtype(), own.shape())),
        };
        let pattern = Pattern::new(device, format, &shape, &indices("offsets")?, &indices("columns")?)?;
        let values = tensor("values")?;
        let known = DTYPES.into_iter().find(|(_, stored)| *stored == values.dtype());
        let (dtype, _) =
            known.ok_or_else(|| format!("`values` is {}, expected F32, F16 or BF16", values.dtype()))?;
        Ok(Self::new(&pattern, Tensor::from_bytes(device, dtype, values.data(), values.shape())?)?)
    }
}

/// The pattern's format and shape.
fn describe(metadata: &HashMap<String, String>) -> Result<(Format, Vec<usize>), Cause> {
    let field = |key| {
        metadata.get(key).ok_or_else(|| format!("its metadata has no `{key}`, as a sparse tensor's does"))
    };
    let version = field(VERSION_KEY)?;
    if version != VERSION {
        return Err(
            format!("it has format version {version}, but this moekit reads version {VERSION}").into()
        );
    }
    let number =
        |key, text: &str| text.parse().map_err(|_| format!("its `{key}` has `{text}`, which is not a size"));
    let block = number("block", field("block")?)?;
    let shape = field("shape")?.split(',').map(|extent| number("shape", extent)).collect::<Result<_, _>>()?;
    Ok((if block == 1 { Format::Csr } else { Format::Blocks(block) }, shape))
}

/// Reading a pipe or a device might never end, and renaming onto one would destroy it.
fn require_regular_file(path: &Path) -> io::Result<fs::Metadata> {
    Some(path.metadata()?)
        .filter(fs::Metadata::is_file)
        .ok_or_else(|| io::Error::other("it is not a regular file"))
}

/// Renames a finished file into place. Through a link to a file, it is that file that gets replaced.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let old = path.exists().then(|| require_regular_file(path)).transpose()?;
    let path = if old.is_some() { path.canonicalize()? } else { std::path::absolute(path)? };
    // Created as any file is, rather than for its owner alone.
    let mut file =
        tempfile::Builder::new().make_in(path.parent().unwrap_or(&path), |path| File::create_new(path))?;
    if let Some(old) = old {
        file.as_file().set_permissions(old.permissions())?;
    }
    io::Write::write_all(&mut file, bytes)?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    Ok(())
}

fn file_error(op: &'static str, path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::File, op, format!("{}: {cause}", path.display()))
}
