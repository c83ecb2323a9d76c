//! The expert MLP and its gradients, composed from the primitives unless a back end fuses them.

use super::{
    ActivateBackwardRequest, ActivateRequest, ActivationOps, BiasGradientRequest, ConvertRequest, Device,
    MatmulOps, MatmulRequest, PermuteOps, PermuteRequest, RoutedRows, Runs, WeightGradientRequest,
};
use crate::{Activation, DType, Error, Experts, Layout, Result, Routing, View, ViewMut, Weights};

/// The experts of a layer. An empty `impl` works; to fuse steps, override a method together with its scratch.
///
/// Scratch must not shrink as rows are added.
pub trait ExpertsOps: PermuteOps + MatmulOps + ActivationOps {
    /// The scratch that [`experts`](Self::experts) will be given.
    fn experts_scratch(&self, shape: ExpertsShape) -> Result<Vec<Layout>> {
        // The pre-activation stays f32, as it does in a fused kernel's registers.
        let projected = Layout::padded(DType::F32, shape.rows, shape.projected)?;
        Ok(vec![shape.rows_of(shape.width)?, shape.rows_of(shape.hidden)?, projected])
    }

    /// See [`experts_into`](crate::experts_into).
    fn experts(&self, request: ExpertsRequest<'_, Self>) -> Result<()> {
        let ExpertsRequest { out, add, pre_activation, inputs, mut scratch } = request;
        let ExpertsInputs { x, experts, weights, routing } = inputs;
        let [activated, results, projected] = scratch.as_mut_slice() else { return Err(foreign_scratch()) };
        let first = MatmulRequest::new(projected.into(), x, experts.gate_up(), Runs::Gathered(routing));
        self.grouped_matmul(MatmulRequest { bias: experts.gate_up_bias(), ..first })?;
        if let Some(out) = pre_activation {
            self.convert(ConvertRequest { out: out.into(), x: projected.view().into() })?;
        }
        let activation = experts.activation();
        self.activate(ActivateRequest { out: activated.into(), x: projected.view(), activation })?;
        let second = MatmulRequest::new(
            results.into(),
            activated.view(),
            experts.down(),
            Runs::Groups(routing.groups()),
        );
        self.grouped_matmul(MatmulRequest { bias: experts.down_bias(), ..second })?;
        self.combine(PermuteRequest {
            add,
            ..PermuteRequest::new(out, results.view(), Some(weights), routing)
        })
    }

    /// Whether [`experts_backward`](Self::experts_backward) should copy tokens into the order of the rows, for its
    /// products to read. It must not turn false as rows are added.
    fn gathers_beforehand(&self, _shape: ExpertsShape) -> bool {
        false
    }

    /// The scratch that [`experts_backward`](Self::experts_backward) will be given. Its buffers are shared, in
    /// order, with those of the forward pass.
    fn experts_backward_scratch(&self, shape: ExpertsShape) -> Result<Vec<Layout>> {
        let sorted = if self.gathers_beforehand(shape) { shape.hidden } else { 0 };
        let mut layouts = [shape.width, shape.width.max(shape.hidden), shape.projected, sorted]
            .map(|columns| shape.rows_of(columns))
            .into_iter()
            .collect::<Result<Vec<_>>>()?;
        layouts.push(Layout::contiguous(DType::F32, &[shape.rows, 1])?);
        Ok(layouts)
    }

