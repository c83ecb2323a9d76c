//! One commit of a repository: its list of files, and each file or its first bytes, from the cache or else the hub.

use std::fs;
use std::io::Read;
use std::path::PathBuf;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::cache::{Cache, write_whole};
use super::client::{Client, check_range, is_busy, status_of};
use super::reference::{Choice, Reference, is_file_name, is_plain_name};
use super::settings::Settings;
use super::version::Version;
use super::{Failure, Result, download};
use crate::container::gguf::header_length;

/// The characters that a URL must escape in one part of its path, and in a file's name.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
const ESCAPED_IN_FILE: &AsciiSet = &ESCAPED.remove(b'/');
const LISTING: &str = "files.json";
const MAX_LISTING_BYTES: u64 = 64 << 20;
/// A header is fetched up to each of these lengths in turn. Those with a vocabulary have about 10 MB, and others a few kB.
const HEADER_LENGTHS: [u64; 5] = [1 << 16, 1 << 22, 1 << 24, 1 << 26, 1 << 28];

pub struct Repository {
    id: String,
    revision: String,
    /// What the id was first taken for on this machine, which errors recall: "file" or "folder".
    local_kind: &'static str,
    settings: Settings,
    cache: Cache,
}

/// What the hub's API says of a revision.
#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl Repository {
    pub fn new(Reference { id, revision, choice }: &Reference) -> Result<Self> {
        let settings = Settings::from_environment()?;
        let cache = Cache::new(&settings.cache, id, revision);
        let local_kind = if matches!(choice, Choice::File(_)) { "file" } else { "folder" };
        Ok(Self { id: id.clone(), revision: revision.clone(), local_kind, settings, cache })
    }

    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    pub fn is_offline(&self) -> bool {
        self.settings.offline_by.is_some()
    }

    /// Refuses to go on for `what`, which the cache lacks, if the user has forbidden requests.
    pub fn require_online(&self, what: &str) -> Result {
        let Some(variable) = self.settings.offline_by else { return Ok(()) };
        Err(format!("no such {}, {what} is not in the cache, and {variable} is set", self.local_kind).into())
    }

    /// The names of all the files, or none if the server does not list them. Offline, the cached ones may have to do.
    pub fn files(&self) -> Result<Option<Vec<String>>> {
        let cached = self.cache.own_file(LISTING).and_then(|path| fs::read(path).ok());
        let files = match cached.and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
            Some(files) => Some(files),
            None if self.is_offline() => Some(self.cache.files()),
            None => self.ask_for_files().map_err(|error| self.explain("the list of files", error))?,
        };
        Ok(files.map(|files: Vec<String>| files.into_iter().filter(|file| is_file_name(file)).collect()))
    }

    fn ask_for_files(&self) -> Result<Option<Vec<String>>> {
        let url =
            format!("{}/api/models/{}/revision/{}", self.settings.endpoint, self.id, self.revision_in_url());
        let (response, _) = match Client::new(&self.settings).get(&url, 0, None) {
            // Many mirrors serve files alone.
            Err(error) if status_of(&error).is_some_and(|status| !is_busy(status)) => return Ok(None),
            answer => answer?,
        };
        let bytes = response.into_body().with_config().limit(MAX_LISTING_BYTES).read_to_vec()?;
        let listing = serde_json::from_slice::<Listing>(&bytes).ok().filter(|own| is_plain_name(&own.sha));
        let Some(Listing { sha, siblings }) = listing else { return Ok(None) };
        self.cache.pin(&sha)?;
        let files: Vec<_> = siblings.into_iter().map(|sibling| sibling.rfilename).collect();
        // If the cache is read-only, the hub is merely asked again the next time.
        let _ = write_whole(&self.own_file(LISTING), &serde_json::to_vec(&files)?);
        Ok(Some(files))
    }

    /// Downloads `file` into the cache. Its errors are for [`explain`](Self::explain).
    pub fn download(&self, file: &str) -> Result<PathBuf> {
        let client = Client::new(&self.settings);
        let version = self.version(&client, file)?;
        let _lock = self.cache.lock(&version.etag)?;
        download::ensure_blob(&client, &self.url(file), &version, &self.cache.blob(&version.etag)?, file)?;
        Ok(self.cache.add(file, &version)?)
    }

    /// A file with the header of the GGUF file `file` alone.
    pub fn header(&self, file: &str) -> Result<PathBuf> {
        let name = format!("headers/{file}");
        if let Some(path) = self.cache.own_file(&name).filter(|path| path.exists()) {
            return Ok(path);
        }
        self.require_online(file)?;
        let bytes = self.download_header(file).map_err(|error| self.explain(file, error))?;
        let path = self.own_file(&name);
        write_whole(&path, &bytes).map_err(|error| format!("writing {} failed: {error}", path.display()))?;
        Ok(path)
    }

    fn download_header(&self, file: &str) -> Result<Vec<u8>> {
        let (client, mut bytes) = (Client::new(&self.settings), Vec::new());
        if self.cache.commit().is_none() {
            self.version(&client, file)?;
        }
        for end in HEADER_LENGTHS {
            let (response, start) = client.get(&self.url(file), bytes.len() as u64, Some(end))?;
            check_range(&response, start)?;
            bytes.truncate(start as usize);
            response.into_body().into_reader().take(end - start).read_to_end(&mut bytes)?;
            if let Some(length) = header_length(file.as_ref(), &bytes)? {
                bytes.truncate(length);
                return Ok(bytes);
            }
            if (bytes.len() as u64) < end {
                break;
            }
        }
        Err(format!("its first {} bytes are not a whole GGUF header", bytes.len()).into())
    }

    /// Pins the commit too, so that later files fit this one.
    fn version(&self, client: &Client, file: &str) -> Result<Version> {
        let version = Version::ask(client, &self.url(file))?;
        self.cache.pin(&version.commit)?;
        Ok(version)
    }

    fn own_file(&self, name: &str) -> PathBuf {
        self.cache.own_file(name).expect("the commit has been pinned")
    }

    fn url(&self, file: &str) -> String {
        let name = utf8_percent_encode(file, ESCAPED_IN_FILE);
        format!("{}/{}/resolve/{}/{name}", self.settings.endpoint, self.id, self.revision_in_url())
    }

    fn revision_in_url(&self) -> String {
        utf8_percent_encode(self.cache.commit().unwrap_or(&self.revision), ESCAPED).to_string()
    }

    /// The message for a failure to download `what`.
    pub fn explain(&self, what: &str, error: Failure) -> Failure {
        let message = match status_of(&error) {
            Some(status @ (401 | 403 | 404)) => {
                format!(
                    "no such {}, and the hub answers {status} for {what}; {}",
                    self.local_kind,
                    self.advice()
                )
            }
            _ => format!("downloading {what} from {} failed: {error}", self.settings.endpoint),
        };
        message.into()
    }

    pub fn advice(&self) -> &'static str {
        match self.settings.withholds_token {
            true => {
                "check the name and any revision, or unset HF_HUB_DISABLE_IMPLICIT_TOKEN if the model is gated"
            }
            false => "check the name and any revision, or set HF_TOKEN if the model is gated",
        }
    }
}
