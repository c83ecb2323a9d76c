//! Timing with the GPU's own clock, and its peak rate.

use std::ptr::null_mut;
use std::time::Duration;

use cudarc::driver::sys;
use moe_core::contract::{Device, Measure, Memory};
use moe_core::{DType, Result};

use crate::Cuda;
use crate::context::check;
use crate::kernel::Kernel;
use crate::launch::launch;

/// Several times any card's L2.
const FLUSH_BYTES: usize = 256 << 20;
/// Longer than any host takes to queue a layer. A card at its power limit runs faster after a longer rest, so the
/// peers' scripts hold it for as long.
const HOLD_NANOSECONDS: u64 = 4_000_000;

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
        // SAFETY: `hold` takes one 64-bit integer, and touches no memory.
        unsafe { launch!(self, Kernel::Hold, 1, HOLD_NANOSECONDS)? };
        self.fill_with_zeros(&mut flush)?;
        let start = Event::record(self)?;
        work()?;
        let end = Event::record(self)?;
        self.synchronize()?;
        end.since(&start)
    }

    fn peak_flops(&self, dtype: DType) -> Result<f64> {
        let on_tensor_cores = dtype.size() == 2 && self.context.target.features >= 80;
        let (kernel, per_round) =
            if on_tensor_cores { (Kernel::Peak16Bit, 8192) } else { (Kernel::PeakF32, 512) };
        let (sink, blocks, rounds) = (self.allocate(4)?, 4 * self.context.multiprocessors, 1000);
        let mut fastest = Duration::MAX;
        for _ in 0..5 {
            // SAFETY: both kernels take the address of one float, and a count.
            let time =
                self.time(&mut || unsafe { launch!(self, kernel, blocks, sink.address() as u64, rounds) })?;
            fastest = fastest.min(time);
        }
        Ok(2.0 * (blocks * kernel.threads() * per_round) as f64 * f64::from(rounds) / fastest.as_secs_f64())
    }
}
