//! Long jobs side by side, such as compiling kernels.

use std::sync::{Mutex, PoisonError};
use std::{panic, thread};

use crate::Result;

/// Runs `work` on each of `jobs`, and returns an error if any fails.
///
/// The threads are its own, because jobs that take seconds would hold up an application's pool.
pub fn on_every_core<T: Send>(jobs: Vec<T>, work: impl Fn(T) -> Result<()> + Sync) -> Result<()> {
    let threads = thread::available_parallelism().map_or(1, usize::from).min(jobs.len());
    let jobs = Mutex::new(jobs.into_iter());
    let next = || jobs.lock().unwrap_or_else(PoisonError::into_inner).next();
    let take_jobs = || std::iter::from_fn(next).try_for_each(&work);
    thread::scope(|scope| {
        // If the system refuses a thread, the others take its jobs.
        let others: Vec<_> =
            (1..threads).filter_map(|_| thread::Builder::new().spawn_scoped(scope, take_jobs).ok()).collect();
        let own = take_jobs();
        let results =
            others.into_iter().map(|other| other.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
        results.fold(own, Result::and)
    })
}
