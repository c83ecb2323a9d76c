//! One test suite and one set of benchmark workloads for any moekit back end, yours included.
//!
//! In the `main` of a test target with `harness = false`:
//!
//! ```no_run
//! moe_conformance::run([moe_conformance::Suite::new("cpu", Ok(moe_cpu::Cpu::new()))]);
//! ```
//!
//! | Variable | Meaning |
//! |---|---|
//! | `MOEKIT_REQUIRE` | back ends, such as `cuda,wgpu`, whose absence is a failure rather than an ignored test |
//! | `MOEKIT_CASES` | random cases for each op, instead of 64 |
//! | `MOEKIT_SEED` | another seed for them |
//! | `MOEKIT_UNGUARDED` | if set, no guard bytes follow a tensor, so that a sanitizer sees reads past its end |

#![deny(unsafe_code)]

pub mod bench;
mod packed;
mod random;
#[cfg(feature = "suite")]
mod suite;

#[cfg(feature = "suite")]
pub use suite::{Suite, run};

/// What moekit's own program and tests use. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::bench::data::random_tensor;
    pub use crate::bench::layer::LayerShape;
    pub use crate::bench::verify::verify_layer;
    #[cfg(feature = "suite")]
    pub use crate::suite::failures;
}
