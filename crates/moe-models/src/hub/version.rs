//! What the hub says of a file, and checking bytes on disk against that.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::Result;
use super::client::{Client, Response, header};
use super::reference::is_plain_name;

#[derive(Clone)]
pub struct Version {
    pub commit: String,
    /// The blob's name. The hub's is a hash of the file, but a mirror's may be any name.
    pub etag: String,
    /// Some mirrors do not give it.
    pub bytes: Option<u64>,
}

#[derive(Clone, Copy)]
enum Hash {
    /// Of a large file.
    Sha256,
    /// Of a file that is kept in Git: its object id, or from some mirrors the SHA-1 of its bytes alone.
    Sha1,
}

impl Version {
    /// The hub describes a large file in the redirect to its storage, whose own ETag is no hash of the file.
    /// Other redirects, of a mirror or a renamed model, are followed.
    pub fn ask(client: &Client, url: &str) -> Result<Self> {
        let mut commit = None;
        let response = client.head(url, |response| {
            commit = name_in(response, "x-repo-commit").or(commit.take());
            commit.is_some() && header(response, "x-linked-etag").is_some()
        })?;
        let etag = name_in(&response, "x-linked-etag").or_else(|| name_in(&response, "etag"));
        let (commit, etag) = commit.zip(etag).ok_or("the answer has no version; is this a hub?")?;
        // The length of a redirect is that of its own body.
        let own_length = header(&response, "content-length").filter(|_| response.status().is_success());
        let bytes = header(&response, "x-linked-size").or(own_length);
        let bytes =
            bytes.map(|text| text.parse().map_err(|_| format!("the answer gives the size as {text}")));
        // No file of a checkpoint is empty. A proxy that answers HEAD with 0 gives the length of the absent body.
        Ok(Self { commit, etag, bytes: bytes.transpose()?.filter(|&bytes| bytes > 0) })
    }

    pub fn has_hash(&self) -> bool {
        self.hash().is_some()
    }

    fn hash(&self) -> Option<Hash> {
        let hash = match self.etag.len() {
            64 => Hash::Sha256,
            40 => Hash::Sha1,
            _ => return None,
        };
        self.etag.bytes().all(|digit| digit.is_ascii_hexdigit()).then_some(hash)
    }

    /// How the file at `path` differs from this version, if it does.
    pub fn mismatch(&self, path: &Path) -> io::Result<Option<String>> {
        let length = path.metadata()?.len();
        if let Some(bytes) = self.bytes.filter(|&bytes| bytes != length) {
            return Ok(Some(format!("{length} bytes came, instead of {bytes}")));
        }
        let is_etag = |digest: String| digest.eq_ignore_ascii_case(&self.etag);
        let is_right = match self.hash() {
            Some(Hash::Sha256) => is_etag(digest(Sha256::new(), path)?),
            Some(Hash::Sha1) => {
                is_etag(digest(Sha1::new_with_prefix(format!("blob {length}\0")), path)?)
                    || is_etag(digest(Sha1::new(), path)?)
            }
            None if self.bytes.is_none() => {
                return Ok(Some("the server gives no hash or size to check".into()));
            }
            None => true,
        };
        Ok((!is_right).then(|| format!("the bytes that came do not have the hash {}", self.etag)))
    }
}

/// A header that becomes part of a path.
fn name_in(response: &Response, name: &str) -> Option<String> {
    let name = header(response, name)?.trim_start_matches("W/").trim_matches('"');
    is_plain_name(name).then(|| name.into())
}

/// In hexadecimal.
fn digest(mut hasher: impl Digest, path: &Path) -> io::Result<String> {
    let mut reader = BufReader::with_capacity(1 << 20, File::open(path)?);
    while let chunk @ [_, ..] = reader.fill_buf()? {
        let length = chunk.len();
        hasher.update(chunk);
        reader.consume(length);
    }
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
