"""The tensor that wraps a sparse pattern and its values, and how autograd sees it.

The values are an ordinary tensor, and ops differentiate through them directly. But an `autograd.Function`, such as a
reentrant checkpoint, sees only the wrapper. So the wrapper is kept in autograd's graph too, in one of two ways:

- Normally it is *linked*: its `grad_fn` is a node that passes a gradient on to the values.
- When a function returns the wrapper, autograd gives it that function's `grad_fn`. It then *has its own history*,
  and `values_of` takes the values from it by a differentiable step.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _sparse, _torch_private
from .._library import Context
from .._sparse import Pattern

Kind = TypeVar("Kind", bound="Wrapper")

_aten = torch.ops.aten
# What the autograd engine itself does to gradients and saved tensors. It bypasses `__torch_function__`.
_ENGINE_COPIES = (_aten.detach.default, _aten.clone.default, _aten._to_copy.default, _aten.isnan.default)
_ENGINE_SUMS = (_aten.add.Tensor, _aten.add_.Tensor)


class Wrapper(Tensor):
    """A dense shape, with no memory, around a pattern and its values."""

    _pattern: Pattern
    _values_tensor: Tensor
    # The `grad_fn` that `link` gave this wrapper, and the history that the values had then.
    _link: object = None
    _linked_history: tuple[bool, object] = (False, None)

    def __init__(self, *_: object, **__: object) -> None:
        """`__new__` has done it all."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Tensor], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        if func in _ENGINE_COPIES:
            return like(args[0], func(args[0]._values_tensor.detach(), **kwargs or {}))
        if func in _ENGINE_SUMS and all(isinstance(term, Tensor) for term in args):
            first, second = args
            if isinstance(first, Wrapper) and isinstance(second, Wrapper) and first._pattern.equals(second._pattern):
                total = func(first._values_tensor.detach(), second._values_tensor.detach(), **kwargs or {})
                return first if func is _aten.add_.Tensor else like(first, total)
            # A function may give a dense gradient for a sparse argument.
            if func is _aten.add.Tensor or not isinstance(first, Wrapper):
                return func(*(to_dense(term) if isinstance(term, Wrapper) else term for term in args), **kwargs or {})
        # Anomaly detection asks this of `isnan`'s result.
        if str(func) == "aten._is_any_true.default":
            return args[0]._values_tensor.any()
        raise unsupported(cls, func)


def unsupported(kind: type, op: object) -> RuntimeError:
    return RuntimeError(f"{kind.__name__} does not support {op}; use `values()` or `to_dense()`")


def on_wrapper(func: Callable[..., Any], *args: object, **kwargs: object) -> Any:  # noqa: ANN401
    """Calls `func` as torch would for a tensor with no `__torch_function__`."""
    return Tensor.__torch_function__(func, (), args, kwargs)  # type: ignore[no-untyped-call]


def wrap(kind: type[Kind], pattern: Pattern, values: Tensor) -> Kind:
    expected = pattern.values_shape(values.shape[0] if values.dim() else 0)
    if values.shape != expected:
        raise ValueError(f"`values` has shape {list(values.shape)}, but the pattern needs {list(expected)}")
    if torch.is_inference_mode_enabled() and not values.is_inference():
        # These values can still be trained later, so their wrapper must not be an inference tensor.
        with torch.inference_mode(False):
            return wrap(kind, pattern, values)
    x = _torch_private.make_wrapper(kind, (values.shape[0], *pattern.shape), values)
    x._pattern, x._values_tensor = pattern, values
    if values.requires_grad:
        link(x, values)
    return x


def like(x: Kind, values: Tensor) -> Kind:
    return wrap(type(x), x._pattern, values)


def link(x: Wrapper, values: Tensor) -> None:
    """Makes `values` those of `x`, and sends to them any gradient that reaches `x` from now on."""
    x._values_tensor = values
    if values.requires_grad or _grad_fn(x) is not None:
        with torch.inference_mode(False), torch.enable_grad():
            _Link.apply(values, [x])  # type: ignore[no-untyped-call]
    x._link, x._linked_history = _grad_fn(x), (values.requires_grad, values.grad_fn)


def refresh(x: Wrapper) -> None:
    """Links `x` again if its values were changed directly, as by `x.values().requires_grad_()`."""
    values, (required_grad, grad_fn) = x._values_tensor, x._linked_history
    if (values.requires_grad == required_grad and values.grad_fn is grad_fn) or has_own_history(x):
        return
    if values.requires_grad and _torch_private.is_in_custom_function():
        # The function has already noted where its arguments' gradients go.
        raise RuntimeError(
            f"a {type(x).__name__} would lose its gradient in this checkpoint or autograd.Function, because its values "
            "were changed directly; call `requires_grad_()` and in-place ops on the sparse tensor instead"
        )
    link(x, values)


def has_own_history(x: Wrapper) -> bool:
    grad_fn = _grad_fn(x)
    return grad_fn is not None and grad_fn is not x._link


def values_of(x: Wrapper) -> Tensor:
    """The values, with the history of `x`."""
    if not has_own_history(x):
        return x._values_tensor
    values: Tensor = _Unwrap.apply(x)  # type: ignore[no-untyped-call]
    return values


def to_dense(x: Wrapper) -> Tensor:
    values = values_of(x)
    return _sparse.to_dense(values if values.is_floating_point() else values.float(), x._pattern.number).to(x.dtype)


def entries(gradient: Tensor, pattern: Pattern) -> Tensor:
    """The values of a sparse or dense `gradient` at the entries of `pattern`."""
    if isinstance(gradient, Wrapper):
        if gradient._pattern.equals(pattern):
            return values_of(gradient)
        gradient = to_dense(gradient)
    return _sparse.sample(gradient, pattern.number)


def _grad_fn(x: Wrapper) -> object:
    return on_wrapper(Tensor.grad_fn.__get__, x)  # type: ignore[union-attr]


class _Link(torch.autograd.Function):
    """From values to their wrapper. It comes in a list, so that autograd treats it as a new output, not an input."""

    @staticmethod
    def forward(context: Context, _: Tensor, holder: list[Wrapper]) -> Wrapper:
        context.pattern = holder[0]._pattern
        return holder[0]

    @staticmethod
    def backward(context: Context, gradient: Tensor) -> tuple[Tensor, None]:
        return entries(gradient, context.pattern), None


class _Unwrap(torch.autograd.Function):
    """From a wrapper that has its own history to its values."""

    @staticmethod
    def forward(context: Context, x: Wrapper) -> Tensor:
        context.kind, context.pattern = type(x), x._pattern
        return x._values_tensor.detach()

    @staticmethod
    def backward(context: Context, gradient: Tensor) -> Tensor:
        result: Tensor = wrap(context.kind, context.pattern, gradient)
        return result


def commit(x: Kind, values: Tensor) -> Kind:
    """Records that an op has changed `values`, the result of `values_of(x)`, in place."""
    # A function that saved `x` for backward must notice.
    torch.autograd.graph.increment_version(x)
    if values is x._values_tensor or (torch.is_grad_enabled() and values.requires_grad):
        link(x, values)
    return x
