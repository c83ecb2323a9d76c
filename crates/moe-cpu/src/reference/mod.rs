//! The ground truth: each op as plain loops over `ndarray`, in any float type.
//!
//! It shares no code with the tuned kernels, and rounds nothing in between. Run it in `f64` to judge a back end.

mod mlp;
mod permute;
mod routing;

use moe_core::{Error, ErrorKind, Result};

pub use mlp::{activate, experts, grouped_matmul, linear, mlp};
pub use permute::{combine, gather};
pub use routing::{Plan, plan, top_k};

fn expect_shape(op: &'static str, name: &str, shape: &[usize], expected: &[usize]) -> Result<()> {
    if shape == expected {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::InvalidArgument,
        op,
        format!("`{name}` has shape {shape:?}, expected {expected:?}"),
    ))
}
