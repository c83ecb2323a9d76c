//! Compiled kernels on disk. An entry is the SHA-256 of an image, then the image.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use moe_core::Result;
use sha2::{Digest, Sha256};

const DIGEST_BYTES: usize = 32;

pub(crate) fn folder() -> Option<PathBuf> {
    let chosen = env::var_os("MOEKIT_CACHE_DIR").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    Some(chosen.or_else(|| Some(dirs::cache_dir()?.join("moekit")))?.join("cuda"))
}

/// The image for `inputs`, which must hold everything that decides it. A missing or damaged entry is compiled.
pub(crate) fn get_or_compile<'a>(
    folder: Option<&Path>,
    inputs: impl IntoIterator<Item = &'a str>,
    compile: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let Some(folder) = folder else { return compile() };
    let key =
        inputs.into_iter().fold(Sha256::new(), |hash, input| hash.chain_update(input).chain_update([0]));
    let path = folder.join(key.finalize().iter().map(|byte| format!("{byte:02x}")).collect::<String>());
    if let Ok(entry) = fs::read(&path)
        && let Some((digest, image)) = entry.split_at_checked(DIGEST_BYTES)
        && Sha256::digest(image)[..] == *digest
    {
        return Ok(image.to_vec());
    }
    let image = compile()?;
    // A cache that cannot be written only costs time.
    let _ = store(folder, &path, &image);
    Ok(image)
}

/// Renames a whole file into place, so that other processes never see part of one.
fn store(folder: &Path, path: &Path, image: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&Sha256::digest(image))?;
    file.write_all(image)?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get(folder: &Path, source: &str, compiled: &[u8]) -> Vec<u8> {
        get_or_compile(Some(folder), [source], || Ok(compiled.to_vec())).unwrap()
    }

    #[test]
    fn an_entry_is_reused_for_the_same_inputs_alone() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(get(folder.path(), "a", b"first"), b"first");
        assert_eq!(get(folder.path(), "a", b"second"), b"first");
        assert_eq!(get(folder.path(), "b", b"third"), b"third");
    }

    #[test]
    fn a_damaged_entry_is_compiled_again() {
        let damages: [fn(&mut Vec<u8>); 3] =
            [Vec::clear, |entry| entry.truncate(DIGEST_BYTES + 2), |entry| entry[DIGEST_BYTES] ^= 1];
        for damage in damages {
            let folder = tempfile::tempdir().unwrap();
            get(folder.path(), "a", b"first");
            let path = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
            let mut entry = fs::read(&path).unwrap();
            damage(&mut entry);
            fs::write(&path, entry).unwrap();
            assert_eq!(get(folder.path(), "a", b"second"), b"second");
            assert_eq!(get(folder.path(), "a", b"third"), b"second");
        }
    }

    #[test]
    fn an_unusable_folder_is_no_error() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(get(file.path(), "a", b"image"), b"image");
    }
}
