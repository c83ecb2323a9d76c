//! Host memory: our own allocations, and bytes adopted from the caller.

use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;

use moe_core::contract::{Device, HostBytes};
use moe_core::{Error, ErrorKind, Result};

use crate::Cpu;
use crate::budget::Claim;

pub(crate) const CACHE_LINE: usize = 64;

/// The unit of buffers that vectors are loaded from.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(crate) struct CacheLine(pub [f32; 16]);

impl CacheLine {
    /// Enough for this many floats.
    pub fn zeros(floats: usize) -> Vec<Self> {
        vec![Self([0.0; 16]); floats.div_ceil(16)]
    }
}

/// The bytes that a tensor on the CPU owns.
pub struct CpuBuffer {
    // Borrowed from `owner` once, so that a caller's `Deref` cannot answer differently later.
    bytes: NonNull<[u8]>,
    owner: NonNull<dyn HostBytes>,
    /// Adopted bytes have none: they may be a mapped file.
    _claim: Option<Claim>,
}

// SAFETY: the buffer is the only way to its owner, which is `Send`.
unsafe impl Send for CpuBuffer {}
// SAFETY: a shared buffer gives out only `&[u8]`.
unsafe impl Sync for CpuBuffer {}

impl CpuBuffer {
    fn new(
        owner: Box<dyn HostBytes>,
        claim: Option<Claim>,
        select: impl FnOnce(&mut [u8]) -> &mut [u8],
    ) -> Self {
        let mut owner = NonNull::from(Box::leak(owner));
        // SAFETY: the owner was just leaked, and is not touched again until `drop`.
        Self { bytes: NonNull::from(select(unsafe { owner.as_mut() })), owner, _claim: claim }
    }
}

impl Deref for CpuBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the owner lives, unmoved and untouched, for as long as `self`.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for CpuBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed uniquely.
        unsafe { self.bytes.as_mut() }
    }
}

impl Drop for CpuBuffer {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `Box::leak`, and no borrow of the bytes is left.
        drop(unsafe { Box::from_raw(self.owner.as_ptr()) });
    }
}

/// `length` zeros, or an error where `vec!` would abort.
pub(crate) fn zeroed<T: bytemuck::Zeroable>(length: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(length).map_err(|()| {
        let bytes = length.saturating_mul(size_of::<T>());
        Error::new(ErrorKind::OutOfMemory, "cpu", format!("allocating {bytes} bytes failed"))
    })
}

/// Rows gathered from all over a tensor miss the TLB each time on small pages.
#[cfg(target_os = "linux")]
fn ask_for_huge_pages(bytes: &[u8]) {
    const HUGE_PAGE: usize = 2 << 20;
    let head = bytes.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
    if let Some(pages) = bytes.get(head..).filter(|pages| pages.len() >= HUGE_PAGE) {
        // SAFETY: the range is ours, and this advice changes no contents. If it is refused, nothing is lost.
        unsafe {
            libc::madvise(
                pages.as_ptr().cast_mut().cast(),
                pages.len() / HUGE_PAGE * HUGE_PAGE,
                libc::MADV_HUGEPAGE,
            )
        };
    }
}

fn checked_range(op: &'static str, memory: &[u8], offset: usize, bytes: usize) -> Result<Range<usize>> {
    offset.checked_add(bytes).filter(|&end| end <= memory.len()).map(|end| offset..end).ok_or_else(|| {
        let message =
            format!("{bytes} bytes at `offset` {offset} pass the end of `memory`, {}", memory.len());
        Error::new(ErrorKind::InvalidArgument, op, message)
    })
}

impl Device for Cpu {
    type Memory = [u8];
    type Buffer = CpuBuffer;

    fn description(&self) -> String {
        let threads = rayon::current_num_threads();
        format!("{threads} thread{}, {} kernels", if threads == 1 { "" } else { "s" }, self.instructions)
    }

    fn allocate_zeroed(&self, bytes: usize) -> Result<CpuBuffer> {
        let claim = Claim::new(bytes)?;
        // Aligning by hand keeps the system's lazily zeroed pages, which an aligned allocation would touch.
        let padded = zeroed::<u8>(bytes.saturating_add(CACHE_LINE))?;
        #[cfg(target_os = "linux")]
        ask_for_huge_pages(&padded);
        Ok(CpuBuffer::new(Box::new(padded), Some(claim), |all| {
            let start = all.as_ptr().addr().wrapping_neg() % CACHE_LINE;
            &mut all[start..start + bytes]
        }))
    }

    fn adopt(&self, bytes: Box<dyn HostBytes>) -> Result<CpuBuffer> {
        Ok(CpuBuffer::new(bytes, None, |all| all))
    }

    fn borrow_host<'a>(&self, bytes: &'a [u8]) -> Option<&'a [u8]> {
        Some(bytes)
    }

    fn write(&self, memory: &mut [u8], offset: usize, bytes: &[u8]) -> Result<()> {
        let range = checked_range("write", memory, offset, bytes.len())?;
        memory[range].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, memory: &[u8], offset: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&memory[checked_range("read", memory, offset, bytes.len())?]);
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}
