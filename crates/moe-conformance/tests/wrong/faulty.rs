//! The example back end with one fault planted in it: a change to a request before it runs, or to its result after.

use std::sync::atomic::{AtomicBool, Ordering};

use moe_core::contract::*;
use moe_core::*;
use moe_cpu::{Cpu, CpuBuffer};
use moe_sparse::contract::*;
use ndarray::{Array2, Axis};

use crate::faulty_fp8;
use crate::simple::host::*;
use crate::simple::{
    Simple, activation, attention, block_parts, fp8, index, losses, matmul, permute, quantized, routing,
    sparse,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    /// The method of this name stores 0.9 times its result, if that has this dtype.
    Shrunk(&'static str, DType),
    /// The same for `combine` in any dtype, which is the last step of the experts.
    ShrunkExperts,
    /// The same for a matmul with weights of this format, that are transposed or are not.
    ShrunkFormat(Packing, bool),
    HigherIdWinsTies,
    IdsCutTo32Bits,
    UnstablePlan,
    UnusedRowsUnwritten,
    DroppedPairsTimesZero,
    SumsInBf16,
    ScalesIgnored,
    StridesIgnored,
    WritesPastTheEnd,
    OperandsInTf32,
    LastInputSkipped,
    Irreproducible,
    NoF16,
    EndBitIgnored,
    ScalesLeftOutOfDots,
    NeverAdds,
    BiasGradientUnweighted,
    GeluGradientByTanh,
    ClampInTheWrongPlace,
    SoftCapsSwapped,
    SoftplusAsSigmoid,
    EpsilonIgnored,
    NanGradientDropped,
    LossGradientLost,
    PaddingCounted,
    LastEntriesDropped,
    SourcesIgnored,
    CausalByBlocks,
    DecodedToBf16,
    /// FP8 and int8 products read the floats that were quantised, if those were the tokens, or if they were not.
    Unquantized {
        tokens: bool,
    },
    InfinitySaturates,
    ScalesMayBeZero,
    TransposeUnwritten,
    NoFp8,
    /// FP8 products are summed with this many bits below the largest. Hopper's 13 are no fault.
    ShortSums(i32),
}

#[derive(Clone, Copy, Debug)]
pub struct Faulty(pub Fault);

/// Applies `change` to each element of `out`, which may be of any rank.
fn map_floats(out: &mut ViewMut<'_, Faulty>, change: impl Fn(f32) -> f32) -> Result<()> {
    let values = convert(&Cpu::new(), on_cpu(out.view()), DType::F32)?.to_vec::<f32>()?;
    let changed =
        Tensor::from_slice(&Cpu::new(), &Vec::from_iter(values.into_iter().map(change)), out.shape())?;
    convert_into(&Cpu::new(), on_cpu_mut(out.view_mut()), &changed)
}

fn shrink(out: &mut ViewMut<'_, Faulty>) -> Result<()> {
    match out.dtype().is_float() {
        true => map_floats(out, |value| 0.9 * value),
        false => store_integers(out, integers(out.view()).into_iter().map(|value| value - value / 10)),
    }
}

impl Faulty {
    fn finish(&self, method: &'static str, out: &mut ViewMut<'_, Self>) -> Result<()> {
        if self.0 == Fault::Shrunk(method, out.dtype()) { shrink(out) } else { Ok(()) }
    }

    fn tensor(&self, values: &Array2<f32>) -> Result<Tensor<Self>> {
        Tensor::from_slice(self, &Vec::from_iter(values.iter().copied()), values.shape())
    }

    /// A copy of the matrix `x` that `change` has spoiled, if that is this back end's `fault`.
    fn spoiled(
        &self,
        fault: Fault,
        x: View<'_, Self>,
        change: impl Fn(&mut Array2<f32>),
    ) -> Result<Option<Tensor<Self>>> {
        if self.0 != fault {
            return Ok(None);
        }
        let mut values = floats(x);
        change(&mut values);
        self.tensor(&values).map(Some)
    }
}

/// Methods whose only fault is [`Fault::Shrunk`].
macro_rules! shrinkable {
    ($($module:ident::$method:ident($request:ident $(, $name:ident: $type:ty)?) => $out:ident;)*) => {$(
        fn $method(&self, mut request: $request<'_, Self> $(, $name: $type)?) -> Result<()> {
            $module::$method(&mut request $(, $name)?)?;
            self.finish(stringify!($method), &mut request.$out)
        }
    )*};
}

impl Device for Faulty {
    type Memory = [u8];
    type Buffer = CpuBuffer;

    fn description(&self) -> String {
        format!("{:?}", self.0)
    }

    fn allocate_zeroed(&self, bytes: usize) -> Result<CpuBuffer> {
        Simple.allocate_zeroed(bytes)
    }

    fn write(&self, memory: &mut [u8], offset: usize, bytes: &[u8]) -> Result<()> {
        Simple.write(memory, offset, bytes)
    }

    fn read(&self, memory: &[u8], offset: usize, bytes: &mut [u8]) -> Result<()> {
        Simple.read(memory, offset, bytes)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}

impl RoutingOps for Faulty {
    shrinkable! {
        routing::limit_sequences(SequencesRequest) => out;
        routing::groups(GroupsRequest) => lengths;
        block_parts::weigh_choices(WeighChoicesRequest) => weights;
    }

    fn top_k(&self, request: TopKRequest<'_, Self>) -> Result<()> {
        let tilted = self.spoiled(Fault::HigherIdWinsTies, request.logits, |logits| {
            logits.indexed_iter_mut().for_each(|((_, expert), logit)| *logit += 1e-30 * expert as f32)
        })?;
        let mut request: TopKRequest<'_, Self> = request;
        request.logits = tilted.as_ref().map_or(request.logits, Tensor::view);
        if (self.0, request.rule.score) == (Fault::SoftplusAsSigmoid, Score::SqrtSoftplus) {
            request.rule.score = Score::Sigmoid;
        }
        routing::top_k(&mut request)?;
        self.finish("top_k", &mut request.weights)
    }

    fn top_k_backward(&self, mut request: TopKBackwardRequest<'_, Self>) -> Result<()> {
        request.base = request.base.filter(|_| self.0 != Fault::LossGradientLost);
        routing::top_k_backward(&mut request)?;
        self.finish("top_k_backward", &mut request.out)
    }

    fn plan_scratch_length(&self, _pairs: usize, _experts: usize) -> usize {
        0
    }

    fn plan(&self, request: PlanRequest<'_, Self>) -> Result<()> {
        let cut;
        let mut request: PlanRequest<'_, Self> = request;
        if let (Fault::IdsCutTo32Bits, &Choices::Ids(ids)) = (self.0, &request.choices) {
            cut = Tensor::from_slice(
                self,
                &Vec::from_iter(integers(ids).iter().map(|&id| id as i32)),
                ids.shape(),
            )?;
            request.choices = Choices::Ids(cut.view());
        }
        routing::plan(&mut request)?;
        let out = &mut request.out;
        if self.0 == Fault::UnstablePlan {
            let mut pairs = integers(out.pair_of_row.view());
            for (start, length) in integers(out.starts.view()).into_iter().zip(integers(out.lengths.view())) {
                pairs[start as usize..][..length as usize].reverse();
            }
            store_integers(&mut out.pair_of_row, pairs)?;
        }
        self.finish("plan", &mut out.counts)
    }
}

impl LossOps for Faulty {
    shrinkable! { losses::losses_backward(LossesBackwardRequest) => out; }

    fn losses_scratch(&self, experts: usize) -> Result<Vec<Layout>> {
        Simple.losses_scratch(experts)
    }

    fn losses(&self, mut request: LossesRequest<'_, Self>) -> Result<()> {
        request.tokens.mask = request.tokens.mask.filter(|_| self.0 != Fault::PaddingCounted);
        losses::losses(&mut request)?;
        self.finish("losses", &mut request.losses)
    }
}

impl PermuteOps for Faulty {
    shrinkable! { permute::scales(ScalesRequest) => out; }

    fn convert(&self, mut request: ConvertRequest<'_, Self>) -> Result<()> {
        let x = request.x.values;
        if self.0 == Fault::StridesIgnored {
            let layout = Layout::strided(x.dtype(), x.shape(), &[x.shape()[1], 1], x.layout().byte_offset())?;
            request.x.values = View::new(x.memory(), layout)?;
        }
        request.x.scales = request.x.scales.filter(|_| self.0 != Fault::ScalesIgnored);
        permute::convert(&mut request)?;
        self.finish("convert", &mut request.out.values)
    }

    fn gather(&self, mut request: PermuteRequest<'_, Self>) -> Result<()> {
        let keeps_old = self.0 == Fault::UnusedRowsUnwritten && request.out.values.dtype().is_float();
        let old = keeps_old.then(|| floats(request.out.values.view()));
        permute::gather(&mut request)?;
        if let Some(mut rows) = old {
            let new = floats(request.out.values.view());
            for (row, _) in
                integers(request.routing.pair_of_row()).iter().enumerate().filter(|(_, pair)| **pair >= 0)
            {
                rows.row_mut(row).assign(&new.row(row));
            }
            store(&mut request.out.values, &rows)?;
        }
        self.finish("gather", &mut request.out.values)
    }

    fn combine(&self, mut request: PermuteRequest<'_, Self>) -> Result<()> {
        request.add &= self.0 != Fault::NeverAdds;
        permute::combine(&mut request)?;
        let out = &mut request.out.values;
        match self.0 {
            Fault::DroppedPairsTimesZero if request.routing.rows() > 0 => {
                let (mut sums, rows) = (floats(out.view()), floats(request.x.values));
                let row_of_pair = integer_matrix(request.routing.row_of_pair());
                for ((token, _), _) in row_of_pair.indexed_iter().filter(|&(_, &row)| row < 0) {
                    sums.row_mut(token).scaled_add(0.0, &rows.row(rows.nrows() - 1));
                }
                store(out, &sums)
            }
            Fault::SumsInBf16 => map_floats(out, |sum| bf16::from_f32(sum).to_f32()),
            Fault::ShrunkExperts => shrink(out),
            _ => self.finish("combine", out),
        }
    }

    fn pair_dot(&self, mut request: PairDotRequest<'_, Self>) -> Result<()> {
        request.rows.scales = request.rows.scales.filter(|_| self.0 != Fault::ScalesLeftOutOfDots);
        permute::pair_dot(&mut request)?;
        self.finish("pair_dot", &mut request.out)
    }
}

impl IndexOps for Faulty {
    shrinkable! {
        index::histogram(IntegerRequest) => out;
        index::cumsum(IntegerRequest, inclusive: bool) => out;
        index::round_up(IntegerRequest, multiple: i64) => out;
        index::take(TakeRequest) => out;
        index::replicate(ReplicateRequest) => out;
        index::replicate_backward(ReplicateRequest) => out;
    }

    fn sort_scratch(&self, dtype: DType, length: usize) -> Result<Vec<Layout>> {
        Simple.sort_scratch(dtype, length)
    }

    fn sort(&self, mut request: SortRequest<'_, Self>) -> Result<()> {
        if self.0 == Fault::EndBitIgnored {
            request.bits = 8 * request.keys.dtype().size() as u32;
        }
        index::sort(&mut request)?;
        self.finish("sort", &mut request.sorted)
    }
}

impl MatmulOps for Faulty {
    shrinkable! {
        quantized::dequantize(DequantizeRequest) => out;
        quantized::reorder_columns(ReorderRequest) => out;
    }

    fn check_fp8(&self) -> Result<()> {
        if self.0 == Fault::NoFp8 { Err(Error::new(ErrorKind::Unsupported, "fp8", "no FP8")) } else { Ok(()) }
    }

    fn scaled_matmul(&self, mut request: ScaledMatmulRequest<'_, Self>) -> Result<()> {
        faulty_fp8::scaled_matmul(self.0, &mut request)?;
        self.finish("scaled_matmul", &mut request.product.out)
    }

    fn check_int8(&self) -> Result<()> {
        Ok(())
    }

    fn int8_matmul(&self, request: Int8MatmulRequest<'_, Self>) -> Result<()> {
        let tokens = matches!(request.product.runs, Runs::Gathered(_));
        request.in_floats(self, |mut out, x| {
            let mut x = floats(x);
            if self.0 == Fault::InfinitySaturates {
                x.mapv_inplace(|value| value.clamp(-1e6, 1e6));
            }
            let is_skipped = self.0 == Fault::Unquantized { tokens };
            store(&mut out, &if is_skipped { x } else { moe_cpu::reference::round_to_int8(x.view()) })?;
            self.finish("int8_matmul", &mut out)
        })
    }

    fn quantize_weights(&self, mut request: QuantizeWeightsRequest<'_, Self>) -> Result<()> {
        request.transposed.take_if(|_| self.0 == Fault::TransposeUnwritten);
        fp8::quantize_weights(&mut request)?;
        self.finish("quantize_weights", &mut request.codes)?;
        self.finish("quantize_weights", &mut request.scales)
    }

    fn grouped_matmul(&self, request: MatmulRequest<'_, Self>) -> Result<()> {
        static ODD_CALL: AtomicBool = AtomicBool::new(false);
        if self.0 == Fault::NoF16 && request.x.dtype() == DType::F16 {
            return Err(Error::new(ErrorKind::Unsupported, "grouped_matmul", "no f16"));
        }
        let x = [
            self.spoiled(Fault::OperandsInTf32, request.x, |x| {
                x.mapv_inplace(|value| f32::from_bits(value.to_bits().wrapping_add(0x1000) & !0x1fff))
            })?,
            self.spoiled(Fault::LastInputSkipped, request.x, |x| {
                x.axis_iter_mut(Axis(1)).last().into_iter().for_each(|mut column| column.fill(0.0))
            })?,
            self.spoiled(Fault::Irreproducible, request.x, |x| {
                if ODD_CALL.fetch_xor(true, Ordering::Relaxed) {
                    x.mapv_inplace(f32::next_up);
                }
            })?,
        ];
        let mut decoded;
        let mut request: MatmulRequest<'_, Self> = request;
        request.x = x.iter().flatten().next().map_or(request.x, Tensor::view);
        let mut is_shrunk = false;
        if let Weights::Packed(packed) = request.weights {
            is_shrunk = self.0 == Fault::ShrunkFormat(packed.packing(), packed.is_transposed());
            if self.0 == Fault::DecodedToBf16 {
                let shape = [request.local.len(), request.out.shape()[1], request.x.shape()[1]];
                decoded = Tensor::empty(self, DType::BF16, &shape)?;
                for group in 0..shape[0] {
                    store(&mut decoded.view_mut().select(group)?, &matmul::matrix(request.weights, group)?)?;
                }
                request.weights = Weights::Dense(decoded.view());
            }
        }
        if self.0 == Fault::NeverAdds && request.mode == moe_core::OutputMode::Add {
            request.mode = moe_core::OutputMode::ReplaceLocal;
        }
        matmul::grouped_matmul(&mut request)?;
        if is_shrunk { shrink(&mut request.out) } else { self.finish("grouped_matmul", &mut request.out) }
    }

    fn weight_gradient(&self, mut request: WeightGradientRequest<'_, Self>) -> Result<()> {
        request.add &= self.0 != Fault::NeverAdds;
        matmul::weight_gradient(&mut request)?;
        self.finish("weight_gradient", &mut request.out)
    }

    fn bias_gradient(&self, mut request: BiasGradientRequest<'_, Self>) -> Result<()> {
        request.weights = request.weights.filter(|_| self.0 != Fault::BiasGradientUnweighted);
        matmul::bias_gradient(&mut request)?;
        self.finish("bias_gradient", &mut request.out)
    }
}

impl ActivationOps for Faulty {
    shrinkable! { block_parts::rms_norm(RmsNormRequest) => out; }

    fn rms_norm_backward(&self, mut request: RmsNormBackwardRequest<'_, Self>) -> Result<()> {
        request.add &= self.0 != Fault::NeverAdds;
        if self.0 == Fault::EpsilonIgnored {
            request.norm.epsilon = 0.0;
        }
        block_parts::rms_norm_backward(&mut request)?;
        request.weight_terms.iter_mut().try_for_each(|out| self.finish("weight_terms", out))?;
        request.out.iter_mut().try_for_each(|out| self.finish("rms_norm_backward", out))
    }

    fn activate(&self, mut request: ActivateRequest<'_, Self>) -> Result<()> {
        use Activation::{PostClampedSwiGlu, PreClampedSwiGlu, SoftCappedSwiGlu};
        request.activation = match (self.0, request.activation) {
            (Fault::ClampInTheWrongPlace, PostClampedSwiGlu { limit }) => PreClampedSwiGlu { limit },
            (Fault::SoftCapsSwapped, SoftCappedSwiGlu { gate_cap, up_cap }) => {
                SoftCappedSwiGlu { gate_cap: up_cap, up_cap: gate_cap }
            }
            (_, activation) => activation,
        };
        activation::activate(&mut request)?;
        self.finish("activate", &mut request.out)?;
        if self.0 == Fault::WritesPastTheEnd {
            request.out.into_memory().last_mut().into_iter().for_each(|byte| *byte = 0);
        }
        Ok(())
    }

    fn activate_backward(&self, mut request: ActivateBackwardRequest<'_, Self>) -> Result<()> {
        if (self.0, request.activation) == (Fault::GeluGradientByTanh, Activation::Gelu) {
            request.activation = Activation::GeluTanh;
        }
        activation::activate_backward(&mut request)?;
        if self.0 == Fault::NanGradientDropped {
            map_floats(&mut request.out, |gradient| if gradient.is_nan() { 0.0 } else { gradient })?;
        }
        if let Some(out) = request.routed.as_mut().and_then(|routed| routed.weights_gradient.as_mut()) {
            self.finish("weights_gradient", out)?;
        }
        self.finish("activate_backward", &mut request.out)
    }
}

impl ExpertsOps for Faulty {
    fn quantize_rows(&self, mut request: QuantizeRowsRequest<'_, Self>) -> Result<()> {
        faulty_fp8::quantize_rows(self.0, &mut request)?;
        self.finish("quantize_rows", &mut request.scales)
    }

    /// The example never does, so half of the cases here try it.
    fn gathers_beforehand(&self, shape: ExpertsShape) -> bool {
        shape.hidden.is_multiple_of(2)
    }
}

impl SparseOps for Faulty {
    shrinkable! {
        sparse::sparse_softmax_backward(SoftmaxBackwardRequest) => out;
        sparse::move_entries(MoveRequest) => out;
        sparse::elementwise(ElementwiseRequest) => out;
    }

    fn sampled_matmul(&self, mut request: SampledMatmulRequest<'_, Self>) -> Result<()> {
        self.drop_last_entries(&mut request.index)?;
        sparse::sampled_matmul(&mut request)?;
        self.finish("sampled_matmul", &mut request.out)
    }

    fn sparse_matmul(&self, mut request: SparseMatmulRequest<'_, Self>) -> Result<()> {
        self.drop_last_entries(&mut request.index)?;
        request.sources = request.sources.filter(|_| self.0 != Fault::SourcesIgnored);
        sparse::sparse_matmul(&mut request)?;
        self.finish("sparse_matmul", &mut request.out)
    }

    fn sparse_softmax(&self, mut request: SoftmaxRequest<'_, Self>) -> Result<()> {
        // A causal pattern has no blocks above the diagonal, so this masks whole blocks only.
        request.causal &= self.0 != Fault::CausalByBlocks;
        sparse::sparse_softmax(&mut request)?;
        self.finish("sparse_softmax", &mut request.out)
    }

    fn attention(&self, mut request: AttentionRequest<'_, Self>) -> Result<()> {
        request.inputs.causal &= self.0 != Fault::CausalByBlocks;
        attention::attention(&mut request)?;
        self.finish("log_sum_exp", &mut request.log_sum_exp)?;
        self.finish("attention", &mut request.out)
    }

    fn attention_backward(&self, mut request: AttentionBackwardRequest<'_, Self>) -> Result<()> {
        attention::attention_backward(&mut request)?;
        self.finish("grad_queries", &mut request.grad_queries)?;
        self.finish("grad_keys", &mut request.grad_keys)?;
        self.finish("grad_values", &mut request.grad_values)
    }
}

impl Faulty {
    fn drop_last_entries(&self, index: &mut Index<'_, Self>) -> Result<()> {
        if self.0 == Fault::LastEntriesDropped {
            index.lines = index.lines.narrow(0, 0, index.lines.shape()[0] / 4 * 4)?;
        }
        Ok(())
    }
}
