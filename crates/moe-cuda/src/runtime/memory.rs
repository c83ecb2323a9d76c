//! Device memory, allocated and freed in stream order.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use cudarc::driver::sys;
use moe_core::contract::{Device, Memory, Rehearsal};
use moe_core::{Error, ErrorKind, Result};

use crate::Cuda;
use crate::error::check;
use crate::runtime::stream::Stream;

/// A range of bytes on a GPU, which views borrow.
///
/// The parameter only makes the type unsized, so that safe code cannot swap one tensor's memory for another's.
pub struct CudaMemory<Tail: ?Sized = [()]> {
    address: u64,
    bytes: usize,
    owner: u64,
    /// Absent if it is empty, or the caller's.
    allocation: Option<Arc<Allocation>>,
    _tail: Tail,
}

impl Memory for CudaMemory {
    fn byte_count(&self) -> usize {
        self.bytes
    }

    fn address(&self) -> usize {
        self.address as usize
    }
}

/// Memory on a GPU, as a tensor holds it. It may be dropped while queued work still uses it.
pub struct CudaBuffer {
    memory: CudaMemory<[(); 0]>,
}

impl Deref for CudaBuffer {
    type Target = CudaMemory;

    fn deref(&self) -> &CudaMemory {
        &self.memory
    }
}

impl DerefMut for CudaBuffer {
    fn deref_mut(&mut self) -> &mut CudaMemory {
        &mut self.memory
    }
}

/// Memory of ours, shared by a buffer and the graphs that use it.
pub(crate) struct Allocation {
    address: u64,
    stream: Arc<Stream>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Stream { context, handle, .. } = &*self.stream;
        if let Ok(_current) = context.enter() {
            // SAFETY: the address is ours, and is freed only after the work queued on the one stream that can use it.
            unsafe {
                if context.pool.is_null() {
                    sys::cuStreamSynchronize(*handle);
                    sys::cuMemFree_v2(self.address);
                } else {
                    sys::cuMemFreeAsync(self.address, *handle);
                }
            }
        }
    }
}

impl Cuda {
    /// The caller's device memory, to make a `View`, a `ViewMut` or a `Tensor` of. It is never freed here.
    ///
    /// Fails if the driver does not know the first and the last byte as this GPU's.
    ///
    /// # Safety
    /// All the bytes must stay allocated until the work queued on them has ended, replays of a graph included.
    /// Other streams must be ordered against this one, and an op's output must not overlap its other arguments.
    pub unsafe fn borrow_memory(&self, address: u64, bytes: usize) -> Result<CudaBuffer> {
        let _current = self.context.enter()?;
        let is_here = |byte: u64| {
            let (mut ordinal, attribute) =
                (-1i32, sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
            // SAFETY: this attribute is one int, and the driver only looks the address up.
            let status = unsafe { sys::cuPointerGetAttribute((&raw mut ordinal).cast(), attribute, byte) };
            status == sys::CUresult::CUDA_SUCCESS && ordinal as usize == self.context.ordinal
        };
        if bytes > 0 && !(is_here(address) && address.checked_add(bytes as u64 - 1).is_some_and(is_here)) {
            let message = format!(
                "the {bytes} bytes at `address` {address:#x} are not memory of GPU {}",
                self.context.ordinal
            );
            return Err(Error::new(ErrorKind::InvalidArgument, "borrow_memory", message));
        }
        Ok(self.buffer(if bytes > 0 { address } else { 0 }, bytes, None))
    }

    /// What memory carries to say who may use it. A context's address is never as low as a stream's number.
    fn owner(&self) -> u64 {
        if self.allocator.is_some() { Arc::as_ptr(&self.context).addr() as u64 } else { self.stream.id }
    }

    fn buffer(&self, address: u64, bytes: usize, allocation: Option<Arc<Allocation>>) -> CudaBuffer {
        CudaBuffer { memory: CudaMemory { address, bytes, owner: self.owner(), allocation, _tail: [] } }
    }

    /// The address of `memory`, the argument `name` of `op`, if it is ours.
    pub(crate) fn address_of(&self, op: &'static str, name: &str, memory: &CudaMemory) -> Result<u64> {
        if memory.owner != self.owner() {
            let message = format!("`{name}` belongs to another `Cuda`; use the one that made it, or a clone");
            return Err(Error::new(ErrorKind::InvalidArgument, op, message));
        }
        memory.allocation.iter().for_each(|allocation| self.keep_for_replay(allocation));
        Ok(memory.address)
    }

    fn address_of_range(
        &self,
        op: &'static str,
        memory: &CudaMemory,
        offset: usize,
        bytes: usize,
    ) -> Result<u64> {
        self.refuse_in_capture(op)?;
        if offset.checked_add(bytes).is_none_or(|end| end > memory.bytes) {
            let message =
                format!("{bytes} bytes at `offset` {offset} pass the end of `memory`, {}", memory.bytes);
            return Err(Error::new(ErrorKind::InvalidArgument, op, message));
        }
        Ok(self.address_of(op, "memory", memory)? + offset as u64)
    }

    pub(crate) fn fill_with_zeros(&self, buffer: &mut CudaBuffer) -> Result<()> {
        if buffer.bytes == 0 {
            return Ok(());
        }
        let _current = self.context.enter()?;
        let (address, stream) = (
            self.address_of("zeros", "buffer", buffer)?,
            self.recording_stream().unwrap_or(self.stream.handle),
        );
        // SAFETY: the range is the whole allocation.
        check(unsafe { sys::cuMemsetD8Async(address, 0, buffer.bytes, stream) }, "clearing memory")
    }
}

impl Device for Cuda {
    type Memory = CudaMemory;
    type Buffer = CudaBuffer;

