//! One case for each op.

mod activate;
mod convert;
mod dequantize;
mod experts;
mod integers;
mod layer;
mod losses;
mod maps;
mod matmul;
mod megablox;
mod packed;
mod pair_dot;
mod permute;
mod plan;
mod quantize;
mod replicate;
mod top_k;
mod top_k_backward;

pub(super) use activate::Activate;
pub(super) use convert::Convert;
pub(super) use dequantize::Dequantize;
pub(super) use experts::{Composite, Experts};
pub(super) use integers::Integers;
pub(super) use layer::Layer;
pub(super) use losses::Losses;
pub(super) use maps::Maps;
pub(super) use matmul::Matmul;
pub(super) use megablox::Megablox;
pub(super) use packed::PackedMatmul;
pub(super) use pair_dot::PairDot;
pub(super) use permute::{Combine, Gather};
pub(super) use plan::{Ids, Plan};
pub(super) use quantize::Quantize;
pub(super) use replicate::Replicate;
pub(super) use top_k::TopK;
pub(super) use top_k_backward::TopKBackward;
