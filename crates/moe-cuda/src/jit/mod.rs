//! Compiling kernels at run time. This module knows no op: each op describes its own kernels, as a [`Kernel`].

mod cache;
mod interface;
pub(crate) mod nvrtc;
mod program;

use std::fmt::Debug;
use std::hash::Hash;

pub(crate) use interface::{CudaType, DTypeCode, Interface, Parameters, Setting, cuda_enum, cuda_struct};
pub(crate) use program::{BlockShape, DEFAULT_THREADS, Program, Source, source};

/// An entry point with its compile-time settings. Each distinct value is compiled once.
pub(crate) trait Kernel: Copy + Debug + Eq + Hash + Send + 'static {
    /// The entry point's parameters, as a tuple. A launch takes these types, and the kernel compiles only if it has them.
    type Parameters: Parameters;

    /// What to compile.
    fn program(self) -> Program;
}

/// Declares a [`Kernel`] that has no settings: `fixed_kernel!(Name(Parameter, ...) = program)`.
macro_rules! fixed_kernel {
    ($visibility:vis $name:ident($($parameter:ty),+) = $program:expr) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        $visibility struct $name;

        impl $crate::jit::Kernel for $name {
            type Parameters = ($($parameter,)+);

            fn program(self) -> $crate::jit::Program {
                $program
            }
        }
    };
}
pub(crate) use fixed_kernel;
