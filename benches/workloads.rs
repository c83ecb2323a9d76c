//! Every workload of `moekit bench` under criterion: `cargo bench -- cpu/layer/granite`.
//!
//! Without a filter it runs those that suit each device; with one that has a `/`, any that match.

use std::time::Duration;

use criterion::{Criterion, SamplingMode, criterion_group, criterion_main};
use moe_conformance::bench::workloads;
use moekit::contract::Measure;
use moekit::sparse::SparseBackend;

fn register<B: SparseBackend + Measure>(criterion: &mut Criterion, name: &str, device: &B) {
    let filtered = std::env::args().skip(1).any(|argument| argument.contains('/'));
    let mut group = criterion.benchmark_group(name);
    group.sampling_mode(SamplingMode::Flat).sample_size(20);
    for workload in workloads().iter().filter(|workload| filtered || workload.suits(name != "cpu")) {
        for &dtype in workload.dtypes() {
            // Criterion calls the closure only if the filter matches, so nothing else is allocated.
            let mut prepared = None;
            group.bench_function(format!("{}/{dtype}", workload.name()), |bencher| {
                let prepared = prepared.get_or_insert_with(|| workload.prepare(device, dtype).unwrap());
                bencher.iter_custom(|runs| {
                    (0..runs).map(|_| device.time(&mut || prepared.run()).unwrap()).sum()
                });
            });
        }
    }
}

fn all_devices(criterion: &mut Criterion) {
    register(criterion, "cpu", &moekit::Cpu::new());
    #[cfg(feature = "cuda")]
    match moekit::Cuda::new(0) {
        Ok(cuda) => register(criterion, "cuda", &cuda),
        Err(error) => eprintln!("no CUDA benchmarks: {error}"),
    }
    #[cfg(feature = "wgpu")]
    match moekit::Wgpu::new() {
        Ok(wgpu) if wgpu.is_software() => eprintln!("no wgpu benchmarks: the adapter runs in software"),
        Ok(wgpu) => register(criterion, "wgpu", &wgpu),
        Err(error) => eprintln!("no wgpu benchmarks: {error}"),
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(1));
    targets = all_devices
}
criterion_main!(benches);
