"""The sparse tensors that xformers had, with their gradients."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _sparse
from .._library import expect_axes, uncompiled
from .._sparse import Pattern

__all__ = ["BlockSparseTensor", "SparseCSRTensor", "masked_matmul"]

Kind = TypeVar("Kind", bound="_SparseTensor")


def _wrap(kind: type[Kind], pattern: Pattern, values: Tensor) -> Kind:
    expected = pattern.values_shape(values.shape[0] if values.dim() else 0)
    if values.shape != expected:
        raise ValueError(f"`values` has shape {list(values.shape)}, but the pattern needs {list(expected)}")
    shape = (values.shape[0], *pattern.shape)
    tensor: Kind = Tensor._make_wrapper_subclass(kind, shape, dtype=values.dtype, device=values.device)
    tensor._pattern, tensor._stored = pattern, values
    return tensor


class _SparseTensor(Tensor):
    """A dense shape around a pattern and its values. Autograd follows the values, and never sees this wrapper."""

    _pattern: Pattern
    _stored: Tensor

    def __init__(self, *_: object, **__: object) -> None:
        """`__new__` has done it all."""

    def _with(self: Kind, values: Tensor) -> Kind:
        return self if values is self._stored else _wrap(type(self), self._pattern, values)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={list(self.shape)}, entries={self._stored.shape[1]}, dtype={self.dtype})"

    def __reduce_ex__(self, _: object) -> tuple[object, ...]:
        return _wrap, (type(self), self._pattern, self._stored)

    def __deepcopy__(self, memo: dict[int, object]) -> "_SparseTensor":
        return self._with(self._stored.__deepcopy__(memo))

    # The compiler cannot follow the pattern, and would take the result for a dense tensor.
    @classmethod
    @uncompiled
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__"):
            attribute = getattr(getattr(func, "__self__", None), "__name__", "")
            name = f"{name}{attribute}"
        if handler := _HANDLERS.get(name):
            return handler(*args, **kwargs)
        if name in _OF_VALUES:
            first, *others = (value._stored if isinstance(value, _SparseTensor) else value for value in args)
            result = getattr(first, name)(*others, **kwargs)
            return args[0]._with(result) if isinstance(args[0], _SparseTensor) else result
        if name in _ON_STORAGE:
            raise RuntimeError(f"{cls.__name__} does not support {name}; use `values()` or `to_dense()`")
        # The wrapper itself answers for its shape, dtype and device.
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: object, *_: object, **__: object) -> object:  # type: ignore[override]
        raise RuntimeError(f"{cls.__name__} does not support {func}; use `values()` or `to_dense()`")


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
        return _wrap(cls, Pattern.of_flags(1, flags), matrix[:, flags])


class BlockSparseTensor(_SparseTensor):
    """[B, C, M, N], with a `layout` [C, M / b, N / b] for each head. Its values are [B, blocks, b, b]."""

    def __new__(cls, values: Tensor, layout: Tensor) -> "BlockSparseTensor":
        expect_axes(4, values=values)
        expect_axes(3, layout=layout)
        if values.shape[-1] not in (16, 32, 64, 128):
            raise ValueError(f"`values` has blocks of {values.shape[-1]}, expected 16, 32, 64 or 128")
        return _wrap(cls, Pattern.of_flags(values.shape[-1], layout), values)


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


def _to_dense(x: _SparseTensor) -> Tensor:
    values = x._stored if x.dtype.is_floating_point else x._stored.float()
    return _sparse.to_dense(values, x._pattern.number).to(x.dtype)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    expect_axes(max(a.dim(), b.dim()), a=a, b=b)
    if isinstance(a, _SparseTensor) and not isinstance(b, _SparseTensor):
        return _sparse.matmul(a._stored, b, False, a._pattern.number)
    if isinstance(b, _SparseTensor) and not isinstance(a, _SparseTensor):
        return _sparse.matmul(b._stored, a.mT, True, b._pattern.number).mT
    raise ValueError("both operands of the product are sparse, and one must be dense")


def _softmax(x: _SparseTensor, dim: int, dtype: torch.dtype | None = None, _stacklevel: int = 0) -> Tensor:
    if dim not in (-1, x.dim() - 1):
        raise ValueError(f"`dim` is {dim}, but a sparse softmax runs along the last axis")
    return x._with(_sparse.softmax(x._stored.to(dtype or x.dtype), x._pattern.number))


def _elementwise(operation: Callable[..., Tensor], takes_numbers: bool) -> Callable[..., Tensor]:
    def apply(a: object, b: object, **options: object) -> Tensor:
        if isinstance(a, _SparseTensor) and isinstance(b, _SparseTensor):
            if a.shape != b.shape or not a._pattern.equals(b._pattern):
                raise ValueError("the operands have different patterns")
            return a._with(operation(a._stored, b._stored, **options))
        sparse, other = (b, a) if isinstance(b, _SparseTensor) and operation is torch.mul else (a, b)
        is_number = isinstance(other, int | float) or (isinstance(other, Tensor) and other.dim() == 0)
        if not (takes_numbers and is_number and isinstance(sparse, _SparseTensor)):
            raise ValueError("a sparse tensor can meet only one of the same pattern, or be scaled by a number")
        return sparse._with(operation(sparse._stored, other, **options))

    return apply


def _transpose(x: _SparseTensor, dim0: int = -2, dim1: int = -1) -> Tensor:
    if sorted((dim0 % x.dim(), dim1 % x.dim())) != [x.dim() - 2, x.dim() - 1]:
        raise ValueError(f"the axes are {dim0} and {dim1}, but only the last two of a sparse tensor can be swapped")
    pattern, order = x._pattern.transposed
    values = x._stored[:, order.to(x.device)]
    return _wrap(type(x), pattern, values if pattern.block == 1 else values.mT)


def _equal(a: Tensor, b: Tensor) -> bool:
    if not (isinstance(a, _SparseTensor) and isinstance(b, _SparseTensor)):
        return False
    return a._pattern.equals(b._pattern) and torch.equal(a._stored, b._stored)


def _copy(out: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """It takes the source's pattern too."""
    if not isinstance(out, _SparseTensor) or not isinstance(source, type(out)) or out.shape != source.shape:
        raise ValueError("a sparse tensor can be copied only to or from one of its own class and shape")
    if out._pattern.equals(source._pattern):
        out._stored.copy_(source._stored, non_blocking)
    else:
        values = source._stored.detach().to(out.device, out.dtype, copy=True)
        out._pattern, out._stored = source._pattern, values.requires_grad_(out._stored.requires_grad)
    return out


