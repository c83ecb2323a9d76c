//! The CUDA back end of moekit.
//!
//! It builds with no toolkit. At run time it needs an NVIDIA driver for CUDA 12 or later, a card of
//! compute capability 7.5 or later, and the NVRTC library. Each kernel is compiled at its first use
//! and cached on disk.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `MOEKIT_NVRTC` | the NVRTC library or its folder, instead of a search |
//! | `MOEKIT_CACHE_DIR` | where compiled kernels are kept, instead of `moekit` in the user's cache folder |
//!
//! # In a program that already uses cudarc
//!
//! Cargo joins the features of all that use cudarc, and a version feature wins over `cuda-version-from-build-system`.
//! So the default feature `cuda-12000` overrides your program's version detection, and gives all of it the bindings of
//! CUDA 12.0. To keep your own version, depend on moekit with `default-features = false`. cudarc's `dynamic-linking`
//! works either way.

#[cfg(test)]
mod compile_tests;
mod error;
mod jit;
mod ops;
mod runtime;
mod sparse;

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use moe_core::Result;

use runtime::context::{self, Context};
pub use runtime::graph::CudaGraph;
pub use runtime::memory::{CudaBuffer, CudaMemory};
use runtime::stream::Stream;

/// What moekit's own crates use. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::jit::nvrtc::installed_libraries;
}

/// One GPU and one stream on it. Clones share both, and may be used from any thread.
///
/// Ops are queued and return at once. Tensors work only with the `Cuda` that made them, or its clones.
#[derive(Clone)]
pub struct Cuda {
    context: Arc<Context>,
    stream: Arc<Stream>,
    allocator: Option<Arc<Allocator>>,
}

type Allocator = dyn Fn(usize) -> Result<u64> + Send + Sync;

/// Settings for [`Cuda::with_options`].
#[derive(Clone, Copy, Debug, Default)]
pub struct CudaOptions {
    max_architecture: Option<u32>,
}

impl CudaOptions {
    /// Uses only the instructions of this architecture, 80 for sm_80, on a newer card too.
    ///
    /// That is how one GPU tests and times the kernels of older ones. With 86 or 89, a block also gets only the 99 KiB of
    /// shared memory that those cards have.
    #[must_use]
    pub fn max_architecture(self, architecture: u32) -> Self {
        Self { max_architecture: Some(architecture) }
    }
}

impl Cuda {
    /// Opens GPU number `ordinal`. If the driver or NVRTC is missing, the error says what to install.
    pub fn new(ordinal: usize) -> Result<Self> {
        Self::with_options(ordinal, CudaOptions::default())
    }

    /// [`new`](Self::new) with other settings than the defaults.
    pub fn with_options(ordinal: usize, options: CudaOptions) -> Result<Self> {
        let context = Arc::new(Context::new(ordinal, options.max_architecture)?);
        Ok(Self { stream: Arc::new(Stream::new(&context)?), context, allocator: None })
    }

    /// The same GPU and compiled kernels, queueing on the caller's `stream`: a `CUstream` or a `cudaStream_t`, or
    /// null for the default one. It is cheap to make and to drop, and neither waits. From then on, kernels stay loaded
    /// until the process ends or releases the GPU, since the caller's work or graphs may still use them.
    ///
    /// The result is another `Cuda`. To give it a tensor of this one, use [`borrow_memory`](Self::borrow_memory).
    ///
    /// # Safety
    /// `stream` must be a stream, and must outlive the result, its clones and its tensors.
    pub unsafe fn on_stream(&self, stream: *mut c_void) -> Result<Self> {
        // SAFETY: the caller's promise.
        let stream = unsafe { Stream::borrow(&self.context, stream.cast())? };
        Ok(Self { context: self.context.clone(), stream: Arc::new(stream), allocator: None })
    }

    /// Takes memory from `allocate`, which gets a number of bytes and returns their address, and never frees it. The
    /// closure lives as long as the result, its clones and its tensors, so it can own what it hands out.
    ///
    /// The result is another `Cuda`. All that are made this way from one GPU accept each other's tensors.
    ///
    /// # Safety
    /// Each address must be of this GPU, a multiple of 256, and free for the stream's use until the work queued on
    /// it has ended. Streams that share a tensor must be ordered by the caller.
    #[must_use]
    pub unsafe fn with_allocator(
        self,
        allocate: impl Fn(usize) -> Result<u64> + Send + Sync + 'static,
    ) -> Self {
        Self { allocator: Some(Arc::new(allocate)), ..self }
    }

    /// The number of GPUs that the driver shows to this process.
    pub fn count() -> Result<usize> {
        context::start_driver()?;
        context::count_devices()
    }

    /// The `CUcontext` of this GPU, its primary one, to make current for another library.
    pub fn raw_context(&self) -> *mut c_void {
        self.context.handle.cast()
    }

    /// The `CUstream` that ops are queued on, to order other work against it.
    pub fn raw_stream(&self) -> *mut c_void {
        self.stream.handle.cast()
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Cuda({})", self.context.description)
    }
}
