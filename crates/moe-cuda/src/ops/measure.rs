//! Timing with the GPU's own clock, and its peak rate.

use std::ptr::null_mut;
use std::time::Duration;

use cudarc::driver::sys;
use moe_core::contract::{Device, Measure, Memory};
use moe_core::{DType, Result};

use crate::Cuda;
use crate::error::check;
use crate::jit::{DEFAULT_THREADS, Kernel, Program, Source, fixed_kernel, source};

/// Several times any card's L2.
const FLUSH_BYTES: usize = 256 << 20;
/// Longer than any host takes to queue a layer. A card at its power limit runs faster after a longer rest, so the
/// peers' scripts hold it for as long.
const HOLD_NANOSECONDS: u64 = 4_000_000;

const FILE: Source = source!("measure/measure.cu");

fixed_kernel!(Hold(u64) = Program::new(FILE, c"hold").threads("HOLD_THREADS", 1));

/// Multiply-adds and nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Peak {
    on_tensor_cores: bool,
}

impl Kernel for Peak {
    type Parameters = (u64, i32);

    fn program(self) -> Program {
        Program::new(FILE, if self.on_tensor_cores { c"peak_16_bit" } else { c"peak_f32" })
    }
}

/// A timestamp in the stream. It lives while its context is current.
struct Event(sys::CUevent);

impl Event {
    fn record(cuda: &Cuda) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: `handle` is writable.
        check(unsafe { sys::cuEventCreate(&mut handle, 0) }, "creating an event")?;
        let event = Self(handle);
        // SAFETY: the event and the stream are alive.
        check(unsafe { sys::cuEventRecord(handle, cuda.stream.handle) }, "recording an event")?;
        Ok(event)
    }

    fn since(&self, start: &Self) -> Result<Duration> {
        // SAFETY: both events are alive.
        let milliseconds = unsafe { cudarc::driver::result::event::elapsed(start.0, self.0) }
            .or_else(|error| check(error.0, "reading a timer").map(|()| 0.0))?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and the driver defers this while it is pending.
        unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}

impl Measure for Cuda {
    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        self.refuse_in_capture("time")?;
        let _current = self.context.enter()?;
        let mut flush = self.allocate(FLUSH_BYTES)?;
        // SAFETY: the kernel touches no memory.
        unsafe { self.launch(Hold, 1, (HOLD_NANOSECONDS,))? };
        self.fill_with_zeros(&mut flush)?;
        let start = Event::record(self)?;
        work()?;
        let end = Event::record(self)?;
        self.synchronize()?;
        end.since(&start)
    }

    fn peak_flops(&self, dtype: DType) -> Result<f64> {
        let on_tensor_cores = dtype.size() == 2 && self.context.target.features >= 80;
        let (kernel, per_round) = (Peak { on_tensor_cores }, if on_tensor_cores { 8192 } else { 512 });
        let (sink, blocks, rounds) = (self.allocate(4)?, 4 * self.context.multiprocessors, 1000);
        let mut fastest = Duration::MAX;
        for _ in 0..5 {
            // SAFETY: the kernel writes one float at most.
            let time =
                self.time(&mut || unsafe { self.launch(kernel, blocks, (sink.address() as u64, rounds)) })?;
            fastest = fastest.min(time);
        }
        Ok(2.0 * (blocks * DEFAULT_THREADS * per_round) as f64 * f64::from(rounds) / fastest.as_secs_f64())
    }
}

#[cfg(test)]
pub(super) fn programs(target: crate::jit::nvrtc::Target) -> Vec<Program> {
    let peaks = [false, target.features >= 80].map(|on_tensor_cores| Program::of(Peak { on_tensor_cores }));
    [Program::of(Hold)].into_iter().chain(peaks).collect()
}
