//! A bound on the memory that tensors hold together.
//!
//! Linux grants each allocation that would fit on its own, and kills the process when their pages are touched.

use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use moe_core::{Error, ErrorKind, Result};

static HELD: AtomicUsize = AtomicUsize::new(0);
static LIMIT: LazyLock<usize> =
    LazyLock::new(|| all_memory(|path| std::fs::read_to_string(path).ok()).unwrap_or(usize::MAX));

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

/// The machine's memory and swap space, or a control group's share of them. Other systems have no such files.
fn all_memory(read: impl Fn(&Path) -> Option<String>) -> Option<usize> {
    let table = read("/proc/meminfo".as_ref())?;
    let field = |name| {
        let line = table.lines().find_map(|line| line.strip_prefix(name))?;
        line.split_whitespace().next()?.parse::<usize>().ok()?.checked_mul(1024)
    };
    let groups = read("/proc/self/cgroup".as_ref()).unwrap_or_default();
    // A group is bound by the limits of those above it too.
    let share = |controller: &str, file: &str| {
        let own = groups.lines().find_map(|line| line.split_once(&format!(":{controller}:/")));
        let root = Path::new("/sys/fs/cgroup").join(controller);
        let folders = Path::new(own.map_or("", |(_, path)| path)).ancestors();
        let limits = folders.filter_map(|folder| read(&root.join(folder).join(file))?.trim().parse().ok());
        limits.min().unwrap_or(usize::MAX)
    };
    let memory = share("", "memory.max").min(share("memory", "memory.limit_in_bytes"));
    field("MemTotal:")?.min(memory).checked_add(field("SwapTotal:")?.min(share("", "memory.swap.max")))
}

#[test]
fn the_least_limit_of_any_control_group_holds() {
    let with = |files: &[(&str, &str)]| {
        let machine = [("/proc/meminfo", "MemTotal: 8 kB\nSwapTotal: 1 kB")];
        let find = |path: &Path| machine.iter().chain(files).find(|(name, _)| Path::new(name) == path);
        all_memory(|path| Some(find(path)?.1.into()))
    };
    assert_eq!(with(&[]), Some(9216));
    let second_version = [
        ("/proc/self/cgroup", "0::/job/step"),
        ("/sys/fs/cgroup/job/step/memory.max", "max\n"),
        ("/sys/fs/cgroup/job/memory.max", "100\n"),
        ("/sys/fs/cgroup/job/memory.swap.max", "0\n"),
    ];
    assert_eq!(with(&second_version), Some(100));
    let first_version = [
        ("/proc/self/cgroup", "4:memory:/job\n0::/"),
        ("/sys/fs/cgroup/memory/job/memory.limit_in_bytes", "100"),
    ];
    assert_eq!(with(&first_version), Some(1124));
}
