//! How the settings' lists name modules.

use regex::bytes::{Regex, RegexBuilder};

/// The most memory that one of a config's regular expressions may take.
const MAX_PATTERN_BYTES: usize = 1 << 20;

/// An entry of a list of the modules that were left dense.
///
/// A list may have a thousand, each to be tried on every layer, so only those that need it become regular expressions.
pub(super) enum Exclusion {
    /// What a [`dotted`] name must have in turn. The first piece starts it.
    Pieces(Vec<String>),
    Regex(String),
}

impl Exclusion {
    /// A module and all within it, by a name in which `*` stands for anything.
    pub fn wildcard(entry: &str) -> Self {
        match entry.strip_prefix("*.") {
            // The star may stand for the root alone, which a dotted name has lost.
            Some(rest) => Self::anywhere(rest),
            None => Self::Pieces(dotted(entry).split('*').map(String::from).collect()),
        }
    }

    /// As transformers reads it: a regular expression for some of the parts of a name.
    pub fn part_of_name(entry: &str) -> Self {
        match entry.chars().all(|letter| letter.is_alphanumeric() || "._".contains(letter)) {
            true if without_root(entry) == entry => Self::anywhere(entry),
            // No regular expression can start with `*`.
            is_literal if is_literal || entry.starts_with('*') => Self::wildcard(entry),
            _ => Self::Regex(format!(r"(.*\.)?(?:{entry})(\.|$)")),
        }
    }

    fn anywhere(entry: &str) -> Self {
        Self::Pieces(format!("*{}", dotted(entry)).split('*').map(String::from).collect())
    }
}

/// Whether the [`dotted`] `name` has the `pieces` of an [`Exclusion`].
pub(super) fn has_pieces(name: &str, pieces: &[String]) -> bool {
    let after = |rest, piece: &String| Some(str::split_once(rest, piece.as_str())?.1);
    name.strip_prefix(&pieces[0]).and_then(|rest| pieces[1..].iter().try_fold(rest, after)).is_some()
}

/// Without its root, and between dots, so that each of its parts is.
pub(super) fn dotted(module: &str) -> String {
    format!(".{}.", without_root(module).trim_end_matches('.'))
}

pub(super) fn module_of(name: &str) -> &str {
    name.strip_suffix(".weight").unwrap_or(name)
}

/// Exporters list modules as the model in memory calls them, which may start otherwise than the names on disk.
pub(super) fn without_root(mut module: &str) -> &str {
    while let Some(("model" | "language_model" | "backbone" | "thinker" | "transformer", rest)) =
        module.split_once('.')
    {
        module = rest;
    }
    module
}

/// It matches at the start of a name, as Python's `re.match` does.
pub(super) fn compile(pattern: &str) -> Result<Regex, String> {
    let regex =
        RegexBuilder::new(&format!("^(?:{pattern})")).unicode(false).size_limit(MAX_PATTERN_BYTES).build();
    regex.map_err(|error| {
        let cause = error.to_string();
        format!("the pattern {pattern:?} cannot be used ({})", cause.lines().last().unwrap_or_default())
    })
}
