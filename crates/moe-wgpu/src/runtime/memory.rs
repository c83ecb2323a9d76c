//! Device memory, and copies to and from the host.

use std::any::Any;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, mpsc};

use moe_core::contract::{Device, Memory, Rehearsal};
use moe_core::{Error, ErrorKind, Result};
use wgpu::BufferUsages;

use crate::runtime::context::{Context, buffer};
use crate::runtime::protected::Protected;
use crate::{Wgpu, downcast};

/// wgpu copies whole words.
const WORD: usize = 4;
/// A longer copy goes in pieces, to bound the memory that stages it.
const STAGING_BYTES: usize = 64 << 20;

/// Bytes on a GPU, which views borrow.
pub struct WgpuMemory {
    pub(crate) buffer: wgpu::Buffer,
    bytes: usize,
    /// Set if it holds indices that shaders trust.
    pub(crate) protected: Option<Arc<Protected>>,
    /// It is the last field, so that the buffers are dropped before their device closes.
    owner: Arc<Context>,
}

/// Bytes on a GPU, which a tensor owns.
pub struct WgpuBuffer(WgpuMemory);

impl WgpuMemory {
    /// The `wgpu::Buffer` that starts with these bytes, for an application's own passes. See [`Wgpu::from_device`].
    ///
    /// For the indices of a `Groups`, a `Routing` or a sparse pattern, this is a copy that follows the original, so
    /// writing to it changes nothing that an op reads.
    pub fn raw_buffer(&self) -> &dyn Any {
        self.protected.as_ref().map_or(&self.buffer, |protected| protected.copy(&self.owner))
    }
}

impl Memory for WgpuMemory {
    fn byte_count(&self) -> usize {
        self.bytes
    }

    fn address(&self) -> usize {
        0
    }
}

impl Deref for WgpuBuffer {
    type Target = WgpuMemory;

    fn deref(&self) -> &WgpuMemory {
        &self.0
    }
}

impl DerefMut for WgpuBuffer {
    fn deref_mut(&mut self) -> &mut WgpuMemory {
        &mut self.0
    }
}

fn invalid(op: &'static str, message: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, op, message)
}

impl Wgpu {
    /// Shares a `wgpu::Buffer` of the device given to [`from_device`](Self::from_device), without a copy. Give the
    /// result to `Tensor::from_buffer`, or make views of it.
    ///
    /// The buffer needs the usage `STORAGE`; also `COPY_SRC` to be read back, and `COPY_DST` to be written from the
    /// host. No op may have it as both an input and an output.
    pub fn share_buffer(&self, buffer: &dyn Any) -> Result<WgpuBuffer> {
        const OP: &str = "share_buffer";
        let buffer: &wgpu::Buffer = downcast(OP, "buffer", buffer)?;
        if !buffer.usage().contains(BufferUsages::STORAGE) {
            return Err(invalid(OP, "`buffer` lacks the usage STORAGE".into()));
        }
        let bytes = usize::try_from(buffer.size()).unwrap_or(usize::MAX) / WORD * WORD;
        Ok(WgpuBuffer(WgpuMemory {
            buffer: buffer.clone(),
            bytes,
            owner: self.context.clone(),
            protected: None,
        }))
    }

    /// The whole words around `length` bytes from `offset`, once earlier ops have been submitted.
    fn words_around(
        &self,
        op: &'static str,
        memory: &WgpuMemory,
        offset: usize,
        length: usize,
    ) -> Result<Range<usize>> {
        self.check_memory(op, "memory", memory)?;
        let Some(end) = offset.checked_add(length).filter(|&end| end <= memory.bytes) else {
            return Err(invalid(op, format!("{length} bytes at {offset} pass the end of {}", memory.bytes)));
        };
        self.context.flush(op)?;
        Ok(if length == 0 { 0..0 } else { offset / WORD * WORD..end.next_multiple_of(WORD) })
    }
}

impl Context {
    /// Gives `take` the bytes of `range`, which are whole words.
    pub(crate) fn download(
        &self,
        from: &wgpu::Buffer,
        range: Range<usize>,
        take: impl FnOnce(&[u8]),
    ) -> Result<()> {
        const OP: &str = "read";
        let staging = self.guard(OP, || {
            buffer(&self.device, range.len(), BufferUsages::MAP_READ | BufferUsages::COPY_DST)
        })?;
        let (sender, receiver) = mpsc::channel();
        self.guard(OP, || {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            encoder.copy_buffer_to_buffer(from, range.start as u64, &staging, 0, range.len() as u64);
            self.queue.raw.submit([encoder.finish()]);
            staging.map_async(wgpu::MapMode::Read, .., move |outcome| drop(sender.send(outcome)));
        })?;
        self.wait(OP)?;
        // The callback is due by now, though another thread's wait may be the one that runs it.
        let mapped =
            receiver.recv().ok().and_then(Result::ok).and_then(|()| staging.get_mapped_range(..).ok());
        take(
            &mapped
                .ok_or_else(|| Error::new(ErrorKind::Device, OP, "the device did not return the bytes"))?,
        );
        Ok(())
    }