    fn description(&self) -> String {
        self.context.description.clone()
    }

    fn allocate(&self, bytes: usize) -> Result<CudaBuffer> {
        if bytes == 0 {
            return Ok(self.buffer(0, 0, None));
        }
        if let Some(allocate) = &self.allocator {
            return Ok(self.buffer(allocate(bytes)?, bytes, None));
        }
        let (_current, pool, mut address) = (self.context.enter()?, self.context.pool, 0);
        // SAFETY: `address` is writable, and the pool and the stream live as long as `self`.
        let status = unsafe {
            if pool.is_null() {
                sys::cuMemAlloc_v2(&mut address, bytes)
            } else {
                sys::cuMemAllocFromPoolAsync(&mut address, bytes, pool, self.stream.handle)
            }
        };
        check(status, &format!("allocating {bytes} bytes"))?;
        Ok(self.buffer(address, bytes, Some(Arc::new(Allocation { address, stream: self.stream.clone() }))))
    }

    fn allocate_zeroed(&self, bytes: usize) -> Result<CudaBuffer> {
        let mut buffer = self.allocate(bytes)?;
        self.fill_with_zeros(&mut buffer)?;
        Ok(buffer)
    }

    fn check_memory(&self, op: &'static str, name: &str, memory: &CudaMemory) -> Result<()> {
        self.address_of(op, name, memory).map(drop)
    }

    fn precompile(&self, rehearsal: Rehearsal<'_>) -> Result<()> {
        self.compile_for(rehearsal)
    }

    fn write(&self, memory: &mut CudaMemory, offset: usize, bytes: &[u8]) -> Result<()> {
        let address = self.address_of_range("write", memory, offset, bytes.len())?;
        if bytes.is_empty() {
            return Ok(());
        }
        let _current = self.context.enter()?;
        // SAFETY: the range was checked, and the wait below keeps `bytes` borrowed until the copy ends.
        let status = unsafe {
            sys::cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), self.stream.handle)
        };
        check(status, "copying to the GPU")?;
        self.synchronize()
    }

    fn read(&self, memory: &CudaMemory, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let address = self.address_of_range("read", memory, offset, bytes.len())?;
        if !bytes.is_empty() {
            let _current = self.context.enter()?;
            // SAFETY: as in `write`.
            let status = unsafe {
                sys::cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address, bytes.len(), self.stream.handle)
            };
            check(status, "copying from the GPU")?;
        }
        self.synchronize()
    }

    fn synchronize(&self) -> Result<()> {
        self.refuse_in_capture("synchronize")?;
        self.stream.synchronize()
    }
}
