//! Downloading one file into the hub's cache.
//!
//! A model's folder there has `blobs/<etag>`, links to them in `snapshots/<commit>/`, and the commit in
//! `refs/main`. The hf-hub crate is not used: its 0.x client asks for a file's version in a way that
//! mirrors do not answer, and 1.x brings an async runtime and a C library.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, RequestBuilder};

use super::is_plain_name;
use crate::Result;

const MAX_REDIRECTS: u32 = 8;
/// A mirror may fetch a large file before it answers.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(600);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// A transfer is restarted this often, from where it is, so that one that has stalled cannot hang.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Repository {
    /// What a revision and a file's name are added to.
    pub url: String,
    pub token: Option<String>,
    /// The model's folder in the cache.
    pub cache: PathBuf,
    pub shows_progress: bool,
}

struct Version {
    commit: String,
    etag: String,
    bytes: u64,
}

fn agent(max_redirects: u32) -> Agent {
    Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .max_redirects(max_redirects)
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_recv_response(Some(ANSWER_TIMEOUT))
        .timeout_recv_body(Some(TRANSFER_TIMEOUT))
        .build()
        .into()
}

/// The commit that the model's folder `cache` holds. Later files come from it too, so that they fit together.
fn cached_commit(cache: &Path) -> Option<String> {
    let commit = fs::read_to_string(cache.join("refs/main")).ok()?;
    Some(commit.trim().to_string()).filter(|commit| is_plain_name(commit))
}

/// The path of `file`, if the model's folder `cache` has it.
pub fn cached(cache: &Path, file: &str) -> Option<PathBuf> {
    Some(cache.join("snapshots").join(cached_commit(cache)?).join(file)).filter(|path| path.exists())
}

impl Repository {
    pub fn download(&self, file: &str) -> Result<PathBuf> {
        let url = format!("{}/{}/{file}", self.url, cached_commit(&self.cache).unwrap_or("main".into()));
        let version = self.version(&url)?;
        let (blob, link) = (
            self.cache.join("blobs").join(&version.etag),
            self.cache.join("snapshots").join(&version.commit).join(file),
        );
        [&blob, &link].iter().filter_map(|path| path.parent()).try_for_each(fs::create_dir_all)?;
        if !blob.exists() {
            self.fill(&blob, &url, file, version.bytes)?;
        }
        let target = PathBuf::from("../".repeat(1 + Path::new(file).components().count()))
            .join("blobs")
            .join(&version.etag);
        if let Err(error) = make_link(&target, &blob, &link)
            && !link.exists()
        {
            return Err(error.into());
        }
        fs::create_dir_all(self.cache.join("refs"))?;
        let draft = self.cache.join(format!("refs/.main-{}", std::process::id()));
        fs::write(&draft, version.commit)?;
        fs::rename(draft, self.cache.join("refs/main"))?;
        Ok(link)
    }

    fn authorized(&self, request: RequestBuilder<WithoutBody>) -> RequestBuilder<WithoutBody> {
        match &self.token {
            Some(token) => request.header("Authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    /// The hub's own answer has the version. It redirects within itself for a renamed model, and elsewhere for large files.
    fn version(&self, url: &str) -> Result<Version> {
        let origin = url.splitn(4, '/').take(3).collect::<Vec<_>>().join("/");
        let mut url = url.to_string();
        for _ in 0..MAX_REDIRECTS {
            let response = self.authorized(agent(0).head(&url)).call()?;
            let header =
                |names: &[&str]| names.iter().find_map(|name| response.headers().get(*name)?.to_str().ok());
            if let Some(path) = header(&["location"]).filter(|path| path.starts_with('/')) {
                url = format!("{origin}{path}");
                continue;
            }
            let name = |names| {
                let name = header(names).map(|text| text.trim_start_matches("W/").trim_matches('"'));
                name.filter(|name| is_plain_name(name))
                    .map(String::from)
                    .ok_or("the answer has no version; is this a hub?")
            };
            return Ok(Version {
                commit: name(&["x-repo-commit"])?,
                etag: name(&["x-linked-etag", "etag"])?,
                bytes: header(&["x-linked-size", "content-length"])
                    .ok_or("the answer has no size")?
                    .parse()?,
            });
        }
        Err(ureq::Error::TooManyRedirects.into())
    }

    /// `blob` appears only when it is whole. Until then its bytes gather beside it, across runs too.
    fn fill(&self, blob: &Path, url: &str, name: &str, bytes: u64) -> Result {
        let partial = blob.with_added_extension("incomplete");
        let mut file = File::options().append(true).create(true).open(&partial)?;
        file.lock()?;
        if blob.exists() {
            // Another process had the lock, and finished.
            return Ok(());
        }
        let style = ProgressStyle::with_template(
            "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}, {eta} left",
        )?;
        let bar = if self.shows_progress { ProgressBar::new(bytes) } else { ProgressBar::hidden() };
        let bar = bar.with_style(style).with_message(name.to_string()).with_finish(ProgressFinish::AndClear);

        let mut furthest = 0;
        while file.metadata()?.len() != bytes {
            let start = Some(file.metadata()?.len()).filter(|&length| length < bytes).unwrap_or(0);
            let request = self.authorized(agent(MAX_REDIRECTS).get(url));
            let response =
                if start > 0 { request.header("Range", format!("bytes={start}-")) } else { request }
                    .call()?;
            let start = if response.status() == 206 { start } else { 0 };
            file.set_len(start)?;
            bar.set_position(start);
            let copied = io::copy(&mut bar.wrap_read(response.into_body().into_reader()), &mut file);
            let length = file.metadata()?.len();
            if length != bytes && !(furthest + 1..bytes).contains(&length) {
                copied?;
                return Err(format!("{length} bytes came, instead of {bytes}").into());
            }
            furthest = length;
        }
        file.sync_all()?;
        Ok(fs::rename(partial, blob)?)
    }
}

#[cfg(unix)]
fn make_link(relative_target: &Path, _blob: &Path, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(relative_target, link)
}

/// Symbolic links need a privilege on Windows.
#[cfg(not(unix))]
fn make_link(_relative_target: &Path, blob: &Path, link: &Path) -> io::Result<()> {
    fs::hard_link(blob, link)
}
