//! An outside back end with only the methods that the release required. It borrows the example back end's kernels.

#[path = "../../crates/moe-conformance/examples/backend/simple/activation.rs"]
mod activation;
#[path = "../../crates/moe-conformance/examples/backend/simple/host.rs"]
mod host;
#[path = "../../crates/moe-conformance/examples/backend/simple/index.rs"]
mod index;
#[path = "../../crates/moe-conformance/examples/backend/simple/losses.rs"]
mod losses;
#[path = "../../crates/moe-conformance/examples/backend/simple/matmul.rs"]
mod matmul;
#[path = "../../crates/moe-conformance/examples/backend/simple/permute.rs"]
mod permute;
#[path = "../../crates/moe-conformance/examples/backend/simple/routing.rs"]
mod routing;
#[path = "../../crates/moe-conformance/examples/backend/simple/sparse.rs"]
mod sparse;

use moe_core::contract::*;
use moe_core::{DType, Layout, Result};
use moe_cpu::{Cpu, CpuBuffer};
use moe_sparse::contract::*;

#[derive(Clone, Copy, Debug)]
pub struct Simple;

impl Device for Simple {
    type Memory = [u8];
    type Buffer = CpuBuffer;

    fn description(&self) -> String {
        "plain loops on the host".into()
    }

    fn allocate_zeroed(&self, bytes: usize) -> Result<CpuBuffer> {
        Cpu::new().allocate_zeroed(bytes)
    }

    fn write(&self, memory: &mut [u8], offset: usize, bytes: &[u8]) -> Result<()> {
        Cpu::new().write(memory, offset, bytes)
    }

    fn read(&self, memory: &[u8], offset: usize, bytes: &mut [u8]) -> Result<()> {
        Cpu::new().read(memory, offset, bytes)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}

macro_rules! methods {
    ($($module:ident::$method:ident($request:ident $(, $name:ident: $type:ty)?);)*) => {$(
        fn $method(&self, mut request: $request<'_, Self> $(, $name: $type)?) -> Result<()> {
            $module::$method(&mut request $(, $name)?)
        }
    )*};
}

impl ExpertsOps for Simple {}

impl RoutingOps for Simple {
    methods! {
        routing::top_k(TopKRequest);
        routing::top_k_backward(TopKBackwardRequest);
        routing::plan(PlanRequest);
        routing::limit_sequences(SequencesRequest);
        routing::groups(GroupsRequest);
    }

    fn plan_scratch_length(&self, _pairs: usize, _experts: usize) -> usize {
        0
    }
}

impl LossOps for Simple {
    methods! {
        losses::losses(LossesRequest);
        losses::losses_backward(LossesBackwardRequest);
    }

    fn losses_scratch(&self, _experts: usize) -> Result<Vec<Layout>> {
        Ok(Vec::new())
    }
}

impl PermuteOps for Simple {
    methods! {
        permute::convert(ConvertRequest);
        permute::gather(PermuteRequest);
        permute::combine(PermuteRequest);
        permute::pair_dot(PairDotRequest);
        permute::scales(ScalesRequest);
    }
}

impl IndexOps for Simple {
    methods! {
        index::sort(SortRequest);
        index::histogram(IntegerRequest);
        index::cumsum(IntegerRequest, inclusive: bool);
        index::round_up(IntegerRequest, multiple: i64);
        index::take(TakeRequest);
        index::replicate(ReplicateRequest);
        index::replicate_backward(ReplicateRequest);
    }

    fn sort_scratch(&self, _dtype: DType, _length: usize) -> Result<Vec<Layout>> {
        Ok(Vec::new())
    }
}

impl MatmulOps for Simple {
    methods! {
        matmul::grouped_matmul(MatmulRequest);
        matmul::weight_gradient(WeightGradientRequest);
        matmul::bias_gradient(BiasGradientRequest);
    }
}

impl ActivationOps for Simple {
    methods! {
        activation::activate(ActivateRequest);
        activation::activate_backward(ActivateBackwardRequest);
    }
}

impl SparseOps for Simple {
    methods! {
        sparse::sampled_matmul(SampledMatmulRequest);
        sparse::sparse_matmul(SparseMatmulRequest);
        sparse::sparse_softmax(SoftmaxRequest);
        sparse::sparse_softmax_backward(SoftmaxBackwardRequest);
        sparse::move_entries(MoveRequest);
        sparse::elementwise(ElementwiseRequest);
    }
}
