//! What benchmarks need from a back end.

use std::time::{Duration, Instant};

use super::Device;
use crate::{DType, Result};

/// Timing and limits. Ops do not need it.
pub trait Measure: Device {
    /// How long the device takes over what `work` queues.
    ///
    /// A GPU flushes its cache first, and starts only when all is queued, so `work` must not wait for it.
    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        self.synchronize()?;
        let start = Instant::now();
        work()?;
        self.synchronize()?;
        Ok(start.elapsed())
    }

    /// Measures the FLOP/s of the instructions that matmuls of `dtype` use, with no memory traffic.
    fn peak_flops(&self, dtype: DType) -> Result<f64>;
}
