//! Reading the JSON files of a checkpoint, as Python writes them.

use std::fmt;
use std::io::Read;
use std::marker::PhantomData;
use std::path::Path;

use moe_core::Result;
use serde::de::{DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::file::{open_regular_file, refuse_lfs_pointer};
use super::metadata::FLOAT_TAG;
use crate::error::file_error;

/// The largest real index has about 15 MB.
const MAX_BYTES: u64 = 256 << 20;

pub(super) fn read_object<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let mut bytes = Vec::new();
    open_regular_file(path)?
        .take(MAX_BYTES + 1)
        .read_to_end(&mut bytes)
        .map_err(|error| file_error(path, error))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(file_error(path, "it is larger than 256 MiB"));
    }
    refuse_lfs_pointer(path, &bytes)?;
    // This heeds a byte-order mark: editors on Windows add one, and its shell writes UTF-16.
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    serde_json::from_str(&tag_non_finite_numbers(&text)).map_err(|error| match error.is_data() {
        true => file_error(path, format!("it is not a JSON object of the expected form: {error}")),
        false => file_error(path, format!("it is not valid JSON: {error}")),
    })
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. They get the spelling that transformers has for them.
fn tag_non_finite_numbers(text: &str) -> String {
    let (mut tagged, mut inside_string) = (String::with_capacity(text.len()), false);
    for piece in text.split_inclusive('"') {
        if inside_string {
            tagged.push_str(piece);
        } else {
            for token in piece.split_inclusive([':', ',', '[', ']', '}']) {
                match token.trim_end_matches([',', ']', '}']).trim() {
                    word @ ("NaN" | "Infinity" | "-Infinity") => {
                        tagged.push_str(&token.replace(word, &format!(r#"{{"{FLOAT_TAG}": "{word}"}}"#)));
                    }
                    _ => tagged.push_str(token),
                }
            }
        }
        let backslashes = piece.trim_end_matches('"').bytes().rev().take_while(|&byte| byte == b'\\').count();
        inside_string ^= backslashes.is_multiple_of(2);
    }
    tagged
}

/// The entries of a JSON object. Unlike a map, it keeps both of two that have the same key.
pub(super) struct Entries<T>(pub Vec<(String, T)>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Entries<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(EntriesVisitor(PhantomData))
    }
}

struct EntriesVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for EntriesVisitor<T> {
    type Value = Entries<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Entries)
    }
}
