//! One case for each op.

mod activate;
mod convert;
mod experts;
mod layer;
mod matmul;
mod permute;
mod plan;
mod top_k;

pub(super) use activate::Activate;
pub(super) use convert::Convert;
pub(super) use experts::Experts;
pub(super) use layer::Layer;
pub(super) use matmul::Matmul;
pub(super) use permute::{Combine, Gather};
pub(super) use plan::Plan;
pub(super) use top_k::TopK;
