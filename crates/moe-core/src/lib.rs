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
// For `moe-sparse`, whose errors have the same wording.
#[doc(hidden)]
pub mod check;

mod activation;
mod convert;
mod counting;
mod dtype;
mod error;
mod experts;
mod gate;
mod gradients;
mod groups;
mod layer;
mod layout;
mod linear;
mod losses;
mod matmul;
mod matmul_options;
mod packed;
mod pair_values;
mod permute;
mod permute_backward;
mod quantize;
mod replicate;
mod routing;
mod scaled;
mod scratch;
mod sort;
mod tensor;
mod top_k;
mod view;
mod weights;

pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};

pub use activation::{Activation, activate, activate_backward, activate_backward_into, activate_into};
pub use contract::Backend;
pub use convert::{convert, convert_into};
pub use counting::{
    exclusive_cumsum, exclusive_cumsum_into, histogram, histogram_into, inclusive_cumsum,
    inclusive_cumsum_into, round_up, round_up_into,
};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use experts::{Experts, ExpertsPass, experts, experts_into};
pub use gate::{BiasedGate, Gate, GroupScore};
pub use gradients::{Gradients, Parameter};
pub use groups::Groups;
#[doc(hidden)]
pub use layer::{Destinations, LayerSteps};
pub use layer::{Layer, LayerGradients, Tape, Workspace};
pub use layout::Layout;
pub use linear::{linear, linear_into};
pub use losses::RouterLosses;
pub use matmul::{
    bias_gradient, bias_gradient_into, grouped_matmul, grouped_matmul_into, weight_gradient,
    weight_gradient_into,
};
pub use matmul_options::{MatmulOptions, OutputMode};
pub use packed::{Packed, Packing};
pub use pair_values::{gather_weights, gather_weights_into, scatter_weights, scatter_weights_into};
pub use permute::{combine, combine_into, gather, gather_into, scatter, scatter_into};
pub use permute_backward::{
    CombineGradients, combine_backward, combine_backward_into, pair_dot, pair_dot_into,
};
pub use quantize::{Granularity, Quantized, quantize, quantize_into};
pub use replicate::{replicate, replicate_backward, replicate_backward_into, replicate_into};
pub use routing::{Indices, Routing, RoutingSpec, RoutingStatistics};
pub use scaled::{Scaled, ScaledMut};
pub use scratch::Scratch;
pub use sort::{Sorted, sort, sort_into};
pub use tensor::Tensor;
pub use top_k::{TopK, top_k, top_k_backward, top_k_backward_into, top_k_into};
pub use view::{View, ViewMut};
pub use weights::{OwnedWeights, Weights};
