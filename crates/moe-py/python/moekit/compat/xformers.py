"""The sparse tensors that xformers had, with their gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _sparse
from .._arguments import expect_axes
from .._library import uncompiled
from .._sparse import Pattern
from . import _autograd, _elementwise
from ._intersection import intersect
from ._wrapper import Wrapper, commit, like, link, on_wrapper, refresh, to_dense, unsupported, values_of, wrap

__all__ = ["BlockSparseTensor", "SparseCSRTensor", "masked_matmul"]

Kind = TypeVar("Kind", bound=Wrapper)


@uncompiled
def _wrap(kind: type[Kind], pattern: Pattern, values: Tensor) -> Kind:
    """Saved files name this function, so it must stay in this module."""
    return wrap(kind, pattern, values)


class _SparseTensor(Wrapper):
    """Sends each of torch's functions to the handler for its name."""

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        entries = self._values_tensor.shape[1]
        return f"{type(self).__name__}(shape={list(self.shape)}, entries={entries}, dtype={self.dtype})"

    def __reduce_ex__(self, _: object) -> tuple[object, ...]:
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter, (self.detach(), self.requires_grad)
        return _wrap, (type(self), self._pattern, values_of(self))

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        copy = like(self, values_of(self).__deepcopy__(memo))
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    # The compiler cannot follow the pattern, and would take the result for a dense tensor.
    @classmethod
    @uncompiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__", "__delete__"):
            attribute = getattr(getattr(func, "__self__", None), "__name__", "")
            name = f"{name}{attribute}"
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        for argument in args:
            if isinstance(argument, Wrapper):
                refresh(argument)
        if handler := _HANDLERS.get(name):
            return handler(*args, **kwargs)
        if handler := _autograd.HANDLERS.get(name):
            return handler(func, *args, **kwargs)
        if name in _CONVERSIONS:
            return _convert(func, *args, **kwargs)
        if _elementwise.covers(name):
            return _elementwise.apply(func, name, args, kwargs)
        if name in _ON_STORAGE or name in _DENSE_ATTENTION:
            raise unsupported(cls, name)
        # The wrapper itself answers for its shape, dtype and device.
        return on_wrapper(func, *args, **kwargs)


class SparseCSRTensor(_SparseTensor):
    """[B, M, N], with one pattern for the whole batch. Its values are [B, entries]."""

    def __new__(
        cls, row_offsets: Tensor, column_indices: Tensor, values: Tensor, shape: Sequence[int]
    ) -> "SparseCSRTensor":
        expect_axes(1, row_offsets=row_offsets, column_indices=column_indices)
        expect_axes(2, values=values)
        if len(shape) != 3 or min(shape) < 0 or shape[0] != values.shape[0]:
            raise ValueError(f"`shape` is {list(shape)}, expected [batch = {values.shape[0]}, rows, columns]")
        return _wrap(cls, Pattern(1, tuple(shape[1:]), row_offsets, column_indices), values)

    @classmethod
    def from_dense(cls, matrix: Tensor) -> "SparseCSRTensor":
        """An entry wherever any matrix of the batch is not zero."""
        expect_axes(3, matrix=matrix)
        flags = (matrix != 0).any(0)
        return _wrap(cls, Pattern.from_mask(1, flags), matrix[:, flags])


class BlockSparseTensor(_SparseTensor):
    """[B, C, M, N], with a `layout` [C, M / b, N / b] for each head. Its values are [B, blocks, b, b]."""

    def __new__(cls, values: Tensor, layout: Tensor) -> "BlockSparseTensor":
        expect_axes(4, values=values)
        expect_axes(3, layout=layout)
        if values.shape[-1] not in (16, 32, 64, 128):
            raise ValueError(f"`values` has blocks of {values.shape[-1]}, expected 16, 32, 64 or 128")
        return _wrap(cls, Pattern.from_mask(values.shape[-1], layout), values)


# For `torch.load` of a state dict. Building any of them checks its arguments.
torch.serialization.add_safe_globals([_wrap, Pattern, SparseCSRTensor, BlockSparseTensor])


@uncompiled
def masked_matmul(a: Tensor, b: Tensor, mask: Tensor | None = None) -> Tensor:
    """`a @ b` at the entries of a sparse `mask`. A dense one gives -inf where it is false, or is added."""
    if isinstance(mask, _SparseTensor):
        expect_axes(mask.dim(), a=a, b=b)
        return _wrap(type(mask), mask._pattern, _sparse.masked_matmul(a, b, mask._pattern.number))
    if mask is None:
        return a @ b
    return (a @ b).masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else a @ b + mask


