//! The grouped GEMM: the problem as the kernels take it, and the choice among them.

mod bias_gradient;
mod dequantize;
mod expand;
mod few_tokens;
mod formats;
mod fp8;
mod gemv;
mod gemv_combine;
mod low_rank;
mod quantized;
mod quantized_sm80;
mod reorder_columns;
mod repack;
#[cfg(test)]
mod samples;
mod simt;
mod sm80;
pub(super) mod sm90;
pub(crate) mod tensor_map;
mod unpack;
mod variant;

use std::ops::Range;

use moe_core::contract::{
    BiasGradientRequest, DequantizeRequest, Int8MatmulRequest, MAX_EXTENT, MatmulOps, MatmulRequest,
    QuantizeWeightsRequest, ReorderRequest, RepackRequest, Runs, ScaledMatmulRequest, UnpackRequest,
    WeightGradientRequest,
};
use moe_core::{Activation, DType, OutputMode, Packed, Result, View, Weights};

use crate::Cuda;
use crate::jit::{Program, cuda_struct, fixed_kernel, source};
use crate::ops::activation::{ActivationConstants, ActivationKind};
use crate::ops::arguments::{Arguments, GroupTable, Matrix, byte_stride};
use crate::ops::fp8::Order;
use crate::runtime::launch::blocks_for_warps;
use formats::StoredWeights;
pub(crate) use fp8::Start;
use low_rank::LowRankTerm;
pub(crate) use quantized::ClearCounters;
#[cfg(test)]
pub(super) use samples::programs;
#[cfg(test)]
pub(crate) use samples::quantized_tiles;
use variant::{Form, Variant};

/// The rows in a large tile, and its usual number of weight rows.
const TILE: usize = 128;
/// No kernel's tile has fewer rows, or fewer outputs.
const SMALLEST_TILE: [usize; 2] = [8, 16];

fixed_kernel!(ZeroGaps(Matrix, GroupTable, i32) = Program::new(source!("gemm/zero_gaps.cu"), c"zero_gaps"));

cuda_struct! {
    /// `GemmProblem` of gemm/problem.cuh, which explains the fields.
    pub(crate) struct Gemm {
        pub out: Matrix,
        pub x: Matrix,
        pub weights: Matrix,
        scales: Matrix,
        bias: Matrix,
        pub pre_activation: Matrix,
        x_scales: Matrix,
        out_scales: Matrix,
        pub group_stride: i64,
        scales_group_stride: i64,
        pub groups: GroupTable,
        pub pair_of_row: u64,
        pub activation: ActivationConstants,
        pub top_k: i32,
        pub inputs: i32,
        pub outputs: i32,
        pub height: i32,
        add: i32,
        rows_per_scale_log2: i32,
    }
}

/// A product, ready to queue. It writes only the rows that belong to a group.
#[derive(Clone, Copy)]
pub(crate) struct Product {
    pub problem: Gemm,
    variant: Variant,
    /// Of the output, the input and the weights.
    pub dtypes: [DType; 3],
    /// The height of the input, which may have a row for each token.
    source_rows: usize,
    /// Of an E4M3 input, and of E4M3 results.
    pub orders: [Order; 2],
    /// The two operands of an adapter's term, if the Hopper GEMM adds it.
    term_operands: Option<[tensor_map::Tensor; 2]>,
    /// The term, if a GEMM for quantised weights adds it.
    term: LowRankTerm,
}