    /// See [`ExpertsPass::backward_into`](crate::ExpertsPass::backward_into).
    ///
    /// The routing weight is applied after the gradient has gone back through `down`. A weight's own gradient is
    /// then a dot product with the activation, so the experts' outputs are never needed. The method is SonicMoE's.
    fn experts_backward(&self, request: ExpertsBackwardRequest<'_, Self>) -> Result<()> {
        let ExpertsBackwardRequest { mut gradients, gradient, pre_activation, inputs, mut scratch } = request;
        let (ExpertsInputs { x, experts, weights, routing }, add) = (inputs, gradients.add);
        let [weighted, shared, projected, sorted, offsets] = scratch.as_mut_slice() else {
            return Err(foreign_scratch());
        };
        let (gathered, groups) = (Runs::Gathered(routing), Runs::Groups(routing.groups()));

        // An expert's output holds its bias, so a routing weight's gradient holds `dot(bias, gradient)`.
        let bias = experts.down_bias().filter(|_| gradients.weights.is_some());
        if let Some(bias) = bias {
            let columns = bias.broadcast(&[1, experts.count(), experts.hidden()])?.transpose(0, 1)?;
            self.grouped_matmul(MatmulRequest::new(
                offsets.into(),
                gradient,
                Weights::Dense(columns),
                gathered,
            ))?;
        }
        let (gradient_rows, runs) = rows_of(self, sorted, gradient, routing)?;
        self.pre_activation_gradient(PreActivationGradientRequest {
            out: projected.into(),
            gradient: gradient_rows,
            runs,
            down: experts.down().transpose()?,
            pre_activation,
            activation: experts.activation(),
            routed: RoutedRows {
                routing,
                weights,
                weighted: gradients.down.is_some().then(|| weighted.view_mut()),
                weights_gradient: gradients.weights.as_mut().map(ViewMut::view_mut),
                offsets: bias.map(|_| offsets.view()),
            },
            scratch: packed(shared, experts.width())?,
        })?;

        let projected = projected.view();
        if let Some(out) = gradients.down {
            self.weight_gradient(WeightGradientRequest::new(
                out,
                [gradient_rows, weighted.view()],
                runs,
                add,
            ))?;
        }
        if let Some(out) = gradients.down_bias {
            let request = BiasGradientRequest::new(out, gradient, gathered, add);
            self.bias_gradient(BiasGradientRequest { weights: Some(weights), ..request })?;
        }
        if let Some(out) = gradients.gate_up {
            let (x, runs) = rows_of(self, sorted, x, routing)?;
            // Only the first operand can be gathered, so this product is taken transposed.
            self.weight_gradient(WeightGradientRequest::new(
                out.transpose(1, 2)?,
                [x, projected],
                runs,
                add,
            ))?;
        }
        if let Some(out) = gradients.gate_up_bias {
            self.bias_gradient(BiasGradientRequest::new(out, projected, groups, add))?;
        }
        let Some(out) = gradients.x else { return Ok(()) };
        let mut rows = packed(shared, experts.hidden())?;
        self.grouped_matmul(MatmulRequest::new(
            rows.view_mut(),
            projected,
            experts.gate_up().transpose()?,
            groups,
        ))?;
        self.combine(PermuteRequest {
            add: gradients.add_to_x,
            ..PermuteRequest::new(out, rows.view(), None, routing)
        })
    }

    /// The first step of [`experts_backward`](Self::experts_backward): back through the second projection and the
    /// activation. Override it to do both at once.
    fn pre_activation_gradient(&self, request: PreActivationGradientRequest<'_, Self>) -> Result<()> {
        request.in_two_steps(self)
    }
}

/// `tokens` as a product's operand: gathered into `sorted` if that has room for them, or else left to the product.
fn rows_of<'a, B: PermuteOps>(
    device: &B,
    sorted: &'a mut ViewMut<'_, B>,
    tokens: View<'a, B>,
    routing: &'a Routing<B>,
) -> Result<(View<'a, B>, Runs<'a, B>)> {
    if sorted.shape()[1] == 0 || sorted.dtype() != tokens.dtype() {
        return Ok((tokens, Runs::Gathered(routing)));
    }
    device.gather(PermuteRequest::new(sorted.view_mut(), tokens, None, routing))?;
    Ok((sorted.view(), Runs::Groups(routing.groups())))
}

/// The memory of `matrix` as one that is no wider, without the gaps that narrowing it would leave.
fn packed<'a, B: Device>(matrix: &'a mut ViewMut<'_, B>, columns: usize) -> Result<ViewMut<'a, B>> {
    let layout = Layout::padded(matrix.dtype(), matrix.shape()[0], columns)?;
    ViewMut::new(matrix.view_mut().into_memory(), layout)
}

fn foreign_scratch() -> Error {
    Error::invalid("experts", "the back end overrides a method's scratch, but not the method")
}

/// The sizes that decide the scratch of [`ExpertsOps`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ExpertsShape {
    /// The routing's rows.
    pub rows: usize,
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

impl<B: MatmulOps + ActivationOps> PreActivationGradientRequest<'_, B> {
    /// The product and then the activation's gradient, for an override to fall back on.
    pub fn in_two_steps(self, device: &B) -> Result<()> {
        let Self { out, gradient, runs, down, pre_activation: x, activation, routed, mut scratch } = self;
        device.grouped_matmul(MatmulRequest::new(scratch.view_mut(), gradient, down, runs))?;
        let (gradient, routed) = (scratch.view(), Some(routed));
        device.activate_backward(ActivateBackwardRequest { out, gradient, x, activation, routed })
    }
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
