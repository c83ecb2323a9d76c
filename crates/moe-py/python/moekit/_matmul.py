"""Grouped matmul and its gradients."""

from typing import Any

import torch
from torch import Tensor

from . import _native
from ._arguments import as_indices, autocast, expect_axes
from ._library import Context, Op
from ._quantized import Operand, Weights, as_operand, check_activations

_SHARD = "SymInt? offset, SymInt matrices, ScalarType dtype"

# Rows outside the local groups are those of `existing`, or zero.
product: Op[Tensor] = Op(
    "grouped_matmul(Tensor x, Tensor weights, Tensor sizes, Tensor? bias, Tensor? existing, SymInt? offset, "
    "ScalarType dtype) -> Tensor",
    lambda x, weights, *rest: x.new_empty((x.shape[0], weights.shape[1]), dtype=rest[-1]),
    _native.grouped_matmul,
)
_quantized_product: Op[Tensor] = Op(
    "quantized_matmul(Tensor x, Tensor weights, Tensor? scales, str format, Tensor sizes, Tensor? bias, "
    "SymInt? offset, bool is_transposed, str? activations, SymInt outputs, ScalarType dtype) -> Tensor",
    lambda x, *rest: x.new_empty((x.shape[0], rest[-2]), dtype=rest[-1]),
    lambda out, x, *rest: _native.quantized_matmul(out, x, rest[:3], *rest[3:-2]),
)
# Here `existing` is added.
weight_gradient: Op[Tensor] = Op(
    f"weight_gradient(Tensor gradient, Tensor x, Tensor sizes, Tensor? existing, {_SHARD}) -> Tensor",
    lambda gradient, x, *rest: x.new_empty((rest[-2], gradient.shape[1], x.shape[1]), dtype=rest[-1]),
    _native.weight_gradient,
)
_bias_gradient: Op[Tensor] = Op(
    f"bias_gradient(Tensor gradient, Tensor sizes, {_SHARD}) -> Tensor",
    lambda gradient, _, __, matrices, dtype: gradient.new_empty((matrices, gradient.shape[1]), dtype=dtype),
    _native.bias_gradient,
)
# A router's logits, in float32.
linear: Op[Tensor] = Op(
    "linear(Tensor x, Tensor weight) -> Tensor",
    lambda x, weight: x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32),
    _native.linear,
)


def _save_product(
    context: Context, _: Tensor, x: Tensor, weights: Tensor, sizes: Tensor, bias: Tensor | None, *rest: object
) -> None:
    context.save_for_backward(x, weights, sizes, bias)
    context.offset = rest[1]


