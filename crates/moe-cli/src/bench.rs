//! `moekit bench`: the workloads, each beside the device's limit.

use std::io::Write;
use std::{panic, thread};

use moe_conformance::bench::{Limits, Prepared, Workload, median_time, workloads};
use moekit::contract::Measure;
use moekit::sparse::SparseBackend;
use moekit::{AnyDevice, Cuda, CudaOptions, DType, with_device};

use crate::device;
use crate::options::{BackendChoice, BenchOptions};
use crate::{Result, report};

pub fn bench(options: &BenchOptions, out: &mut impl Write) -> Result {
    let mut selected = select(&options.names)?;
    if options.list {
        return Ok(selected.iter().try_for_each(|workload| writeln!(out, "{}", workload.name()))?);
    }
    // A mistake is reported before any device is opened.
    with_dtypes(&selected, options)?;
    let device = match (options.cuda_architecture, options.backend) {
        (None, backend) => device::open(backend, options.interleave)?.0,
        (Some(limit), BackendChoice::Auto | BackendChoice::Cuda) => {
            AnyDevice::Cuda(Cuda::with_options(0, CudaOptions::default().max_architecture(limit))?)
        }
        (Some(_), _) => return Err("--cuda-architecture needs --backend cuda".into()),
    };
    if options.names.is_empty() {
        selected.retain(|workload| workload.suits(device::is_gpu(&device)));
    }
    let runs = with_dtypes(&selected, options)?;
    let backend = device.backend();
    with_device!(&device, |device| time_all(device, backend, &runs, options, out))
}

/// Each workload with each of its dtypes that `--dtype` allows.
fn with_dtypes<'a>(workloads: &'a [Workload], options: &BenchOptions) -> Result<Vec<(&'a Workload, DType)>> {
    let wanted =
        |dtype: &DType| !dtype.is_float() || options.dtype.is_none_or(|wanted| DType::from(wanted) == *dtype);
    let runs: Vec<_> = workloads
        .iter()
        .flat_map(|workload| {
            workload.dtypes().iter().copied().filter(wanted).map(move |dtype| (workload, dtype))
        })
        .collect();
    if runs.is_empty() { Err("none of these workloads runs in that --dtype".into()) } else { Ok(runs) }
}

/// A whole name means that workload alone, though it may start others.
fn select(names: &[String]) -> Result<Vec<Workload>> {
    let all = workloads();
    let mut is_selected = vec![names.is_empty(); all.len()];
    for name in names {
        let is_whole = all.iter().any(|workload| workload.name() == name);
        let matches = |workload: &Workload| {
            if is_whole { workload.name() == name } else { workload.name().starts_with(name) }
        };
        if !all.iter().any(matches) {
            return Err(format!("no workload starts with `{name}`; see `moekit bench --list`").into());
        }
        is_selected
            .iter_mut()
            .zip(&all)
            .for_each(|(is_selected, workload)| *is_selected |= matches(workload));
    }
    Ok(all
        .into_iter()
        .zip(is_selected)
        .filter_map(|(workload, is_selected)| is_selected.then_some(workload))
        .collect())
}

/// Returns only when all are ready, so that nothing else runs while one is timed.
fn prepare_together<B: SparseBackend>(
    device: &B,
    runs: &[(&Workload, DType)],
) -> Vec<moekit::Result<Prepared>> {
    thread::scope(|scope| {
        let start =
            |&(workload, dtype): &(_, _)| scope.spawn(move || Workload::prepare(workload, device, dtype));
        let threads = Vec::from_iter(runs.iter().map(start));
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
            .collect()
    })
}

fn time_all<B: SparseBackend + Measure>(
    device: &B,
    backend: &str,
    runs: &[(&Workload, DType)],
    options: &BenchOptions,
    out: &mut impl Write,
) -> Result {
    let mut limits = Limits::new(device);
    let width = runs.iter().map(|(workload, _)| workload.name().len()).fold("workload".len(), usize::max);
    if !options.json {
        writeln!(out, "{backend}: {}", device.description())?;
        writeln!(
            out,
            "{:width$}  dtype {:>10} {:>10}  of limit {:>15}",
            "workload", "median", "limit", "rate"
        )?;
    }
    let prepared = runs.chunks(options.jobs.get()).flat_map(|batch| prepare_together(device, batch));
    for (&(workload, dtype), prepared) in runs.iter().zip(prepared) {
        let name = workload.name();
        let mut prepared = prepared.map_err(|error| format!("{name} in {dtype}: {error}"))?;
        let median = median_time(device, || prepared.run())?;
        let limit = limits.time_of(&prepared, dtype)?;
        if options.json {
            let mut line = serde_json::json!({
                "workload": name,
                "backend": backend,
                "device": device.description(),
                "dtype": dtype.to_string(),
                "median_us": median.as_nanos() as f64 / 1e3,
                "limit_us": limit.as_nanos() as f64 / 1e3,
                "flops": prepared.flops,
                "bytes": prepared.bytes,
            });
            if let Some(bytes) = prepared.kept_bytes {
                line["kept_bytes"] = bytes.into();
            }
            if options.expert_ids && !prepared.expert_ids.is_empty() {
                line["expert_ids"] = prepared.expert_ids.into();
            }
            writeln!(out, "{line}")?;
        } else {
            let moves_bytes =
                prepared.bytes / limits.bandwidth()? >= 0.999 * limit.as_secs_f64() || prepared.flops == 0.0;
            let rate = if moves_bytes {
                report::rate(prepared.bytes, "B", median)
            } else {
                report::rate(prepared.flops, "FLOP", median)
            };
            let (share, median, limit) =
                (100.0 * limit.div_duration_f64(median), report::time(median), report::time(limit));
            let saved = prepared
                .kept_bytes
                .map(|bytes| format!("  keeps {:.1} MiB", bytes as f64 / f64::from(1 << 20)))
                .unwrap_or_default();
            writeln!(
                out,
                "{name:width$}  {dtype:5} {median:>10} {limit:>10}  {share:7.0}% {rate:>15}{saved}"
            )?;
        }
    }
    Ok(())
}
