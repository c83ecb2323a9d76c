//! The text that names a model on the hub: `owner/name`, with perhaps a revision and a choice of GGUF file.

use std::path::Path;

use super::Result;

const DEFAULT_REVISION: &str = "main";
pub const GGUF_EXTENSION: &str = ".gguf";

#[derive(Debug, PartialEq)]
pub struct Reference {
    /// `owner/name`.
    pub id: String,
    /// A branch, a tag or a commit.
    pub revision: String,
    pub choice: Choice,
}

/// Which of a repository's models is meant.
#[derive(Debug, PartialEq)]
pub enum Choice {
    Default,
    /// The GGUF file with this quantisation in its name.
    Quantization(String),
    File(String),
}

impl Reference {
    /// None if `path` exists, or cannot be meant for the hub.
    pub fn of(path: &Path) -> Option<Result<Self>> {
        let text = path.to_str().filter(|_| path.symlink_metadata().is_err())?;
        // A missing file in a folder of the user's own is a slip, whose name the hub need not hear.
        let is_in_local_folder =
            |own: &Self| matches!(own.choice, Choice::File(_)) && Path::new(&own.id).is_dir();
        Self::parse(text).filter(|parsed| !parsed.as_ref().is_ok_and(is_in_local_folder))
    }

    fn parse(text: &str) -> Option<Result<Self>> {
        let (owner, rest) = text.split_once('/')?;
        let (name, rest) = rest.split_at(rest.find(['/', '@', ':']).unwrap_or(rest.len()));
        let (selector, revision) = match rest.strip_prefix('@') {
            Some(rest) => revision_first(rest),
            None => {
                rest.split_once('@').map_or((rest, None), |(selector, revision)| (selector, Some(revision)))
            }
        };
        // Such as `models/tiny.gguf` or `models/owner/name`.
        let is_path = match selector.starts_with('/') {
            true => !selector.ends_with(GGUF_EXTENSION),
            false => rest.is_empty() && name.ends_with(GGUF_EXTENSION),
        };
        let is_id = is_plain_name(owner) && is_plain_name(name) && !is_path;
        is_id.then(|| Self::new(format!("{owner}/{name}"), revision.unwrap_or(DEFAULT_REVISION), selector))
    }

    /// `selector` is empty, or starts with `:` or `/`.
    fn new(id: String, revision: &str, selector: &str) -> Result<Self> {
        let revision = revision.replace("%2F", "/");
        if !revision.split('/').all(is_plain_name) {
            return Err(
                format!("the revision {revision:?} is not the name of a branch, a tag or a commit").into()
            );
        }
        let choice = match selector.split_at_checked(1) {
            None => Choice::Default,
            Some((":", name)) if is_plain_name(name) => Choice::Quantization(name.into()),
            Some((":", name)) => return Err(format!("{name:?} is not a quantisation, such as Q4_K_M").into()),
            Some((_, file)) if is_file_name(file) => Choice::File(file.into()),
            Some((_, file)) => {
                return Err(format!("{file:?} is not the name of a file in a repository").into());
            }
        };
        Ok(Self { id, revision, choice })
    }
}

/// The selector and the revision in what follows `owner/name@`.
fn revision_first(text: &str) -> (&str, Option<&str>) {
    // Before a file, only the hub's own revisions, such as `refs/pr/1`, may have slashes.
    let slashes = if text.starts_with("refs/") { 2 } else { 0 };
    let file = text.match_indices('/').nth(slashes).filter(|_| text.ends_with(GGUF_EXTENSION));
    let (revision, selector) = text.split_at(text.find(':').or(file.map(|(at, _)| at)).unwrap_or(text.len()));
    (selector, Some(revision))
}

/// Whether `text` is safe as one part of a path or a URL.
pub fn is_plain_name(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
}

/// Whether `file` stays within a folder on every system.
pub fn is_file_name(file: &str) -> bool {
    file.split('/').all(|part| !matches!(part, "" | "." | ".."))
        && !file.contains(|letter: char| letter.is_control() || "\\:".contains(letter))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_revision_may_come_before_or_after_the_choice() {
        let (named, file) =
            (|name: &str| Choice::Quantization(name.into()), |name: &str| Choice::File(name.into()));
        let cases = [
            ("", "main", Choice::Default),
            ("@v1.0", "v1.0", Choice::Default),
            ("@refs/pr/3", "refs/pr/3", Choice::Default),
            (":Q4_K_M", "main", named("Q4_K_M")),
            ("@own/branch:q8_0", "own/branch", named("q8_0")),
            (":q8_0@own/branch", "own/branch", named("q8_0")),
            ("/Q8_0/a b.gguf", "main", file("Q8_0/a b.gguf")),
            ("@v1/Q8_0/a.gguf", "v1", file("Q8_0/a.gguf")),
            ("@refs/pr/3/a.gguf", "refs/pr/3", file("a.gguf")),
            ("@own%2Fbranch/a.gguf", "own/branch", file("a.gguf")),
            ("/a.gguf@own/branch", "own/branch", file("a.gguf")),
        ];
        for (rest, revision, choice) in cases {
            let parsed = Reference::parse(&format!("owner/name{rest}")).unwrap().unwrap();
            assert_eq!(parsed, Reference { id: "owner/name".into(), revision: revision.into(), choice });
        }
    }

    #[test]
    fn paths_and_slips_are_told_apart() {
        for path in ["name", "/a/b", "./a", "../a", "~/a", "a/b/", "a/b/c", "a/b.gguf", "C:/a", "a b/c"] {
            assert!(Reference::parse(path).is_none(), "{path}");
        }
        for rest in ["@", "@../x", "@a b", ":", ":a/b", "/../x.gguf", "//x.gguf", "/a\\b.gguf", "@v1@v2"] {
            assert!(Reference::parse(&format!("a/b{rest}")).unwrap().is_err(), "{rest}");
        }
    }
}
