//! Timing with the GPU's own clock, and its peak rate.

use std::ptr::null_mut;
use std::time::Duration;

use cudarc::driver::sys;
use moe_core::contract::{Device, MatmulOps, Measure, Memory};
use moe_core::{DType, Result};

use crate::Cuda;
use crate::error::check;
use crate::jit::{DEFAULT_THREADS, Kernel, Program, Source, fixed_kernel, source};
use crate::ops::fp8::INSTRUCTION_HEADERS;

/// Several times any card's L2.
const FLUSH_BYTES: usize = 256 << 20;
/// Longer than any host takes to queue a layer. A card at its power limit runs faster after a longer rest, so the
/// peers' scripts hold it for as long.
const HOLD_NANOSECONDS: u64 = 4_000_000;

const FILE: Source = source!("measure/measure.cu");

fixed_kernel!(Hold(u64) = Program::new(FILE, c"hold").threads("HOLD_THREADS", 1));

/// Multiply-adds and nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Peak {
    F32,
    SixteenBits,
    Fp8,
}

impl Kernel for Peak {
    type Parameters = (u64, i32);

    fn program(self) -> Program {
        match self {
            Self::F32 => Program::new(FILE, c"peak_f32"),
            Self::SixteenBits => Program::new(FILE, c"peak_16_bit"),
            Self::Fp8 => {
                Program::new(source!("measure/peak_fp8.cu"), c"peak_fp8").headers(INSTRUCTION_HEADERS)
            }
        }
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
        let (kernel, per_round) = match dtype {
            DType::F8E4M3 if self.check_fp8().is_ok() => (Peak::Fp8, 8192),
            DType::F16 | DType::BF16 if self.context.target.features >= 80 => (Peak::SixteenBits, 8192),
            _ => (Peak::F32, 512),
        };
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
    let peaks = [(Peak::F32, 0), (Peak::SixteenBits, 80), (Peak::Fp8, 89)];
    let peaks =
        peaks.into_iter().filter(|&(_, oldest)| target.features >= oldest).map(|(peak, _)| Program::of(peak));
    peaks.chain([Program::of(Hold)]).collect()
}
