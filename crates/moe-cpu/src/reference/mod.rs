//! The ground truth: each op as plain loops over `ndarray`, in any float type.
//!
//! It shares no code with the tuned kernels, and rounds nothing in between but FP8 activations. Run it in `f64` to judge a back end.

pub mod sparse;

mod activation;
mod attention;
mod experts;
mod fp8;
mod index;
mod int8;
mod lora;
mod losses;
mod matmul;
mod norm;
mod packed;
mod permute;
mod plan;
mod top_k;

use std::ops::Range;

use moe_core::{Error, ErrorKind, Result};
use num_traits::Float;

pub use activation::{activate, activate_backward};
pub use experts::{Experts, ExpertsGradients};
pub use fp8::Fp8Matrix;
pub use index::{cumsum, histogram, replicate, replicate_backward, round_up, sort};
pub use int8::round_to_int8;
pub use lora::Adapter;
pub use losses::{RouterLosses, router_losses};
pub use matmul::{bias_gradient, grouped_matmul, linear, weight_gradient};
pub use norm::{rms_norm, rms_norm_backward};
pub use packed::unpack;
pub use permute::{combine, gather, pair_dot};
pub use plan::{Plan, plan, plan_from_indices};
pub use top_k::{top_k, top_k_backward, weigh_choices};

fn constant<F: Float>(value: f64) -> F {
    F::from(value).unwrap_or_else(F::nan)
}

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

fn expect_groups(op: &'static str, groups: &[Range<usize>], rows: usize) -> Result<()> {
    let Some(group) = groups.iter().find(|group| group.start > group.end || group.end > rows) else {
        return Ok(());
    };
    Err(Error::new(
        ErrorKind::InvalidArgument,
        op,
        format!("`groups` has {group:?}, but there are {rows} rows"),
    ))
}
