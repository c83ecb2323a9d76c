//! The contract of the expert MLP and its gradients.

use super::{
    ActivateBackwardRequest, ActivationOps, Device, LoraActivationRequest, LoraGradientRequest,
    LoraMatmulRequest, MatmulOps, PermuteOps, QuantizeRowsRequest, RoutedRows, Runs,
};
use crate::experts::composed;
use crate::experts::multiplier::Multiplier;
use crate::{
    Activation, ActivationFormat, DType, Error, ErrorKind, Experts, Layout, Result, Routing, View, ViewMut,
    Weights,
};

/// The experts of a layer. An empty `impl` works: each method is composed from the primitive ops. To fuse steps,
/// override a method together with its scratch.
///
/// Scratch must not shrink as rows are added.
pub trait ExpertsOps: PermuteOps + MatmulOps + ActivationOps {
    /// The scratch that [`experts`](Self::experts) will be given.
    fn experts_scratch(&self, shape: ExpertsShape) -> Result<Vec<Layout>> {
        composed::forward_scratch(shape)
    }

    /// See [`experts_into`](crate::experts_into).
    fn experts(&self, request: ExpertsRequest<'_, Self>) -> Result<()> {
        composed::forward(self, request, Multiplier::plain())
    }

    /// Whether [`experts`](Self::experts) takes a first projection that is a [`Composite`](crate::Composite) of these
    /// halves. If not, the core composes that pass from the primitive ops, as it always does the backward pass.
    fn fuses_halves(&self, _halves: [Weights<'_, Self>; 2]) -> bool {
        false
    }

    /// Whether [`experts_backward`](Self::experts_backward) should copy tokens into the order of the rows, for its
    /// products to read. It must not turn false as rows are added.
    fn gathers_beforehand(&self, _shape: ExpertsShape) -> bool {
        false
    }

    /// The scratch that [`experts_backward`](Self::experts_backward) will be given. Its buffers are shared, in
    /// order, with those of the forward pass.
    fn experts_backward_scratch(&self, shape: ExpertsShape) -> Result<Vec<Layout>> {
        composed::backward_scratch(self, shape)
    }

    /// See [`ExpertsPass::backward_into`](crate::ExpertsPass::backward_into).
    fn experts_backward(&self, request: ExpertsBackwardRequest<'_, Self>) -> Result<()> {
        composed::backward(self, request, Multiplier::plain())
    }

    /// The first step of [`experts_backward`](Self::experts_backward): back through the second projection and the
    /// activation. Override it to do both at once.
    fn pre_activation_gradient(&self, request: PreActivationGradientRequest<'_, Self>) -> Result<()> {
        request.in_two_steps(self)
    }

    /// A product of a [`LoraPass`](crate::LoraPass) plus its low-rank term. Override it to sum both in one kernel, as
    /// more steps of the same reduction.
    fn lora_matmul(&self, request: LoraMatmulRequest<'_, Self>) -> Result<()> {
        request.in_steps(self)
    }

    /// [`lora_matmul`](Self::lora_matmul) for the first projection, and then the activation.
    fn lora_activation(&self, request: LoraActivationRequest<'_, Self>) -> Result<()> {
        request.in_steps(self)
    }

    /// [`pre_activation_gradient`](Self::pre_activation_gradient) with a low-rank term in its product.
    fn lora_pre_activation_gradient(&self, request: LoraGradientRequest<'_, Self>) -> Result<()> {
        request.in_steps(self)
    }

    /// The scratch that [`fp8_experts`](Self::fp8_experts) will be given.
    fn fp8_experts_scratch(&self, shape: ExpertsShape) -> Result<Vec<Layout>> {
        composed::quantized_forward_scratch(shape, ActivationFormat::Fp8)
    }

    /// [`experts`](Self::experts) with [FP8 activations](crate::ActivationFormat::Fp8). Both projections are weights
    /// that [`scaled_matmul`](MatmulOps::scaled_matmul) takes: in training, they are the FP8 copies.
    ///
    /// A fused kernel may multiply the activation by the reciprocal of its scale, instead of dividing. For long groups
    /// it may also round an MXFP4 weight by 2^-16 of the largest scale in its whole row.
    fn fp8_experts(&self, request: ExpertsRequest<'_, Self>) -> Result<()> {
        composed::quantized_forward(self, request)
    }

    /// The scratch that [`int8_experts`](Self::int8_experts) will be given.
    fn int8_experts_scratch(&self, shape: ExpertsShape) -> Result<Vec<Layout>> {
        composed::quantized_forward_scratch(shape, ActivationFormat::Int8)
    }

    /// [`experts`](Self::experts) with [int8 activations](crate::ActivationFormat::Int8). Both projections are weights
    /// that [`int8_matmul`](MatmulOps::int8_matmul) takes, or halves of those that this back end
    /// [fuses](Self::fuses_halves).
    fn int8_experts(&self, request: ExpertsRequest<'_, Self>) -> Result<()> {
        composed::quantized_forward(self, request)
    }

    /// Rows in E4M3, as [`quantize`](crate::quantize) gives them by [blocks](crate::Granularity::RowBlocks), except
    /// that infinity becomes NaN.
    fn quantize_rows(&self, request: QuantizeRowsRequest<'_, Self>) -> Result<()> {
        let _ = request;
        Err(Error::new(ErrorKind::Unsupported, "quantize_rows", "this back end does not have it"))
    }

    /// [`activate_backward`](ActivationOps::activate_backward), and [`quantize_rows`](Self::quantize_rows) of its
    /// rounded result into `values` and `scales`. Unused rows of those may hold anything.
    fn activate_backward_quantized(
        &self,
        request: ActivateBackwardRequest<'_, Self>,
        values: ViewMut<'_, Self>,
        scales: ViewMut<'_, Self>,
    ) -> Result<()> {
        let ActivateBackwardRequest { mut out, gradient, x, activation, routed } = request;
        self.activate_backward(ActivateBackwardRequest {
            out: out.view_mut(),
            gradient,
            x,
            activation,
            routed,
        })?;
        self.quantize_rows(QuantizeRowsRequest { values, scales, x: out.view() })
    }
}

/// The sizes that decide the scratch of [`ExpertsOps`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ExpertsShape {
    /// The routing's rows.
    pub rows: usize,
    /// `T`. Scratch must not shrink as tokens are added either.
    pub tokens: usize,
    /// `H`.
    pub hidden: usize,
    /// `I`.
    pub width: usize,
    /// The width of the pre-activation: `2I` if the activation is gated, or else `I`.
    pub projected: usize,
    /// The dtype of the tokens.
    pub dtype: DType,
}

