//! The loader's errors. They quote names from files, so each is made safe to print.

use std::fmt::Display;
use std::path::Path;

use moe_core::{Error, ErrorKind};

/// `text` with escapes for the characters that would command a terminal or reorder a line.
pub fn printable(text: impl Display) -> String {
    let mut safe = String::new();
    for character in text.to_string().chars() {
        let changes_layout = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        match character.is_control() || changes_layout {
            true => safe.extend(character.escape_default()),
            false => safe.push(character),
        }
    }
    safe
}

pub(crate) fn file_error(path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::File, "load", printable(format_args!("{}: {cause}", path.display())))
}

pub(crate) fn unsupported(path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::Unsupported, "load", printable(format_args!("{}: {cause}", path.display())))
}

pub(crate) fn invalid_argument(message: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, "load", printable(message))
}

pub(crate) fn missing_tensor(path: &Path, name: &str) -> Error {
    file_error(path, format!("the tensor `{name}` is missing"))
}

/// Readers differ on which of the two they take, so neither is right.
pub(crate) fn repeated_tensor(path: &Path, name: &str) -> Error {
    file_error(path, format!("the tensor `{name}` is named twice"))
}
