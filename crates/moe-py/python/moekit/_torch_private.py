"""Every private name of torch that moekit uses, each with what happens when a release of torch lacks it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

Kind = TypeVar("Kind", bound=Tensor)


def _find(path: str, substitute: Callable[..., Any]) -> Callable[..., Any]:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return substitute if found is None else found


def _assert_now(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _no_wrappers(*_: object, **__: object) -> Tensor:
    raise RuntimeError(
        f"moekit's sparse and FP8 tensors need wrapper subclasses, which torch {torch.__version__} lacks"
    )


# Without one of these four, every call goes through the dispatcher, which is slower and always right.
_dispatch_modes = _find("_C._len_torch_dispatch_stack", lambda: True)
_has_transforms = _find("_C._are_functorch_transforms_active", lambda: True)
_tracer = _find("_C._get_tracing_state", lambda: True)
_is_profiling = _find("_C._autograd._profiler_enabled", lambda: True)

_is_forward_grad_enabled = _find("_C._is_fwd_grad_enabled", lambda: False)
_make_wrapper = _find("Tensor._make_wrapper_subclass", _no_wrappers)

# The public function takes ten times as long.
raw_stream = _find("_C._cuda_getCurrentRawStream", lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream)
# The substitute waits for the device.
assert_async = _find("_assert_async", _assert_now)


def is_observed() -> bool:
    """Whether a dispatch mode, a transform, a tracer or the profiler expects to see each op."""
    return bool(_dispatch_modes() or _has_transforms() or _tracer() or _is_profiling())


def is_forward_mode(arguments: Iterable[object]) -> bool:
    """Whether forward-mode differentiation may be following `arguments`."""
    level: int | None = getattr(forward_ad, "_current_level", None)
    if level is not None:
        return level >= 0
    return any(isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None for value in arguments)


def is_in_custom_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running. Unlike `no_grad`, it turns forward mode off too."""
    return not (torch.is_grad_enabled() or torch.is_inference_mode_enabled() or _is_forward_grad_enabled())


def make_wrapper(kind: type[Kind], shape: Sequence[int], values: Tensor, **options: object) -> Kind:
    """A tensor of `kind` with no memory, and the dtype and device of `values` unless `options` differ."""
    wrapper: Kind = _make_wrapper(kind, shape, **{"dtype": values.dtype, "device": values.device, **options})
    return wrapper