def _convert(func: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
    """As in torch, a conversion that changes nothing returns the tensor itself."""
    x, unwrapped = args[0], [values_of(value) if isinstance(value, Wrapper) else value for value in args]
    result = func(*unwrapped, **kwargs)
    if not isinstance(x, Wrapper):
        return result
    return x if result is unwrapped[0] else like(x, result)


def _view_as(x: Tensor, other: Tensor) -> Tensor:
    """Autograd makes this view when a function returns its argument, as a module's backward hooks do."""
    if not isinstance(x, Wrapper) or other.shape != x.shape:
        raise unsupported(type(x if isinstance(x, Wrapper) else other), "view_as")
    values = values_of(x)
    return like(x, values.view_as(values))


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    expect_axes(max(a.dim(), b.dim()), a=a, b=b)
    if isinstance(a, _SparseTensor) and not isinstance(b, _SparseTensor):
        return _sparse.matmul(values_of(a), b, False, a._pattern.number)
    if isinstance(b, _SparseTensor) and not isinstance(a, _SparseTensor):
        return _sparse.matmul(values_of(b), a.mT, True, b._pattern.number).mT
    raise ValueError("both operands of the product are sparse, and one must be dense")


def _softmax(x: _SparseTensor, dim: int, dtype: torch.dtype | None = None, _stacklevel: int = 0) -> Tensor:
    if dim not in (-1, x.dim() - 1):
        raise ValueError(f"`dim` is {dim}, but a sparse softmax runs along the last axis")
    return like(x, _sparse.softmax(values_of(x).to(dtype or x.dtype), x._pattern.number))


def _vector_norm(x: Wrapper, ord: float = 2, dim: object = None, **options: Any) -> Tensor:  # noqa: ANN401
    """Gradient clipping needs it. The zeros off the pattern would count in any other norm."""
    if dim is not None or ord < 0 or options.get("keepdim"):
        raise ValueError("a sparse tensor has a norm only over all its axes, and with `ord` of 0 or more")
    norm: Tensor = torch.linalg.vector_norm(values_of(x), ord, **options)
    return norm


def _transpose(x: _SparseTensor, dim0: int = -2, dim1: int = -1) -> Tensor:
    if sorted((dim0 % x.dim(), dim1 % x.dim())) != [x.dim() - 2, x.dim() - 1]:
        raise ValueError(f"the axes are {dim0} and {dim1}, but only the last two of a sparse tensor can be swapped")
    pattern, order = x._pattern.transposed
    values = values_of(x)[:, order.to(x.device)]
    return _wrap(type(x), pattern, values if pattern.block == 1 else values.mT)


def _equal(a: Tensor, b: Tensor) -> bool:
    if not (isinstance(a, _SparseTensor) and isinstance(b, _SparseTensor)):
        return False
    return a._pattern.equals(b._pattern) and torch.equal(values_of(a), values_of(b))


def _copy(out: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """It takes the source's pattern too."""
    if not isinstance(out, _SparseTensor) or not isinstance(source, type(out)) or out.shape != source.shape:
        raise ValueError("a sparse tensor can be copied only to or from one of its own class and shape")
    if out._pattern.equals(source._pattern):
        return commit(out, values_of(out).copy_(values_of(source), non_blocking))
    values, is_parameter = values_of(source).to(out.device, out.dtype, copy=True), out.is_leaf and out.requires_grad
    if is_parameter and values.requires_grad:
        raise RuntimeError("a leaf that requires grad cannot be overwritten in place; use `torch.no_grad()`")
    out._pattern = source._pattern
    link(out, values.requires_grad_() if is_parameter else values)
    return commit(out, values)


def _dropout(x: Wrapper, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    values = torch.nn.functional.dropout(values_of(x), p, training, inplace)
    return commit(x, values) if inplace else like(x, values)


# Methods that apply to the values as they are.
_CONVERSIONS = {"bfloat16", "clone", "contiguous", "cpu", "cuda", "detach", "float", "half", "share_memory_", "to"}
# These bypass the dispatcher, and would read the memory that the wrapper lacks.
_ON_STORAGE = {"apply_", "map_", "map2_", "storage", "__dlpack__"}
# These would add a sparse mask to the scores, and so mask nothing.
_DENSE_ATTENTION = {"scaled_dot_product_attention", "multi_head_attention_forward"}
_HANDLERS: dict[str, Callable[..., object]] = {
    "values": values_of,
    "to_dense": to_dense,
    "view_as": _view_as,
    "linalg_vector_norm": _vector_norm,
    "softmax": _softmax,
    "equal": _equal,
    "copy_": _copy,
    "dropout": _dropout,
    "transpose": _transpose,
    "__get__mT": _transpose,
    "__rmatmul__": lambda b, a: _matmul(a, b),
    **dict.fromkeys(("matmul", "__matmul__", "bmm"), _matmul),
    "logical_and": partial(intersect, torch.logical_and),
    **dict.fromkeys(("bitwise_and", "__and__", "__rand__"), partial(intersect, torch.bitwise_and)),
}
