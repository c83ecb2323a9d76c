"""TransformerEngine's permutations. For an index map, entry `k * T + t` of a `row_id_map` is that pair's row or -1.
For a mask it is entry `[t, e]`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import _permute, _torch_private
from ..._arguments import as_indices, expect_axes
from ..._library import uncompiled
from . import _row_map, _rows
from ._dtype_form import accepts_dtype, permute_arguments, unpermute_arguments

__all__ = [
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
]

# An index map does not say how many experts there are, and finding out would take a read-back.
_MAX_EXPERTS = 1024


def _is_mask(map_type: str) -> bool:
    if map_type not in ("mask", "index"):
        raise ValueError(f'`map_type` is {map_type!r}, expected "mask" or "index"')
    return map_type == "mask"


def _expect_same_tokens(inp: Tensor, routing_map: Tensor) -> None:
    expect_axes(2, inp=inp, routing_map=routing_map)
    if routing_map.shape[0] != inp.shape[0]:
        raise ValueError(f"`routing_map` has {routing_map.shape[0]} tokens, but `inp` has {inp.shape[0]}")


def _expect_shape(shape: Sequence[int], **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            expect_axes(len(shape), **{name: tensor})
            if tensor.shape != shape:
                raise ValueError(f"`{name}` has shape {list(tensor.shape)}, expected {list(shape)}")


@accepts_dtype(permute_arguments)
def moe_permute(
    inp: Tensor, routing_map: Tensor, num_out_tokens: int = -1, max_token_num: int = -1, map_type: str = "mask"
) -> tuple[Tensor, Tensor]:
    """The rows of `inp` [T, H] in order of expert, and the `row_id_map`. `routing_map` is a mask [T, E] or ids [T, K].

    Only the first `num_out_tokens` rows are kept, if that is above zero. Without it, a mask is counted on the host.
    `max_token_num` sizes TransformerEngine's workspace, and is ignored.
    """
    _expect_same_tokens(inp, routing_map)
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
    out, row_of_pair = _rows.gather(inp, _permute.routing(routing_map, None, experts, columns, rows), True)
    return out, row_of_pair if map_type == "mask" else row_of_pair.T.flatten()


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """`moe_permute` with a mask, which also gives each row its entry of `probs` [T, E]. That comes second."""
    out, row_id_map = moe_permute(inp, routing_map, num_out_tokens)
    _expect_shape(routing_map.shape, probs=probs)
    return out, _row_map.gather_values(probs, row_id_map, out.shape[0]), row_id_map


@uncompiled
def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """`moe_permute_with_probs`, with zeros after each expert's rows up to a multiple of `align_size`.

    Two more results follow: the `pad_offsets` for `moe_unpermute`, which are None if nothing was padded, and each
    expert's padded size. The number of rows depends on the data, so this waits for the device.
    """
    _expect_same_tokens(inp, routing_map)
    expect_axes(1, tokens_per_expert=tokens_per_expert)
    _expect_shape(routing_map.shape, probs=probs)
    _expect_shape(routing_map.shape[1:], tokens_per_expert=tokens_per_expert)
    if align_size < 1:
        raise ValueError(f"`align_size` is {align_size}, expected 1 or more")
    mask, sizes = routing_map.bool(), tokens_per_expert.to(routing_map.device, torch.int64)
    padding = -sizes % align_size
    wrong, used, added = torch.stack([sizes != mask.count_nonzero(0), sizes, padding]).sum(1).tolist()
    if wrong:
        raise ValueError(f"`tokens_per_expert` differs from the counts of `routing_map`, for {wrong} experts")
    if added == 0:
        return *moe_permute_with_probs(inp, probs, mask, used), None, sizes
    # Tokens of zeros fill each expert up. A padded routing would do that too, but would wait again in backward.
    fillers = torch.arange(align_size - 1, device=mask.device)[:, None] < padding
    out, row_of_pair = moe_permute(pad(inp, (0, 0, 0, align_size - 1)), torch.cat([mask, fillers]), used + added)
    row_of_pair, pad_offsets = row_of_pair[: inp.shape[0]], padding.cumsum(0) - padding
    # As in TransformerEngine, the map leaves the padding out.
    row_id_map = torch.where(mask, row_of_pair - pad_offsets.int(), -1)
    return out, _row_map.gather_values(probs, row_of_pair, used + added), row_id_map, pad_offsets, sizes + padding


@accepts_dtype(unpermute_arguments)
def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """Each token's sum of its rows, times `merging_probs` if there are any: [T, E] for a mask, and else [T, K].

    With an index map and no probabilities, `K` is 1 unless `restore_shape` gives fewer tokens. `probs` is the older
    name of `merging_probs`. Rows from `moe_permute_and_pad_with_probs` need its `pad_offsets`.
    """
    if probs is not None:
        if merging_probs is not None:
            raise ValueError("`probs` is another name for `merging_probs`, so give only one of them")
        merging_probs = probs
    expect_axes(2, inp=inp)
    expect_axes(2 if _is_mask(map_type) else 1, row_id_map=row_id_map)
    row_id_map = as_indices(row_id_map)
    if map_type == "mask":
        _expect_shape(row_id_map.shape, merging_probs=merging_probs)
        _expect_shape(row_id_map.shape[1:], pad_offsets=pad_offsets)
        pad_offsets = None if pad_offsets is None else pad_offsets.to(row_id_map.device, torch.int32)
        out = _row_map.combine_by_mask(inp, row_id_map, merging_probs, pad_offsets)
    elif pad_offsets is not None:
        raise ValueError('`pad_offsets` belong to a mask, but `map_type` is "index"')
    else:
        tokens = math.prod(restore_shape[:-1]) if restore_shape else row_id_map.shape[0]
        top_k = max(row_id_map.shape[0] // tokens if tokens else 0, 1)
        if merging_probs is not None:
            expect_axes(2, merging_probs=merging_probs)
            tokens, top_k = merging_probs.shape
        if tokens * top_k != row_id_map.shape[0]:
            raise ValueError(f"`row_id_map` has {row_id_map.shape[0]} entries, not {top_k} for each of {tokens} tokens")
        out = _row_map.combine(inp, row_id_map.reshape(top_k, tokens).T, merging_probs)
    return out if restore_shape is None else out.view(*restore_shape)


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """The chunks of `split_sizes` rows, in the order that `sorted_index` lists them.

    The two are checked if they are on the CPU. On a GPU that would take a read-back.
    """
    return _rows.gather(inp, _chunk_routing(inp, split_sizes, sorted_index))[0]


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """`moe_sort_chunks_by_index` of `inp`, and of `probs`, which has one value for each row."""
    routing = _chunk_routing(inp, split_sizes, sorted_index)
    expect_axes(1, probs=probs)
    _expect_shape(inp.shape[:1], probs=probs)
    sources = routing.choices.clamp(0, max(inp.shape[0] - 1, 0))
    return _rows.gather(inp, routing)[0], probs.index_select(0, sources)


def _chunk_routing(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> _permute.Routing:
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
    return _permute.routing(sources, new_ends[-1:], 1, 1, rows)
