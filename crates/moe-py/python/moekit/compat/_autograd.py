"""torch's autograd interface on a sparse tensor: `grad`, `requires_grad`, hooks, and `torch.autograd`'s functions.

Each applies to the values, unless the wrapper has its own history (see `_wrapper`).
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ._wrapper import Wrapper, entries, has_own_history, like, link, on_wrapper, values_of, wrap

Function = Callable[..., Any]


def _delegate(func: Function, x: Wrapper, *args: object, **kwargs: object) -> Any:  # noqa: ANN401
    if has_own_history(x):
        return on_wrapper(func, x, *args, **kwargs)
    return func(x._values_tensor, *args, **kwargs)


def _as_gradient(x: object, gradient: Tensor | None) -> Tensor | None:
    """What autograd found for `x`, in the class of `x`."""
    if gradient is None or not isinstance(x, Wrapper):
        return gradient
    return like(x, entries(gradient, x._pattern) if has_own_history(x) else gradient)


def _get_grad(func: Function, x: Wrapper) -> Tensor | None:
    # Only a `backward` that bypasses `__torch_function__`, as in older torch, makes a linked wrapper retain gradients.
    if not has_own_history(x) and on_wrapper(Tensor.retains_grad.__get__, x):  # type: ignore[attr-defined]
        raise RuntimeError(f"torch {torch.__version__} needs `values()` in the `inputs` of `backward`")
    return _as_gradient(x, _delegate(func, x))


def _set_grad(func: Function, x: Wrapper, gradient: Tensor | None) -> None:
    if gradient is not None and gradient.shape != x.shape:
        raise ValueError(f"`grad` has shape {list(gradient.shape)}, but the tensor has {list(x.shape)}")
    _delegate(func, x, gradient if gradient is None or has_own_history(x) else entries(gradient, x._pattern))


def _set_requires_grad(func: Function, x: Wrapper, *args: object, **kwargs: object) -> Wrapper:
    _delegate(func, x, *args, **kwargs)
    if not has_own_history(x):
        link(x, x._values_tensor)
    return x


def _detach_in_place(func: Function, x: Wrapper) -> Wrapper:
    link(x, x._values_tensor.detach() if has_own_history(x) else func(x._values_tensor))
    return x


def _set_data(func: Function, x: Wrapper, source: Tensor) -> None:
    """`Module.to` converts a parameter this way."""
    if not isinstance(source, Wrapper) or not source._pattern.equals(x._pattern):
        raise ValueError("the `data` of a sparse tensor can be set only to one of the same pattern")
    x._values_tensor.data = source._values_tensor
    on_wrapper(func, x, source)
    if not has_own_history(x):
        link(x, x._values_tensor)


def _register_hook(func: Function, x: Wrapper, hook: Callable[[Tensor], Tensor | None]) -> object:
    # The hook must not hold `x`, which holds the hook.
    kind, pattern, is_on_wrapper = type(x), x._pattern, has_own_history(x)

    def with_sparse_gradient(gradient: Tensor) -> Tensor | None:
        result = hook(wrap(kind, pattern, entries(gradient, pattern) if is_on_wrapper else gradient))
        return result if result is None or is_on_wrapper else entries(result, pattern)

    return _delegate(func, x, with_sparse_gradient)


def _several(items: object) -> tuple[Any, ...]:
    return tuple(items) if isinstance(items, Sequence) and not isinstance(items, GradientEdge) else (items,)


def _roots(outputs: object, gradients: object) -> tuple[list[Any], list[Any]]:
    """Where a backward pass starts, with values in place of sparse tensors."""
    roots = list(_several(outputs))
    seeds = [None] * len(roots) if gradients is None else list(_several(gradients))
    for index, (root, seed) in enumerate(zip(roots, seeds, strict=False)):
        if isinstance(root, Wrapper):
            if seed is None or seed.shape != root.shape:
                raise RuntimeError(f"a sparse output needs a gradient of its own shape, {list(root.shape)}")
            roots[index], seeds[index] = values_of(root), entries(seed, root._pattern)
    return roots, seeds


def _target(x: object) -> object:
    """Where autograd finds the gradient of `x`."""
    if not isinstance(x, Wrapper):
        return x
    return GradientEdge(x.grad_fn, x.output_nr) if x.grad_fn and has_own_history(x) else x._values_tensor


def _grad(
    func: Function, outputs: object, inputs: object, grad_outputs: object = None, **options: object
) -> tuple[Tensor | None, ...]:
    (roots, seeds), wanted = _roots(outputs, grad_outputs), _several(inputs)
    return tuple(map(_as_gradient, wanted, func(roots, [_target(x) for x in wanted], seeds, **options)))


def _backward(_: Function, outputs: object, inputs: object = None, **options: Any) -> None:  # noqa: ANN401
    """Serves `torch.autograd.backward` and `Tensor.backward`, which name the gradients differently."""
    roots, seeds = _roots(outputs, options.pop("grad_tensors", options.pop("gradient", None)))
    targets: Any = None if inputs is None else [_target(x) for x in _several(inputs)]
    torch.autograd.backward(roots, seeds, inputs=targets, **options)


# Each takes the function that was called, and then its arguments.
HANDLERS: dict[str, Function] = {
    **dict.fromkeys(("__get__requires_grad", "__get__is_leaf", "__get__grad_fn", "__get__retains_grad"), _delegate),
    **dict.fromkeys(("retain_grad", "__delete__grad"), _delegate),
    **dict.fromkeys(("requires_grad_", "__set__requires_grad"), _set_requires_grad),
    "__get__grad": _get_grad,
    "__set__grad": _set_grad,
    "__get__data": lambda _, x: like(x, x._values_tensor.data),
    "__set__data": _set_data,
    "detach_": _detach_in_place,
    "register_hook": _register_hook,
    "register_post_accumulate_grad_hook": lambda func, x, hook: _delegate(func, x, lambda _: hook(x)),
    "grad": _grad,
    "backward": _backward,
}
