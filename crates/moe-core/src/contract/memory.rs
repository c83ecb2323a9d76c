//! The memory contract.

use std::ops::{Deref, DerefMut};
use std::panic::{RefUnwindSafe, UnwindSafe};

use crate::Result;

/// A run of bytes on some device.
pub trait Memory: Send + Sync {
    /// Its length.
    fn byte_count(&self) -> usize;

    /// The address of its first byte, to judge alignment.
    fn address(&self) -> usize;
}

impl Memory for [u8] {
    fn byte_count(&self) -> usize {
        self.len()
    }

    fn address(&self) -> usize {
        self.as_ptr().addr()
    }
}

/// Bytes owned on the host, such as a `Vec<u8>` or a private mapping of a file.
pub trait HostBytes: DerefMut<Target = [u8]> + Send + Sync + 'static {}

impl<T: DerefMut<Target = [u8]> + Send + Sync + 'static> HostBytes for T {}

/// Bytes owned on the host that are only read, such as an `Arc<[u8]>` or a read-only mapping of a file.
pub trait ReadOnlyBytes: Deref<Target = [u8]> + Send + Sync + UnwindSafe + RefUnwindSafe + 'static {}

impl<T: Deref<Target = [u8]> + Send + Sync + UnwindSafe + RefUnwindSafe + 'static> ReadOnlyBytes for T {}

/// The argument of [`Device::precompile`]: calls of ops, on tensors of their own whose values nobody reads.
pub struct Rehearsal<'a>(pub(crate) &'a dyn Fn() -> Result<()>);

impl Rehearsal<'_> {
    /// Makes the calls, on this thread.
    pub fn run(self) -> Result<()> {
        (self.0)()
    }
}

/// A handle to a device and its queue of work. Clones share both.
pub trait Device: Clone + std::fmt::Debug + Send + Sync + 'static {
    /// What views borrow.
    type Memory: Memory + ?Sized;

    /// What tensors own, aligned for every dtype.
    type Buffer: DerefMut<Target = Self::Memory> + Send + Sync;

    /// The hardware and the kernels chosen for it, in words.
    fn description(&self) -> String;

    /// `bytes` zeros.
    fn allocate_zeroed(&self, bytes: usize) -> Result<Self::Buffer>;

    /// `bytes` bytes with arbitrary contents.
    fn allocate(&self, bytes: usize) -> Result<Self::Buffer> {
        self.allocate_zeroed(bytes)
    }

    /// A buffer with these contents. A back end in host memory keeps them and copies nothing.
    fn adopt(&self, bytes: Box<dyn HostBytes>) -> Result<Self::Buffer> {
        let mut buffer = self.allocate(bytes.len())?;
        self.write(&mut buffer, 0, &bytes)?;
        Ok(buffer)
    }

    /// `bytes` as this device's memory, if it works in host memory. The answer must not depend on their values.
    fn borrow_host<'a>(&self, bytes: &'a [u8]) -> Option<&'a Self::Memory> {
        let _ = bytes;
        None
    }

    /// Refuses `memory`, the argument `name` of `op`, if this device cannot use it. An op of several steps asks
    /// this before the first, so that it never stops halfway.
    fn check_memory(&self, op: &'static str, name: &str, memory: &Self::Memory) -> Result<()> {
        let _ = (op, name, memory);
        Ok(())
    }

    /// Marks `memory` as indices that kernels use without checking them: those of a [`Groups`](crate::Groups), a
    /// [`Routing`](crate::Routing) or a sparse pattern. Only the op that owns them may write them.
    ///
    /// Views of it are read-only, which is enough unless the back end can turn a view into a writable handle.
    fn protect(&self, memory: &mut Self::Memory) {
        let _ = memory;
    }

    /// Runs `work`, and lets the device take the ops that it calls on this thread as one submission.
    ///
    /// Until `work` returns, reads or writes, other threads may not see their results. If it fails, those that are
    /// still held back are dropped. Only a back end that pays for each submission holds any back.
    fn batch<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        work()
    }

    /// Compiles every kernel that `rehearsal` would launch, and launches none. A back end that compiles nothing at run
    /// time ignores it. See [`Layer::precompile`](crate::Layer::precompile).
    fn precompile(&self, rehearsal: Rehearsal<'_>) -> Result<()> {
        let _ = rehearsal;
        Ok(())
    }

    /// Copies `bytes` to `offset` in `memory`, after the work queued so far. Fails if they do not fit.
    fn write(&self, memory: &mut Self::Memory, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Waits for the queued work, and fills `bytes` from `offset` in `memory`. Fails if that passes its end.
    fn read(&self, memory: &Self::Memory, offset: usize, bytes: &mut [u8]) -> Result<()>;

    /// Waits for the queued work, and reports its failure if any.
    fn synchronize(&self) -> Result<()>;
}
