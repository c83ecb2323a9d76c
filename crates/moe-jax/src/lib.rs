//! `moekit_jax._native`: XLA FFI handlers for the grouped matmuls.
//!
//! Python only registers them. XLA then calls them on its own threads, with its own memory and streams, and no Python runs.

mod abi;
mod frame;
mod matmul;
mod platform;

use std::ffi::c_void;
use std::ptr::NonNull;

use moe_cpu::Cpu;
use moe_cuda::Cuda;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::matmul::{Gmm, Op, Tgmm};
use crate::platform::Platform;

/// What XLA calls for the op `O` on the back end `B`.
///
/// # Safety
/// `frame` must be XLA's, for a call on the platform of `B`.
unsafe extern "C" fn handler<O: Op, B: Platform>(frame: *const abi::CallFrame) -> *mut abi::Error {
    // SAFETY: the caller's promise.
    unsafe { frame::handle(frame, matmul::run::<O, B>) }
}

fn targets<B: Platform>() -> [(&'static str, &'static str, abi::Handler); 3] {
    [
        (Gmm::<false>::TARGET, B::NAME, handler::<Gmm<false>, B>),
        (Gmm::<true>::TARGET, B::NAME, handler::<Gmm<true>, B>),
        (Tgmm::TARGET, B::NAME, handler::<Tgmm, B>),
    ]
}

/// Each handler's target name, its platform, and a capsule of its address.
#[pyfunction]
fn handlers(py: Python<'_>) -> PyResult<Vec<(&'static str, &'static str, Bound<'_, PyCapsule>)>> {
    let wrap = |(target, platform, handler)| {
        let address = NonNull::new(handler as abi::Handler as *mut c_void).expect("a function is never null");
        // SAFETY: Python never unloads an extension, so the function outlives the capsule.
        Ok((target, platform, unsafe {
            PyCapsule::new_with_pointer(py, address, c"xla._CUSTOM_CALL_TARGET")?
        }))
    };
    targets::<Cpu>().into_iter().chain(targets::<Cuda>()).map(wrap).collect()
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{handlers, platform::scratch_bytes};
}
