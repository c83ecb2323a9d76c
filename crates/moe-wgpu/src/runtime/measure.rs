//! Timing with the GPU's own clock, and its peak rate.

use std::time::{Duration, Instant};

use moe_core::contract::{Device, Measure};
use moe_core::{DType, Result, Tensor};
use wgpu::{BufferUsages, Features};

use crate::Wgpu;
use crate::launch::THREADS;
use crate::runtime::context::{CooperativeMatrices, buffer, lock};
use crate::runtime::queue::Dispatch;
use crate::shader::sources;

const OP: &str = "time";
/// More than any card's cache.
const FLUSH_BYTES: usize = 256 << 20;
const TIMESTAMP_BYTES: usize = 16;
/// A driver slows its clocks after an idle spell this long, and then needs this much work to speed them up.
const IDLE: Duration = Duration::from_millis(100);
const WARM_UP: Duration = Duration::from_millis(300);
/// It also slows them during a series of short timings, unless each comes after this much work.
const KEEP_WARM: Duration = Duration::from_millis(4);
/// In each round, the multiply-adds on a quad that a thread does, or those on matrices that a subgroup does.
const PEAK_STEPS: usize = 64;
const PEAK_CHAINS: usize = 8;

impl Wgpu {
    /// Runs peak.wgsl, or peak_cooperative.wgsl on `matrices`.
    fn multiply(
        &self,
        matrices: Option<CooperativeMatrices>,
        sink: &Tensor<Self>,
        [items, rounds]: [usize; 2],
    ) -> Result<()> {
        let launch = match matrices {
            Some(matrices) => matrices
                .launch(self, OP)
                .with(sources!["measure/peak_cooperative"])
                .unrolled("$chain", PEAK_CHAINS)
                .size("CHAINS", PEAK_CHAINS),
            None => self.launch(OP, sources!["measure/peak"]).size("STEPS", PEAK_STEPS),
        };
        launch
            .threads(THREADS)
            .output("sink", sink.view())
            .number("rounds", rounds)
            .float("factor", 0.5)
            .run(items)
    }

    /// Brings the clocks up, and empties the caches.
    fn warm_up_and_flush(&self) -> Result<()> {
        let (start, sink) = (Instant::now(), Tensor::zeros(self, DType::I32, &[2])?);
        let was_idle = lock(&self.context.last_timed).is_none_or(|last| start - last > IDLE);
        while start.elapsed() < if was_idle { WARM_UP } else { KEEP_WARM } {
            self.multiply(None, &sink, [8192, 100])?;
            self.synchronize()?;
        }
        let mut kept = lock(&self.context.flush_buffer);
        let flush = match &*kept {
            Some(flush) => flush,
            None => {
                let bytes = FLUSH_BYTES.min(self.context.limits.max_buffer_size as usize);
                kept.insert(self.allocate(bytes)?.buffer.clone())
            }
        };
        self.command(|encoder| encoder.clear_buffer(flush, 0, None))
    }

    /// Submits commands other than dispatches.
    fn command(&self, record: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<()> {
        self.context.guard(OP, || {
            let mut encoder = self.context.device.create_command_encoder(&Default::default());
            record(&mut encoder);
            self.context.queue.raw.submit([encoder.finish()]);
        })
    }

    fn time_dispatches(&self, dispatches: &[Dispatch]) -> Result<Duration> {
        let (context, device) = (&self.context, &self.context.device);
        if dispatches.is_empty() || !device.features().contains(Features::TIMESTAMP_QUERY) {
            self.synchronize()?;
            let start = Instant::now();
            context.submit(OP, dispatches, None)?;
            return context.wait(OP).map(|()| start.elapsed());
        }
        let (timer, times) = context.guard(OP, || {
            let timer = device.create_query_set(&wgpu::QuerySetDescriptor {
                label: None,
                ty: wgpu::QueryType::Timestamp,
                count: 2,
            });
            (timer, buffer(device, TIMESTAMP_BYTES, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC))
        })?;
        context.submit(OP, dispatches, Some(&timer))?;
        context.wait(OP)?;
        self.command(|encoder| encoder.resolve_query_set(&timer, 0..2, &times, 0))?;
        let mut ticks = [0u64; 2];
        context.download(&times, 0..TIMESTAMP_BYTES, |bytes| ticks = bytemuck::pod_read_unaligned(bytes))?;
        let period = f64::from(context.queue.raw.get_timestamp_period());
        Ok(Duration::from_nanos((ticks[1].saturating_sub(ticks[0]) as f64 * period) as u64))
    }
}

impl Measure for Wgpu {
    /// A device without timestamps is timed by the host, which counts the submission too.
    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        self.synchronize()?;
        let ((), dispatches) = self.context.record(work)?;
        if !self.is_software() {
            self.warm_up_and_flush()?;
        }
        let time = self.time_dispatches(&dispatches);
        *lock(&self.context.last_timed) = Some(Instant::now());
        time
    }

    fn peak_flops(&self, dtype: DType) -> Result<f64> {
        let (items, rounds) = if self.is_software() { (64, 50) } else { (8192, 200) };
        let (sink, matrices) =
            (Tensor::zeros(self, DType::I32, &[2])?, self.context.matrices.filter(|_| dtype == DType::F16));
        let mut work = || self.multiply(matrices, &sink, [items, rounds]);
        let fastest = (0..5)
            .try_fold(Duration::MAX, |fastest, _| self.time(&mut work).map(|time| time.min(fastest)))?;
        let per_round = match matrices {
            Some(matrices) => {
                f64::from(sink.to_vec::<i32>()?[0]) * f64::from(PEAK_CHAINS as u32 * matrices.size.pow(3))
            }
            None => (THREADS * PEAK_STEPS * 4) as f64,
        };
        Ok(2.0 * per_round * (items * rounds) as f64 / fastest.as_secs_f64())
    }
}