impl ExpertsShape {
    /// A matrix in the tokens' dtype with a row for each of the routing's. Rows start on 16 bytes.
    pub fn rows_of(&self, columns: usize) -> Result<Layout> {
        Layout::padded(self.dtype, self.rows, columns)
    }

    /// The codes and the scales of the tokens in FP8. Rows of codes start on 16 bytes.
    pub fn fp8_tokens(&self) -> Result<[Layout; 2]> {
        Layout::fp8(self.tokens, self.hidden)
    }

    /// The same for a matrix with a row for each of the routing's.
    pub fn fp8_rows_of(&self, columns: usize) -> Result<[Layout; 2]> {
        Layout::fp8(self.rows, columns)
    }
}

/// What both passes of the experts read. All floats are f32, f16 or bf16.
#[non_exhaustive]
pub struct ExpertsInputs<'a, B: Device> {
    /// `[T, H]`.
    pub x: View<'a, B>,
    /// The MLPs, one for each group of the routing.
    pub experts: &'a Experts<'a, B>,
    /// `[T, K]`.
    pub weights: View<'a, B>,
    /// The plan.
    pub routing: &'a Routing<B>,
}

impl<B: Device> Clone for ExpertsInputs<'_, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Device> Copy for ExpertsInputs<'_, B> {}

/// The arguments of [`ExpertsOps::experts`].
#[non_exhaustive]
pub struct ExpertsRequest<'a, B: Device> {
    /// Output: `[T, H]`.
    pub out: ViewMut<'a, B>,
    /// Whether the result is added to the old values of `out`.
    pub add: bool,
    /// Output: the first projection with its bias, in the dtype of the tokens. Unused rows may be left as they are.
    pub pre_activation: Option<ViewMut<'a, B>>,
    /// The inputs.
    pub inputs: ExpertsInputs<'a, B>,
    /// One view for each layout of [`ExpertsOps::experts_scratch`], with arbitrary contents.
    pub scratch: Vec<ViewMut<'a, B>>,
}

/// The arguments of [`ExpertsOps::experts_backward`].
#[non_exhaustive]
pub struct ExpertsBackwardRequest<'a, B: Device> {
    /// The outputs.
    pub gradients: ExpertsGradients<'a, B>,
    /// `[T, H]`, the gradient of the forward pass's result.
    pub gradient: View<'a, B>,
    /// As the forward pass left it.
    pub pre_activation: View<'a, B>,
    /// Those of the forward pass.
    pub inputs: ExpertsInputs<'a, B>,
    /// One view for each layout of [`ExpertsOps::experts_backward_scratch`], with arbitrary contents.
    pub scratch: Vec<ViewMut<'a, B>>,
}

/// The arguments of [`ExpertsOps::pre_activation_gradient`].
#[non_exhaustive]
pub struct PreActivationGradientRequest<'a, B: Device> {
    /// Output: in the shape and dtype of `pre_activation`, with rows that start on 16 bytes.
    pub out: ViewMut<'a, B>,
    /// The gradient of the forward pass's result: `[T, H]` if `runs` gathers it, or else `[rows, H]`.
    pub gradient: View<'a, B>,
    /// The groups of the routing.
    pub runs: Runs<'a, B>,
    /// The second projection, transposed: `[E, I, H]`.
    pub down: Weights<'a, B>,
    /// As the forward pass left it.
    pub pre_activation: View<'a, B>,
    /// The function.
    pub activation: Activation,
    /// The routing weights, and the outputs that depend on them.
    pub routed: RoutedRows<'a, B>,
    /// `[rows, I]` in the dtype of `out`, with rows that start on 16 bytes.
    pub scratch: ViewMut<'a, B>,
}

/// The gradients that are wanted, each in the shape of what it belongs to.
#[non_exhaustive]
pub struct ExpertsGradients<'a, B: Device> {
    /// Of the tokens.
    pub x: Option<ViewMut<'a, B>>,
    /// Of the routing weights.
    pub weights: Option<ViewMut<'a, B>>,
    /// Of the first projection.
    pub gate_up: Option<ViewMut<'a, B>>,
    /// Of its bias.
    pub gate_up_bias: Option<ViewMut<'a, B>>,
    /// Of the second projection.
    pub down: Option<ViewMut<'a, B>>,
    /// Of its bias.
    pub down_bias: Option<ViewMut<'a, B>>,
    /// Whether those of the projections and biases are added to the old values.
    pub add: bool,
    /// Whether that of the tokens is.
    pub add_to_x: bool,
}