    fn staging_bytes(&self) -> usize {
        self.limits.max_buffer_size.min(STAGING_BYTES as u64) as usize / WORD * WORD
    }
}

impl Device for Wgpu {
    type Memory = WgpuMemory;
    type Buffer = WgpuBuffer;

    fn description(&self) -> String {
        self.context.description.clone()
    }

    fn allocate_zeroed(&self, bytes: usize) -> Result<WgpuBuffer> {
        let (context, limit) = (&self.context, self.context.limits.max_buffer_size);
        let Some(size) = bytes.max(1).checked_next_multiple_of(WORD).filter(|&size| size as u64 <= limit)
        else {
            let message =
                format!("cannot allocate {bytes} bytes: a buffer of this device holds at most {limit}");
            return Err(Error::new(ErrorKind::OutOfMemory, "allocate", message));
        };
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let buffer =
            context.guard("allocate", || buffer(&context.device, size, usage)).map_err(
                |error| match error.kind() {
                    ErrorKind::OutOfMemory => Error::new(
                        error.kind(),
                        "allocate",
                        format!("the device has no room for {bytes} bytes"),
                    ),
                    _ => error,
                },
            )?;
        Ok(WgpuBuffer(WgpuMemory { buffer, bytes, owner: context.clone(), protected: None }))
    }

    fn check_memory(&self, op: &'static str, name: &str, memory: &WgpuMemory) -> Result<()> {
        if Arc::ptr_eq(&memory.owner, &self.context) {
            return Ok(());
        }
        Err(invalid(op, format!("`{name}` belongs to another `Wgpu`")))
    }

    fn protect(&self, memory: &mut WgpuMemory) {
        memory.protected.get_or_insert_with(|| Arc::new(Protected::new(&memory.buffer)));
    }

    fn batch<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (result, dispatches) = self.context.record(work)?;
        self.context.enqueue("submit", dispatches).map(|()| result)
    }

    fn precompile(&self, rehearsal: Rehearsal<'_>) -> Result<()> {
        self.context.compile_for(rehearsal)
    }

    fn write(&self, memory: &mut WgpuMemory, offset: usize, bytes: &[u8]) -> Result<()> {
        let (context, words) = (&self.context, self.words_around("write", memory, offset, bytes.len())?);
        let end = offset + bytes.len();
        let upload = |at: usize, bytes| {
            context.guard("write", || context.queue.raw.write_buffer(&memory.buffer, at as u64, bytes))
        };
        // A word that is written in part keeps its other bytes, unless those are past the memory's end.
        let mut edges = Vec::new();
        for start in [words.start, words.end.saturating_sub(WORD)].into_iter().filter(|_| !words.is_empty()) {
            let (own, mut word) = (start.max(offset)..end.min(start + WORD), [0; WORD]);
            if own.len() < WORD.min(memory.bytes - start) {
                context.download(&memory.buffer, start..start + WORD, |old| word.copy_from_slice(old))?;
            }
            word[own.start - start..own.end - start]
                .copy_from_slice(&bytes[own.start - offset..own.end - offset]);
            edges.extend((own.len() < WORD).then_some((start, word)));
        }
        edges.iter().try_for_each(|(start, word)| upload(*start, word))?;

        let whole = offset.next_multiple_of(WORD)..end / WORD * WORD;
        for start in whole.clone().step_by(context.staging_bytes()) {
            upload(start, &bytes[start - offset..whole.end.min(start + context.staging_bytes()) - offset])?;
            // A write is staged until the next submission has run.
            if whole.len() > STAGING_BYTES / 4 {
                self.synchronize()?;
            }
        }
        memory.protected.iter().for_each(|protected| protected.refresh(context));
        Ok(())
    }

    fn read(&self, memory: &WgpuMemory, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (words, step) =
            (self.words_around("read", memory, offset, bytes.len())?, self.context.staging_bytes());
        words.clone().step_by(step).try_for_each(|start| {
            let own = start.max(offset)..(offset + bytes.len()).min(start + step);
            self.context.download(&memory.buffer, start..words.end.min(start + step), |piece| {
                bytes[own.start - offset..own.end - offset]
                    .copy_from_slice(&piece[own.start - start..own.end - start]);
            })
        })
    }

    fn synchronize(&self) -> Result<()> {
        self.context.flush("synchronize")?;
        // Writes start with the next submission.
        self.context.guard("synchronize", || self.context.queue.raw.submit([]))?;
        self.context.wait("synchronize")
    }
}
