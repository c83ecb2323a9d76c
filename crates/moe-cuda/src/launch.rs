//! Loading kernels and queueing them.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::PoisonError;

use cudarc::driver::sys::{self, CUlaunchAttributeID as AttributeId};
use moe_core::Result;

use crate::Cuda;
use crate::context::check;
use crate::kernel::Kernel;

/// Kernels loop over their work, so a grid never needs more blocks than this.
const MAX_BLOCKS: usize = 1 << 20;

/// The first driver whose graphs can start a kernel while the one before it drains.
const EARLY_STARTS_IN_GRAPHS: i32 = 12_030;

/// A kernel on the GPU. It must be dropped while its context is current.
pub(crate) struct Loaded {
    module: sys::CUmodule,
    function: sys::CUfunction,
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: one is dropped only if it was never launched, or after the context's last wait.
        unsafe { sys::cuModuleUnload(self.module) };
    }
}

/// A pointer to one kernel parameter.
pub(crate) fn argument<T: Copy>(value: &T) -> *mut c_void {
    std::ptr::from_ref(value).cast_mut().cast()
}

/// Queues a kernel: `launch!(cuda, kernel, blocks, parameters...)`. See [`Cuda::launch`] for safety.
macro_rules! launch {
    ($cuda:expr, $kernel:expr, $blocks:expr, $($parameter:expr),+ $(,)?) => {
        $cuda.launch($kernel, $blocks, &mut [$($crate::launch::argument(&$parameter)),+])
    };
}
pub(crate) use launch;

impl Cuda {
    /// Compiles and loads `kernel` if this is its first use.
    pub(crate) fn load(&self, kernel: Kernel) -> Result<sys::CUfunction> {
        let context = &self.context;
        if let Some(loaded) = context.kernels.read().unwrap_or_else(PoisonError::into_inner).get(&kernel) {
            return Ok(loaded.function);
        }
        // No lock is held while compiling, so threads that need other kernels go on.
        let image = kernel.image(&context.nvrtc, context.target)?;
        let _current = context.enter()?;
        let mut module = null_mut();
        // SAFETY: `image` is NVRTC's whole output: the cache checks its digest.
        check(unsafe { sys::cuModuleLoadData(&mut module, image.as_ptr().cast()) }, "loading a kernel")?;
        let mut loaded = Loaded { module, function: null_mut() };
        // SAFETY: the module is loaded, and the name ends with NUL.
        unsafe {
            check(
                sys::cuModuleGetFunction(&mut loaded.function, module, kernel.entry().as_ptr()),
                "finding a kernel",
            )?;
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            let bytes = kernel.dynamic_shared_bytes() as i32;
            check(sys::cuFuncSetAttribute(loaded.function, limit, bytes), "reserving shared memory")?;
        }
        let mut kernels = context.kernels.write().unwrap_or_else(PoisonError::into_inner);
        Ok(kernels.entry(kernel).or_insert(loaded).function)
    }

    /// Queues `kernel` on `blocks` blocks, or nothing if there are none.
    ///
    /// # Safety
    /// `parameters` must match the kernel's, and describe memory of this device that is large enough.
    pub(crate) unsafe fn launch(
        &self,
        kernel: Kernel,
        blocks: usize,
        parameters: &mut [*mut c_void],
    ) -> Result<()> {
        if blocks == 0 {
            return Ok(());
        }
        let function = self.load(kernel)?;
        let attribute = |id, words: [u32; 3]| {
            // SAFETY: the value is a union of plain data; both members used here are leading 32-bit words.
            let value = unsafe {
                let mut value: sys::CUlaunchAttributeValue = std::mem::zeroed();
                (&raw mut value).cast::<[u32; 3]>().write(words);
                value
            };
            sys::CUlaunchAttribute { id, pad: [0; 4], value }
        };
        let recording = self.recording_stream();
        let starts_early = recording.is_none() || self.context.driver_version >= EARLY_STARTS_IN_GRAPHS;
        let mut attributes = [
            // The kernel starts early, and waits by itself: see `wait_for_earlier_kernels`.
            attribute(
                AttributeId::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                [starts_early.into(), 0, 0],
            ),
            attribute(AttributeId::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, [kernel.cluster() as u32, 1, 1]),
        ];
        let config = sys::CUlaunchConfig {
            gridDimX: blocks.min(MAX_BLOCKS) as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: kernel.threads() as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: kernel.dynamic_shared_bytes() as u32,
            hStream: recording.unwrap_or(self.stream.handle),
            attrs: attributes.as_mut_ptr(),
            numAttrs: u32::from(self.context.target.features >= 90) + u32::from(kernel.cluster() > 1),
        };
        let _current = self.context.enter()?;
        // SAFETY: the caller's promise. The driver copies the parameters before it returns.
        check(
            unsafe { sys::cuLaunchKernelEx(&config, function, parameters.as_mut_ptr(), null_mut()) },
            "a launch",
        )
    }
}

/// The blocks of 256 threads that give each of `items` a warp.
pub(crate) fn blocks_for_warps(items: usize) -> usize {
    items.div_ceil(8)
}

/// The blocks of 256 threads that give each of `items` a thread.
pub(crate) fn blocks_for_threads(items: usize) -> usize {
    items.div_ceil(256)
}
