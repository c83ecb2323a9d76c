//! Dispatches, from the batch that a thread holds them in to their submission.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use moe_core::Result;
use wgpu::BufferUsages;

use crate::runtime::context::{Context, buffer, lock};
use crate::runtime::protected::Protected;

/// The room for one dispatch's arguments, a multiple of any device's alignment.
pub(crate) const ARGUMENT_BYTES: usize = 512;
/// More dispatches than this take another submission.
const MAX_DISPATCHES: usize = 2048;

pub(crate) struct Dispatch {
    pub pipeline: wgpu::ComputePipeline,
    pub bindings: wgpu::BindGroup,
    pub arguments: Vec<u32>,
    pub grid: [u32; 2],
    /// Their copies are refreshed once this is submitted.
    pub protected_outputs: Vec<Arc<Protected>>,
}

pub(crate) struct Queue {
    pub raw: wgpu::Queue,
    /// Every submission reuses this, since a write to it waits its turn in the queue.
    pub arguments: wgpu::Buffer,
    /// Held from that write to its submission.
    submitting: Mutex<()>,
    /// What each thread's open batches hold, outermost first.
    batches: Mutex<HashMap<ThreadId, Vec<Vec<Dispatch>>>>,
}

impl Queue {
    pub fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Self {
        let arguments =
            buffer(device, MAX_DISPATCHES * ARGUMENT_BYTES, BufferUsages::UNIFORM | BufferUsages::COPY_DST);
        Self { raw: queue.clone(), arguments, submitting: Mutex::default(), batches: Mutex::default() }
    }
}

/// Closes this thread's innermost batch when it is dropped, so on a panic too.
struct OpenBatch<'a>(&'a Queue);

impl Drop for OpenBatch<'_> {
    fn drop(&mut self) {
        let (mut batches, thread) = (lock(&self.0.batches), thread::current().id());
        let open = batches.entry(thread).or_default();
        open.pop();
        if open.is_empty() {
            batches.remove(&thread);
        }
    }
}

impl Context {
    /// Runs `work`, and returns what it dispatched instead of submitting that.
    pub fn record<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, Vec<Dispatch>)> {
        let thread = thread::current().id();
        lock(&self.queue.batches).entry(thread).or_default().push(Vec::new());
        let _open = OpenBatch(&self.queue);
        let result = work()?;
        let own =
            lock(&self.queue.batches).get_mut(&thread).and_then(|open| open.last_mut().map(std::mem::take));
        Ok((result, own.unwrap_or_default()))
    }

    /// Adds `dispatches` to this thread's batch, or submits them if it has none.
    pub fn enqueue(&self, op: &'static str, mut dispatches: Vec<Dispatch>) -> Result<()> {
        if let Some(batch) =
            lock(&self.queue.batches).get_mut(&thread::current().id()).and_then(|open| open.last_mut())
        {
            batch.append(&mut dispatches);
            return Ok(());
        }
        self.submit(op, &dispatches, None)
    }

    /// Submits what this thread's batches hold so far.
    pub fn flush(&self, op: &'static str) -> Result<()> {
        let held: Vec<_> = match lock(&self.queue.batches).get_mut(&thread::current().id()) {
            Some(open) => open.iter_mut().flat_map(std::mem::take).collect(),
            None => return Ok(()),
        };
        self.submit(op, &held, None)
    }

    /// A `timer` gets the times before the first dispatch and after the last.
    pub fn submit(
        &self,
        op: &'static str,
        dispatches: &[Dispatch],
        timer: Option<&wgpu::QuerySet>,
    ) -> Result<()> {
        let parts = dispatches.chunks(MAX_DISPATCHES);
        let count = parts.len();
        parts.enumerate().try_for_each(|(part, dispatches)| {
            let (beginning, end) = ((part == 0).then_some(0), (part + 1 == count).then_some(1));
            let times = timer.filter(|_| beginning.or(end).is_some()).map(|query_set| {
                wgpu::ComputePassTimestampWrites {
                    query_set,
                    beginning_of_pass_write_index: beginning,
                    end_of_pass_write_index: end,
                }
            });
            let commands = self.guard(op, || self.encode(dispatches, times))?;
            let mut arguments = vec![0; dispatches.len() * ARGUMENT_BYTES / 4];
            for (slot, dispatch) in arguments.chunks_mut(ARGUMENT_BYTES / 4).zip(dispatches) {
                slot[..dispatch.arguments.len()].copy_from_slice(&dispatch.arguments);
            }
            let (queue, _submitting) = (&self.queue, lock(&self.queue.submitting));
            // Checked apart, so that no shader runs on the arguments of another.
            self.guard(op, || queue.raw.write_buffer(&queue.arguments, 0, bytemuck::cast_slice(&arguments)))?;
            self.guard(op, || queue.raw.submit([commands]))?;
            dispatches
                .iter()
                .flat_map(|dispatch| &dispatch.protected_outputs)
                .for_each(|output| output.refresh(self));
            Ok(())
        })
    }

    fn encode(
        &self,
        dispatches: &[Dispatch],
        times: Option<wgpu::ComputePassTimestampWrites<'_>>,
    ) -> wgpu::CommandBuffer {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor {
            label: Some("moekit"),
            timestamp_writes: times,
        });
        for (slot, Dispatch { pipeline, bindings, grid, .. }) in dispatches.iter().enumerate() {
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, bindings, &[(slot * ARGUMENT_BYTES) as u32]);
            pass.dispatch_workgroups(grid[0], grid[1], 1);
        }
        drop(pass);
        encoder.finish()
    }
}
