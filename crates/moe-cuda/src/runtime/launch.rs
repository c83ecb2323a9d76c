//! Loading kernels and queueing them.

use std::any::TypeId;
use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::PoisonError;
use std::sync::atomic::Ordering;

use cudarc::driver::sys::{self, CUlaunchAttributeID as AttributeId};
use moe_core::Result;

use crate::Cuda;
use crate::error::check;
use crate::jit::{BlockShape, DEFAULT_THREADS, Kernel, Parameters, Program};
use crate::runtime::rehearsal;

/// A kernel that loops over its work never needs more blocks than this.
pub(crate) const MAX_BLOCKS: usize = 1 << 20;

/// The first driver whose graphs have programmatic dependent launch.
const DEPENDENT_LAUNCH_IN_GRAPHS: i32 = 12_030;

/// What a launch needs of a kernel on the GPU.
#[derive(Clone, Copy)]
struct Entry {
    function: sys::CUfunction,
    block: BlockShape,
}

/// A kernel on the GPU. It must be dropped while its context is current.
struct Loaded {
    module: sys::CUmodule,
    entry: Entry,
}

impl Loaded {
    /// Loads `image`, which is `program` compiled, into the current context.
    fn new(program: &Program, image: &[u8]) -> Result<Self> {
        let mut module = null_mut();
        // SAFETY: `image` is NVRTC's whole output: the cache checks its digest.
        check(unsafe { sys::cuModuleLoadData(&mut module, image.as_ptr().cast()) }, "loading a kernel")?;
        let mut loaded = Self { module, entry: Entry { function: null_mut(), block: program.block } };
        let Entry { function, block } = &mut loaded.entry;
        // SAFETY: the module is loaded, and the name ends with NUL.
        unsafe {
            check(sys::cuModuleGetFunction(function, module, program.entry.as_ptr()), "finding a kernel")?;
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            check(
                sys::cuFuncSetAttribute(*function, limit, block.shared_bytes as i32),
                "reserving shared memory",
            )?;
        }
        Ok(loaded)
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: one is dropped only if it was never launched, or ran only on our own streams, which have ended.
        unsafe { sys::cuModuleUnload(self.module) };
    }
}

impl Cuda {
    /// Compiles and loads `kernel` if this is its first use. An op of several launches does this first, so that a
    /// failure leaves its outputs untouched.
    pub(crate) fn load(&self, kernel: impl Kernel) -> Result<()> {
        if rehearsal::note(kernel) { Ok(()) } else { self.entry_of(kernel).map(drop) }
    }

    /// How many kernels have been compiled or read from the cache, for moekit's own tests.
    #[doc(hidden)]
    pub fn kernel_count(&self) -> usize {
        self.context.kernel_count.load(Ordering::Relaxed)
    }

    fn entry_of<K: Kernel>(&self, kernel: K) -> Result<Entry> {
        let (kernels, id) = (&self.context.kernels, TypeId::of::<K>());
        let known = (kernels.read().unwrap_or_else(PoisonError::into_inner).get(&id))
            .and_then(|family| Some(family.downcast_ref::<HashMap<K, Loaded>>()?.get(&kernel)?.entry));
        if let Some(entry) = known {
            return Ok(entry);
        }
        // No lock is held while compiling, so threads that need other kernels go on.
        let program = Program::of(kernel);
        let image = program.image(&self.context.nvrtc, self.context.target)?;
        let _current = self.context.enter()?;
        let loaded = Loaded::new(&program, &image)?;
        self.context.kernel_count.fetch_add(1, Ordering::Relaxed);
        let mut kernels = kernels.write().unwrap_or_else(PoisonError::into_inner);
        let family = kernels.entry(id).or_insert_with(|| Box::new(HashMap::<K, Loaded>::new()));
        let family: &mut HashMap<K, Loaded> =
            family.downcast_mut().expect("a family has the type of its key");
        Ok(family.entry(kernel).or_insert(loaded).entry)
    }

    /// Queues `kernel` on `blocks` blocks, or nothing if there are none.
    ///
    /// # Safety
    /// `parameters` must describe memory of this device that is as large, and as aligned, as the kernel takes it to be.
    pub(crate) unsafe fn launch<K: Kernel>(
        &self,
        kernel: K,
        blocks: usize,
        parameters: K::Parameters,
    ) -> Result<()> {
        if blocks == 0 || rehearsal::note(kernel) {
            return Ok(());
        }
        let entry = self.entry_of(kernel)?;
        // SAFETY: the caller's promise. `every_kernel_compiles` checks that the kernel has these parameters.
        parameters.with_pointers(|pointers| unsafe { self.enqueue(entry, blocks, pointers) })
    }

    /// # Safety
    /// As for [`launch`](Self::launch), and `parameters` must point to values of the kernel's types.
    unsafe fn enqueue(&self, entry: Entry, blocks: usize, parameters: &mut [*mut c_void]) -> Result<()> {
        let Entry { function, block } = entry;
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
        let is_dependent_launch =
            recording.is_none() || self.context.driver_version >= DEPENDENT_LAUNCH_IN_GRAPHS;
        let mut attributes = [
            // The kernel may start while the one before it drains, and waits by itself: see `wait_for_earlier_kernels`.
            attribute(
                AttributeId::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                [is_dependent_launch.into(), 0, 0],
            ),
            attribute(AttributeId::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, [block.cluster as u32, 1, 1]),
        ];
        let config = sys::CUlaunchConfig {
            gridDimX: if block.loops { blocks.min(MAX_BLOCKS) } else { blocks } as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: block.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: block.shared_bytes as u32,
            hStream: recording.unwrap_or(self.stream.handle),
            attrs: attributes.as_mut_ptr(),
            numAttrs: u32::from(self.context.target.features >= 90) + u32::from(block.cluster > 1),
        };
        let _current = self.context.enter()?;
        // SAFETY: the caller's promise. The driver copies the parameters before it returns.
        check(
            unsafe { sys::cuLaunchKernelEx(&config, function, parameters.as_mut_ptr(), null_mut()) },
            "a launch",
        )
    }
}

/// The blocks of the default size that give each of `items` a warp.
pub(crate) fn blocks_for_warps(items: usize) -> usize {
    items.div_ceil(DEFAULT_THREADS / 32)
}

/// The blocks of the default size that give each of `items` a thread.
pub(crate) fn blocks_for_threads(items: usize) -> usize {
    items.div_ceil(DEFAULT_THREADS)
}
