//! The CPU back end of moekit, usable by itself: it re-exports the ops and types of the core.
//!
//! Kernels are chosen at run time, so no `target-cpu` flag is needed. Work runs on the current rayon
//! pool: call an op inside `ThreadPool::install` to use your own. Results do not depend on the number
//! of threads.
//!
//! ```
//! use moe_cpu::{Cpu, Groups, MatmulOptions, array, grouped_matmul_into};
//! use moe_cpu::ndarray::{Array2, arr2, arr3};
//!
//! let cpu = Cpu::new();
//! let x = arr2(&[[1.0f32], [2.0], [3.0]]);
//! let weights = arr3(&[[[10.0f32]], [[100.0]]]);
//! let groups = Groups::from_sizes(&cpu, &[2, 1], 3)?;
//! let mut y = Array2::<f32>::zeros((3, 1));
//! let (x, weights) = (array::view(&x)?, array::view(&weights)?);
//! grouped_matmul_into(&cpu, array::view_mut(&mut y)?, x, weights, &groups, MatmulOptions::new())?;
//! assert_eq!(y, arr2(&[[10.0], [20.0], [300.0]]));
//! # Ok::<(), moe_cpu::Error>(())
//! ```

pub mod array;
pub mod reference;

mod activation;
mod budget;
mod formats;
mod gemm;
mod gemv;
mod int8;
mod matrix;
mod measure;
mod memory;
mod ops;
mod parallel;
mod simd;
pub mod sparse;

pub use moe_core::*;
// Their types are in the signatures of `array` and `reference`.
pub use {ndarray, num_traits};

pub use memory::CpuBuffer;
pub use simd::InstructionSet;

/// The host's processor.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    // Always one that this processor has: the SIMD code relies on that.
    instructions: InstructionSet,
    interleaves: bool,
}

impl Cpu {
    /// Uses the fastest kernels that this processor can run.
    pub fn new() -> Self {
        Self { instructions: InstructionSet::best(), interleaves: false }
    }

    /// Uses the kernels for `instructions`, or fails if this processor lacks them.
    pub fn with_instructions(instructions: InstructionSet) -> Result<Self> {
        if !instructions.is_available() {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "cpu",
                format!("this processor lacks {instructions}"),
            ));
        }
        Ok(Self { instructions, interleaves: false })
    }

    /// The same processor, on which [`OwnedWeights::repacked`] interleaves the rows of 4-bit weights, except for
    /// NVFP4. Layers that are loaded onto it get that layout.
    ///
    /// It makes [int8 activations](ActivationFormat::Int8) faster, and float ones slower. The weights take no more room,
    /// but they are a copy, where a GGUF file would otherwise be read from its mapping.
    pub fn with_interleaving(self) -> Self {
        Self { interleaves: true, ..self }
    }
}

impl Default for Cpu {
    fn default() -> Self {
        Self::new()
    }
}

/// For a variant that the core has gained since this back end was written.
fn unsupported(op: &'static str, what: &str) -> Error {
    Error::new(ErrorKind::Unsupported, op, format!("the CPU back end does not support {what}"))
}
