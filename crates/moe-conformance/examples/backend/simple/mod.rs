//! A back end in host memory, in plain loops.
//!
//! This file has every method that a back end must write. Each hands its request to a "kernel" in one of the modules
//! below: a function that reads the inputs into arrays, computes, and stores the result. Replace them one at a time.

pub mod activation;
pub mod attention;
pub mod block_parts;
pub mod fp8;
pub mod host;
pub mod index;
pub mod losses;
pub mod matmul;
pub mod permute;
pub mod quantized;
pub mod routing;
pub mod sparse;

use moe_core::contract::*;
use moe_core::{DType, Layout, Result};
use moe_cpu::{Cpu, CpuBuffer};
use moe_sparse::contract::*;

/// A handle to the device. A real one holds its queue behind an `Arc`, since clones share it.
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

impl RoutingOps for Simple {
    fn top_k(&self, mut request: TopKRequest<'_, Self>) -> Result<()> {
        routing::top_k(&mut request)
    }

    fn top_k_backward(&self, mut request: TopKBackwardRequest<'_, Self>) -> Result<()> {
        routing::top_k_backward(&mut request)
    }

    /// Optional. Without it, only `Layer::routed_by` fails.
    fn weigh_choices(&self, mut request: WeighChoicesRequest<'_, Self>) -> Result<()> {
        block_parts::weigh_choices(&mut request)
    }

    fn plan_scratch_length(&self, _pairs: usize, _experts: usize) -> usize {
        0
    }

    fn plan(&self, mut request: PlanRequest<'_, Self>) -> Result<()> {
        routing::plan(&mut request)
    }

    fn limit_sequences(&self, mut request: SequencesRequest<'_, Self>) -> Result<()> {
        routing::limit_sequences(&mut request)
    }

    fn groups(&self, mut request: GroupsRequest<'_, Self>) -> Result<()> {
        routing::groups(&mut request)
    }
}

impl LossOps for Simple {
    fn losses_scratch(&self, _experts: usize) -> Result<Vec<Layout>> {
        Ok(Vec::new())
    }

    fn losses(&self, mut request: LossesRequest<'_, Self>) -> Result<()> {
        losses::losses(&mut request)
    }

    fn losses_backward(&self, mut request: LossesBackwardRequest<'_, Self>) -> Result<()> {
        losses::losses_backward(&mut request)
    }
}

impl PermuteOps for Simple {
    fn convert(&self, mut request: ConvertRequest<'_, Self>) -> Result<()> {
        permute::convert(&mut request)
    }

    fn gather(&self, mut request: PermuteRequest<'_, Self>) -> Result<()> {
        permute::gather(&mut request)
    }

    fn combine(&self, mut request: PermuteRequest<'_, Self>) -> Result<()> {
        permute::combine(&mut request)
    }

    fn pair_dot(&self, mut request: PairDotRequest<'_, Self>) -> Result<()> {
        permute::pair_dot(&mut request)
    }

    fn scales(&self, mut request: ScalesRequest<'_, Self>) -> Result<()> {
        permute::scales(&mut request)
    }
}

impl IndexOps for Simple {
    fn sort_scratch(&self, _dtype: DType, _length: usize) -> Result<Vec<Layout>> {
        Ok(Vec::new())
    }

    fn sort(&self, mut request: SortRequest<'_, Self>) -> Result<()> {
        index::sort(&mut request)
    }

    fn histogram(&self, mut request: IntegerRequest<'_, Self>) -> Result<()> {
        index::histogram(&mut request)
    }

    fn cumsum(&self, mut request: IntegerRequest<'_, Self>, inclusive: bool) -> Result<()> {
        index::cumsum(&mut request, inclusive)
    }

    fn round_up(&self, mut request: IntegerRequest<'_, Self>, multiple: i64) -> Result<()> {
        index::round_up(&mut request, multiple)
    }

    fn take(&self, mut request: TakeRequest<'_, Self>) -> Result<()> {
        index::take(&mut request)
    }

