//! How each back end borrows memory.

use std::ops::{Deref, DerefMut};

use moe_core::Result;
use moe_cpu::Cpu;
use moe_cuda::{Cuda, CudaBuffer};
use moe_sparse::SparseBackend;

use crate::{ALIGNMENT, Array};

/// A back end that can work in a framework's memory.
pub trait Host: SparseBackend {
    /// Memory that is not freed when it is dropped.
    type Borrowed: DerefMut<Target = Self::Memory>;

    /// The memory of `array`.
    ///
    /// # Safety
    /// The array must be on this device, and outlive the result.
    unsafe fn borrow(&self, array: &Array) -> Result<Self::Borrowed>;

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
        // SAFETY: as above. Only outputs are borrowed mutably, and those overlap nothing else.
        unsafe { &mut *self.0 }
    }
}

impl Host for Cpu {
    type Borrowed = HostMemory;

    unsafe fn borrow(&self, array: &Array) -> Result<HostMemory> {
        let start = if array.bytes == 0 { ALIGNMENT } else { array.address };
        Ok(HostMemory(std::ptr::slice_from_raw_parts_mut(
            std::ptr::with_exposed_provenance_mut(start),
            array.bytes,
        )))
    }

    /// A framework maps each large array afresh, and the page faults of a weight gradient take longer than computing it.
    /// Huge pages avoid most of them.
    #[cfg(target_os = "linux")]
    fn expect_writes(memory: &[u8]) {
        const HUGE_PAGE: usize = 2 << 20;
        let head = memory.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        let pages = memory.get(head..).unwrap_or_default().as_chunks::<HUGE_PAGE>().0;
        if !pages.is_empty() {
            // SAFETY: the range lies inside the array, and this advice changes no contents.
            unsafe {
                libc::madvise(pages.as_ptr().cast_mut().cast(), size_of_val(pages), libc::MADV_HUGEPAGE)
            };
        }
    }
}

impl Host for Cuda {
    type Borrowed = CudaBuffer;

    unsafe fn borrow(&self, array: &Array) -> Result<CudaBuffer> {
        // SAFETY: the framework reuses an array's memory only in the order of the stream that we queue on.
        unsafe { self.borrow_memory(array.address as u64, array.bytes) }
    }
}
