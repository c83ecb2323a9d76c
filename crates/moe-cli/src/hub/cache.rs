//! One model's folder in the cache that we share with huggingface_hub.
//!
//! It has each file's bytes in `blobs/<etag>`, links to them in `snapshots/<commit>/`, and the commit in `refs/main`.
//! An empty file in `.no_exist/<commit>/` says that the commit has no file of that name.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::is_plain_name;
use super::version::Version;

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The commit that the cached files come from.
    pub fn commit(&self) -> Option<String> {
        let commit = fs::read_to_string(self.folder.join("refs/main")).ok()?;
        Some(commit.trim().to_string()).filter(|commit| is_plain_name(commit))
    }

    /// The path of `file`, if it is cached. No file of a checkpoint is empty, so an empty one is a failed download.
    pub fn find(&self, file: &str) -> Option<PathBuf> {
        let path = self.folder.join("snapshots").join(self.commit()?).join(file);
        path.metadata().is_ok_and(|metadata| metadata.len() > 0).then_some(path)
    }

    /// Whether the hub has said that the cached commit lacks `file`.
    pub fn is_absent(&self, file: &str) -> bool {
        self.absent_files().is_some_and(|folder| folder.join(file).exists())
    }

    /// Remembers that. If the cache is read-only, the hub is merely asked again the next time.
    pub fn mark_absent(&self, file: &str) {
        if let Some(folder) = self.absent_files() {
            let _ = fs::create_dir_all(&folder).and_then(|()| File::create(folder.join(file)));
        }
    }

    fn absent_files(&self) -> Option<PathBuf> {
        Some(self.folder.join(".no_exist").join(self.commit()?))
    }

    /// Waits until no other process writes this blob. huggingface_hub takes the same lock.
    pub fn lock(&self, etag: &str) -> io::Result<File> {
        fs::create_dir_all(&self.locks)?;
        let file = File::options().append(true).create(true).open(self.locks.join(format!("{etag}.lock")))?;
        file.lock()?;
        Ok(file)
    }

    /// Where the blob of this name belongs.
    pub fn blob(&self, etag: &str) -> io::Result<PathBuf> {
        Ok(self.subfolder("blobs")?.join(etag))
    }

    /// Links `file` to its blob, which must have been verified, and returns the link.
    pub fn add(&self, file: &str, version: &Version) -> io::Result<PathBuf> {
        let link = self.folder.join("snapshots").join(&version.commit).join(file);
        link.parent().map_or(Ok(()), fs::create_dir_all)?;
        let blob = self.blob(&version.etag)?;
        // Another process may have made this link and be using it. Anything else there is broken.
        if link.canonicalize().ok() != Some(blob.canonicalize()?) {
            if link.symlink_metadata().is_ok() {
                fs::remove_file(&link)?;
            }
            let up = "../".repeat(1 + Path::new(file).components().count());
            make_link(&Path::new(&up).join("blobs").join(&version.etag), &blob, &link)?;
        }
        if self.commit().is_none() {
            let refs = self.subfolder("refs")?;
            let draft = refs.join(format!(".main-{}", std::process::id()));
            fs::write(&draft, &version.commit)?;
            fs::rename(draft, refs.join("main"))?;
        }
        Ok(link)
    }

    fn subfolder(&self, name: &str) -> io::Result<PathBuf> {
        let path = self.folder.join(name);
        fs::create_dir_all(&path).map(|()| path)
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
