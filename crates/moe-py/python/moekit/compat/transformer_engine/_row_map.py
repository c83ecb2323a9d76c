"""Reading a map from pairs to rows, [T, K] or [T, E], in which a pair with no row has -1."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import _permute
from . import _rows


def _invert(row_of_pair: Tensor, rows: int) -> Tensor:
    """The pair of each row. An unused row has -1."""
    places = torch.where((row_of_pair >= 0) & (row_of_pair < rows), row_of_pair, rows).flatten().long()
    pairs = torch.arange(places.shape[0], device=places.device, dtype=torch.int32)
    return pairs.new_full((rows + 1,), -1).scatter(0, places, pairs)[:rows]


def gather_values(values: Tensor, row_of_pair: Tensor, rows: int) -> Tensor:
    """Each row's own entry of `values`, which has the map's shape. An unused row gets zero."""
    # An unused row's -1 finds the zero at the end.
    return pad(values.flatten(), (0, 1))[_invert(row_of_pair, rows)]


def combine(rows: Tensor, row_of_pair: Tensor, weights: Tensor | None, has_gaps: bool = False) -> Tensor:
    """Each token's weighted sum of its rows. Unused rows must come last, unless the rows `has_gaps`."""
    (tokens, top_k), count = row_of_pair.shape, rows.shape[0]
    pairs = tokens * top_k
    if has_gaps:
        # A routing would close the gaps, so the unused rows go to spare tokens, whose sums are cut off.
        spare_tokens = (count + top_k - 1) // top_k
        listed = _invert(row_of_pair, count)
        listed = torch.where(listed >= 0, listed, torch.arange(pairs, pairs + count, device=listed.device))
        listed = pad(listed, (0, pairs + spare_tokens * top_k - count), value=-1)
        weights = None if weights is None else pad(weights, (0, 0, 0, spare_tokens))
    else:
        listed = _invert(row_of_pair, pairs)
    # The rows are in the order listed, as if all were one expert's.
    routing = _permute.routing(listed, listed.new_full((1,), min(count, listed.shape[0])), 1, top_k, count)
    out = _rows.combine(rows, weights, routing)
    return out[:tokens] if has_gaps else out


def combine_by_mask(rows: Tensor, row_of_pair: Tensor, weights: Tensor | None, pad_offsets: Tensor | None) -> Tensor:
    """`combine` for a map [T, E]. The rows of expert `e` lie `pad_offsets[e]` further on than the map says."""
    if pad_offsets is not None:
        row_of_pair = torch.where(row_of_pair >= 0, row_of_pair + pad_offsets, -1)
    return combine(rows, row_of_pair, weights, pad_offsets is not None)