    fn replicate(&self, mut request: ReplicateRequest<'_, Self>) -> Result<()> {
        index::replicate(&mut request)
    }

    fn replicate_backward(&self, mut request: ReplicateRequest<'_, Self>) -> Result<()> {
        index::replicate_backward(&mut request)
    }
}

impl MatmulOps for Simple {
    fn grouped_matmul(&self, mut request: MatmulRequest<'_, Self>) -> Result<()> {
        matmul::grouped_matmul(&mut request)
    }

    fn weight_gradient(&self, mut request: WeightGradientRequest<'_, Self>) -> Result<()> {
        matmul::weight_gradient(&mut request)
    }

    fn bias_gradient(&self, mut request: BiasGradientRequest<'_, Self>) -> Result<()> {
        matmul::bias_gradient(&mut request)
    }

    /// Optional, like the next. Without it, only `moekit::dequantize` fails.
    fn dequantize(&self, mut request: DequantizeRequest<'_, Self>) -> Result<()> {
        quantized::dequantize(&mut request)
    }

    fn reorder_columns(&self, mut request: ReorderRequest<'_, Self>) -> Result<()> {
        quantized::reorder_columns(&mut request)
    }

    /// Optional too. It promises the next two, and `quantize_rows`.
    fn check_fp8(&self) -> Result<()> {
        Ok(())
    }

    fn scaled_matmul(&self, mut request: ScaledMatmulRequest<'_, Self>) -> Result<()> {
        fp8::scaled_matmul(&mut request)
    }

    fn quantize_weights(&self, mut request: QuantizeWeightsRequest<'_, Self>) -> Result<()> {
        fp8::quantize_weights(&mut request)
    }
}

impl ActivationOps for Simple {
    fn activate(&self, mut request: ActivateRequest<'_, Self>) -> Result<()> {
        activation::activate(&mut request)
    }

    fn activate_backward(&self, mut request: ActivateBackwardRequest<'_, Self>) -> Result<()> {
        activation::activate_backward(&mut request)
    }

    /// Optional, like the next. Without them, only a layer with a norm fails.
    fn rms_norm(&self, mut request: RmsNormRequest<'_, Self>) -> Result<()> {
        block_parts::rms_norm(&mut request)
    }

    fn rms_norm_backward(&self, mut request: RmsNormBackwardRequest<'_, Self>) -> Result<()> {
        block_parts::rms_norm_backward(&mut request)
    }
}

/// Both passes of the experts are composed from the ops above. Override them where fusing pays.
impl ExpertsOps for Simple {
    fn quantize_rows(&self, mut request: QuantizeRowsRequest<'_, Self>) -> Result<()> {
        fp8::quantize_rows(&mut request)
    }
}

/// Only sparse tensors need these.
impl SparseOps for Simple {
    fn sampled_matmul(&self, mut request: SampledMatmulRequest<'_, Self>) -> Result<()> {
        sparse::sampled_matmul(&mut request)
    }

    fn sparse_matmul(&self, mut request: SparseMatmulRequest<'_, Self>) -> Result<()> {
        sparse::sparse_matmul(&mut request)
    }

    fn sparse_softmax(&self, mut request: SoftmaxRequest<'_, Self>) -> Result<()> {
        sparse::sparse_softmax(&mut request)
    }

    fn sparse_softmax_backward(&self, mut request: SoftmaxBackwardRequest<'_, Self>) -> Result<()> {
        sparse::sparse_softmax_backward(&mut request)
    }

    fn move_entries(&self, mut request: MoveRequest<'_, Self>) -> Result<()> {
        sparse::move_entries(&mut request)
    }

    fn elementwise(&self, mut request: ElementwiseRequest<'_, Self>) -> Result<()> {
        sparse::elementwise(&mut request)
    }

    fn attention(&self, mut request: AttentionRequest<'_, Self>) -> Result<()> {
        attention::attention(&mut request)
    }

    fn attention_backward(&self, mut request: AttentionBackwardRequest<'_, Self>) -> Result<()> {
        attention::attention_backward(&mut request)
    }
}