def _dropout(x: _SparseTensor, *arguments: Any, **options: Any) -> Tensor:  # noqa: ANN401
    return x._with(torch.nn.functional.dropout(x._stored, *arguments, **options))


def _set_gradient(x: _SparseTensor, gradient: _SparseTensor | None) -> None:
    x._stored.grad = None if gradient is None else gradient._stored


# Methods that apply to the values as they are.
_OF_VALUES = {
    "bfloat16",
    "clone",
    "contiguous",
    "cpu",
    "cuda",
    "detach",
    "float",
    "half",
    "neg",
    "requires_grad_",
    "share_memory_",
    "to",
}
# These bypass the dispatcher, and would read the memory that the wrapper lacks.
_ON_STORAGE = {"apply_", "map_", "map2_", "storage", "__dlpack__"}
_HANDLERS: dict[str, Callable[..., object]] = {
    "values": lambda x: x._stored,
    "to_dense": _to_dense,
    "softmax": _softmax,
    "equal": _equal,
    "copy_": _copy,
    "dropout": _dropout,
    "transpose": _transpose,
    "__get__mT": _transpose,
    "__get__grad": lambda x: None if x._stored.grad is None else x._with(x._stored.grad),
    "__set__grad": _set_gradient,
    "__get__requires_grad": lambda x: x._stored.requires_grad,
    "__set__requires_grad": lambda x, flag: x._stored.requires_grad_(flag),
    "__rmatmul__": lambda b, a: _matmul(a, b),
    **dict.fromkeys(("matmul", "__matmul__", "bmm"), _matmul),
    **dict.fromkeys(("add", "__add__", "__radd__"), _elementwise(torch.add, takes_numbers=False)),
    **dict.fromkeys(("sub", "__sub__"), _elementwise(torch.sub, takes_numbers=False)),
    **dict.fromkeys(("mul", "__mul__", "__rmul__"), _elementwise(torch.mul, takes_numbers=True)),
    **dict.fromkeys(("div", "__truediv__"), _elementwise(torch.div, takes_numbers=True)),
}
