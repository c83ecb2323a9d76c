//! Ops on the memory and the streams of another framework, such as torch or JAX.

mod array;
mod bounds;
mod call;
mod gpus;
mod host;

use moe_core::{Error, ErrorKind};

pub use array::{Array, Place};
pub use call::{Call, Lent};
pub use gpus::gpu;
pub use host::Host;

/// What the start of a buffer from a framework's allocator must be a multiple of.
pub const ALIGNMENT: usize = 256;

/// The error for an argument that never reaches an op.
pub fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, "moekit", message)
}