def _product_backward(context: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (x, weights, sizes, bias), offset, needs = context.saved_tensors, context.offset, context.needs_input_grad
    gradient, matrices = gradient.contiguous(), weights.shape[0]
    grad_weights = None
    if needs[1] and weights.stride(1) == 1:
        # In the weights' own layout, or autograd would copy it into that.
        grad_weights = weight_gradient(x, gradient, sizes, None, offset, matrices, weights.dtype).mT
    elif needs[1]:
        grad_weights = weight_gradient(gradient, x, sizes, None, offset, matrices, weights.dtype)
    return (
        product(gradient, weights.mT, sizes, None, None, offset, x.dtype) if needs[0] else None,
        grad_weights,
        None,
        _bias_gradient(gradient, sizes, offset, matrices, bias.dtype) if needs[3] else None,
        _outside(gradient, sizes, offset or 0, matrices) if needs[4] else None,
    )


def _save_quantized(context: Context, _: Tensor, *arguments: Any) -> None:  # noqa: ANN401
    x, weights, scales, context.format, sizes, bias, context.offset, context.is_transposed = arguments[:8]
    context.save_for_backward(weights, scales, sizes, bias)
    context.inputs, context.dtype = x.shape[1], x.dtype


def _quantized_backward(context: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (weights, scales, sizes, bias), offset, needs = context.saved_tensors, context.offset, context.needs_input_grad
    gradient, back = gradient.contiguous(), (not context.is_transposed, None, context.inputs, context.dtype)
    return (
        _quantized_product(gradient, weights, scales, context.format, sizes, None, offset, *back) if needs[0] else None,
        *[None] * 4,
        _bias_gradient(gradient, sizes, offset, weights.shape[0], bias.dtype) if needs[5] else None,
    )


def _outside(rows: Tensor, sizes: Tensor, offset: int, matrices: int) -> Tensor:
    """`rows`, with zeros for those of the local groups."""
    sizes, numbers = sizes.clamp(min=0), torch.arange(rows.shape[0], device=rows.device)[:, None]
    return rows.masked_fill((numbers >= sizes[:offset].sum()) & (numbers < sizes[: offset + matrices].sum()), 0)


def _save_weight_gradient(
    context: Context, _: Tensor, left: Tensor, right: Tensor, sizes: Tensor, *rest: object
) -> None:
    context.save_for_backward(left, right, sizes)
    context.offset = rest[1]


def _weight_gradient_backward(context: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (left, right, sizes), offset, needs = context.saved_tensors, context.offset, context.needs_input_grad
    return (
        product(right, gradient, sizes, None, None, offset, left.dtype) if needs[0] else None,
        product(left, gradient.mT, sizes, None, None, offset, right.dtype) if needs[1] else None,
        None,
        gradient if needs[3] else None,
    )


def _linear_backward(context: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), needs = context.saved_tensors, context.needs_input_grad
    return gradient.to(weight.dtype) @ weight if needs[0] else None, gradient.T.to(x.dtype) @ x if needs[1] else None


product.differentiate(_save_product, _product_backward)
_quantized_product.differentiate(_save_quantized, _quantized_backward)
weight_gradient.differentiate(_save_weight_gradient, _weight_gradient_backward)
linear.differentiate(lambda context, _, *operands: context.save_for_backward(*operands), _linear_backward)
# Every row counts, whether or not it is in a local group: the sizes may be on a GPU.
for _op in (product, _quantized_product):
    _op.count_flops(lambda out, x, *_: 2 * out[0] * out[1] * x[1])
weight_gradient.count_flops(lambda _, gradient, x, *__: 2 * x[0] * gradient[1] * x[1])
linear.count_flops(lambda out, x, _: 2 * out[0] * out[1] * x[1])


def multiply(
    x: Tensor,
    weights: Operand,
    sizes: Tensor,
    bias: Tensor | None = None,
    offset: int | None = None,
    dtype: torch.dtype | None = None,
    activations: str | None = None,
) -> Tensor:
    """`grouped_matmul` of an operand."""
    check_activations(activations, weights=weights)
    x, values = autocast(x, weights.values)
    if weights.format is not None:
        operand, result = (values, weights.scales, weights.format), (values.shape[1], dtype or x.dtype)
        return _quantized_product(x, *operand, sizes, bias, offset, False, activations, *result)
    if activations is not None:
        raise ValueError(f"`weights` are dense, but {activations} activations in a grouped matmul need them quantised")
    return product(x, values, sizes, bias, None, offset, dtype or x.dtype)


def grouped_matmul(
    x: Tensor,
    weights: Weights,
    group_sizes: Tensor,
    *,
    bias: Tensor | None = None,
    group_offset: int | None = None,
    out_dtype: torch.dtype | None = None,
    activations: str | None = None,
) -> Tensor:
    """`x[r] @ weights[g].T + bias[g]` for each row `r` of each group `g`. Rows in no group are zero.

    `x` is [rows, inputs], `weights` is [groups, outputs, inputs], and `group_sizes` holds integers on their device.
    On the CPU, sizes that are negative or pass the rows are refused. On a GPU they are clamped, to avoid a read-back.
    With `group_offset` the weights are a shard, whose first matrix is that group's.

    `weights` may be `QuantizedWeights`. If those are in "fp8" or "mxfp4", `activations="fp8"` rounds `x` to FP8 too.
    If they are in any format but "fp8", `activations="int8"` rounds it to int8.
    """
    expect_axes(2, x=x)
    operand, sizes = as_operand("weights", weights), as_indices(group_sizes)
    return multiply(x, operand, sizes, bias, group_offset, out_dtype, activations)
