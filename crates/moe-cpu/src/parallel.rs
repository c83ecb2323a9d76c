//! Sharing work among the threads of the current rayon pool.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use moe_core::Result;

/// Less work than this, in bytes moved, is not worth another thread.
const BYTES_PER_TASK: usize = 64 << 10;
const MAX_SPIN: Duration = Duration::from_micros(100);

/// Calls `task(index)` once for each index below `count`.
///
/// Threads take the next index as they finish, so uneven tasks balance and neighbours run at the same time.
pub(crate) fn for_each_task(count: usize, task: impl Fn(usize) + Sync) {
    let threads = rayon::current_num_threads().min(count);
    if threads <= 1 {
        return (0..count).for_each(task);
    }
    let (next, working) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let work = || {
        working.fetch_add(1, Ordering::Relaxed);
        std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|&index| index < count)
            .for_each(&task);
        working.fetch_sub(1, Ordering::Relaxed);
    };
    // The caller is one of the threads, and stays awake for the last tasks: to sleep and wake again takes as long as
    // a whole step of decoding.
    rayon::in_place_scope(|scope| {
        (1..threads).for_each(|_| scope.spawn(|_| work()));
        work();
        let start = Instant::now();
        while working.load(Ordering::Relaxed) > 0 && start.elapsed() < MAX_SPIN {
            std::hint::spin_loop();
        }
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

/// Lets a task of [`for_each_task`] wait for some with lower indices. Those have all begun, so the wait is short.
pub(crate) struct Countdown(AtomicUsize);

impl Countdown {
    pub fn new(tasks: usize) -> Self {
        Self(AtomicUsize::new(tasks))
    }

    /// Counts a task as done once the result is dropped, so that not even a panic leaves others waiting.
    pub fn on_drop(&self) -> impl Drop {
        struct Done<'a>(&'a AtomicUsize);
        impl Drop for Done<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Ordering::Release);
            }
        }
        Done(&self.0)
    }

    pub fn wait(&self) {
        while self.0.load(Ordering::Acquire) > 0 {
            std::thread::yield_now();
        }
    }
}
