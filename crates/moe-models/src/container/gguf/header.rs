//! The header of one GGUF file, of version 2 or 3. No count in it is believed beyond the bytes that follow.

use std::path::Path;

use moe_core::internal::Format;
use moe_core::{DType, Error, Result};
use serde_json::{Map, Value};

use crate::container::file::OpenFile;
use crate::container::metadata::{Metadata, float_value};
use crate::container::{Encoding, StoredTensor};
use crate::error::{file_error, unsupported};

/// Real files have a few thousand tensors, and fewer keys.
const MAX_ENTRIES: usize = 1 << 20;
const MAX_AXES: usize = 4;
/// How deep arrays may lie within arrays.
const MAX_DEPTH: usize = 8;
/// Longer strings, such as templates, are cut to this.
const MAX_KEPT_BYTES: usize = 1 << 10;
/// Longer arrays, such as vocabularies, are cut to this. One with a value for each layer stays whole.
const MAX_KEPT_ELEMENTS: usize = 1 << 10;

/// The names of ggml's types, by their numbers. Those that were withdrawn have no name.
const TYPES: &str = "F32,F16,Q4_0,Q4_1,,,Q5_0,Q5_1,Q8_0,Q8_1,Q2_K,Q3_K,Q4_K,Q5_K,Q6_K,Q8_K,IQ2_XXS,IQ2_XS,IQ3_XXS,\
                     IQ1_S,IQ4_NL,IQ3_S,IQ2_S,IQ4_XS,I8,I16,I32,I64,F64,IQ1_M,BF16,,,,TQ1_0,TQ2_0,,,,MXFP4,NVFP4";

pub(super) struct Header {
    pub metadata: Metadata,
    pub tensors: Vec<StoredTensor>,
}

struct Reader<'a> {
    path: &'a Path,
    rest: &'a [u8],
    /// Whether more bytes were asked for than there are.
    ran_out: bool,
}

/// A tensor's name, shape, type and offset.
type Entry = (String, Vec<usize>, Encoding, usize);

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_from(path, true)
    }

    /// A file that is not whole may end after its header.
    pub fn read_from(path: &Path, is_whole: bool) -> Result<Self> {
        let (file, bytes) = OpenFile::new(path)?;
        let file_length = if is_whole { bytes.len() } else { isize::MAX as usize };
        let mut reader = Reader { path, rest: &bytes, ran_out: false };
        let (values, entries) = read_entries(&mut reader)?;
        let alignment = values.get("general.alignment").map_or(Some(32), Value::as_u64);
        let alignment = alignment.filter(|&alignment| alignment.is_power_of_two() && alignment <= 1 << 30);
        let alignment = alignment.ok_or_else(|| reader.damaged("an alignment that is no power of two"))?;
        let data_start = (bytes.len() - reader.rest.len()).next_multiple_of(alignment as usize);
        let locate = |(name, shape, encoding, offset): Entry| {
            let length = byte_count(&encoding, &shape)
                .ok_or_else(|| reader.damaged(&format!("a tensor `{name}` of shape {shape:?}")))?;
            let start = data_start.saturating_add(offset);
            if start.saturating_add(length) > file_length {
                let cause = format!(
                    "the tensor `{name}` passes the end of its {} bytes; was the download cut off?",
                    bytes.len()
                );
                return Err(file_error(path, cause));
            }
            Ok(StoredTensor { file: file.clone(), name, encoding, shape, bytes: start..start + length })
        };
        let tensors = entries.into_iter().map(locate).collect::<Result<_>>()?;
        Ok(Self { metadata: Metadata { path: path.into(), values }, tensors })
    }
}

/// The length of the header that `bytes` start with, or none if they end within it. They come from the file `path`.
#[cfg(feature = "hub")]
pub(crate) fn header_length(path: &Path, bytes: &[u8]) -> Result<Option<usize>> {
    let mut reader = Reader { path, rest: bytes, ran_out: false };
    match read_entries(&mut reader) {
        Err(_) if reader.ran_out => Ok(None),
        entries => entries.map(|_| Some(bytes.len() - reader.rest.len())),
    }
}

