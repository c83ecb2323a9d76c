//! The CPU's thread pool, which a forked process must start again.
//!
//! A child inherits rayon's global pool without its threads, so work queued there would wait for ever. That pool cannot
//! be replaced, so each child computes in a pool of its own.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use moe_core::{Error, ErrorKind, Result};
use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

/// `None` until the process has been forked. It is locked only with the GIL held, and so never during a fork.
static CHILD_POOL: Mutex<Option<Arc<OnceLock<ThreadPool>>>> = Mutex::new(None);

/// Python calls this in the child of each fork. The threads start at the first op, since many children run none.
#[pyfunction]
pub fn after_fork() {
    let inherited = CHILD_POOL.lock().unwrap_or_else(PoisonError::into_inner).replace(Arc::default());
    // Dropping a pool wakes its threads, through locks that they may have held at the fork.
    std::mem::forget(inherited);
}

/// Runs `work` without the GIL, on a pool whose threads exist in this process.
pub fn run<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let child_pool = CHILD_POOL.lock().unwrap_or_else(PoisonError::into_inner).clone();
    py.detach(|| match child_pool {
        None => work(),
        Some(pool) => started(&pool)?.install(work),
    })
}

fn started(pool: &OnceLock<ThreadPool>) -> Result<&ThreadPool> {
    if let Some(pool) = pool.get() {
        return Ok(pool);
    }
    let new = ThreadPoolBuilder::new().build().map_err(|error| {
        Error::new(ErrorKind::Unavailable, "cpu", format!("cannot start threads after a fork: {error}"))
    })?;
    Ok(pool.get_or_init(|| new))
}
