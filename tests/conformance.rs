//! The conformance suite, on every family of kernels of every back end.

use moe_conformance::Suite;
use moekit::Cpu;
use moekit::cpu::InstructionSet::{Avx2, Avx512, Avx512Bf16, Portable};

fn main() {
    let sets = [
        ("cpu-portable", Portable),
        ("cpu-avx2", Avx2),
        ("cpu-avx512", Avx512),
        ("cpu-avx512-bf16", Avx512Bf16),
    ];
    let cpus = sets.map(|(name, set)| Suite::new(name, Cpu::with_instructions(set)));
    moe_conformance::run(cpus.into_iter().chain(gpus()));
}

/// The card's own kernels, and then those that older cards get.
#[cfg(feature = "cuda")]
fn gpus() -> Vec<Suite> {
    use moekit::{Cuda, CudaOptions};
    let older = |architecture| Cuda::with_options(0, CudaOptions::default().max_architecture(architecture));
    vec![
        Suite::new("cuda", Cuda::new(0)),
        Suite::new("cuda-sm80", older(80)),
        Suite::new("cuda-sm75", older(75)),
    ]
}

#[cfg(not(feature = "cuda"))]
fn gpus() -> Vec<Suite> {
    use moekit::{Error, ErrorKind};
    vec![Suite::new::<Cpu>(
        "cuda",
        Err(Error::new(ErrorKind::Unavailable, "cuda", "built without the `cuda` feature")),
    )]
}
