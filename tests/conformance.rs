//! The conformance suite, on every family of kernels of every back end.

use moe_conformance::Suite;
use moekit::Cpu;
use moekit::cpu::InstructionSet::{Amx, Avx2, Avx512, Avx512Bf16, Neon, NeonBf16, Portable};

fn main() {
    let own = if cfg!(target_arch = "aarch64") {
        vec![("cpu-neon", Neon), ("cpu-neon-bf16", NeonBf16)]
    } else {
        vec![("cpu-avx2", Avx2), ("cpu-avx512", Avx512), ("cpu-avx512-bf16", Avx512Bf16), ("cpu-amx", Amx)]
    };
    let sets = [("cpu-portable", Portable)].into_iter().chain(own);
    let cpus = sets.flat_map(|(name, set)| {
        let interleaving = Cpu::with_instructions(set).map(Cpu::with_interleaving);
        [
            Suite::new(name, Cpu::with_instructions(set)),
            Suite::new(&format!("{name}-interleaved"), interleaving).only("repacked"),
        ]
    });
    moe_conformance::run(cpus.into_iter().chain(cuda()).chain(wgpu()));
}

/// The card's own kernels, and then those that older cards get.
#[cfg(feature = "cuda")]
fn cuda() -> Vec<Suite> {
    use moekit::{Cuda, CudaOptions};
    let older = |architecture| Cuda::with_options(0, CudaOptions::default().max_architecture(architecture));
    vec![
        Suite::new("cuda", Cuda::new(0)),
        // Its other kernels are those of sm_80.
        Suite::new("cuda-sm89", older(89)).only("fp8_mode"),
        // The same kernels as sm_80, with less shared memory.
        Suite::new("cuda-sm86", older(86)).only("_groups"),
        Suite::new("cuda-sm80", older(80)),
        Suite::new("cuda-sm75", older(75)),
    ]
}

/// With all that the adapter has, and then with what every adapter has.
#[cfg(feature = "wgpu")]
fn wgpu() -> Vec<Suite> {
    use moekit::{Wgpu, WgpuOptions};
    vec![
        Suite::new("wgpu", Wgpu::new()),
        Suite::new("wgpu-portable", Wgpu::with_options(WgpuOptions::default().portable())),
    ]
}

#[cfg(not(feature = "cuda"))]
fn cuda() -> Vec<Suite> {
    left_out("cuda")
}

#[cfg(not(feature = "wgpu"))]
fn wgpu() -> Vec<Suite> {
    left_out("wgpu")
}

#[cfg(not(all(feature = "cuda", feature = "wgpu")))]
fn left_out(feature: &'static str) -> Vec<Suite> {
    use moekit::{Error, ErrorKind};
    let reason =
        Error::new(ErrorKind::Unavailable, feature, format!("built without the `{feature}` feature"));
    vec![Suite::new::<Cpu>(feature, Err(reason))]
}
