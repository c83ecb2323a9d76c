//! Both passes of the experts, composed from the primitive ops. A back end gets these unless it fuses steps.

use super::multiplier::{Multiplier, quantizing_scratch};
use crate::contract::{
    ActivateBackwardRequest, ActivateRequest, ActivationOps, BiasGradientRequest, ConvertRequest, Device,
    ExpertsBackwardRequest, ExpertsInputs, ExpertsOps, ExpertsRequest, ExpertsShape, MatmulOps,
    MatmulRequest, PermuteOps, PermuteRequest, PreActivationGradientRequest, RoutedRows, Runs,
    WeightGradientRequest,
};
use crate::{ActivationFormat, DType, Error, Layout, Result, Routing, View, ViewMut, Weights};

pub(crate) fn forward_scratch(shape: ExpertsShape) -> Result<Vec<Layout>> {
    forward_matrices(shape, ActivationFormat::Float)
}

/// The activation, the experts' outputs and the pre-activation.
pub(super) fn forward_matrices(shape: ExpertsShape, format: ActivationFormat) -> Result<Vec<Layout>> {
    // Each stays f32 until it is rounded for a product, as it does in a fused kernel's registers.
    let activated = if format == ActivationFormat::Float { shape.dtype } else { DType::F32 };
    Ok(vec![
        Layout::padded(activated, shape.rows, shape.width)?,
        shape.rows_of(shape.hidden)?,
        Layout::padded(DType::F32, shape.rows, shape.projected)?,
    ])
}

pub(crate) fn quantized_forward_scratch(
    shape: ExpertsShape,
    format: ActivationFormat,
) -> Result<Vec<Layout>> {
    Ok([forward_matrices(shape, format)?, quantizing_scratch(shape, format, shape.width)?].concat())
}

pub(crate) fn quantized_forward<B: ExpertsOps>(device: &B, mut request: ExpertsRequest<'_, B>) -> Result<()> {
    let multiplier = Multiplier::taking(&mut request.scratch, false, request.inputs.experts.format);
    forward(device, request, multiplier)
}

pub(crate) fn forward<B: ExpertsOps>(
    device: &B,
    request: ExpertsRequest<'_, B>,
    mut multiplier: Multiplier<'_, B>,
) -> Result<()> {
    let ExpertsRequest { out, add, pre_activation, inputs, mut scratch } = request;
    let ExpertsInputs { x, experts, weights, routing } = inputs;
    let [activated, results, projected] = scratch.as_mut_slice() else { return Err(foreign_scratch()) };
    let first = MatmulRequest::new(projected.into(), x, experts.gate_up(), Runs::Gathered(routing));
    multiplier.multiply(device, MatmulRequest { bias: experts.gate_up_bias(), ..first }, experts.format)?;
    if let Some(out) = pre_activation {
        device.convert(ConvertRequest { out: out.into(), x: projected.view().into() })?;
    }
    let activation = experts.activation();
    device.activate(ActivateRequest { out: activated.into(), x: projected.view(), activation })?;
    let second =
        MatmulRequest::new(results.into(), activated.view(), experts.down(), Runs::Groups(routing.groups()));
    multiplier.multiply(device, MatmulRequest { bias: experts.down_bias(), ..second }, experts.format)?;
    device.combine(PermuteRequest { add, ..PermuteRequest::new(out, results.view(), Some(weights), routing) })
}

pub(crate) fn backward_scratch<B: ExpertsOps>(device: &B, shape: ExpertsShape) -> Result<Vec<Layout>> {
    let sorted = if device.gathers_beforehand(shape) { shape.hidden } else { 0 };
    let mut layouts = [shape.width, shape.width.max(shape.hidden), shape.projected, sorted]
        .map(|columns| shape.rows_of(columns))
        .into_iter()
        .collect::<Result<Vec<_>>>()?;
    layouts.push(Layout::contiguous(DType::F32, &[shape.rows, 1])?);
    Ok(layouts)
}

