"""`megablocks.ops`. `bins` are inclusive ends, and `indices[i]` is the pair at sorted position `i`.

A pair is one choice of one token, numbered `token * top_k + choice`. Integers may have any dtype. Results that
MegaBlocks gives in the dtype of `x` keep it for int16, int32 and int64, and are otherwise int32 or int64.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _index, _permute
from .._arguments import as_indices, autocast, expect_axes, expect_count
from .._library import uncompiled

__all__ = [
    "binned_gather",
    "binned_scatter",
    "exclusive_cumsum",
    "gather",
    "histogram",
    "inclusive_cumsum",
    "padded_gather",
    "padded_scatter",
    "repeat",
    "replicate",
    "replicate_backward",
    "round_up",
    "scatter",
    "sort",
    "sum",
    "topology",
]


def _as_signed(x: Tensor) -> Tensor:
    """The index ops take int16 as it is."""
    return x if isinstance(x, Tensor) and x.dtype == torch.int16 else as_indices(x)


def sort(x: Tensor, end_bit: int | None = None) -> tuple[Tensor, Tensor]:
    """The keys in stable order of their low bits, and their positions, both in the dtype of `x`."""
    expect_axes(1, x=x)
    if x.dtype == torch.int16 and x.shape[0] > 1 << 15:
        raise ValueError(f"`x` has {x.shape[0]} keys, whose positions do not fit its int16")
    keys, positions = _index.sort(_as_signed(x), end_bit)
    return keys, positions.to(keys.dtype)


def histogram(x: Tensor, max_val: int) -> Tensor:
    """How often each of `0..max_val` occurs along the last axis, as int32."""
    expect_count(max_val=max_val)
    return _index.histogram(_as_signed(x), max_val)


def repeat(x: Tensor, tiling: Sequence[int]) -> Tensor:
    return x if all(count == 1 for count in tiling) else x.repeat(*tiling)


def sum(x: Tensor, dim: int = 0) -> Tensor:
    return x.squeeze(dim) if x.shape[dim] == 1 else x.sum(dim)


def _cumsum(x: Tensor, dim: int, inclusive: bool) -> Tensor:
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"`dim` is {dim}, but `x` has {x.dim()} axes")
    return _index.cumsum(_as_signed(x).transpose(dim, -1), inclusive).transpose(dim, -1)


def inclusive_cumsum(x: Tensor, dim: int) -> Tensor:
    return _cumsum(x, dim, True)


def exclusive_cumsum(x: Tensor, dim: int) -> Tensor:
    return _cumsum(x, dim, False)


def round_up(x: Tensor, value: int) -> Tensor:
    return _index.round_up(_as_signed(x), value)


def replicate(x: Tensor, bins: Tensor, num_outputs: int) -> Tensor:
    """From [B, E] to [B, num_outputs]: the columns of bin `e` get `x[b, e]`."""
    expect_axes(2, x=x)
    expect_count(num_outputs=num_outputs)
    return _index.replicate(x, as_indices(bins), num_outputs)


def replicate_backward(grad: Tensor, bins: Tensor, out: Tensor) -> None:
    """Sets `out` to the sum of each bin's columns of `grad`."""
    expect_axes(2, grad=grad, out=out)
    expect_axes(1, bins=bins)
    if out.shape != (grad.shape[0], bins.shape[0]):
        raise ValueError(f"`out` has shape {list(out.shape)}, expected {[grad.shape[0], bins.shape[0]]}")
    out.copy_(_index.replicate_backward(grad.detach(), as_indices(bins)))


def _routing(indices: Tensor, bins: Tensor, top_k: int, rows: int | None = None, **layout: Any) -> _permute.Routing:  # noqa: ANN401
    expect_axes(1, indices=indices, bins=bins)
    if top_k < 1:
        raise ValueError(f"`top_k` is {top_k}, expected 1 or more")
    return _permute.routing(indices, bins, bins.shape[0], top_k, indices.shape[0] if rows is None else rows, **layout)


