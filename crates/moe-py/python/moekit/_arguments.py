"""Checks and conversions that the public functions apply to their arguments."""

import torch
from torch import Tensor

# Integers and FP8 are quantised codes, which mean nothing without their scales.
_AUTOCAST_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# The kernels read int32 and int64. A uint64 of 2**63 or more turns negative, and so stays out of range.
_INDEX_DTYPES = {
    **dict.fromkeys((torch.int8, torch.uint8, torch.int16, torch.uint16), torch.int32),
    **dict.fromkeys((torch.uint32, torch.uint64), torch.int64),
}


def expect_axes(count: int, **tensors: Tensor) -> None:
    """Shape functions run before the native checks, and need this much."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.dim() != count:
            found = f"has shape {list(tensor.shape)}" if isinstance(tensor, Tensor) else f"is {type(tensor).__name__}"
            raise ValueError(f"`{name}` {found}, expected a tensor of {count} axes")


def expect_count(**numbers: int) -> None:
    for name, number in numbers.items():
        if number < 0:
            raise ValueError(f"`{name}` is {number}, expected 0 or more")


def as_indices(integers: Tensor) -> Tensor:
    """Integers of any dtype as int32 or int64. Anything else is left for the op to refuse by name."""
    if isinstance(integers, Tensor) and integers.dtype in _INDEX_DTYPES:
        return integers.to(_INDEX_DTYPES[integers.dtype])
    return integers


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The operands, in the dtype that autocast asks for, if it is on."""
    kind = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return tuple(tensor.to(dtype) if tensor.dtype in _AUTOCAST_DTYPES else tensor for tensor in tensors)


def write_to(name: str, out: Tensor, result: Tensor) -> Tensor:
    """Fills an output that the caller gave, and records no gradient."""
    if out.shape != result.shape:
        raise ValueError(f"`{name}` has shape {list(out.shape)}, expected {list(result.shape)}")
    out.detach().copy_(result.detach())
    return out
