//! What a back end implements.
//!
//! The ops of this crate check shapes, dtypes and strides, and then hand the back end a request that
//! no other crate can build. A back end checks only what it alone knows, such as which device owns the
//! memory. Views in a request may have any strides and may be empty, unless their field says otherwise.
//!
//! Every back end keeps these rules:
//! - Sums run in f32 and are rounded once. The same input gives the same bits on the same device.
//! - Every element of an output is written, and nothing around it.
//! - No method but those of [`Device`] and [`Measure`] allocates on the device, reads back or waits.

mod activation;
mod experts;
mod fp8;
mod index;
mod int8;
mod lora;
mod losses;
mod matmul;
mod measure;
mod memory;
mod permute;
mod routing;

pub use activation::{
    ActivateBackwardRequest, ActivateRequest, ActivationOps, RmsNorm, RmsNormBackwardRequest, RmsNormRequest,
    RoutedRows,
};
pub use experts::{
    ExpertsBackwardRequest, ExpertsGradients, ExpertsInputs, ExpertsOps, ExpertsRequest, ExpertsShape,
    PreActivationGradientRequest,
};
pub use fp8::{QuantizeRowsRequest, QuantizeWeightsRequest, ScaledMatmulRequest, UnpackRequest};
pub use index::{IndexOps, IntegerRequest, ReplicateRequest, SortRequest, TakeRequest};
pub use int8::{INT8_BLOCK, Int8MatmulRequest};
pub use lora::{LoraActivationRequest, LoraGradientRequest, LoraMatmulRequest, LowRank};
pub use losses::{LossOps, LossesBackwardRequest, LossesRequest, ScoredTokens};
pub use matmul::{
    BiasGradientRequest, DequantizeRequest, MatmulOps, MatmulRequest, ReorderRequest, RepackRequest, Runs,
    WeightGradientRequest,
};
pub use measure::Measure;
pub use memory::{Device, HostBytes, Memory, ReadOnlyBytes, Rehearsal};
pub use permute::{
    CombineBackwardRequest, ConvertRequest, PairDotRequest, PermuteOps, PermuteRequest, ScalesRequest,
};
pub use routing::{
    Bounds, Choices, ExpertGroups, GateRule, GroupsRequest, PlanOutputs, PlanRequest, PlanRule,
    RouterRequest, RoutingOps, Score, SequencesRequest, TopKBackwardRequest, TopKRequest,
    WeighChoicesRequest,
};

/// The longest axis in a request. Indices are 32-bit, and this leaves room to round one up to a tile.
pub const MAX_EXTENT: usize = (1 << 31) - (1 << 20);

/// The values of a row that share one FP8 scale.
pub const SCALE_BLOCK: usize = 128;

/// A type that implements every contract, and so can run every op.
pub trait Backend: RoutingOps + LossOps + IndexOps + ExpertsOps {}

impl<B: RoutingOps + LossOps + IndexOps + ExpertsOps> Backend for B {}
