//! The part of moekit that every back end shares: tensors and views, routing metadata, the ops
//! with their validation, and the layer.
//!
//! Shapes are written with `T` tokens, hidden size `H`, expert width `I`, `E` experts and `K`
//! choices a token. A *pair* `p = t * K + k` is token `t`'s `k`-th choice.
//!
//! Each op has an `_into` form, which takes its destination first and never allocates on the
//! device, reads back or waits, and a form that allocates its result. A refused call leaves its
//! outputs untouched. To write a back end, see [`contract`].

#![forbid(unsafe_code)]

pub mod contract;
#[doc(hidden)]
pub mod internal;

mod error;
mod experts;
mod layer;
mod ops;
mod quant;
mod routing;
mod tensor;

pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};

pub use contract::Backend;
pub use error::{Error, ErrorKind, Result};
pub use experts::gradients::{Gradients, Parameter};
pub use experts::lora::{Adapter, LoraPass};
pub use experts::{Experts, ExpertsPass, experts, experts_into};
pub use layer::{
    Borrowed, ExpertChoices, Layer, LayerGradients, NormPlace, Owned, Ownership, RoutedLayer, Tape, Workspace,
};
pub use ops::activation::{Activation, activate, activate_backward, activate_backward_into, activate_into};
pub use ops::convert::{convert, convert_into};
pub use ops::counting::{
    exclusive_cumsum, exclusive_cumsum_into, histogram, histogram_into, inclusive_cumsum,
    inclusive_cumsum_into, round_up, round_up_into,
};
pub use ops::linear::{linear, linear_into};
pub use ops::matmul::{
    bias_gradient, bias_gradient_into, grouped_matmul, grouped_matmul_into, weight_gradient,
    weight_gradient_into,
};
pub use ops::matmul_options::{MatmulOptions, OutputMode};
pub use ops::pair_values::{gather_weights, gather_weights_into, scatter_weights, scatter_weights_into};
pub use ops::permute::{combine, combine_into, gather, gather_into, scatter, scatter_into};
pub use ops::permute_backward::{
    CombineGradients, combine_backward, combine_backward_into, pair_dot, pair_dot_into,
};
pub use ops::replicate::{replicate, replicate_backward, replicate_backward_into, replicate_into};
pub use ops::scaled_matmul::{scaled_matmul, scaled_matmul_into};
pub use ops::sort::{Sorted, sort, sort_into};
pub use quant::activation_format::ActivationFormat;
pub use quant::blocks::Blocks;
pub use quant::composite::Composite;
pub use quant::dequantize::dequantize;
pub use quant::owned::OwnedWeights;
pub use quant::packed::Packed;
pub use quant::quantize::{Granularity, Quantized, quantize, quantize_into};
pub use quant::quantize_weights::{quantize_weights, quantize_weights_into};
pub use quant::repacked::Repacked;
pub use quant::scaled::{Scaled, ScaledMut};
pub use quant::table::Packing;
pub use quant::weights::Weights;
pub use routing::gate::{BiasedGate, Gate, GroupScore};
pub use routing::groups::Groups;
pub use routing::losses::RouterLosses;
pub use routing::plan::{Indices, Routing, RoutingSpec, RoutingStatistics};
pub use routing::top_k::{TopK, top_k, top_k_backward, top_k_backward_into, top_k_into};
pub use tensor::dtype::{DType, Element};
pub use tensor::layout::Layout;
pub use tensor::owned::Tensor;
pub use tensor::scratch::Scratch;
pub use tensor::view::{View, ViewMut};
