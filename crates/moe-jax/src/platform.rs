//! The back end of a call, on XLA's stream and in XLA's memory.

use std::sync::atomic::{AtomicUsize, Ordering};

use moe_core::Result;
use moe_cpu::Cpu;
use moe_cuda::Cuda;
use moe_foreign::{ALIGNMENT, Array, Host, Place, invalid};
use pyo3::prelude::*;

use crate::frame::Frame;

/// The scratch that a call with this many groups needs: their starts and their lengths, and room to align both.
#[pyfunction]
pub fn scratch_bytes(groups: usize) -> usize {
    2 * (groups * size_of::<i32>() + ALIGNMENT)
}

/// A back end that XLA calls.
pub trait Platform: Host {
    /// XLA's name for it.
    const NAME: &str;

    fn place(frame: &Frame<'_>) -> Result<Place>;

    /// # Safety
    /// The result must not outlive the call of `frame`, and `scratch` must be a result of that call with no other use.
    unsafe fn open(frame: &Frame<'_>, scratch: &Array) -> Result<Self>;
}

impl Platform for Cpu {
    const NAME: &str = "cpu";

    fn place(_: &Frame<'_>) -> Result<Place> {
        Ok(Place::Cpu)
    }

    unsafe fn open(_: &Frame<'_>, _: &Array) -> Result<Self> {
        Ok(Self::new())
    }
}

impl Platform for Cuda {
    const NAME: &str = "CUDA";

    fn place(frame: &Frame<'_>) -> Result<Place> {
        frame.device_ordinal().map(Place::Cuda)
    }

    /// XLA has taken most of the card's memory for itself, so we allocate from `scratch` alone.
    unsafe fn open(frame: &Frame<'_>, scratch: &Array) -> Result<Self> {
        let ordinal = frame.device_ordinal()?;
        let gpu = moe_foreign::gpu(ordinal, || Self::new(ordinal))?;
        let (next, end) =
            (AtomicUsize::new(scratch.address.next_multiple_of(ALIGNMENT)), scratch.address + scratch.bytes);
        let allocate = move |bytes: usize| {
            let start = next.fetch_add(bytes.next_multiple_of(ALIGNMENT), Ordering::Relaxed);
            if start + bytes > end {
                return Err(invalid(format!("`scratch` has no room for {bytes} more bytes")));
            }
            Ok(start as u64)
        };
        // SAFETY: the stream outlives the call. Each address is aligned and lies in `scratch`, which XLA reuses only in the
        // order of that stream.
        unsafe { Ok(gpu.on_stream(frame.stream()?)?.with_allocator(allocate)) }
    }
}
