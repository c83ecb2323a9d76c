//! Reading the JSON files of a checkpoint.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use moe_core::Result;
use serde_json::{Map, Value};

use crate::file_error;

/// The largest real index has about 15 MB.
const MAX_BYTES: u64 = 256 << 20;

pub(crate) fn read_object(path: &Path) -> Result<Map<String, Value>> {
    require_regular_file(path)?;
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| file_error(path, error))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(file_error(path, "it is larger than 256 MiB"));
    }
    refuse_lfs_pointer(path, &bytes)?;
    match serde_json::from_str(&without_non_finite_numbers(&decode(&bytes))) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(_) => Err(file_error(path, "it is not a JSON object")),
        Err(error) => Err(file_error(path, format!("it is not valid JSON: {error}"))),
    }
}

/// Editors on Windows add a byte-order mark, and its shell writes UTF-16.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. They become `null`.
fn without_non_finite_numbers(text: &str) -> String {
    let mut inside_string = false;
    let clean = |piece: &str| {
        let words = if inside_string { &[][..] } else { &["-Infinity", "Infinity", "NaN"] };
        let backslashes = piece.trim_end_matches('"').bytes().rev().take_while(|&byte| byte == b'\\').count();
        inside_string ^= backslashes.is_multiple_of(2);
        words.iter().fold(piece.to_string(), |piece, word| piece.replace(word, "null"))
    };
    text.split_inclusive('"').map(clean).collect()
}

/// Opening a pipe would wait for ever.
pub(crate) fn require_regular_file(path: &Path) -> Result<()> {
    let is_file = path.metadata().map_err(|error| file_error(path, error))?.is_file();
    if is_file { Ok(()) } else { Err(file_error(path, "it is not a regular file")) }
}

pub(crate) fn refuse_lfs_pointer(path: &Path, bytes: &[u8]) -> Result<()> {
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(file_error(path, "it is a Git LFS pointer, not the file itself; run `git lfs pull`"));
    }
    Ok(())
}