/// The keys and the tensors.
fn read_entries(reader: &mut Reader<'_>) -> Result<(Map<String, Value>, Vec<Entry>)> {
    let path = reader.path;
    let Some(rest) = reader.rest.strip_prefix(b"GGUF") else {
        return Err(file_error(
            path,
            "it is not a GGUF file; for safetensors, give the folder that holds config.json",
        ));
    };
    reader.rest = rest;
    match u32::from_le_bytes(reader.array()?) {
        2 | 3 => {}
        version if version.swap_bytes() <= 3 && version > 3 => {
            return Err(unsupported(path, "it is a big-endian GGUF file"));
        }
        version => {
            return Err(unsupported(path, format!("its GGUF version is {version}, expected 2 or 3")));
        }
    }
    let (tensor_count, key_count) = (reader.size()?, reader.size()?);
    if tensor_count.max(key_count) > MAX_ENTRIES {
        return Err(reader.damaged(&format!("{tensor_count} tensors and {key_count} keys")));
    }
    let mut values = Map::new();
    for _ in 0..key_count {
        let (key, kind) = (reader.text()?, reader.word()?);
        if values.insert(key.clone(), reader.value(kind, 0)?).is_some() {
            return Err(reader.damaged(&format!("the key `{key}` twice")));
        }
    }
    let mut entries = Vec::new();
    for _ in 0..tensor_count {
        let (name, axes) = (reader.text()?, reader.word()?);
        if axes > MAX_AXES {
            return Err(reader.damaged(&format!("a tensor `{name}` of {axes} axes")));
        }
        let mut shape = (0..axes).map(|_| reader.size()).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        entries.push((name, shape, encoding(reader.word()?), reader.size()?));
    }
    Ok((values, entries))
}

fn encoding(number: usize) -> Encoding {
    for &format in Format::ALL {
        if format.row().gguf.is_some_and(|block| block.type_id as usize == number) {
            return Encoding::GgufBlocks(format);
        }
    }
    match TYPES.split(',').nth(number).unwrap_or_default() {
        "F32" => Encoding::Plain(DType::F32),
        "F16" => Encoding::Plain(DType::F16),
        "BF16" => Encoding::Plain(DType::BF16),
        "F64" => Encoding::F64,
        "I32" => Encoding::I32,
        "" => Encoding::Other(format!("of ggml's type {number}")),
        name => Encoding::Other(name.into()),
    }
}

/// None if there can be no such tensor. One of a type that we lack counts as empty, since it is never read.
fn byte_count(encoding: &Encoding, shape: &[usize]) -> Option<usize> {
    let (block, bytes) = match *encoding {
        Encoding::Plain(dtype) => (1, dtype.size()),
        Encoding::F64 | Encoding::I64 => (1, 8),
        Encoding::I32 => (1, 4),
        Encoding::GgufBlocks(format) => (format.block(), format.code_bytes() + format.scale_bytes()),
        Encoding::E8M0 | Encoding::I8 => (1, 1),
        Encoding::Other(_) => (1, 0),
    };
    let elements = shape.iter().try_fold(1usize, |count, &extent| count.checked_mul(extent))?;
    (elements / block).checked_mul(bytes).filter(|_| shape.last().unwrap_or(&1).is_multiple_of(block))
}

impl<'a> Reader<'a> {
    fn damaged(&self, what: &str) -> Error {
        file_error(self.path, format!("its header is damaged: it has {what}"))
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.ran_out = length > self.rest.len();
        self.rest
            .split_off(..length)
            .ok_or_else(|| file_error(self.path, "it ends within its header; was the download cut off?"))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.as_chunks().0[0])
    }

    fn word(&mut self) -> Result<usize> {
        Ok(u32::from_le_bytes(self.array()?) as usize)
    }

    fn size(&mut self) -> Result<usize> {
        Ok(usize::try_from(u64::from_le_bytes(self.array()?)).unwrap_or(usize::MAX))
    }

    fn string(&mut self) -> Result<&'a [u8]> {
        let length = self.size()?;
        self.take(length)
    }

    fn text(&mut self) -> Result<String> {
        let bytes = self.string()?;
        Ok(String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_KEPT_BYTES)]).into())
    }

    fn value(&mut self, kind: usize, depth: usize) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => u32::from_le_bytes(self.array()?).into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => float_value(f32::from_le_bytes(self.array()?).into()),
            7 => (self.array()? != [0]).into(),
            // No setting is a list of strings, and a vocabulary has very many.
            8 if depth > 0 => self.string().map(|_| Value::String(String::new()))?,
            8 => self.text()?.into(),
            9 if depth < MAX_DEPTH => {
                let (kind, count) = (self.word()?, self.size()?);
                let mut kept = Vec::new();
                // Each element takes a byte at least, so the file's end stops this.
                for index in 0..count {
                    let element = self.value(kind, depth + 1)?;
                    kept.extend((depth == 0 && index < MAX_KEPT_ELEMENTS).then_some(element));
                }
                Value::Array(kept)
            }
            10 => u64::from_le_bytes(self.array()?).into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => float_value(f64::from_le_bytes(self.array()?)),
            _ => return Err(self.damaged(&format!("a value of type {kind}"))),
        })
    }
}
