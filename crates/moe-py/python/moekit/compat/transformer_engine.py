"""TransformerEngine's permutations. For an index map, entry `k * T + t` of a `row_id_map` is that pair's row or -1.
For a mask it is entry `[t, e]`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _permute, _torch_private
from .._arguments import as_indices, expect_axes

__all__ = ["moe_permute", "moe_permute_with_probs", "moe_sort_chunks_by_index", "moe_unpermute"]

# An index map does not say how many experts there are, and finding out would take a read-back.
_MAX_EXPERTS = 1024


def _is_mask(map_type: str) -> bool:
    if map_type not in ("mask", "index"):
        raise ValueError(f'`map_type` is {map_type!r}, expected "mask" or "index"')
    return map_type == "mask"


def _pair_of_row(row_of_pair: Tensor, rows: int) -> Tensor:
    """The inverse map. An unused row has -1."""
    row_of_pair = as_indices(row_of_pair)
    places = torch.where((row_of_pair >= 0) & (row_of_pair < rows), row_of_pair, rows).flatten().long()
    pairs = torch.arange(places.shape[0], device=places.device, dtype=torch.int32)
    return pairs.new_full((rows + 1,), -1).scatter(0, places, pairs)[:rows]


def _in_order(pair_of_row: Tensor, top_k: int, rows: int) -> _permute.Routing:
    """Rows as they are listed, all of one expert."""
    return _permute.routing(pair_of_row, pair_of_row.new_full((1,), min(rows, pair_of_row.shape[0])), 1, top_k, rows)


def moe_permute(
    inp: Tensor, routing_map: Tensor, num_out_tokens: int = -1, max_token_num: int = -1, map_type: str = "mask"
) -> tuple[Tensor, Tensor]:
    """The rows of `inp` [T, H] in order of expert, and the `row_id_map`. `routing_map` is a mask [T, E] or ids [T, K].

    Only the first `num_out_tokens` rows are kept, if that is above zero. Without it, a mask is counted on the host.
    `max_token_num` sizes TransformerEngine's workspace, and is ignored.
    """
    expect_axes(2, inp=inp, routing_map=routing_map)
    if routing_map.shape[0] != inp.shape[0]:
        raise ValueError(f"`routing_map` has {routing_map.shape[0]} tokens, but `inp` has {inp.shape[0]}")
    columns, pairs = routing_map.shape[1], routing_map.numel()
    if _is_mask(map_type):
        routing_map, experts = routing_map if routing_map.dtype == torch.bool else routing_map != 0, columns
        rows = min(num_out_tokens, pairs) if num_out_tokens > 0 else int(routing_map.sum())
    else:
        if routing_map.dtype == torch.bool:
            raise ValueError('`routing_map` is a mask, but `map_type` is "index"')
        routing_map = as_indices(routing_map)
        experts, rows = _MAX_EXPERTS, min(num_out_tokens, pairs) if num_out_tokens > 0 else pairs
        _torch_private.assert_async((routing_map < experts).all(), f"`routing_map` has an id of {experts} or more")
    out, row_of_pair = _permute.gather(inp, *_permute.routing(routing_map, None, experts, columns, rows), True)
    return out, row_of_pair if map_type == "mask" else row_of_pair.T.flatten()


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """`moe_permute` with a mask, which also gives each row its entry of `probs` [T, E]. That comes second."""
    out, row_id_map = moe_permute(inp, routing_map, num_out_tokens)
    if probs.shape != routing_map.shape:
        raise ValueError(f"`probs` has shape {list(probs.shape)}, but `routing_map` has {list(routing_map.shape)}")
    # An unused row's -1 finds the zero at the end.
    return out, torch.nn.functional.pad(probs.flatten(), (0, 1))[_pair_of_row(row_id_map, out.shape[0])], row_id_map


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
) -> Tensor:
    """Each token's sum of its rows, times `merging_probs` if there are any: [T, E] for a mask, and else [T, K].

    With an index map and no probabilities, `K` is 1 unless `restore_shape` gives fewer tokens.
    """
    expect_axes(2, inp=inp)
    expect_axes(2 if _is_mask(map_type) else 1, row_id_map=row_id_map)
    if map_type == "index":
        tokens = math.prod(restore_shape[:-1]) if restore_shape else row_id_map.shape[0]
        top_k = max(row_id_map.shape[0] // tokens if tokens else 0, 1)
        if merging_probs is not None:
            expect_axes(2, merging_probs=merging_probs)
            tokens, top_k = merging_probs.shape
        if tokens * top_k != row_id_map.shape[0]:
            raise ValueError(f"`row_id_map` has {row_id_map.shape[0]} entries, not {top_k} for each of {tokens} tokens")
        row_id_map = row_id_map.reshape(top_k, tokens).T
    routing = _in_order(_pair_of_row(row_id_map, row_id_map.numel()), row_id_map.shape[1], inp.shape[0])
    out = _permute.combine(inp, merging_probs, *routing)
    return out if restore_shape is None else out.view(*restore_shape)


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """The chunks of `split_sizes` rows, in the order that `sorted_index` lists them.

    The two are checked if they are on the CPU. On a GPU that would take a read-back.
    """
    expect_axes(2, inp=inp)
    expect_axes(1, split_sizes=split_sizes, sorted_index=sorted_index)
    if split_sizes.shape != sorted_index.shape or split_sizes.shape[0] == 0:
        raise ValueError("`split_sizes` and `sorted_index` must have one length, above 0")
    split_sizes, sorted_index = as_indices(split_sizes), as_indices(sorted_index)
    if split_sizes.is_cpu and sorted_index.is_cpu and not torch.compiler.is_compiling():
        if split_sizes.min() < 0 or split_sizes.sum() != inp.shape[0]:
            raise ValueError(f"`split_sizes` must be 0 or more, and add up to the {inp.shape[0]} rows of `inp`")
        if sorted(sorted_index.tolist()) != list(range(len(sorted_index))):
            raise ValueError("`sorted_index` must list each chunk once")
    sizes, order, rows = split_sizes.to(inp.device), sorted_index.to(inp.device), inp.shape[0]
    old_ends, new_ends = sizes.cumsum(0)[order], sizes[order].cumsum(0)
    positions = torch.arange(rows, device=inp.device)
    places = torch.searchsorted(new_ends, positions, right=True).clamp(max=order.shape[0] - 1)
    sources = positions + (old_ends - new_ends)[places]
    return _permute.gather(inp, *_permute.routing(sources, new_ends[-1:], 1, 1, rows), False)[0]