/// The routing weight is applied after the gradient has gone back through `down`. A weight's own gradient is then a
/// dot product with the activation, so the experts' outputs are never needed. The method is SonicMoE's.
pub(crate) fn backward<B: ExpertsOps>(
    device: &B,
    request: ExpertsBackwardRequest<'_, B>,
    mut multiplier: Multiplier<'_, B>,
) -> Result<()> {
    let ExpertsBackwardRequest { mut gradients, gradient, pre_activation, inputs, mut scratch } = request;
    let (ExpertsInputs { x, experts, weights, routing }, add) = (inputs, gradients.add);
    let [weighted, shared, projected, sorted, offsets] = scratch.as_mut_slice() else {
        return Err(foreign_scratch());
    };
    let (gathered, groups) = (Runs::Gathered(routing), Runs::Groups(routing.groups()));

    let offsets = bias_offsets(device, offsets, gradient, inputs, gradients.weights.is_some())?;
    let [(gate_up, gate_up_format), (down, down_format)] = experts.transposed()?;
    let is_fp8 = down_format == ActivationFormat::Fp8;
    // An FP8 product gathers for itself, so that each token is quantised once.
    let sorted_gradient = (!is_fp8).then(|| rows_of(device, sorted, gradient, routing)).transpose()?;
    let (gradient_rows, runs) = sorted_gradient.unwrap_or((gradient, gathered));
    let request = PreActivationGradientRequest {
        out: projected.into(),
        gradient: gradient_rows,
        runs,
        down,
        pre_activation,
        activation: experts.activation(),
        routed: RoutedRows {
            routing,
            weights,
            weighted: gradients.down.is_some().then(|| weighted.view_mut()),
            weights_gradient: gradients.weights.as_mut().map(ViewMut::view_mut),
            offsets,
        },
        scratch: narrowed(shared, experts.width())?,
    };
    let quantizes_result = is_fp8 && gate_up_format == ActivationFormat::Fp8 && gradients.x.is_some();
    if is_fp8 {
        request.in_fp8(device, &mut multiplier, quantizes_result)?;
    } else {
        device.pre_activation_gradient(request)?;
    }

    let projected = projected.view();
    if let Some(out) = gradients.down {
        let (gradient_rows, runs) = match sorted_gradient {
            Some(rows) => rows,
            None => rows_of(device, sorted, gradient, routing)?,
        };
        device.weight_gradient(WeightGradientRequest::new(
            out,
            [gradient_rows, weighted.view()],
            runs,
            add,
        ))?;
    }
    if let Some(out) = gradients.down_bias {
        let request = BiasGradientRequest::new(out, gradient, gathered, add);
        device.bias_gradient(BiasGradientRequest { weights: Some(weights), ..request })?;
    }
    if let Some(out) = gradients.gate_up {
        let (x, runs) = rows_of(device, sorted, x, routing)?;
        // Only the first operand can be gathered, so this product is taken transposed.
        device.weight_gradient(WeightGradientRequest::new(
            out.transpose(1, 2)?,
            [x, projected],
            runs,
            add,
        ))?;
    }
    if let Some(out) = gradients.gate_up_bias {
        device.bias_gradient(BiasGradientRequest::new(out, projected, groups, add))?;
    }
    let Some(out) = gradients.x else { return Ok(()) };
    let mut rows = narrowed(shared, experts.hidden())?;
    let product = MatmulRequest::new(rows.view_mut(), projected, gate_up, groups);
    if quantizes_result {
        multiplier.multiply_quantized(device, product)?;
    } else {
        multiplier.multiply(device, product, gate_up_format)?;
    }
    device.combine(PermuteRequest {
        add: gradients.add_to_x,
        ..PermuteRequest::new(out, rows.view(), None, routing)
    })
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

impl<B: ExpertsOps> PreActivationGradientRequest<'_, B> {
    /// The same steps with an FP8 product. The result may also be left in FP8 in `multiplier`, for the next product.
    fn in_fp8(self, device: &B, multiplier: &mut Multiplier<'_, B>, quantizes_result: bool) -> Result<()> {
        let Self { out, gradient, runs, down, pre_activation: x, activation, routed, mut scratch } = self;
        let product = MatmulRequest::new(scratch.view_mut(), gradient, down, runs);
        multiplier.multiply(device, product, ActivationFormat::Fp8)?;
        let request =
            ActivateBackwardRequest { out, gradient: scratch.view(), x, activation, routed: Some(routed) };
        if !quantizes_result {
            return device.activate_backward(request);
        }
        let [values, scales] = multiplier.fp8_like(x)?;
        device.activate_backward_quantized(request, values, scales)
    }
}

/// An expert's output holds its bias, so a routing weight's gradient holds `dot(bias, gradient)`. This writes that of
/// each row into `offsets`, if there is a bias and that gradient `is_wanted`.
pub(super) fn bias_offsets<'a, B: MatmulOps>(
    device: &B,
    offsets: &'a mut ViewMut<'_, B>,
    gradient: View<'_, B>,
    ExpertsInputs { experts, routing, .. }: ExpertsInputs<'_, B>,
    is_wanted: bool,
) -> Result<Option<View<'a, B>>> {
    let Some(bias) = experts.down_bias().filter(|_| is_wanted) else { return Ok(None) };
    let columns = bias.broadcast(&[1, experts.count(), experts.hidden()])?.transpose(0, 1)?;
    let runs = Runs::Gathered(routing);
    device.grouped_matmul(MatmulRequest::new(offsets.view_mut(), gradient, Weights::Dense(columns), runs))?;
    Ok(Some(offsets.view()))
}

/// `tokens` as a product's operand: gathered into `sorted` if that has room for them, or else left to the product.
pub(super) fn rows_of<'a, B: PermuteOps>(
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
pub(super) fn narrowed<'a, B: Device>(
    matrix: &'a mut ViewMut<'_, B>,
    columns: usize,
) -> Result<ViewMut<'a, B>> {
    let layout = Layout::padded(matrix.dtype(), matrix.shape()[0], columns)?;
    ViewMut::new(matrix.view_mut().into_memory(), layout)
}

fn foreign_scratch() -> Error {
    Error::invalid("experts", "the back end overrides a method's scratch, but not the method")
}