impl Product {
    /// From views as they are stored, and their names.
    fn new(
        arguments: Arguments<'_>,
        form: Form,
        views: [(&str, View<'_, Cuda>); 3],
        runs: Runs<'_, Cuda>,
        local: Range<usize>,
    ) -> Result<Self> {
        let [out, x, weights] = views.map(|(_, view)| view);
        let [out_matrix, x_matrix, weights_matrix] = views.map(|(name, view)| arguments.matrix(name, view));
        let (groups, plan) = arguments.runs(runs, local)?;
        let problem = Gemm {
            out: out_matrix?,
            x: x_matrix?,
            weights: weights_matrix?,
            scales: Matrix::default(),
            bias: Matrix::default(),
            pre_activation: Matrix::default(),
            x_scales: Matrix::default(),
            out_scales: Matrix::default(),
            group_stride: byte_stride(if form == Form::WeightGradient { out } else { weights }, 0),
            scales_group_stride: 0,
            groups,
            pair_of_row: plan.pair_of_row,
            activation: ActivationConstants::default(),
            top_k: plan.top_k.max(1),
            inputs: x.shape()[1] as i32,
            outputs: out.shape()[out.shape().len() - 1] as i32,
            height: x.shape()[1] as i32,
            add: 0,
            rows_per_scale_log2: 0,
        };
        let variant = Variant {
            form,
            gathered: matches!(runs, Runs::Gathered(_)),
            extras: false,
            format: None,
            is_repacked: false,
            activation: ActivationKind::default(),
        };
        let dtypes = [out, x, weights].map(|view| view.dtype());
        let product = Self {
            problem,
            variant,
            dtypes,
            source_rows: x.shape()[0],
            orders: [Order::Plain; 2],
            term_operands: None,
            term: LowRankTerm::default(),
        };
        if product.max_tiles(SMALLEST_TILE[0], SMALLEST_TILE[1]) > MAX_EXTENT {
            return Err(arguments.unsupported("a product of 2^31 tiles"));
        }
        Ok(product)
    }

    /// Rows times weights, plus a bias if there is one.
    pub fn projection(
        arguments: Arguments<'_>,
        [out, x]: [View<'_, Cuda>; 2],
        weights: Weights<'_, Cuda>,
        bias: Option<View<'_, Cuda>>,
        runs: Runs<'_, Cuda>,
        local: Range<usize>,
    ) -> Result<Self> {
        let (stored, is_transposed) = match weights {
            Weights::Dense(weights) if is_transposed(weights) => (weights.transpose(1, 2)?, true),
            Weights::Dense(weights) => (weights, false),
            Weights::Packed(packed) => (packed.codes(), packed.is_transposed()),
            Weights::Repacked(repacked) => (repacked.bytes(), repacked.is_transposed()),
            _ => return Err(arguments.unsupported("these weights")),
        };
        let form = if is_transposed { Form::TransposedWeights } else { Form::Plain };
        let mut product =
            Self::new(arguments, form, [("out", out), ("x", x), ("weights", stored)], runs, local)?;
        if !matches!(weights, Weights::Dense(_)) {
            product.take_quantized(StoredWeights::new(arguments, weights)?);
        }
        product.problem.bias = arguments.optional("bias", bias)?;
        product.variant.extras = bias.is_some();
        Ok(product)
    }

    fn take_quantized(&mut self, stored: StoredWeights) {
        let problem = &mut self.problem;
        ([problem.weights, problem.scales], [problem.group_stride, problem.scales_group_stride]) =
            (stored.planes, stored.matrix_strides);
        problem.rows_per_scale_log2 = stored.rows_per_scale_log2;
        (self.variant.format, self.variant.is_repacked) = (Some(stored.format), stored.is_repacked);
    }

    /// Sends the results through `activation`, and saves them as they were before it in `pre_activation`.
    pub fn activated(
        mut self,
        arguments: Arguments<'_>,
        activation: Activation,
        pre_activation: Option<View<'_, Cuda>>,
    ) -> Result<Self> {
        (self.variant.activation, self.problem.activation) = ActivationKind::split(activation);
        self.problem.pre_activation = arguments.optional("pre_activation", pre_activation)?;
        Ok(self)
    }

    fn adding(mut self, add: bool) -> Self {
        self.problem.add = add.into();
        self.variant.extras |= add;
        self
    }

    /// An upper bound on the tiles of this size, since the groups' lengths stay on the device.
    pub fn max_tiles(&self, tile_rows: usize, tile_outputs: usize) -> usize {
        let Gemm { groups, outputs, height, .. } = self.problem;
        let (rows, groups) = (groups.rows as usize, groups.count as usize);
        let row_blocks = match self.variant.form {
            Form::WeightGradient => groups * (height as usize).div_ceil(tile_rows),
            _ => (rows + groups.min(rows) * (tile_rows - 1)) / tile_rows,
        };
        row_blocks.saturating_mul((outputs as usize).div_ceil(tile_outputs))
    }

    /// Wide tiles load the least for their work, but not if half of one is empty or they leave the card idle.
    fn fills_tiles_of(&self, weight_rows: usize, multiprocessors: usize) -> bool {
        let outputs = self.variant.outputs_of(weight_rows);
        self.problem.outputs as usize > outputs / 2
            && 4 * self.max_tiles(TILE, outputs) >= 3 * multiprocessors
    }

    /// Of a group, rounded up.
    fn mean_rows(&self) -> usize {
        (self.problem.groups.rows as usize).div_ceil(self.problem.groups.count.max(1) as usize)
    }

    fn suits_tensor_cores(&self, cuda: &Cuda) -> bool {
        let [_, element, weights] = self.dtypes;
        (self.variant.format.is_some() || element == weights)
            && element.size() == 2
            && cuda.context.target.features >= 80
    }

    pub fn launch(&self, cuda: &Cuda) -> Result<()> {
        if self.dtypes[1] == DType::F8E4M3 {
            return self.launch_fp8(cuda, Start::InTurn);
        }
        let (on_tensor_cores, on_hopper) = (self.suits_tensor_cores(cuda), self.can_run_on_hopper(cuda));
        let by_tma = on_hopper && self.variant.format.is_none();
        let has_term = self.term_operands.is_some() || self.term.rank > 0;
        if !has_term && !self.prefers_quantized_gemm(cuda) && self.suits_gemv(cuda, on_tensor_cores, by_tma) {
            return self.launch_gemv(cuda, on_tensor_cores);
        }
        if self.suits_quantized_gemm(cuda) {
            // SAFETY: that was just checked, and without wgmma it holds only for repacked weights.
            return unsafe {
                if cuda.context.target.has_wgmma() {
                    self.launch_quantized(cuda, None)
                } else {
                    self.launch_repacked(cuda)
                }
            };
        }
        if on_hopper {
            return self.launch_on_hopper(cuda);
        }
        if on_tensor_cores { self.launch_sm80(cuda) } else { self.launch_simt(cuda) }
    }
}

fn is_transposed(matrices: View<'_, Cuda>) -> bool {
    matches!(*matrices.layout().strides(), [_, 1, stride] if stride != 1)
}

impl Cuda {
    /// A grouped matmul for `op`. E4M3 rows come with their `scales`.
    fn multiply(
        &self,
        op: &'static str,
        request: MatmulRequest<'_, Self>,
        scales: Option<View<'_, Self>>,
    ) -> Result<()> {
        let MatmulRequest { out, x, weights, runs, local, bias, mode, .. } = request;
        let (arguments, has_gaps) = (self.arguments(op), !matches!(runs, Runs::Even { .. }));
        if !matches!(mode, OutputMode::Replace | OutputMode::ReplaceLocal | OutputMode::Add) {
            return Err(arguments.unsupported("this output mode"));
        }
        let product = Product::projection(arguments, [out.view(), x], weights, bias, runs, local)?
            .adding(mode == OutputMode::Add);
        let product = scales.map_or(Ok(product), |scales| product.scaled(arguments, scales))?;
        if !has_gaps || mode != OutputMode::Replace {
            return product.launch(self);
        }
        // Loaded first, so that a failure leaves the output untouched.
        self.load(ZeroGaps)?;
        product.launch(self)?;
        let Gemm { out, groups, outputs, .. } = product.problem;
        let blocks = blocks_for_warps(groups.rows as usize).min(2 * self.context.multiprocessors);
        // SAFETY: groups are in order and within the rows of `out`.
        unsafe { self.launch(ZeroGaps, blocks, (out, groups, outputs)) }
    }
}

impl MatmulOps for Cuda {
    fn grouped_matmul(&self, request: MatmulRequest<'_, Self>) -> Result<()> {
        let op = if matches!(request.runs, Runs::Even { .. }) { "linear" } else { "grouped_matmul" };
        self.multiply(op, request, None)
    }

    fn check_fp8(&self) -> Result<()> {
        super::fp8::check_card(self)
    }

    fn scaled_matmul(&self, request: ScaledMatmulRequest<'_, Self>) -> Result<()> {
        self.multiply("scaled_matmul", request.product, Some(request.scales))
    }

    fn check_int8(&self) -> Result<()> {
        Ok(())
    }

    fn int8_matmul(&self, request: Int8MatmulRequest<'_, Self>) -> Result<()> {
        request.in_floats(self, |out, x| super::int8::round(self, out.view(), x))
    }

    fn quantize_weights(&self, request: QuantizeWeightsRequest<'_, Self>) -> Result<()> {
        super::fp8::quantize_weights(self, request)
    }

    fn weight_gradient(&self, request: WeightGradientRequest<'_, Self>) -> Result<()> {
        let WeightGradientRequest { out, gradient, x, runs, local, add, .. } = request;
        let views = [("out", out.view()), ("gradient", gradient), ("x", x)];
        Product::new(self.arguments("weight_gradient"), Form::WeightGradient, views, runs, local)?
            .adding(add)
            .launch(self)
    }

    fn bias_gradient(&self, request: BiasGradientRequest<'_, Self>) -> Result<()> {
        bias_gradient::launch(self, request)
    }

    fn dequantize(&self, request: DequantizeRequest<'_, Self>) -> Result<()> {
        dequantize::launch(self, request)
    }

    fn repacked_bytes(&self, weights: Packed<'_, Self>) -> Option<usize> {
        repack::byte_count(self, weights)
    }

    fn repack(&self, request: RepackRequest<'_, Self>) -> Result<()> {
        repack::launch(self, request)
    }

    fn unpack(&self, request: UnpackRequest<'_, Self>) -> Result<()> {
        unpack::launch(self, request)
    }

    fn reorder_columns(&self, request: ReorderRequest<'_, Self>) -> Result<()> {
        reorder_columns::launch(self, request)
    }
}
