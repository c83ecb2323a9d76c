//! The dense ops. Each file describes its own kernels, and launches them.

mod activation;
pub(crate) mod arguments;
mod counting_sort;
mod experts;
mod fp8;
mod fp8_experts;
mod gemm;
mod index;
mod int8;
mod losses;
mod measure;
mod norm;
mod permute;
mod routing;

#[cfg(test)]
pub(crate) use gemm::quantized_tiles;
pub(crate) use gemm::{ClearCounters, tensor_map};

/// A program for each entry point, file and setting that these ops can ask for on `target`.
#[cfg(test)]
pub(crate) fn programs(target: crate::jit::nvrtc::Target) -> Vec<crate::jit::Program> {
    [
        activation::programs(),
        experts::programs(),
        fp8::programs(),
        gemm::programs(target),
        index::programs(),
        int8::programs(),
        losses::programs(),
        measure::programs(target),
        norm::programs(),
        permute::programs(),
        routing::programs(),
        routing::router::programs(target),
    ]
    .concat()
}