def _padded(indices: Tensor, bins: Tensor, padded_bins: Tensor, top_k: int) -> _permute.Routing:
    """Reads both kinds of bins back, as the height of the result depends on them."""
    expect_axes(1, bins=bins, padded_bins=padded_bins)
    ends, padded = bins.tolist(), padded_bins.tolist()
    multiple, total = max(math.gcd(*padded), 1), 0
    for start, end, given in zip([0, *ends], ends, padded, strict=False):
        total += -((start - end) // multiple) * multiple
        if given != total or len(ends) != len(padded):
            raise ValueError("`padded_bins` is not `bins` with each bin rounded up to one multiple")
    return _routing(indices, bins, top_k, total, multiple=multiple)


def _gather(x: Tensor, routing: _permute.Routing) -> Tensor:
    expect_axes(2, x=x)
    return _permute.gather(*autocast(x), *routing, False)[0]


def _scatter(x: Tensor, weights: Tensor | None, routing: _permute.Routing) -> Tensor:
    expect_axes(2, x=x)
    if weights is not None and (weights.numel() != routing.choices.shape[0] or weights.numel() % routing.layout[1]):
        raise ValueError(f"`weights` has shape {list(weights.shape)}, expected `top_k` for each token of `indices`")
    weights = None if weights is None else weights.reshape(-1, routing.layout[1])
    return _permute.combine(*autocast(x), weights, *routing)


def gather(x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, top_k: int) -> Tensor:
    """Row `i` is `x[indices[i] // top_k]`. Here and below, `bin_ids` follows from `bins` and is not read."""
    return _gather(x, _routing(indices, bins, top_k))


def scatter(x: Tensor, indices: Tensor, bin_ids: Tensor, weights: Tensor | None, bins: Tensor, top_k: int) -> Tensor:
    """The weighted sum of each token's rows."""
    return _scatter(x, weights, _routing(indices, bins, top_k))


# These wait for the GPU, so they must stay out of a CUDA graph.
@uncompiled
def padded_gather(x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, padded_bins: Tensor, top_k: int) -> Tensor:
    return _gather(x, _padded(indices, bins, padded_bins, top_k))


@uncompiled
def padded_scatter(
    x: Tensor, indices: Tensor, bin_ids: Tensor, weights: Tensor | None, bins: Tensor, padded_bins: Tensor, top_k: int
) -> Tensor:
    return _scatter(x, weights, _padded(indices, bins, padded_bins, top_k))


def binned_gather(x: Tensor, indices: Tensor, bins: Tensor, bin_size: int, top_k: int) -> Tensor:
    """[E, bin_size, H]: each expert's first pairs."""
    expect_axes(1, bins=bins)
    expect_count(bin_size=bin_size)
    rows = _gather(x, _routing(indices, bins, top_k, bins.shape[0] * bin_size, capacity=bin_size))
    return rows.view(bins.shape[0], bin_size, x.shape[1])


def binned_scatter(x: Tensor, indices: Tensor, weights: Tensor | None, bins: Tensor, top_k: int) -> Tensor:
    expect_axes(3, x=x)
    routing = _routing(indices, bins, top_k, x.shape[0] * x.shape[1], capacity=x.shape[1])
    return _scatter(x.flatten(0, 1), weights, routing)


def topology(padded_bins: Tensor, block_size: int, output_block_rows: int, output_block_columns: int) -> Tensor:
    """The int16 columns of the block-diagonal pattern, row after row. Rows past the last bin are the last expert's."""
    expect_axes(1, padded_bins=padded_bins)
    expect_count(block_size=block_size, output_block_rows=output_block_rows, output_block_columns=output_block_columns)
    experts, device = padded_bins.shape[0], padded_bins.device
    if experts == 0:
        raise ValueError("`padded_bins` is empty")
    if experts * output_block_columns > 1 << 15:
        raise ValueError(f"{experts} experts of `output_block_columns` = {output_block_columns} do not fit int16")
    padded_bins = as_indices(padded_bins)
    if padded_bins.is_cpu and not torch.compiler.is_compiling():
        if padded_bins[0] < 0 or (padded_bins.diff() < 0).any():
            raise ValueError("`padded_bins` must be 0 or more, and must not decrease")
    starts = torch.arange(output_block_rows, device=device, dtype=padded_bins.dtype) * block_size
    owners = torch.searchsorted(padded_bins.contiguous(), starts, right=True).clamp(max=experts - 1)
    return (
        (owners[:, None] * output_block_columns + torch.arange(output_block_columns, device=device)).flatten().short()
    )
