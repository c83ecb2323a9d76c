//! Device memory, allocated and freed in stream order.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use cudarc::driver::sys;
use moe_core::contract::{Device, Memory};
use moe_core::{Error, ErrorKind, Result};

use crate::Cuda;
use crate::context::{Context, check};

/// A run of bytes on a GPU, which views borrow.
///
/// The parameter only makes the type unsized, so that safe code cannot swap one tensor's memory for another's.
pub struct CudaMemory<Tail: ?Sized = [()]> {
    address: u64,
    bytes: usize,
    owner: u64,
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

/// An allocation on a GPU, which a tensor owns. It may be dropped while queued work still uses it.
pub struct CudaBuffer {
    memory: CudaMemory<[(); 0]>,
    context: Arc<Context>,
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

impl Drop for CudaBuffer {
    fn drop(&mut self) {
        let Self { memory, context } = self;
        if memory.bytes > 0
            && let Ok(_current) = context.enter()
        {
            // SAFETY: the address is ours, and is freed only after the work queued on the one stream that can use it.
            unsafe {
                if context.pool.is_null() {
                    sys::cuStreamSynchronize(context.stream);
                    sys::cuMemFree_v2(memory.address);
                } else {
                    sys::cuMemFreeAsync(memory.address, context.stream);
                }
            }
        }
    }
}

impl Cuda {
    /// The address of `memory`, the argument `name` of `op`, if it is ours.
    pub(crate) fn address_of(&self, op: &'static str, name: &str, memory: &CudaMemory) -> Result<u64> {
        if memory.owner != self.context.id {
            let message = format!("`{name}` belongs to another `Cuda`; use the one that made it, or a clone");
            return Err(Error::new(ErrorKind::InvalidArgument, op, message));
        }
        Ok(memory.address)
    }

    fn address_of_range(
        &self,
        op: &'static str,
        memory: &CudaMemory,
        offset: usize,
        bytes: usize,
    ) -> Result<u64> {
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
        // SAFETY: the range is the whole allocation.
        check(
            unsafe { sys::cuMemsetD8Async(buffer.address, 0, buffer.bytes, self.context.stream) },
            "clearing memory",
        )
    }
}

impl Device for Cuda {
    type Memory = CudaMemory;
    type Buffer = CudaBuffer;

    fn description(&self) -> String {
        self.context.description.clone()
    }

    fn allocate(&self, bytes: usize) -> Result<CudaBuffer> {
        let context = self.context.clone();
        let mut address = 0;
        if bytes > 0 {
            let _current = context.enter()?;
            // SAFETY: `address` is writable, and the pool and the stream live as long as the context.
            let status = unsafe {
                if context.pool.is_null() {
                    sys::cuMemAlloc_v2(&mut address, bytes)
                } else {
                    sys::cuMemAllocFromPoolAsync(&mut address, bytes, context.pool, context.stream)
                }
            };
            check(status, &format!("allocating {bytes} bytes"))?;
        }
        Ok(CudaBuffer { memory: CudaMemory { address, bytes, owner: context.id, _tail: [] }, context })
    }

    fn allocate_zeroed(&self, bytes: usize) -> Result<CudaBuffer> {
        let mut buffer = self.allocate(bytes)?;
        self.fill_with_zeros(&mut buffer)?;
        Ok(buffer)
    }

    fn write(&self, memory: &mut CudaMemory, offset: usize, bytes: &[u8]) -> Result<()> {
        let address = self.address_of_range("write", memory, offset, bytes.len())?;
        if bytes.is_empty() {
            return Ok(());
        }
        let _current = self.context.enter()?;
        // SAFETY: the range was checked, and the wait below keeps `bytes` borrowed until the copy ends.
        let status = unsafe {
            sys::cuMemcpyHtoDAsync_v2(address, bytes.as_ptr().cast(), bytes.len(), self.context.stream)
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
                sys::cuMemcpyDtoHAsync_v2(
                    bytes.as_mut_ptr().cast(),
                    address,
                    bytes.len(),
                    self.context.stream,
                )
            };
            check(status, "copying from the GPU")?;
        }
        self.synchronize()
    }

    fn synchronize(&self) -> Result<()> {
        self.context.synchronize()
    }
}
