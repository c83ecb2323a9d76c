//! Fast Mixture-of-Experts kernels for CPUs and GPUs.
//!
//! | Feature | Gives |
//! |---|---|
//! | `cpu` (default) | `Cpu`, and the module `cpu` with the reference and `ndarray` views |
//! | `cuda` | `Cuda`, for NVIDIA GPUs; it builds with no toolkit |
//! | `wgpu` | `Wgpu`, for any GPU with Vulkan, Metal or DX12 |
//! | `models` | the module `models`, which loads a layer of a checkpoint |
//! | `hub` | `models`, which then also takes ids on the Hugging Face hub, and downloads what a layer needs |
//! | `dist` | the module `dist`, for expert parallelism; with `cuda`, over NCCL |
//! | `mpi` | `dist` over MPI; it needs an MPI and libclang to build |
//! | `cuda-12000` (default) | the bindings of CUDA 12.0 for `cuda`; turn it off if your program gives cudarc another version |
//!
//! CSR and block-sparse tensors are in [`sparse`].
//!
//! Shapes are written with `T` tokens, hidden size `H`, expert width `I`, `E` experts and `K` choices a
//! token. A *pair* `p = t * K + k` is token `t`'s `k`-th choice. An op's `_into` form never allocates on
//! the device, reads back or waits, except in `dist`, and leaves its output untouched if it refuses.
//!
//! ```
//! # #[cfg(feature = "cpu")] {
//! use moekit::{Cpu, Gate, Routing, RoutingSpec, Tensor};
//!
//! let device = Cpu::new(); // or `Cuda::new(0)?`, or `Wgpu::new()?`: nothing else changes
//! let x = Tensor::from_slice(&device, &[1.0f32, 2.0], &[2, 1])?;
//! let logits = Tensor::from_slice(&device, &[0.0f32, 9.0, 9.0, 0.0], &[2, 2])?;
//! let weights = Tensor::from_slice(&device, &[10.0f32, 100.0], &[2, 1, 1])?;
//!
//! let top = moekit::top_k(&device, &logits, Gate::softmax(1).renormalize())?;
//! let routing = Routing::new(&device, &top.experts, RoutingSpec::new(2))?;
//! let rows = moekit::gather(&device, &x, &routing)?;
//! let rows = moekit::grouped_matmul(&device, &rows, &weights, routing.groups())?;
//! let y = moekit::combine(&device, &rows, &top.weights, &routing)?;
//! assert_eq!(y.to_vec::<f32>()?, [100.0, 20.0]);
//! # }
//! # Ok::<(), moekit::Error>(())
//! ```

#![forbid(unsafe_code)]

mod any_device;

pub use any_device::AnyDevice;
pub use moe_core::*;
#[cfg(feature = "cpu")]
pub use moe_cpu::{Cpu, CpuBuffer};
#[cfg(feature = "cuda")]
pub use moe_cuda::{Cuda, CudaBuffer, CudaGraph, CudaMemory, CudaOptions};
#[cfg(feature = "dist")]
pub use moe_dist as dist;
#[cfg(feature = "models")]
pub use moe_models as models;
pub use moe_sparse as sparse;
#[cfg(feature = "wgpu")]
pub use moe_wgpu::{Wgpu, WgpuBuffer, WgpuMemory, WgpuOptions};

/// What only the CPU back end has.
#[cfg(feature = "cpu")]
pub mod cpu {
    pub use moe_cpu::{InstructionSet, array, ndarray, num_traits, reference};
}
