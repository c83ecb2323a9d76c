//! A bound on the memory that tensors hold together.
//!
//! Linux grants each allocation that would fit on its own, and kills the process when their pages are touched.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use moe_core::{Error, ErrorKind, Result};

static HELD: AtomicUsize = AtomicUsize::new(0);
static LIMIT: LazyLock<usize> = LazyLock::new(|| all_memory().unwrap_or(usize::MAX));

/// Bytes that count as held until it is dropped.
pub(crate) struct Claim(usize);

impl Claim {
    pub fn new(bytes: usize) -> Result<Self> {
        let fits = |held: usize| held.checked_add(bytes).filter(|&total| total <= *LIMIT);
        HELD.fetch_update(Ordering::Relaxed, Ordering::Relaxed, fits).map_err(|held| {
            let message = format!(
                "cannot allocate {bytes} bytes: tensors hold {held}, of the {} that there are",
                *LIMIT
            );
            Error::new(ErrorKind::OutOfMemory, "cpu", message)
        })?;
        Ok(Self(bytes))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        HELD.fetch_sub(self.0, Ordering::Relaxed);
    }
}

/// The machine's memory, or a container's share of it, and the swap space. Other systems have no such files.
fn all_memory() -> Option<usize> {
    let read = |path| std::fs::read_to_string(path).ok();
    let table = read("/proc/meminfo")?;
    let field = |name| {
        let line = table.lines().find_map(|line| line.strip_prefix(name))?;
        line.split_whitespace().next()?.parse::<usize>().ok()?.checked_mul(1024)
    };
    let share = read("/sys/fs/cgroup/memory.max").and_then(|text| text.trim().parse().ok());
    field("MemTotal:")?.min(share.unwrap_or(usize::MAX)).checked_add(field("SwapTotal:")?)
}
