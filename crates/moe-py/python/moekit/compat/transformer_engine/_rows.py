"""Gather and combine, for ordinary tensors and for `Float8Tensor`s.

Both ops are linear, so the kernels work on the codes, and the one scale is applied apart. A gradient stays in the form
in which it arrives, FP8 or not.
"""

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ... import _permute
from ..._library import Context, uncompiled
from ..._permute import Routing
from .float8_tensor import Float8Tensor


def gather(x: Tensor, routing: Routing, gives_map: bool = False) -> tuple[Tensor, Tensor]:
    if isinstance(x, Float8Tensor):
        return _gather_float8(x, routing, gives_map)
    return _permute.gather(x, *routing, gives_map)


def combine(rows: Tensor, weights: Tensor | None, routing: Routing) -> Tensor:
    if isinstance(rows, Float8Tensor):
        return _combine_float8(rows, weights, routing)
    return _permute.combine(rows, weights, *routing)


@uncompiled
def _gather_float8(x: Float8Tensor, routing: Routing, gives_map: bool) -> tuple[Tensor, Tensor]:
    results: tuple[Tensor, Tensor] = _Gather.apply(x, *routing, gives_map)  # type: ignore[no-untyped-call]
    return results


@uncompiled
def _combine_float8(rows: Float8Tensor, weights: Tensor | None, routing: Routing) -> Tensor:
    # The weights' gradient is first found for the codes, where float16 could overflow.
    out: Tensor = _Combine.apply(rows, None if weights is None else weights.float(), *routing)  # type: ignore[no-untyped-call]
    return out


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Context, x: Float8Tensor, choices: Tensor, bins: Tensor | None, layout: list[int], gives_map: bool
    ) -> tuple[Tensor, Tensor]:
        context.save_for_backward(choices, bins)
        context.layout = layout
        codes, row_of_pair = _permute.gather(x._codes, choices, bins, layout, gives_map)
        return x._with(codes, x._scale_inv.clone()), row_of_pair

    @staticmethod
    def backward(context: Context, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        choices, bins = context.saved_tensors
        return combine(gradient, None, Routing(choices, bins, context.layout)), None, None, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Context,
        rows: Float8Tensor,
        weights: Tensor | None,
        choices: Tensor,
        bins: Tensor | None,
        layout: list[int],
    ) -> Tensor:
        context.save_for_backward(None if weights is None else rows, weights, choices, bins)
        context.layout = layout
        return rows._holding(_permute.combine_to_float32(rows._codes, weights, choices, bins, layout))

    @staticmethod
    @once_differentiable
    def backward(context: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, choices, bins = context.saved_tensors
        routing, grad_weights = Routing(choices, bins, context.layout), None
        if weights is None:
            grad_rows = gather(gradient, routing)[0]
        elif isinstance(gradient, Float8Tensor):
            # Weights above one could push a code out of range.
            largest = weights.abs().nan_to_num_(0, 0).max() if weights.numel() else weights.sum()
            growth = gradient._growth(largest * torch.finfo(gradient._codes.dtype).max)
            codes, dots = _permute.combine_backward(gradient._codes, rows._codes, weights / growth, *routing)
            grad_rows = gradient._with(codes, gradient._scale_inv * growth)
            grad_weights = dots * rows._scale_inv * gradient._scale_inv
        else:
            grad_rows, dots = _permute.combine_backward(gradient, rows._codes, weights, *routing)
            grad_weights = dots * rows._scale_inv
        return grad_rows, grad_weights, None, None, None
