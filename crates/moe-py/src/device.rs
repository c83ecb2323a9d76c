//! The back end of a call, on torch's stream and allocator, and the views that it takes.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, PoisonError};

use moe_core::{Layout, Result, View, ViewMut};
use moe_cpu::Cpu;
use moe_cuda::{Cuda, CudaBuffer};
use moe_sparse::SparseBackend;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error::{from_allocator, invalid, to_python};
use crate::tensor::{Foreign, Place};

/// A call's small buffers share one allocation of this size, since each costs a trip into Python.
const CHUNK_BYTES: usize = 256 << 10;
const ALIGNMENT: usize = 256;

/// A back end that can work in torch's memory.
pub trait Host: SparseBackend {
    type Borrowed: DerefMut<Target = Self::Memory>;

    /// # Safety
    /// The tensor must be on this device, and outlive the result.
    unsafe fn borrow(&self, tensor: &Foreign) -> Result<Self::Borrowed>;

    /// A hint that this memory is about to be written for the first time.
    fn expect_writes(_: &Self::Memory) {}
}

pub struct HostMemory(*mut [u8]);

impl Deref for HostMemory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the promise made to `borrow`.
        unsafe { &*self.0 }
    }
}

impl DerefMut for HostMemory {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above. Only outputs are borrowed mutably, and those are fresh tensors.
        unsafe { &mut *self.0 }
    }
}

impl Host for Cpu {
    type Borrowed = HostMemory;

    unsafe fn borrow(&self, tensor: &Foreign) -> Result<HostMemory> {
        let start = if tensor.bytes == 0 { ALIGNMENT } else { tensor.address };
        Ok(HostMemory(std::ptr::slice_from_raw_parts_mut(
            std::ptr::with_exposed_provenance_mut(start),
            tensor.bytes,
        )))
    }

    /// torch maps each large tensor afresh, and the page faults of a weight gradient take longer than computing it.
    /// Huge pages avoid most of them.
    #[cfg(target_os = "linux")]
    fn expect_writes(memory: &[u8]) {
        const HUGE_PAGE: usize = 2 << 20;
        let head = memory.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        let pages = memory.get(head..).unwrap_or_default().as_chunks::<HUGE_PAGE>().0;
        if !pages.is_empty() {
            // SAFETY: the range lies inside the tensor, and this advice changes no contents.
            unsafe {
                libc::madvise(pages.as_ptr().cast_mut().cast(), size_of_val(pages), libc::MADV_HUGEPAGE)
            };
        }
    }
}

impl Host for Cuda {
    type Borrowed = CudaBuffer;

    unsafe fn borrow(&self, tensor: &Foreign) -> Result<CudaBuffer> {
        // SAFETY: torch reuses a tensor's memory only in the order of the stream that we queue on.
        unsafe { self.borrow_memory(tensor.address as u64, tensor.bytes) }
    }
}

/// A device, and where the tensors of the call must be.
pub struct Call<B> {
    pub device: B,
    pub place: Place,
}

/// A tensor of the call, checked and borrowed as the back end's memory.
pub struct Lent<B: Host>(B::Borrowed, Layout);

impl<B: Host> Call<B> {
    pub fn lend(&self, name: &str, tensor: &Foreign) -> Result<Lent<B>> {
        if tensor.place != self.place {
            return Err(invalid(format!(
                "`{name}` is on {}, but the other tensors are on {}",
                tensor.place, self.place
            )));
        }
        // SAFETY: the place was just checked, and a `Lent` never leaves its call.
        let memory = unsafe { self.device.borrow(tensor)? };
        View::<B>::new(&memory, tensor.layout)?;
        Ok(Lent(memory, tensor.layout))
    }

    pub fn optional(&self, name: &str, tensor: &Option<Foreign>) -> Result<Option<Lent<B>>> {
        tensor.as_ref().map(|tensor| self.lend(name, tensor)).transpose()
    }
}

impl<B: Host> Lent<B> {
    pub fn view(&self) -> View<'_, B> {
        View::new(&*self.0, self.1).expect("`lend` checked it")
    }

    pub fn output(&mut self) -> Result<ViewMut<'_, B>> {
        B::expect_writes(&self.0);
        ViewMut::new(&mut *self.0, self.1)
    }
}

/// Evaluates `$body` without the GIL, with `$call` for the device that `$tensor` is on.
macro_rules! on_device {
    ($py:expr, $tensor:expr, |$call:ident| $body:expr) => {
        match $tensor.place {
            place @ $crate::tensor::Place::Cpu => {
                let $call = &$crate::device::Call { device: moe_cpu::Cpu::new(), place };
                $crate::pool::run($py, || -> moe_core::Result<()> { $body }).map_err($crate::error::to_python)
            }
            place @ $crate::tensor::Place::Cuda(ordinal) => {
                let $call =
                    &$crate::device::Call { device: $crate::device::current_cuda($py, ordinal)?, place };
                $crate::error::finish($py.detach(|| -> moe_core::Result<()> { $body }))
            }
        }
    };
}
pub(crate) use on_device;

/// The tensors behind a call's buffers. torch may reuse them as soon as they are dropped, in stream order.
#[derive(Default)]
struct Arena {
    chunks: Vec<Py<PyAny>>,
    free: std::ops::Range<u64>,
}

impl Arena {
    fn take(&mut self, ordinal: usize, bytes: usize) -> PyResult<u64> {
        let bytes = bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(bytes);
        if bytes as u64 > self.free.end - self.free.start {
            let address = Python::attach(|py| {
                let chunk =
                    helpers(py)?.call_method1(intern!(py, "allocate"), (bytes.max(CHUNK_BYTES), ordinal))?;
                let address = chunk.call_method0(intern!(py, "data_ptr"))?.extract::<u64>();
                self.chunks.push(chunk.unbind());
                address
            })?;
            if bytes >= CHUNK_BYTES {
                return Ok(address);
            }
            self.free = address..address + CHUNK_BYTES as u64;
        }
        self.free.start += bytes as u64;
        Ok(self.free.start - bytes as u64)
    }
}

fn helpers(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    Ok(MODULE.get_or_try_init(py, || py.import("moekit._cuda").map(Bound::unbind))?.bind(py))
}

/// GPU number `ordinal`, on torch's current stream and allocator.
pub fn current_cuda(py: Python<'_>, ordinal: usize) -> PyResult<Cuda> {
    // Each device caches its compiled kernels for the life of the process. No Python runs under the lock.
    static OPEN: Mutex<BTreeMap<usize, Cuda>> = Mutex::new(BTreeMap::new());
    let open = || OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    let known = open().get(&ordinal).cloned();
    let root = match known {
        Some(root) => root,
        None => {
            helpers(py)?.call_method0("load_nvrtc")?;
            let root = py.detach(|| Cuda::new(ordinal)).map_err(to_python)?;
            open().entry(ordinal).or_insert(root).clone()
        }
    };
    let stream: usize = helpers(py)?.call_method1(intern!(py, "current_stream"), (ordinal,))?.extract()?;
    let arena = Mutex::new(Arena::default());
    let allocate = move |bytes| {
        let address = arena.lock().unwrap_or_else(PoisonError::into_inner).take(ordinal, bytes);
        address.map_err(from_allocator)
    };
    // SAFETY: torch never destroys its streams. Its allocations start on 512 bytes and belong to the current stream.
    unsafe {
        Ok(root
            .on_stream(std::ptr::with_exposed_provenance_mut(stream))
            .map_err(to_python)?
            .with_allocator(allocate))
    }
}
