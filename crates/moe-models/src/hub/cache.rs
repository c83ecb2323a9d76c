//! One model's folder in the cache that we share with huggingface_hub.
//!
//! It has each file's bytes in `blobs/<etag>`, links to them in `snapshots/<commit>/`, and the commit of a branch or a
//! tag in `refs/<revision>`. An empty file in `.no_exist/<commit>/` says that the commit has no file of that name.
//! What only moekit keeps of a commit, such as its list of files, is in `.moekit/<commit>/`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::reference::is_plain_name;
use super::version::Version;

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
    revision: String,
    /// Another program may move the revision on while a checkpoint is open, whose files must still fit together.
    commit: OnceLock<String>,
}

impl Cache {
    pub fn new(root: &Path, id: &str, revision: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        let (folder, locks) = (root.join(&name), root.join(".locks").join(name));
        let is_commit = revision.len() == 40 && revision.bytes().all(|digit| digit.is_ascii_hexdigit());
        let commit = match is_commit {
            true => Some(revision.to_lowercase()),
            false => fs::read_to_string(folder.join("refs").join(revision)).ok(),
        };
        let commit = commit.map(|commit| commit.trim().to_string()).filter(|commit| is_plain_name(commit));
        Self {
            folder,
            locks,
            revision: revision.into(),
            commit: commit.map(OnceLock::from).unwrap_or_default(),
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The commit that all the files come from, once it is known.
    pub fn commit(&self) -> Option<&str> {
        self.commit.get().map(String::as_str)
    }

    /// Takes `commit` for that of the revision, which it must be if that is known already.
    pub fn pin(&self, commit: &str) -> io::Result<()> {
        if self.commit().is_none() {
            // huggingface_hub calls a cache corrupt if a revision has no snapshot.
            self.subfolder(&format!("snapshots/{commit}"))?;
            write_whole(&self.folder.join("refs").join(&self.revision), commit.as_bytes())?;
        }
        match self.commit.get_or_init(|| commit.into()) {
            pinned if pinned == commit => Ok(()),
            pinned => Err(io::Error::other(format!("the answer is for commit {commit}, expected {pinned}"))),
        }
    }

    /// The names of the cached files.
    pub fn files(&self) -> Vec<String> {
        let (mut files, mut folders) = (Vec::new(), vec![String::new()]);
        while let (Some(commit), Some(folder)) = (self.commit(), folders.pop()) {
            let entries = self.folder.join("snapshots").join(commit).join(&folder).read_dir();
            for entry in entries.into_iter().flatten().flatten() {
                let name = format!("{folder}{}", entry.file_name().to_string_lossy());
                match entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    true => folders.push(name + "/"),
                    false => files.push(name),
                }
            }
        }
        files
    }

    /// Where moekit keeps its own file `name` about the commit, once that is known.
    pub fn own_file(&self, name: &str) -> Option<PathBuf> {
        Some(self.folder.join(".moekit").join(self.commit()?).join(name))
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
        Ok(link)
    }

    fn subfolder(&self, name: &str) -> io::Result<PathBuf> {
        let path = self.folder.join(name);
        fs::create_dir_all(&path).map(|()| path)
    }
}

/// Other processes see all of `bytes` at `path`, or none.
pub fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    // Unlike a usual temporary file, it has the permissions of any other, since users may share a cache.
    let mut draft = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
    draft.write_all(bytes)?;
    draft.as_file().sync_all()?;
    Ok(draft.persist(path).map(drop)?)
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
