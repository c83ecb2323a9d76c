"""The experts step by step, for what the fused op cannot express."""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from . import _index, _native, _permute
from ._arguments import as_indices, autocast
from ._experts import Projection
from ._library import Context, Op, like
from ._matmul import multiply
from ._quantized import Operand

_ACTIVATION = "str name, float limit, float alpha"

activate: Op[Tensor] = Op(
    f"activate(Tensor x, {_ACTIVATION}) -> Tensor",
    lambda x, name, *_: x.new_empty((x.shape[0], x.shape[1] // (1 + _native.is_gated(name)))),
    _native.activate,
)
_activate_backward: Op[Tensor] = Op(
    f"activate_backward(Tensor gradient, Tensor x, {_ACTIVATION}) -> Tensor",
    lambda _, x, *__: like(x),
    _native.activate_backward,
)


def _save(context: Context, _: Tensor, x: Tensor, *activation: object) -> None:
    context.save_for_backward(x)
    context.activation = activation


activate.differentiate(
    _save, lambda context, gradient: (_activate_backward(gradient, *context.saved_tensors, *context.activation),)
)


class Rows(NamedTuple):
    """Each token's copies, sorted by expert, and the number that each expert has."""

    values: Tensor
    sizes: Tensor

    def experts(self) -> Tensor:
        """That of each row. Unused rows get the last."""
        rows = torch.arange(self.values.shape[0], device=self.values.device)
        return torch.searchsorted(self.sizes.cumsum(0)[:-1], rows, right=True)

    def with_values(self, values: Tensor) -> "Rows":
        return Rows(values, self.sizes)

    def project(self, projection: Projection, activations: str | None = None) -> "Rows":
        out = multiply(self.values, projection.weights, self.sizes, projection.bias, activations=activations)
        if projection.lora is not None:
            a, b = (Operand(factor.to(out.dtype)) for factor in projection.lora)
            out = out + multiply(multiply(self.values, a, self.sizes), b, self.sizes)
        return self.with_values(out)


def unfused_experts(x: Tensor, weights: Tensor, ids: Tensor, count: int, mlp: Callable[[Rows], Tensor]) -> Tensor:
    """`moekit.experts` for `count` experts, whose outputs `mlp` computes."""
    routing = _permute.routing(ids, None, count, ids.shape[1], ids.numel())
    sizes = _index.histogram(as_indices(ids).reshape(-1), count)
    rows = Rows(_permute.gather(autocast(x)[0], *routing, False)[0], sizes)
    return _permute.combine(mlp(rows), weights, *routing)


def warn_unfused(name: str, cause: str) -> None:
    """Once for each kind of module and cause. A warning would break a compiled graph."""
    if not torch.compiler.is_compiling():
        _warn_once(f"moekit runs {name} unfused, which is slower, because {cause}")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=3)
