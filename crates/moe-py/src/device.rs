//! The back end of a call, on torch's stream and allocator.

use std::sync::{Mutex, PoisonError};

use moe_cuda::Cuda;
use moe_foreign::ALIGNMENT;
pub use moe_foreign::{Call, Host, Lent};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::error::{from_allocator, to_python};

/// A call's small buffers share one allocation of this size, since each costs a trip into Python.
const CHUNK_BYTES: usize = 256 << 10;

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
    let root = moe_foreign::gpu(ordinal, || {
        helpers(py)?.call_method0("load_nvrtc")?;
        py.detach(|| Cuda::new(ordinal)).map_err(to_python)
    })?;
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
