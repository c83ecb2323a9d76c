//! The benchmark workloads, which `moekit bench` and the criterion benchmarks share.
//!
//! A workload draws seeded random data and checks its result once before it is timed.

mod attention;
pub(crate) mod data;
pub(crate) mod layer;
mod lora;
mod matmul;
mod permute;
mod recorded;
mod sparse;
pub(crate) mod verify;
mod workloads;

use std::collections::HashMap;
use std::time::Duration;

use moe_core::contract::Measure;
use moe_core::{Backend, DType, Error, ErrorKind, Result, Tensor, convert_into};

pub use workloads::{Workload, workloads};

use {data::random_tensor, layer::LayerShape, verify::verify_layer};

const WARM_UP_RUNS: usize = 3;
const RUNS: std::ops::RangeInclusive<usize> = 5..=25;
/// Past the fewest runs, timing stops once it has taken this long.
const TIME_BUDGET: Duration = Duration::from_secs(2);
/// Far larger than any cache.
const COPY_BYTES: usize = 512 << 20;

/// A workload whose data is on the device and whose result has been checked.
pub struct Prepared {
    run: Box<dyn FnMut() -> Result<()> + Send>,
    /// The arithmetic of one run.
    pub flops: f64,
    /// The part of that whose operands are FP8.
    fp8_flops: f64,
    /// The bytes that one run must read and write.
    pub bytes: f64,
    /// In training, the bytes that the forward pass keeps for the backward one. For attention, the log-sum-exp and the
    /// scratch, which is all its memory beyond the operands.
    pub kept_bytes: Option<usize>,
    /// For each layer that runs in turn, the experts that its tokens choose: `[T, K]`, best first.
    pub expert_ids: Vec<Vec<i32>>,
}

impl Prepared {
    fn new(run: impl FnMut() -> Result<()> + Send + 'static, flops: f64, bytes: f64) -> Self {
        Self { run: Box::new(run), flops, fp8_flops: 0.0, bytes, kept_bytes: None, expert_ids: Vec::new() }
    }

    /// Queues one run.
    pub fn run(&mut self) -> Result<()> {
        (self.run)()
    }
}

/// The median time of `work` on the device, after a warm-up.
pub fn median_time(device: &impl Measure, mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
    (0..WARM_UP_RUNS).try_for_each(|_| work())?;
    let mut times = Vec::new();
    while times.len() < *RUNS.start()
        || (times.len() < *RUNS.end() && times.iter().sum::<Duration>() < TIME_BUDGET)
    {
        times.push(device.time(&mut work)?);
    }
    times.sort();
    Ok(times[times.len() / 2])
}

/// A device's peak rates, each measured when first needed.
pub struct Limits<B> {
    device: B,
    bandwidth: Option<f64>,
    peak_flops: HashMap<DType, f64>,
}

impl<B: Backend + Measure> Limits<B> {
    /// Measures nothing yet.
    pub fn new(device: &B) -> Self {
        Self { device: device.clone(), bandwidth: None, peak_flops: HashMap::new() }
    }

    /// Bytes a second of a large copy, counting those read and those written.
    pub fn bandwidth(&mut self) -> Result<f64> {
        if let Some(bandwidth) = self.bandwidth {
            return Ok(bandwidth);
        }
        let shape = [COPY_BYTES / 8192, 4096];
        let from = random_tensor(&self.device, DType::BF16, &shape, 1.0, 0)?;
        let mut to = Tensor::empty(&self.device, DType::BF16, &shape)?;
        let time = median_time(&self.device, || convert_into(&self.device, &mut to, &from))?;
        Ok(*self.bandwidth.insert(2.0 * COPY_BYTES as f64 / time.as_secs_f64()))
    }

    /// See [`Measure::peak_flops`].
    pub fn peak_flops(&mut self, dtype: DType) -> Result<f64> {
        if !self.peak_flops.contains_key(&dtype) {
            self.peak_flops.insert(dtype, self.device.peak_flops(dtype)?);
        }
        Ok(self.peak_flops[&dtype])
    }

    /// The larger of a workload's arithmetic at the peak rate and its bytes at the bandwidth.
    pub fn time_of(&mut self, prepared: &Prepared, dtype: DType) -> Result<Duration> {
        let mut arithmetic = if prepared.flops > 0.0 {
            (prepared.flops - prepared.fp8_flops) / self.peak_flops(dtype)?
        } else {
            0.0
        };
        if prepared.fp8_flops > 0.0 {
            // A device without FP8 hardware multiplies those too in `dtype`.
            arithmetic += prepared.fp8_flops / self.peak_flops(DType::F8E4M3)?.max(self.peak_flops(dtype)?);
        }
        Ok(Duration::from_secs_f64(arithmetic.max(prepared.bytes / self.bandwidth()?)))
    }
}

fn wrong_result(message: String) -> Error {
    Error::new(ErrorKind::Device, "check", message)
}
