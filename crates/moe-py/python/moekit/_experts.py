"""The fused experts."""

from typing import Any

import torch
from torch import Tensor

from . import _native
from ._arguments import as_indices, autocast, expect_axes
from ._library import Context, Op, like

_ARGUMENTS = (
    "Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor down, Tensor? gate_up_bias, Tensor? down_bias, "
    "str activation, float limit, float alpha"
)
_TENSORS = 7
# Where the arguments that have a gradient are.
_DIFFERENTIABLE = (0, 2, 3, 4, 5, 6)


def _results(x: Tensor, ids: Tensor, _: Tensor, gate_up: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    return like(x), x.new_empty((ids.numel() if rest[-1] else 0, gate_up.shape[1]))


def _gradients(wanted: list[bool], gradient: Tensor, _: Tensor, *arguments: Any) -> tuple[Tensor, ...]:  # noqa: ANN401
    tensors = (arguments[index] for index in _DIFFERENTIABLE)
    return tuple(like(own) if flag else gradient.new_empty(0) for own, flag in zip(tensors, wanted, strict=True))


def _run_backward(*arguments: Any) -> None:  # noqa: ANN401
    outputs, (wanted, gradient, pre_activation, *rest) = arguments[:6], arguments[6:]
    chosen = [out if flag else None for out, flag in zip(outputs, wanted, strict=True)]
    _native.experts_backward(chosen, gradient, pre_activation, tuple(rest))


# Its second result is the pre-activation if `keeps` is set, and is otherwise empty.
# Exported programs hold the name of that argument.
_forward: Op[tuple[Tensor, Tensor]] = Op(
    f"experts({_ARGUMENTS}, bool keeps) -> (Tensor, Tensor)",
    _results,
    lambda out, pre_activation, *rest: _native.experts(out, pre_activation if rest[-1] else None, rest[:-1]),
)
_backward: Op[tuple[Tensor, ...]] = Op(
    f"experts_backward(bool[] wanted, Tensor gradient, Tensor pre_activation, {_ARGUMENTS}) "
    f"-> ({', '.join(['Tensor'] * 6)})",
    _gradients,
    _run_backward,
)


def _save(context: Context, results: tuple[Tensor, Tensor], *arguments: object) -> None:
    context.save_for_backward(results[1], *arguments[:_TENSORS])
    context.settings, context.has_pre_activation = arguments[_TENSORS:-1], arguments[-1]
    context.mark_non_differentiable(results[1])
    # Or autograd would fill a gradient of the pre-activation with zeros.
    context.set_materialize_grads(False)


def _differentiate(context: Context, gradient: Tensor | None, _: object) -> tuple[Tensor | None, ...]:
    if gradient is None:
        return ()
    wanted = [bool(context.needs_input_grad[index]) for index in _DIFFERENTIABLE]
    pre_activation, *tensors = context.saved_tensors
    if not context.has_pre_activation:
        # The call was recorded without gradients, by `torch.export` or a tracer, and is now being trained.
        with torch.no_grad():
            pre_activation = _forward(*tensors, *context.settings, True)[1]
    results = _backward(wanted, gradient.contiguous(), pre_activation, *tensors, *context.settings)
    grad_x, *others = (result if flag else None for result, flag in zip(results, wanted, strict=True))
    return grad_x, None, *others


def _projection_flops(ids: torch.Size, matrices: torch.Size) -> int:
    return 2 * ids[0] * ids[1] * matrices[1] * matrices[2]


def _forward_flops(_: object, *arguments: Any) -> int:  # noqa: ANN401
    _, ids, _, gate_up, down = arguments[:5]
    return _projection_flops(ids, gate_up) + _projection_flops(ids, down)


def _backward_flops(_: object, wanted: list[bool], *arguments: Any) -> int:  # noqa: ANN401
    _, ids, _, gate_up, down = arguments[2:7]
    needs = dict(zip(("x", "weights", "gate_up", "down", "gate_up_bias", "down_bias"), wanted, strict=True))
    needs_hidden = needs["x"] or needs["weights"] or needs["gate_up"] or needs["gate_up_bias"]
    gate_up_products, down_products = needs["x"] + needs["gate_up"], needs_hidden + needs["down"]
    return gate_up_products * _projection_flops(ids, gate_up) + down_products * _projection_flops(ids, down)


_forward.differentiate(_save, _differentiate)
_forward.count_flops(_forward_flops)
_backward.count_flops(_backward_flops)


def experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    activation: str = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    limit: float = 7.0,
    alpha: float = 1.702,
) -> Tensor:
    """For each token of `x` [T, H], the sum of its experts' outputs times their `weights`. Those and `ids` are [T, K].

    `gate_up` is [E, 2I, H], gate rows first, and `down` is [E, H, I]. An id outside `0..E` adds nothing.
    `activation` is "swiglu", "geglu", "geglu_tanh", or GPT-OSS's "clamped_swiglu" with `limit` and `alpha`.
    With "gelu", "gelu_tanh", "relu" or "relu_squared" there is no gate, and `gate_up` is [E, I, H].
    """
    expect_axes(2, x=x, ids=ids, weights=weights)
    expect_axes(3, gate_up=gate_up, down=down)
    x, gate_up, down = autocast(x, gate_up, down)
    tensors = (x, as_indices(ids), weights, gate_up, down, gate_up_bias, down_bias)
    saves = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    return _forward(*tensors, activation, float(limit), float(alpha), saves)[0]
