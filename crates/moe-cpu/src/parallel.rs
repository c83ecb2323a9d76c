//! Sharing work among the threads of the current rayon pool.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use moe_core::Result;
use rayon::prelude::*;

/// Less work than this, in bytes moved, is not worth another thread.
const BYTES_PER_TASK: usize = 64 << 10;

/// Calls `task(index)` once for each index below `count`.
///
/// Threads take the next index as they finish, so uneven tasks balance and neighbours run at the same time.
pub(crate) fn for_each_task(count: usize, task: impl Fn(usize) + Sync) {
    let threads = rayon::current_num_threads().min(count);
    if threads <= 1 {
        return (0..count).for_each(task);
    }
    let next = AtomicUsize::new(0);
    (0..threads).into_par_iter().with_max_len(1).for_each(|_| {
        std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|&index| index < count)
            .for_each(&task);
    });
}

/// Calls `task` on ranges that cover `0..rows` once, for rows that each cost about as much as moving `row_bytes`.
pub(crate) fn for_each_range(rows: usize, row_bytes: usize, task: impl Fn(Range<usize>) + Sync) {
    // Long ranges keep the prefetchers running; 32 for each thread still balance.
    let step = BYTES_PER_TASK.div_ceil(row_bytes.max(16)).max(rows / (32 * rayon::current_num_threads()));
    for_each_task(rows.div_ceil(step), |index| task(index * step..rows.min((index + 1) * step)));
}

/// [`for_each_range`] for tasks that can fail. Returns one of their errors.
pub(crate) fn try_for_each_range(
    rows: usize,
    row_bytes: usize,
    task: impl Fn(Range<usize>) -> Result<()> + Sync,
) -> Result<()> {
    let failure = OnceLock::new();
    for_each_range(rows, row_bytes, |range| drop(task(range).map_err(|error| failure.set(error))));
    failure.into_inner().map_or(Ok(()), Err)
}
