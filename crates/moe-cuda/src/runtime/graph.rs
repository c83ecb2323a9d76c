//! Recording work once, and replaying it with one launch.

use std::cell::RefCell;
use std::fmt;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys;
use moe_core::{Error, ErrorKind, Result};

use crate::Cuda;
use crate::error::check;
use crate::runtime::memory::Allocation;
use crate::runtime::stream::Stream;

/// Work is captured on a stream of its own, so that other threads, allocations and frees go on using the real one.
struct Recording {
    /// The id of the stream that it stands in for.
    of: u64,
    stream: Stream,
    used: Vec<Arc<Allocation>>,
}

thread_local! {
    static RECORDING: RefCell<Option<Recording>> = const { RefCell::new(None) };
}

/// Ends this thread's recording, even if the work panics.
struct Recorder;

impl Recorder {
    fn stop(&self) -> Option<(Result<Template>, Recording)> {
        let (recording, mut graph) = (RECORDING.take()?, null_mut());
        // SAFETY: the stream is alive, and `graph` is writable.
        let status = unsafe { sys::cuStreamEndCapture(recording.stream.handle, &mut graph) };
        Some((check(status, "capturing a graph").map(|()| Template(graph)), recording))
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.stop();
    }
}

/// A graph as it was captured, before it is made ready to run.
struct Template(sys::CUgraph);

impl Drop for Template {
    fn drop(&mut self) {
        // SAFETY: the graph is ours, and what was made from it does not need it.
        unsafe { sys::cuGraphDestroy(self.0) };
    }
}

/// Work from [`Cuda::capture`]. It keeps alive the memory of every tensor that the work used.
pub struct CudaGraph {
    handle: sys::CUgraphExec,
    cuda: Cuda,
    _used: Vec<Arc<Allocation>>,
}

// SAFETY: the handle is tied to no thread, and is used only through `&mut self`.
unsafe impl Send for CudaGraph {}
// SAFETY: as above.
unsafe impl Sync for CudaGraph {}

impl CudaGraph {
    /// Queues the work again, on whatever its tensors hold by then. Their routing may be quite different.
    pub fn replay(&mut self) -> Result<()> {
        self.cuda.refuse_in_capture("replay")?;
        let _current = self.cuda.context.enter()?;
        // SAFETY: the graph and the stream are alive, and so is the memory, by `_used` and the promise at capture.
        check(unsafe { sys::cuGraphLaunch(self.handle, self.cuda.stream.handle) }, "replaying a graph")
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        if let Ok(_current) = self.cuda.context.enter() {
            // SAFETY: the graph is ours, and the driver defers this while a replay is in flight.
            unsafe { sys::cuGraphExecDestroy(self.handle) };
        }
    }
}

impl fmt::Debug for CudaGraph {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "CudaGraph({:?})", self.cuda)
    }
}

impl Cuda {
    /// Records the ops that `work` gives this device on this thread, and runs none of them.
    ///
    /// `work` may allocate, but not upload, read back or wait. Other threads are not recorded and may go on.
    ///
    /// # Safety
    /// Kernels trust the indices of a `Routing` or `Groups`, and a replay uses those behind the back of the value
    /// that holds them. Whenever an op reads one, in the graph or outside it, the plan that last ran on the device
    /// must have as many tokens, choices and rows as the value had when that op was called. This includes the
    /// routing of a `Workspace` or a `Tape`. It always holds if each forward pass is captured with its backward pass,
    /// and their routing is read only after a replay or a direct call of the last size used.
    pub unsafe fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<CudaGraph> {
        if RECORDING.with_borrow(Option::is_some) {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                "capture",
                "this thread is already capturing",
            ));
        }
        let (_current, stream) = (self.context.enter()?, Stream::new(&self.context)?);
        // The relaxed mode lets a kernel be loaded at its first use.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is alive.
        check(unsafe { sys::cuStreamBeginCapture_v2(stream.handle, mode) }, "starting a capture")?;
        RECORDING.set(Some(Recording { of: self.stream.id, stream, used: Vec::new() }));
        let recorder = Recorder;
        work()?;
        let (template, Recording { mut used, .. }) =
            recorder.stop().expect("only the recorder ends a recording");
        let (template, mut handle) = (template?, null_mut());
        // SAFETY: the template is alive, and `handle` is writable.
        check(unsafe { sys::cuGraphInstantiateWithFlags(&mut handle, template.0, 0) }, "preparing a graph")?;
        used.sort_unstable_by_key(Arc::as_ptr);
        used.dedup_by_key(|allocation| Arc::as_ptr(allocation));
        Ok(CudaGraph { handle, cuda: self.clone(), _used: used })
    }

    fn with_recording<R>(&self, body: impl FnOnce(&mut Recording) -> R) -> Option<R> {
        // A tensor in another thread-local value may be used as the thread ends.
        let own = |slot: &RefCell<Option<Recording>>| {
            slot.borrow_mut().as_mut().filter(|recording| recording.of == self.stream.id).map(body)
        };
        RECORDING.try_with(own).ok().flatten()
    }

    /// The stream that this thread's kernels are being recorded on, if they are.
    pub(crate) fn recording_stream(&self) -> Option<sys::CUstream> {
        self.with_recording(|recording| recording.stream.handle)
    }

    pub(crate) fn keep_for_replay(&self, allocation: &Arc<Allocation>) {
        self.with_recording(|recording| recording.used.push(allocation.clone()));
    }

    pub(crate) fn refuse_in_capture(&self, op: &'static str) -> Result<()> {
        self.recording_stream().map_or(Ok(()), |_| {
            Err(Error::new(
                ErrorKind::InvalidArgument,
                op,
                "this cannot be captured in a graph; do it before or after",
            ))
        })
    }
}
