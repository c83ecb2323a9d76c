"""`&` on CSR tensors, the one elementwise op that gives a new pattern. It builds no dense matrix."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._sparse import Pattern
from ._wrapper import Wrapper, unsupported, values_of, wrap


def _rows(pattern: Pattern) -> Tensor:
    return torch.repeat_interleave(pattern.offsets.diff())


def _at_entries(other: Tensor, x: Wrapper) -> Tensor:
    """The elements of `other` at the entries of `x`."""
    rows, columns = _rows(x._pattern), x._pattern.columns
    if not isinstance(other, Wrapper):
        return other.expand(x.shape)[:, rows.to(other.device), columns.to(other.device)]
    # Entries are in row-major order, so their numbers are sorted. A last one, of zero, stands for all that are absent.
    width, pad = x.shape[-1], torch.nn.functional.pad
    numbers = _rows(other._pattern) * width + other._pattern.columns
    wanted = rows * width + columns
    places = torch.searchsorted(numbers, wanted)
    places = places.where(pad(numbers, (0, 1), value=-1)[places] == wanted, len(numbers))
    return pad(values_of(other), (0, 1))[:, places.to(other.device)]


def intersect(combine: Callable[[Tensor, Tensor], Tensor], input: Tensor, other: Tensor) -> Tensor:
    """`combine` is an "and". The result has an entry wherever it is not zero in some matrix of the batch."""
    x, other = (input, other) if isinstance(input, Wrapper) else (other, input)
    assert isinstance(x, Wrapper)
    for operand in (x, other):
        if isinstance(operand, Wrapper) and operand._pattern.block != 1:
            raise unsupported(type(operand), "`&`")
    if not isinstance(other, Tensor):
        other = torch.tensor(other, device=x.device)
    sizes = zip(reversed(other.shape), reversed(x.shape), strict=False)
    broadcasts = other.dim() <= x.dim() and all(size in (1, full) for size, full in sizes)
    if not (other.shape == x.shape if isinstance(other, Wrapper) else broadcasts):
        raise ValueError(f"the operands of `&` have shapes {list(x.shape)} and {list(other.shape)}")
    values, pattern = combine(values_of(x), _at_entries(other, x)), x._pattern
    is_kept = (values != 0).any(0)
    on_host = is_kept.cpu()
    offsets = torch.nn.functional.pad(on_host.cumsum(0), (1, 0))[pattern.offsets]
    return wrap(type(x), Pattern(1, pattern.shape, offsets, pattern.columns[on_host]), values[:, is_kept])
