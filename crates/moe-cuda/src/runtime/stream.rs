//! The queue that a `Cuda` puts its work on: one of its own, or the caller's.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::sys;
use moe_core::{Error, ErrorKind, Result};

use crate::error::check;
use crate::runtime::context::Context;

pub(crate) struct Stream {
    /// Unique in the process. Memory carries it, so that a tensor of another stream is refused.
    pub id: u64,
    pub handle: sys::CUstream,
    pub context: Arc<Context>,
    is_ours: bool,
}

// SAFETY: the driver's API is thread-safe, and its handles are tied to no thread.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (_current, mut handle) = (context.enter()?, null_mut());
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: `handle` is writable.
        check(unsafe { sys::cuStreamCreate(&mut handle, flags) }, "creating a stream")?;
        Ok(Self::over(context, handle, true))
    }

    /// # Safety
    /// `handle` must be a stream that outlives the result.
    pub unsafe fn borrow(context: &Arc<Context>, handle: sys::CUstream) -> Result<Self> {
        let (_current, mut owner) = (context.enter()?, null_mut());
        // SAFETY: the caller's promise, and `owner` is writable.
        check(unsafe { sys::cuStreamGetCtx(handle, &mut owner) }, "finding the context of `stream`")?;
        if owner != context.handle {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                "cuda",
                "`stream` is not of this GPU's primary context",
            ));
        }
        context.has_lent_kernels.store(true, Ordering::Relaxed);
        Ok(Self::over(context, handle, false))
    }

    fn over(context: &Arc<Context>, handle: sys::CUstream, is_ours: bool) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), handle, context: context.clone(), is_ours }
    }

    pub fn synchronize(&self) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the stream lives as long as `self`.
        check(unsafe { sys::cuStreamSynchronize(self.handle) }, "the queued work")
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.is_ours
            && let Ok(_current) = self.context.enter()
        {
            // SAFETY: the stream is ours. The wait ends its last kernel before the context can unload that.
            unsafe {
                sys::cuStreamSynchronize(self.handle);
                sys::cuStreamDestroy_v2(self.handle);
            }
        }
    }
}
