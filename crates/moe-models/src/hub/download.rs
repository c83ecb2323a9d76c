//! Downloading one blob. It gets its name in the cache only once its size and its hash are right.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use indicatif::{ProgressBar, ProgressStyle};

use super::Result;
use super::client::{Client, check_range, status_of};
use super::version::Version;
use crate::error::printable;

/// A download is given up after so many transfers that brought no new byte.
const MAX_STALLS: usize = 3;
const PROGRESS: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}, {eta} left";

/// Makes `blob` hold `version` of the file `name` at `url`. The caller holds the blob's lock.
pub fn ensure_blob(client: &Client, url: &str, version: &Version, blob: &Path, name: &str) -> Result {
    if blob.exists() && version.mismatch(blob)?.is_none() {
        return Ok(());
    }
    // Bytes gather here, across runs too. Any client may have left them, so only a hash can vouch for them.
    let partial = blob.with_added_extension("incomplete");
    let mut file = File::options().append(true).create(true).open(&partial)?;
    if !version.has_hash() {
        file.set_len(0)?;
    }
    let bar = client.progress(ProgressBar::no_length());
    let bar = bar.with_style(ProgressStyle::with_template(PROGRESS)?).with_message(printable(name));
    loop {
        let was_resumed = file.metadata()?.len() > 0;
        let bytes = transfer(client, url, version.bytes, &mut file, &bar)?;
        match (Version { bytes, ..version.clone() }).mismatch(&partial)? {
            None => break,
            Some(_) if was_resumed => file.set_len(0)?,
            Some(mismatch) => {
                fs::remove_file(&partial)?;
                return Err(mismatch.into());
            }
        }
    }
    file.sync_all()?;
    Ok(fs::rename(partial, blob)?)
}

/// Appends to `file` until the server has no more, and resumes where a connection breaks.
/// Returns the size that the file should have: `bytes`, or else what the transfer announced.
fn transfer(
    client: &Client,
    url: &str,
    mut bytes: Option<u64>,
    file: &mut File,
    bar: &ProgressBar,
) -> Result<Option<u64>> {
    let (mut furthest, mut stalls) = (0, 0);
    loop {
        let held = file.metadata()?.len();
        if bytes.is_some_and(|bytes| held >= bytes) {
            return Ok(bytes);
        }
        let (response, start) = match client.get(url, held, None) {
            // The file has no byte beyond those that we hold.
            Err(error) if status_of(&error) == Some(416) => return Ok(bytes),
            answer => answer?,
        };
        if let Err(error) = check_range(&response, start) {
            file.set_len(0)?;
            return Err(error);
        }
        file.set_len(start)?;
        bytes = bytes.or(response.body().content_length().map(|length| length.saturating_add(start)));
        bytes.inspect(|&bytes| bar.set_length(bytes));
        bar.set_position(start);

        // One byte too many is enough to refuse a body, which might have no end.
        let limit = bytes.map_or(u64::MAX, |bytes| (bytes - start).saturating_add(1));
        let copied = io::copy(&mut bar.wrap_read(response.into_body().into_reader().take(limit)), file);
        let held = file.metadata()?.len();
        if bytes.map_or(copied.is_ok(), |bytes| held >= bytes) {
            return Ok(bytes);
        }
        stalls = if held > furthest { 0 } else { stalls + 1 };
        furthest = furthest.max(held);
        if stalls == MAX_STALLS {
            let expected = bytes.map(|bytes| format!(", instead of {bytes}")).unwrap_or_default();
            let cause = copied.err().map(|error| format!(" ({error})")).unwrap_or_default();
            return Err(format!("{held} bytes came{expected}{cause}").into());
        }
    }
}
