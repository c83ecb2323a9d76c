//! The open GPUs. Each caches its compiled kernels for the life of the process.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use moe_cuda::Cuda;

/// GPU number `ordinal`, which `open` opens if this is its first use.
///
/// No lock is held meanwhile, so `open` may run Python.
pub fn gpu<E>(ordinal: usize, open: impl FnOnce() -> Result<Cuda, E>) -> Result<Cuda, E> {
    static OPEN: Mutex<BTreeMap<usize, Cuda>> = Mutex::new(BTreeMap::new());
    let gpus = || OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = gpus().get(&ordinal) {
        return Ok(known.clone());
    }
    let opened = open()?;
    Ok(gpus().entry(ordinal).or_insert(opened).clone())
}
